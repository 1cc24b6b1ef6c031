"""Darknet's file formats, without torch: cfg text, the typed network spec and .weights."""
