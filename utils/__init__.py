"""The names that hand-written training loops import. Each is defined in the darktorch package."""
