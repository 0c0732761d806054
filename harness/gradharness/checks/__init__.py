"""The checks. Each takes a trial, names no backend, and yields findings and remarks.

`runner` holds their table. `guarded` judges what the guards saw, `derivatives` holds values and
derivatives to the `reference`, and `variants` runs f in other ways that must change nothing.
"""
