"""The scripts that produce the bundled COCO weights. They are not part of the package."""
