"""The case format: validation of plain data into a `Case`."""
