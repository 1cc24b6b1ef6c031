from darktorch.cli.main import main

raise SystemExit(main())
