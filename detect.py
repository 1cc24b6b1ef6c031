"""`python detect.py --help` lists the flags."""

from darktorch.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main(command="detect"))
