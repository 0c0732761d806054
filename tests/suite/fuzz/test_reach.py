"""What the default draws reach: ranks, sizes past a block, large values and constants."""

from pathlib import Path

import numpy as np
import pytest

from gradharness.backends import get_backend
from gradharness.cases.build.problem import ProblemBuilder, build_problem
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.checks.runner import run
from gradharness.suite.fuzz.run_draw import _is_singular, run_draw
from gradharness.suite.fuzz.search import fuzz_case

HEAD = "title: t\ndims: {n: 4}\ninputs: {x: {shape: [n]}}\n"
ROWS = HEAD + "ranks: 2\nplacements: {x: shard(0), output: shard(0)}\n"


def loaded(text):
    (case,) = load_bytes(text.encode(), Path("case.yaml"))
    return case


def fuzzed(text, backend="numpy", examples=None, seed=0):
    return fuzz_case(loaded(text), get_backend(backend, "sim"), seed=seed, examples=examples)


def with_rule(forward, backward, head=HEAD, arguments="x"):
    return f"""{head}code: |
  from gradharness import custom_vjp
  f = custom_vjp(lambda {arguments}: {forward})
  f.backward(lambda g, {arguments}: {backward})
"""


@pytest.mark.parametrize("block", [32, 64])
def test_a_dim_with_no_max_reaches_past_a_block(block):
    text = with_rule("x * x", f"xp.where(xp.arange(len(x)) < {block}, 2 * x * g, 0 * g)")
    assert fuzzed(text).reason.endswith(f"shrunk to n={block + 1}")
    assert fuzzed(text.replace("n: 4", "n: {default: 4, max: 32}")).outcome == "passed"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_rule_that_overflows_is_found(backend, seed):
    text = with_rule("xp.logaddexp(x, 0 * x)", "g * xp.exp(x) / (1 + xp.exp(x))")
    result = fuzzed(text, backend, seed=seed)
    assert (result.checks["finite"], result.fuzz.draws < 10) == ("failed", True)


@pytest.mark.parametrize(
    "body",
    ["1 / (1 + xp.exp(-x))", "xp.exp(x) / xp.sum(xp.exp(x))", "xp.log(1 - xp.tanh(x) ** 2 + 1e-6)"],
)
@pytest.mark.parametrize("backend", ["numpy", "torch", "jax"])
def test_a_function_that_itself_overflows_or_saturates_raises_no_alarm(backend, body):
    rest = f"backends: {backend}\nfuzz: {{dims: {{n: 4}}}}\ncode: 'f = lambda x: {body}'"
    result = fuzzed(HEAD + rest, backend, 32)
    assert (result.outcome, result.fuzz.undecided > 0) == ("passed", True)


@pytest.mark.parametrize(("centre", "outcome"), [(-45, "inconclusive"), (-9, "failed")])
def test_a_second_derivative_is_excused_only_where_float64_is_flat(centre, outcome):
    case = loaded(f"""title: t
inputs: {{z: {{value: ["{centre}+40j"], dtype: complex128}}}}
checks: [second_order]
code: |
  from gradharness import custom_vjp
  slope = custom_vjp(lambda z: 1 - z.tanh() ** 2)
  slope.backward(lambda g, z: 0 * g)
  f = custom_vjp(lambda z: z.tanh())
  f.backward(lambda g, z: g * slope(z).conj())
""")
    builder = ProblemBuilder(case, get_backend("torch", "sim"), seed=0)
    assert run_draw(builder, case).outcome == outcome


def test_a_constant_is_drawn_from_its_choices():
    head = HEAD.replace("[n]}", "[n, n]}, axis: {const: 0, choices: [0, 1]}")
    rule = "(xp.broadcast_to(g[None, :], x.shape), None)"
    result = fuzzed(with_rule("xp.sum(x, axis=axis)", rule, head, "x, axis"))
    assert result.reason.endswith("shrunk to n=2, axis=1")
    shrunk = build_problem(loaded(result.fuzz.shrunk_case), get_backend("numpy"), seed=0)
    assert run(shrunk).outcome == "failed"


def on_torch(body, head=ROWS):
    lines = "\n".join(f"    {line}" for line in body)
    return f"{head}code:\n  torch: |\n    import torch.distributed as dist\n{lines}"


def test_the_number_of_ranks_is_drawn():
    body = [
        "def f(x):",
        "    if x.requires_grad:",
        "        x.register_hook(lambda g: g * (1 if dist.get_rank() < 2 else 2))",
        "    return x * x",
    ]
    result = fuzzed(on_torch(body), "torch")
    assert result.reason.endswith("shrunk to n=3, ranks=3")
    shrunk = loaded(result.fuzz.shrunk_case)
    assert run(build_problem(shrunk, get_backend("torch", "sim"), seed=0)).outcome == "failed"


def test_a_rank_with_an_empty_shard_must_still_take_part():
    body = ["def f(x):", "    if len(x):", "        dist.barrier()", "    return x * x"]
    result = fuzzed(on_torch(body), "torch")
    assert result.reason.endswith("shrunk to n=1, ranks=2")
    assert "would hang" in result.findings[0].message


@pytest.mark.parametrize(
    ("refusal", "note"),
    [
        ("dist.all_gather([x.detach().clone() for _ in range(count)], x.contiguous())", "unequal"),
        ("assert count == 2", "numbers of ranks"),
    ],
)
def test_f_may_refuse_unequal_shards_or_other_ranks(refusal, note):
    body = ["def f(x):", "    count = dist.get_world_size()", f"    {refusal}", "    return x * x"]
    result = fuzzed(on_torch(body, ROWS + "fuzz: {layouts: contiguous}\n"), "torch", 16)
    assert result.outcome == "passed"
    assert any(note in remark.message for remark in result.remarks)


def test_jax_gets_only_equal_shards():
    result = fuzzed(ROWS + "code: {jax: 'f = lambda x: xp.sin(x)'}", "jax", 32)
    assert (result.outcome, result.fuzz.undecided) == ("passed", 0)
    assert result.fuzz.sizes["ranks"] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("ranks: 0", "expected a number of ranks"),
        ("ranks: 65", "from 1 to 64 ranks"),
        ("ranks: {n: 2}", "n is a dim already"),
        ("ranks: m", "dim 'm'"),
        ("placements: {x: shard(0)}", "needs `ranks` too"),
        ("ranks: 2\nplacements: {x: shard(1)}", "x has 1 axis"),
        ("ranks: 2\nplacements: {y: shard(0)}", "the arrays are x, output"),
        ("ranks: 2\nplacements: {x: split}", "expected replicate, shard(axis)"),
    ],
)
def test_a_mistake_in_the_mesh_is_reported_on_loading(keys, words):
    error = loaded(f"{HEAD}{keys}\ncode: f = abs")
    assert isinstance(error, CaseError)
    assert words in error.message


def test_a_second_derivative_at_large_values_is_tried_again_in_float64():
    text = with_rule("x**3", "3 * x * x.detach() * g", HEAD + "checks: [second_order]\n")
    result = fuzzed(text + "fuzz: {values: [large]}\n", "torch", examples=4)
    assert {(found.check, found.fault) for found in result.findings} == {("second_order", "code")}


@pytest.mark.parametrize(
    ("backend", "inputs", "body"),
    [
        ("torch", "x: {value: [-0.9, 1.1, 0.2]}, y: {value: [-3.842149e-05]}", "x % y"),
        ("jax", "x: {value: [0.005116531, 0.00013455676]}, y: {value: [1]}", "y * x / abs(x)"),
        (
            "torch",
            "x: {value: [[0, 0, 0], [0, 0.1, 0]]}, y: {value: 1}",
            "y * xp.linalg.matrix_norm(x, ord=-2)",
        ),
        (
            "torch",
            "x: {value: [[[0, 0, 0], [0, 0.1, 0]], [[0, 0, 0], [0, 0.6, 0]]]}, y: {value: 1}",
            "y * xp.linalg.svdvals(x)",
        ),
    ],
)
def test_a_draw_whose_second_derivative_cannot_be_told_has_no_finding(backend, inputs, body):
    case = loaded(
        f"title: t\ninputs: {{{inputs}}}\nchecks: [forward_mode, second_order]\n"
        f"code: |\n  f = lambda x, y: {body}"
    )
    builder = ProblemBuilder(case, get_backend(backend, "sim"), seed=0)
    result = run_draw(builder, case)
    assert (result.outcome, result.findings) == ("inconclusive", [])


@pytest.mark.parametrize(
    ("body", "singular"),
    [("x + (x < 1)", True), ("x + (x > 1)", True), ("xp.sqrt(1 - x)", False), ("x * x", False)],
)
def test_a_draw_is_singular_if_f_jumps_on_either_side(body, singular):
    case = loaded(f"title: t\ninputs: {{x: {{value: [1]}}}}\ncode: 'f = lambda x: {body}'")
    builder = ProblemBuilder(case, get_backend("numpy", "sim"), seed=0)
    assert _is_singular(builder.problem(case, scalable=False), builder, case) == singular


def test_std_of_equal_values_is_not_blamed_for_how_the_draw_was_compiled():
    x = np.random.default_rng(0).choice([1.4457, 0.2693, 0.1134, 0.7711], (2, 3, 56))
    case = loaded(
        f"title: t\ninputs: {{x: {{value: {x.tolist()}}}}}\n"
        "code: 'f = lambda x: [xp.std(x, axis=a) for a in (None, 1, (0, 2))]'"
    )
    builder = ProblemBuilder(case, get_backend("jax", "sim"), seed=0)
    assert run_draw(builder, case, ["gradient"], confirmed=True).outcome == "inconclusive"


def test_an_excuse_for_the_numbers_leaves_what_the_guards_saw():
    body = "xp.exp(x) / xp.exp(x) * (1 + 0 * float(x.detach()[0]))"
    case = loaded(f"title: t\ninputs: {{x: {{value: [100, 1]}}}}\ncode: 'f = lambda x: {body}'")
    result = run_draw(ProblemBuilder(case, get_backend("torch", "sim"), seed=0), case)
    assert {found.check for found in result.findings} == {"scalar_index", "host_read"}
    assert (result.outcome, result.checks["value"]) == ("failed", "inconclusive")
