import gc
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from gradharness.backends import get_backend
from gradharness.cases.build.loaded_code import case_settings
from gradharness.cases.build.problem import build_problem
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_file
from gradharness.checks.runner import run
from gradharness.core.source_lines import raising_site
from gradharness.run.observe import RunFailed, evaluate

HEAD = "title: t\ndims: {n: 3}\ninputs: {x: {shape: [n]}}\n"


@pytest.fixture
def posed(case):
    def on_numpy(text, name="case.yaml", **options):
        return build_problem(case(text, name), get_backend("numpy"), seed=0, **options)

    return on_numpy


def values(problem, side="subject"):
    return [out.value.tolist() for out in evaluate(getattr(problem, side), problem.leaves, 0)]


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("code: |\n\n  a = 1\n\n  1 / 0", 8),
        ("code: &a |+  # comment\n  a = 1\n  1 / 0", 6),
        ("code:\n  default:\n    |\n    a = 1\n    1 / 0", 8),
        ("code: >\n  a = (1 +\n  2)\n\n  if a:\n    1 / 0", 9),
        ('code: "a = 1\\n\\\n  name = 2\\n\\\n  1 / 0"', 6),
        ("code: 'a = ''x''\n\n  1 / 0'", 6),
        ('code: "a = 1\\nb = 2\\n1 / 0"', 4),
        ("code:\n  1 / 0", 5),
        ("description: &shared |\n  a = 1\n  1 / 0\ncode: *shared", 6),
        ("code: f = abs\nbugs:\n  b:\n    caught_by: value\n    code: |\n      1 / 0", 9),
    ],
)
def test_code_has_the_lines_of_the_file(posed, tmp_path, code, line):
    with pytest.raises(RunFailed, match="ZeroDivisionError") as failure:
        posed(f"# first\n---\n{HEAD}{code}", bug="b" if "bugs" in code else None)
    assert raising_site(failure.value.error) == (str(tmp_path / "case.yaml"), line + 2)


def test_python_can_find_and_read_the_module(posed):
    code = """code: |
      from __future__ import annotations
      import dataclasses, inspect, pickle

      @dataclasses.dataclass
      class Größe:
          scale: int

      def f(x):
          return x * pickle.loads(pickle.dumps(Größe(0))).scale

      assert inspect.getsource(f).startswith("def f(x):\\n    return x * pickle")
      assert "class Größe:\\n    scale: int" in inspect.getsource(Größe)
    """
    before = set(sys.modules)
    problem = posed((HEAD + code).encode("utf-16"))
    assert values(problem) == [[0, 0, 0]]
    (module,) = (name for name in set(sys.modules) - before if "_case_" in name)
    del problem
    gc.collect()
    posed(HEAD + "code: f = abs")
    assert module not in sys.modules


@pytest.mark.parametrize("module", ["mylib", "mypackage.mylib"])
def test_each_case_imports_from_its_own_folder(posed, tmp_path, module):
    for folder, scale in (("a", 0), ("b", 1), ("a", 0)):
        file = tmp_path / folder / f"{module.replace('.', '/')}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"def loss(x): return 0 * x + {scale}")
        problem = posed(f"{HEAD}code: from {module} import loss as f", f"{folder}/case.yaml")
        assert values(problem) == [[scale] * 3]


@pytest.mark.gpu
def test_every_kind_of_input_reaches_f(case, backend):
    text = """
    title: t
    dims: {n: 2}
    inputs:
      s:
        struct: Pair
        fields:
          left: {struct: namedtuple, fields: {a: {value: 1}, sizes: {const: [5]}}}
          right:
            struct: dataclass
            fields:
              b: {struct: list, items: [{value: 10}, {size: 100*n}]}
              c: {struct: dict, fields: {d e: {value: 1000, grad: false}}}
      m: {module: make}
    code: |
      class Pair:
          def __init__(self, left, right):
              self.left, self.right = left, right

      def make(n):
          return {"w": xp.ones(n, dtype=xp.float32)}

      def f(m, s):
          total = s.left.a + s.right.b[0] + s.right.b[1] + s.right.c["d e"]
          return m["w"] * total + s.left.sizes.pop()
    """
    problem = build_problem(case(text), backend, seed=0)
    assert {leaf.path: leaf.grad for leaf in problem.leaves} == {
        "s.left.a": True,
        "s.right.b[0]": True,
        "s.right.c.d e": False,
        "m.w": True,
    }
    assert values(problem) == values(problem) == values(problem, "reference") == [[1216, 1216]]
    assert values(problem.resized("n", 3)) == [[1316] * 3]
    assert run(problem).outcome == "passed"


@pytest.mark.parametrize(
    "code",
    [
        "f = xp.subtract",
        "f = lambda b, a: a - b",
        "f = lambda b, a, /: a - b",
        "f = lambda *args, **kwargs: args[0] - args[1]",
        "f = lambda b, **kwargs: kwargs['a'] - b",
    ],
)
def test_inputs_go_by_name_or_else_in_order(posed, code):
    assert values(
        posed(f'title: t\ninputs: {{a: {{value: 3}}, b: {{value: 1}}}}\ncode: "{code}"')
    ) == [2]


def test_a_torch_module_is_seeded_and_its_own_reference(case):
    text = """
    title: t
    dims: {n: 2, unused: 4}
    inputs: {a: {module: make}, b: {module: make}}
    code:
      torch: |
        import torch
        make = lambda n: torch.nn.Linear(n, n, bias=False)
        f = lambda a, b: a(b.weight)
    """
    one, again, other = (build_problem(case(text), get_backend("torch"), seed=s) for s in (0, 0, 1))
    assert values(one) == values(again) != values(other)
    assert (one.leaves[0].value != one.leaves[1].value).all()
    assert one.reference is one.subject
    assert list(one.dims) == ["n"]


def test_a_setting_made_by_the_module_lasts_for_the_item(case):
    import torch

    loaded, backend = (
        case(f"""{HEAD}code:
      torch: |
        import torch
        torch.use_deterministic_algorithms(True)
        f = lambda x: 0 * x + torch.are_deterministic_algorithms_enabled()
    """),
        get_backend("torch"),
    )
    with case_settings(loaded, backend, 0):
        assert values(build_problem(loaded, backend, seed=0)) == [[1] * 3]
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_reference_runs_on_numpy_with_the_same_numbers(case):
    loaded = case(f"""{HEAD}code: |
      f = lambda x: 0 * x + 1
      reference = lambda x: 0 * x + 2\nbugs:
      both: {{caught_by: value, code: "reference = lambda x: 0 * x + 3"}}
      one: {{caught_by: value, backends: torch, code: "reference = None"}}
    """)
    torch, numpy = get_backend("torch", "cpu"), get_backend("numpy")
    problem = build_problem(loaded, torch, seed=5)
    assert problem.reference.backend is get_backend("numpy", "cpu")
    assert (values(problem), values(problem, "reference")) == ([[1] * 3], [[2] * 3])
    assert (problem.leaves[0].value == build_problem(loaded, numpy, seed=5).leaves[0].value).all()
    assert values(build_problem(loaded, torch, seed=0, bug="both"), "reference") == [[3] * 3]
    assert values(build_problem(loaded, torch, seed=0, bug="one"), "reference") == [[2] * 3]


def test_overrides_and_expectations_become_the_policy():
    (loaded,) = load_file(Path(__file__).with_name("everything.yaml"))
    numpy, torch = (
        build_problem(loaded, get_backend(name), seed=0).policy for name in loaded.backends
    )
    assert (numpy.allow["host_read"], numpy.checks, numpy.seed) == (math.inf, {"forward_mode"}, 7)
    assert (torch.allow, torch.checks) == ({"scalar_index": 2, "host_read": 2}, {"batched"})
    assert (torch.tolerance.rtol, torch.tolerance.atol) == (1e-4, 1)
    assert list(torch.expect.grad) == ["model.parts[2]"]
    assert torch.expect.value["output"].tolist() == [1, -3 + 4j, np.inf]


def test_an_expected_value_follows_the_containers_of_the_output(posed):
    code = "code: \"f = lambda x: (x, {'sum': xp.sum(x)})\"\n"
    expect = posed(HEAD + code + "expect: {value: [[1, 2, 3], {sum: 6}]}").policy.expect
    assert {path: value.tolist() for path, value in expect.value.items()} == {
        "output[0]": [1, 2, 3],
        "output[1].sum": 6,
    }


def test_dims_have_room_to_show_scaling(posed):
    problem = posed("""
    title: t
    dims: {a: 3, b: {default: 3, max: 5}, steps: {default: 2, loop: true}, c: 2, unused: 1}
    inputs:
      x: {shape: [a - 2, b, steps]}
      y: {shape: [6 - c]}
    code: |
      calls = []
      def f(x, y):
          calls.append(1)
          return 0 * y + len(calls)
    """)
    assert problem.dims == {"a": range(2, 33), "b": range(1, 6), "c": range(1, 7)}
    assert (values(problem), values(problem.resized("c", 5))) == ([[1] * 4], [[2]])


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (HEAD + "code: g = abs", 4, "code: expected it to define the function f"),
        (HEAD + "code: 'f = lambda xs: xs'", 3, "(did you mean 'xs'?)"),
        (HEAD + "code: 'f = lambda x, y: x'", 3, "f takes y, which is not among them"),
        (HEAD + "code: f = xp.sum\nexpect: {value: [1]}", 5, "expected shape [], got [1]"),
        ("title: t\ninputs: {m: {module: mak}}\ncode: f = make = abs", 2, "did you mean 'make'"),
        ("title: t\ninputs: {m: {module: f}}\ncode: 'f = lambda n: 1'", 2, "unknown dim 'n'"),
        ("title: t\ninputs: {m: {module: f}}\ncode: f = dict", 2, "nothing to differentiate"),
        (
            "title: t\ncode: f = abs\ninputs: {x: {value: [[1, 2], [2, 1]], domain: spd}}",
            3,
            "inputs.x.value: is not spd",
        ),
    ],
)
def test_faults_that_show_only_when_the_code_runs(posed, text, line, message):
    with pytest.raises(CaseError) as error:
        posed(text)
    assert error.value.line == line
    assert message in error.value.message
