"""The checks of values and derivatives against the truth."""
