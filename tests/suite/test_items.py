from itertools import permutations

import numpy as np
import pytest

from gradharness.backends import get_backend
from gradharness.cases.loading import load_file
from gradharness.report.verdict import fails_run
from gradharness.suite.items import items_of, run_item
from gradharness.suite.requirements import _is_typo
from gradharness.suite.settings import Settings
from tests.project import case

INDEXES = "return x * x[0]"


@pytest.fixture
def result_of(tmp_path):
    def run(text, kind="example", **settings):
        (tmp_path / "case.yaml").write_text(text)
        (loaded,) = load_file(tmp_path / "case.yaml")
        settings = Settings(**settings)
        (item,) = (item for item in items_of(loaded, settings) if item.kind == kind)
        return run_item(item, get_backend(item.backend, settings.device), settings)

    return run


@pytest.mark.parametrize(
    ("body", "narrowed", "outcome"),
    [
        (INDEXES, "", "known"),
        (INDEXES, "backend: numpy, device: sim, versions: '>=2',", "known"),
        (INDEXES, "device: cuda,", "failed"),
        (INDEXES, "versions: '<2',", "failed"),
        ("return x * float(x[0] * 0 + 2)", "", "failed"),  # fails in another way as well
        (INDEXES, "kind: fuzz,", "failed"),
        ("return x * x", "kind: fuzz,", "passed"),
        ("return x * x", "", "fixed"),
        ("return x * x", "device: cuda,", "passed"),
    ],
)
def test_known_excuses_that_failure_and_no_other(result_of, body, narrowed, outcome):
    known = f"known: [{{{narrowed} check: scalar_index, reason: upstream}}]"
    assert result_of(case("c", body, keys=known)).outcome == outcome


def test_strict_ignores_known_and_a_check_that_cannot_run_is_not_fixed(result_of):
    text = case("c", INDEXES, keys="known: [{check: scalar_index, reason: upstream}]")
    assert result_of(text, strict=True).outcome == "failed"
    assert result_of(text, device="cpu").outcome == "passed"
    assert result_of(text, "fuzz", fuzz=3).outcome == "known"


def bug(body, caught_by="scalar_index", more=""):
    return f"bugs: {{b: {{caught_by: {caught_by}, {more} code: 'def f(x): {body}'}}}}"


@pytest.mark.parametrize(
    ("body", "keys", "outcome", "reason"),
    [
        ("return x * x", bug(INDEXES), "passed", "caught by scalar_index"),
        ("return x * x", bug(INDEXES, "[device, scalar_index]"), "passed", "caught by"),
        ("return x * x", bug("return x * x"), "failed", "not caught"),
        ("return x * x", bug(INDEXES, "device"), "failed", "not caught"),
        (INDEXES, bug(INDEXES), "failed", "without the bug"),
        ("raise KeyError", bug(INDEXES), "failed", "without the bug"),
        ("return x * x", bug("return 1 / 0", "error", "match: Zero,"), "passed", "caught by"),
        ("return x * x", bug("return typo", "error", "match: Zero,"), "failed", "not caught"),
    ],
)
def test_a_bug_must_be_caught_with_it_and_only_with_it(result_of, body, keys, outcome, reason):
    result = result_of(case("c", body, keys=keys), "bug")
    assert (result.outcome, reason in result.reason) == (outcome, True), result


def test_a_bug_that_needs_a_device_is_skipped_on_the_cpu(result_of):
    assert result_of(case("c", keys=bug(INDEXES)), "bug", device="cpu").outcome == "skipped"


def test_a_module_that_raises_as_it_loads_is_an_error_at_its_line(result_of):
    (found,) = result_of(case("c", setup="import no_such_module\n")).findings
    assert (found.check, found.line, found.text) == ("error", 7, "import no_such_module")


def test_skipping_a_check_cannot_excuse_a_run_that_raised(result_of):
    mixes = "import numpy; return x * numpy.ones(3)"
    assert result_of(case("c", mixes)).checks["device"] == "failed"
    assert result_of(case("c", mixes, keys="skip: {device: why}")).checks["error"] == "failed"


LIBRARY = """
from gradharness import custom_vjp

class Base:
    def factor(self): return 2

class Scale(Base): ...

def slope(x): return Scale().factor() * x

square = custom_vjp(lambda x: x * x)
square.backward(lambda g, x: g * slope(x))
"""


@pytest.mark.parametrize(
    "patch",
    [
        "lib.square.backward(lambda g, x: g)",
        "lib.slope = lambda x: x",
        "lib.Scale.factor = lambda self: 3",
        "lib.Base.factor = lambda self: 3",
    ],
)
def test_a_bug_put_into_a_library_does_not_stay_there(result_of, tmp_path, patch):
    (tmp_path / "patched_library.py").write_text(LIBRARY)
    bugs = f"bugs: {{b: {{caught_by: gradient, code: '{patch}'}}}}"
    text = case("c", "return lib.square(x)", setup="import patched_library as lib\n", keys=bugs)
    assert result_of(text, "bug").outcome == "passed"
    assert result_of(text).outcome == "passed"


def test_numpys_error_state_is_put_back(result_of):
    before = np.geterr()
    result_of(case("c", setup="import numpy; numpy.seterr(all='raise')\n"))
    assert np.geterr() == before


@pytest.mark.parametrize("name", ["cuda", "CUDA", "gpu"])
def test_a_gpu_is_not_taken_for_a_package(result_of, name):
    assert result_of(case("c", keys=f"requires: {name}")).reason == "needs a real GPU"


@pytest.mark.parametrize("kind", ["example", "fuzz"])
@pytest.mark.parametrize(
    ("setup", "body", "outcome"),
    [
        ("", "raise NotImplementedError('no derivative')", "known"),
        ("import no_such_module\n", "return x", "failed"),
        ("xp.no_such_function\n", "return x", "failed"),
        ("", "import no_such_module", "failed"),
    ],
)
def test_a_known_error_is_one_of_the_function_itself(result_of, setup, body, outcome, kind):
    text = case("c", body, setup=setup, keys="known: [{check: error, reason: upstream}]")
    assert result_of(text, kind, fuzz=2).outcome == outcome


def test_a_known_error_does_not_excuse_a_disarmed_guard(result_of, monkeypatch):
    monkeypatch.setattr("gradharness.hooking.recorder.listeners", list)
    result = result_of(case("c", keys="known: [{check: error, reason: upstream}]"))
    assert (result.outcome, "did not fire" in result.findings[0].message) == ("failed", True)


NAN = "return x * float('nan')"


@pytest.mark.parametrize(
    ("body", "checks", "outcome"),
    [
        (NAN, "[gradient, finite, value]", "known"),
        (NAN, "scalar_index", "inconclusive"),
        ("return xp.sqrt(x * 0)", "finite", "known"),
        (f"{NAN} * x[0]", "scalar_index", "failed"),
    ],
)
def test_known_excuses_an_inconclusive_check_only_by_name(result_of, body, checks, outcome):
    result = result_of(case("c", body, keys=f"known: [{{check: {checks}, reason: why}}]"))
    assert result.checks["gradient"] == "inconclusive"
    assert (result.outcome, fails_run(result)) == (outcome, outcome != "known")


def rule(value, factor):
    setup = f"""\
        from gradharness import custom_vjp
        g = custom_vjp(lambda x: {value})
        g.backward(lambda cotangent, x: {factor} * x * cotangent)
        """
    return case("c", "return g(x)", setup=setup)


@pytest.mark.parametrize("value", ["x * x", "xp.sum(x * x)"])
def test_an_empty_example_passes_only_if_its_gradient_is_right_at_another_size(result_of, value):
    for factor, outcome in ((2, "passed"), (99, "failed")):
        result = result_of(rule(value, factor).replace("{n: 3}", "{n: 0}"), strict=True)
        assert (result.outcome, "also run with n=2" in result.reason) == (outcome, True)
    assert result_of(rule(value, 99).replace("[n]", "[0]")).outcome == "inconclusive"


def test_a_case_that_shrank_to_size_0_passes_once_it_is_fixed(result_of):
    text = case("c", "assert x.shape[0]; return x * x").replace("3}", "{default: 3, min: 0}}")
    shrunk = result_of(text, "fuzz").fuzz.shrunk_case
    assert result_of(shrunk).outcome == "failed"
    fixed = result_of(shrunk.replace("assert x.shape[0]; ", ""))
    assert (fixed.outcome, fixed.checks["gradient"]) == ("passed", "passed")


@pytest.mark.parametrize(
    ("text", "if_strict"),
    [
        (
            case(
                "c",
                "import torch; return torch.quantize_per_tensor(x, 1, 0, torch.qint8).dequantize()",
                backends="torch",
            ),
            "failed",
        ),
        (case("c", backends="torch", keys="requires: cuda"), "skipped"),
        (case("c").replace("[n]", "[n], dtype: bfloat16"), "skipped"),
    ],
    ids=["limit of sim", "requires", "limit of numpy"],
)
def test_strict_fails_what_a_limit_of_sim_skipped(result_of, text, if_strict):
    assert result_of(text, device="sim").outcome == "skipped"
    assert result_of(text, device="sim", strict=True).outcome == if_strict


@pytest.mark.parametrize(
    ("names", "meant"),
    [
        *((typo, "numpy") for typo in ("nunpy", "NumPy", "nupmy", "numy", "numppy")),
        ("jxa", "jax"),
        ("jaxx", "jax"),
        ("pytorch", "torch"),
        ("cuad", "cuda"),
        ("numpy.linagl", "numpy.linalg"),
        ("nunpy.linalg", "numpy"),
        ("cuda, no_such_package, nunpy", "numpy"),
    ],
)
def test_a_misspelt_requirement_fails_at_its_line(result_of, names, meant):
    (found,) = result_of(case("c", keys=f"requires: [{names}]")).findings
    assert (found.line, found.message.endswith(f"did you mean {meant}?")) == (9, True)


def test_a_real_package_is_no_typo_of_another():
    names = "numpy cupy numba sympy scipy jumpy numpyro jax flax rax optax torch torchx cupyx timm"
    names = [*names.split(), "flash_attn_2", "flash_attn_3", "triton", "chex", "einx", "einops"]
    confused = [(word, name) for word, name in permutations(names, 2) if _is_typo(word, name)]
    assert confused == []


def test_a_bug_that_needs_an_edge_size_is_caught_on_a_draw(result_of):
    text = (
        case("c")
        + """
bugs:
  single:
    caught_by: error
    match: one element
    code: |
      def f(x):
          assert x.shape[0] > 1, "one element"
          return x * x
"""
    )
    assert result_of(text, "bug").outcome == "passed"
