"""Triton's interpreter, corrected to do what a compiled kernel does, and with its memory checked.

    launch -> translation (the kernel's syntax) -> language -> semantic -> builder -> memory

`semantic` and `builder` extend Triton's own classes, which type and compute each operation.
"""
