"""Case files: `loading` reads them into `schema.Case`, and `posing` makes a `Problem` of one.

Loading imports no framework, not even NumPy, and runs none of a case's code.
"""
