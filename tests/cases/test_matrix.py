TEMPLATE = """
name: unary
title: $op in ${dtype}, for $5
matrix:
  op:
    - sin
    - log: {inputs: {x: {range: [0.1, 3]}}, tags: null}
    - sum:
        code: |
          f = xp.sum
  dtype: [float32, complex64]
tags: [$op]
inputs:
  x: {shape: [3], dtype: $dtype}
code: f = getattr(xp, op)  # $op
"""
REST = "\ntitle: t\ninputs: {x: {shape: $shape}}\ncode: f = abs"


def test_each_combination_is_a_case(load):
    cases = {case.name: case for case in load(TEMPLATE)}
    assert list(cases) == [
        f"unary_{op}_{dtype}" for op in ("sin", "log", "sum") for dtype in ("float32", "complex64")
    ]
    log = cases["unary_log_complex64"]
    assert log.title == "log in complex64, for $5"
    assert log.variables == {"op": "log", "dtype": "complex64"}
    assert (log.inputs["x"].shape, log.inputs["x"].range, log.tags) == ([3], [0.1, 3], [])
    sin = cases["unary_sin_float32"]
    assert (sin.inputs["x"].range, sin.tags) == (None, ["sin"])


def test_code_keeps_its_text_and_its_lines(load):
    cases = load(TEMPLATE)
    assert cases[0].code["default"] == ("f = getattr(xp, op)", [14])
    assert cases[-1].code["default"].lines[0] == 9
    (quoted,) = load("matrix: {shape: [2]}" + REST.replace("f = abs", "f = '$shape'"))
    assert quoted.code["default"].text == "f = '$shape'"


def test_names_tell_values_apart(load):
    cases = load("matrix: {shape: [[], [2, 3]], axis: {-1: , 0: {name: own_$shape}}}" + REST)
    assert [case.name for case in cases] == [
        "case_shape_none_axis_-1",
        "own_none",
        "case_shape_2_3_axis_-1",
        "own_2_3",
    ]
    assert [case.inputs["x"].shape for case in cases[1:3]] == [[], [2, 3]]
    assert [case.variables["axis"] for case in cases[:2]] == [-1, 0]


def test_a_bad_value_is_blamed_on_its_own_line_and_spares_the_rest(load):
    good, bad = load("matrix:\n  shape:\n    - [2]\n    - [m]" + REST)
    assert good.inputs["x"].shape == [2]
    assert (bad.line, "unknown dim 'm'" in bad.message) == (4, True)


def test_a_fault_of_every_case_is_told_once(load):
    assert len(load(TEMPLATE.replace("title", "titel"))) == 1
