"""Deciding what is right from values alone. It needs NumPy only, and knows no autodiff.

`coordinates` turns leaves into one real vector, and `surface` takes slopes with error bars along
directions in it. `verify` holds a gradient to those slopes, and `locate` finds where it is wrong.
`rounding` compares two whole arrays, and `wording` says how they differ.
"""
