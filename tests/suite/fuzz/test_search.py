import sys
import types
from functools import partial
from pathlib import Path

import hypothesis
import pytest

from gradharness.backends import get_backend
from gradharness.cases.build.problem import build_problem
from gradharness.cases.loading import load_bytes, load_file
from gradharness.cases.schema.sections import Known
from gradharness.checks.runner import run
from gradharness.core.errors import HarnessError
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.plan import plan
from gradharness.suite.fuzz.search import fuzz_case
from gradharness.suite.fuzz.space import Space
from gradharness.suite.known import with_known_marked

PLANTED = {case.name: case for case in load_file(Path(__file__).with_name("planted.yaml"))}
HEAD = "title: t\ndims: {n: 3}\ninputs: {x: {shape: [n]}}\n"


def loaded(text):
    (case,) = load_bytes(text.encode(), Path("case.yaml"))
    return case


def fuzzed(case, backend="numpy", examples=None, known=()):
    case = loaded(case) if isinstance(case, str) else case
    accept = partial(with_known_marked, entries=[Known(check=list(known), reason="old")])
    return fuzz_case(case, get_backend(backend), seed=0, examples=examples, accept=accept)


@pytest.mark.parametrize("name", [name for name in PLANTED if name.endswith("_wrong")])
def test_a_planted_bug_is_found_and_shrunk_to_a_case_that_fails_by_itself(name):
    case = PLANTED[name]
    backend = get_backend(case.backends[0])
    assert run(build_problem(case, backend, seed=0)).outcome == "passed"
    result = fuzzed(case, backend.name)
    assert (result.kind, result.outcome) == ("fuzz", "failed")
    assert result.reason.endswith(f"shrunk to {case.description}")
    shrunk = loaded(result.fuzz.shrunk_case)
    assert shrunk.name != case.name
    assert run(build_problem(shrunk, backend, seed=99)).outcome == "failed"


@pytest.mark.gpu
def test_every_backend_finds_a_bug_and_spares_correct_code(backend):
    wrong = fuzz_case(PLANTED["exact_zero_wrong"], backend, seed=1, examples=12)
    right = fuzz_case(PLANTED["exact_zero_right"], backend, seed=1, examples=12)
    assert "x: {shape: [n], value: [0]}" in wrong.fuzz.shrunk_case
    assert (right.outcome, right.fuzz.draws, right.checks["gradient"]) == ("passed", 12, "passed")


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("[n]", "xp.abs(x)"),
        ("[n]", "xp.max(x)"),
        ("[n]", "xp.sqrt(xp.sum(x * x))"),
        ("[n]", "1 / x"),
        ("[n]", "x / (xp.sum(x * x) + 1e-24) ** 0.5"),
        ("[n]", "xp.exp(8 * x)"),
        ("[n, n]", "xp.linalg.inv(x)"),
        ("[n, n]", "xp.linalg.slogdet(x)[1]"),
    ],
)
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_kinks_and_poles_raise_no_alarm(name, shape, body):
    result = fuzzed(HEAD.replace("[n]", shape) + f"code: 'f = lambda x: {body}'", name, 40)
    assert (result.outcome, result.findings) == ("passed", [])


def test_code_may_refuse_a_layout():
    result = fuzzed(
        HEAD.replace("[n]", "[n, n]") + "code: {torch: 'f = lambda x: x.view(-1)'}", "torch", 16
    )
    assert result.outcome == "passed"
    assert any("f raises for some layouts" in remark.message for remark in result.remarks)


def test_an_item_that_decided_nothing_is_inconclusive():
    text = HEAD.replace("n: 3", "n: {default: 3, min: 0}") + "code: 'f = lambda x: x / 0 * 0'"
    result = fuzzed(text, examples=16)
    assert (result.outcome, result.fuzz.sizes["n"][0]) == ("inconclusive", 0)


def test_code_that_raises_at_some_size_fails():
    result = fuzzed(HEAD + "code: 'f = lambda x: x[1:] / (len(x) - 1) * (1 / (len(x) - 1))'")
    assert result.checks["error"] == "failed"
    assert result.reason.endswith("shrunk to n=1")


@pytest.mark.parametrize("known", [(), {"error"}])
@pytest.mark.parametrize("when", ["len(x) > 4", "xp.any(x == 0)"])
def test_a_fault_of_the_harness_is_neither_shrunk_nor_excused(when, known):
    text = f"""{HEAD}allow: {{host_read: any}}
code: |
  from gradharness.core.errors import HarnessError
  def f(x):
      if {when}:
          raise HarnessError("ours")
      return x * x
"""
    result = fuzzed(text, known=known)
    assert (result.outcome, result.fuzz.shrunk_case) == ("failed", None)
    assert [found.fault for found in result.findings] == ["harness"]
    assert result.fuzz.draws < 64


def test_a_renamed_private_method_of_hypothesis_fails_loudly(monkeypatch):
    monkeypatch.delattr(engine.HypothesisProvider, "_maybe_draw_constant")
    with pytest.raises(HarnessError, match="_maybe_draw_constant"):
        engine.shrink((1,), (0,), bool)


def test_a_known_failure_is_not_shrunk_and_hides_no_other():
    known = fuzzed(PLANTED["slow_path_wrong"], known={"scalar_index"}, examples=20)
    assert (known.outcome, known.fuzz.draws, known.fuzz.shrunk_case) == ("failed", 20, None)
    assert {found.check for found in known.findings} == {"scalar_index"}
    text = HEAD + "code: 'f = lambda x: x * x[0] * (1 // (len(x) - 2))'"
    other = fuzzed(text, known={"scalar_index"})
    assert other.reason.endswith("shrunk to n=2")
    assert other.checks["error"] == "failed"


def test_the_fuzz_key_narrows_and_widens():
    result = fuzzed(f"""{HEAD.replace("{shape: [n]}", "{struct: list, items: [{shape: [n]}]}")}
fuzz: {{examples: 14, dims: {{n: {{min: 4, max: 5}}}}, layouts: strided, dtypes: float64}}
code: 'f = lambda x: x[0] * 2'""")
    assert (result.outcome, result.fuzz.draws, result.fuzz.sizes) == ("passed", 14, {"n": [4, 5]})
    assert (result.fuzz.layouts, result.fuzz.dtypes) == (["strided"], ["float32", "float64"])
    text = HEAD.replace("{shape: [n]}", "{struct: list, items: [{shape: [n]}]}")
    result = fuzzed(text + "fuzz: {containers: tuple}\ncode: 'f = lambda x: (x + [])[0] * 2'")
    assert "struct: tuple" in result.fuzz.shrunk_case


def test_opt_in_checks_may_be_kept_for_an_explicit_budget():
    text = (
        HEAD
        + "checks: [batched, forward_mode]\nfuzz: {examples: 2, checks: batched}\ncode: f = abs"
    )
    assert {"batched", "forward_mode"} & fuzzed(text).checks.keys() == {"batched"}
    assert fuzzed(text, examples=2).checks["forward_mode"] == "passed"


def test_a_module_is_fuzzed_over_its_dims():
    text = """
title: t
dims: {n: 2}
inputs: {m: {module: make}}
code:
  torch: |
    import torch
    make = lambda n: torch.nn.Linear(n, 1)
    f = lambda m: m.weight * (m.weight.detach() if m.in_features > 4 else m.weight)
"""
    result = fuzzed(text, "torch")
    assert result.reason.endswith("shrunk to n=5")


def test_fuzzing_stops_in_time_and_says_so():
    result = fuzzed(HEAD + "timeout: 1e-9\ncode: f = xp.sin")
    assert result.reason == "only 1 of 64 draws fitted in the case's timeout"


def test_the_draws_depend_on_the_seed_alone(tmp_path, monkeypatch):
    dims = "dims: {n: {default: 3, max: 9999}}"
    space = Space(
        loaded(HEAD.replace("dims: {n: 3}", dims) + "code: f = abs"), ["n"], has_layouts=True
    )
    monkeypatch.chdir(tmp_path)
    first = plan(space, 0, 400, compiles=False)
    # Hypothesis would mix the literals of a newly imported module into its draws.
    source = tmp_path / "literals.py"
    source.write_text(f"sizes = {list(range(1000, 1500))}")
    monkeypatch.setitem(sys.modules, "literals", types.ModuleType("literals"))
    sys.modules["literals"].__file__ = str(source)
    before = hypothesis.settings()
    assert plan(space, 0, 400, compiles=False) == first
    assert [d.signature for d in plan(space, 1, 400, compiles=False)] != [
        d.signature for d in first
    ]
    assert repr(hypothesis.settings()) == repr(before)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("budget", [1, 2, 3, 5, 17, 100])
def test_the_budget_is_kept(budget, compiles):
    space = Space(PLANTED["square_right"], ["n", "m"], has_layouts=True)
    assert len(plan(space, 0, budget, compiles=compiles)) == budget


def test_shrinking_starts_from_the_given_point():
    assert engine.shrink((61, 61, 4), (1, 1, 0), lambda p: p[0] == p[1] > 32) == (33, 33, 0)
    assert engine.shrink((977, 13), (0, 0), lambda p: p == (977, 13)) == (977, 13)
