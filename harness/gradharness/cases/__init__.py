"""Case files: `yaml` parses them, `schema` validates them, and `build` makes them runnable.

Start at `loading`, which imports no framework, not even NumPy, and runs none of a case's code.
"""
