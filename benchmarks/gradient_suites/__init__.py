"""Model-labelled functions for scoring a gradient checker."""
