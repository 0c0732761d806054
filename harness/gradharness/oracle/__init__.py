"""Deciding what is right from values alone, with NumPy and no autodiff.

Along a direction: `coordinates` turns leaves into one real vector, `slopes` takes finite
differences with error bars, `verify` holds a gradient to them, and `locate` and `survey` find the
wrong elements.

Element by element: `comparison` holds one array to another, allowing for the rounding error that
`rounding` measures. `wording` describes a mismatch, and `thresholds` holds the limits of both.
"""
