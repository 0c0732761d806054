"""From a `Case` to a `Problem`. Only this part imports NumPy and runs the code of a case."""
