"""Watching code for scalar indexing, reads from the device and copies across."""
