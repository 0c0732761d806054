"""Reverse-mode differentiation over the Array API, for NumPy and CuPy, which have none.

`namespace` sends each call to the library that owns its arguments. The tape is one more such
library: it owns `Tracer`s, and runs a function by its entry in `rules`. Rules are written against
that same namespace, so they run on any device and can be differentiated in turn.
"""
