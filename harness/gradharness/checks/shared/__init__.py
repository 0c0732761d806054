"""What the numeric checks have in common: their runs, their reference and their comparisons."""
