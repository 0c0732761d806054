"""Limits on a case file. Each is far above real use, and is checked on loading."""

FILE_BYTES = 4 * 2**20
NESTING = 40
NODES = 1_000_000  # values in one document, with its aliases and its matrix expanded
MATRIX_CASES = 5_000
ELEMENTS = 2**26  # in all the arrays of a case together
DRAWS = 1_000_000
AXES = 16
SIZE_CHARACTERS = 200
