"""The versions of a small library, and a case that tests it."""

_SQUARE = """\
from gradharness import custom_vjp

@custom_vjp
def square(x):
    return x * x

@square.backward
def _(g, x):
    return {factor} * x * g
"""
RIGHT, WRONG = _SQUARE.format(factor=2), _SQUARE.format(factor=3)
UNIMPORTABLE = "import a_dependency_that_is_gone\n"

CASE = """\
name: square
title: The library's square
backends: [numpy]
inputs: {x: {shape: [3]}}
code: |
  from squarelib import square as f
"""
