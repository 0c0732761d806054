import pytest

from gradharness.cases.build.problem import build_problem
from gradharness.cases.loading import load_file
from gradharness.checks.runner import run

pytestmark = pytest.mark.gpu

ROWS = "xp.stack([x[i] * 2 for i in range(x.shape[0])])"
HALVING = (
    "f(x[: x.shape[0] // 2] * x[x.shape[0] // 2 : x.shape[0] // 2 * 2]) if x.shape[0] > 1 else x"
)


def scaling_of(tmp_path, backend, body, dim="4"):
    (tmp_path / "c.yaml").write_text(
        f"title: t\ndims: {{n: {dim}}}\ninputs: {{x: {{shape: [n, 2]}}}}\n"
        f"code: |\n  def f(x):\n      x = x + 1\n      return {body}\n"
    )
    (case,) = load_file(tmp_path / "c.yaml")
    return run(build_problem(case, backend, seed=0), only=["scaling"])


def test_a_loop_over_rows_is_found_at_its_line_with_the_counts(tmp_path, backend):
    (finding,) = scaling_of(tmp_path, backend, ROWS).findings
    assert (finding.check, finding.phase, finding.line) == ("scaling", "forward", 7)
    assert finding.growth.sizes == [8, 16, 32]
    assert finding.growth.operations[-1] > 3 * finding.growth.operations[0]


@pytest.mark.parametrize(
    ("body", "dim", "status"),
    [
        ("x * 2", "4", "passed"),
        ("xp.prod(x, axis=0)", "4", "passed"),
        ("xp.cumulative_prod(x, axis=0)", "4", "passed"),
        (HALVING, "4", "passed"),
        (f"{ROWS} if x.shape[0] > 34 else x", "{default: 4, max: 140}", "failed"),
        (HALVING, "100", "passed"),
        (ROWS, "{default: 4, loop: true}", "not_applicable"),
        (ROWS, "{default: 4, min: 3, max: 7}", "failed"),
        (ROWS, "{default: 4, min: 4, max: 5}", "not_applicable"),
        ("xp.concat([x[i : i + 4] * 2 for i in range(0, x.shape[0], 4)])", "4", "failed"),
    ],
)
def test_only_linear_growth_fails(tmp_path, backend, body, dim, status):
    assert scaling_of(tmp_path, backend, body, dim).checks["scaling"] == status


def test_a_loop_in_a_rule_is_put_down_to_the_backward_pass(tmp_path, backend):
    lines = [
        "x",
        "from gradharness import custom_vjp",
        "f = custom_vjp(f)",
        f"f.backward(lambda x, _: {ROWS})",
    ]
    (finding,) = scaling_of(tmp_path, backend, "\n  ".join(lines)).findings
    assert (finding.phase, finding.line) == ("backward", 10)
