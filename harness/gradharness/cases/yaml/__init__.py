"""From the bytes of a case file to plain data, with the line number of each key."""
