"""Reverse-mode differentiation for NumPy and CuPy, which have none of their own.

`xp` (namespace.py) sends each call to the `Library` of its arguments: NumPy, the simulated device,
CuPy, or the tape, whose arrays are `Tracer`s. The tape runs a function by its entry in rules/ and
adds a node to the graph. Rules are written with `xp` too, so they run on any device and can be
differentiated in turn. backend.py puts the backend protocol on top of that.
"""
