import pytest

from gradharness.backends import get_backend
from gradharness.cases.build.problem import build_problem
from gradharness.cases.discovery import bundled_cases
from gradharness.cases.loading import load_bytes, load_file
from gradharness.checks.runner import run
from gradharness.core.errors import HarnessError
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.programs import programs
from gradharness.suite.fuzz.search import fuzz_case
from tests.project import case


def leaves(spec):
    if "struct" in spec:
        return [*spec.get("items", []), *spec.get("fields", {}).values()]
    return [spec]


def test_programs_use_every_step_and_every_kind_of_leaf():
    drawn = engine.examples(programs(), 150, seed=0)
    code = "\n".join(program["code"] for program in drawn)
    for step in ("concat", "stack", "reshape", "permute_dims", " @ ", "xp.sum", "Pair(", "to_host"):
        assert step in code
    specs = [leaf for p in drawn for spec in p["inputs"].values() for leaf in leaves(spec)]
    assert any(spec["shape"] == [] for spec in specs)
    assert any(0 in spec["shape"] for spec in specs)
    assert {spec.get("device") for spec in specs} == {"host", None}
    assert engine.examples(programs(), 150, seed=0) == drawn


@pytest.fixture
def gradient_stays_on_host(monkeypatch):
    """The reported bug, planted in a backend: the copy to the host has no gradient of its own."""
    backend = get_backend("numpy", "sim")
    move = backend.move

    def forgetful(array, place):
        if place == "device":
            return move(array, place)
        return backend.custom_vjp(lambda a: [move(a[0], place)], lambda g, _: g, [array])[0]

    monkeypatch.setattr(backend, "move", forgetful)
    return backend


def test_a_backends_bug_is_found_and_shrunk_to_a_case(gradient_stays_on_host, tmp_path):
    backend = gradient_stays_on_host
    (template,) = load_file(bundled_cases() / "programs.yaml")
    result = fuzz_case(template, backend, seed=0, examples=None)
    assert result.checks["device"] == "failed"

    (shrunk,) = load_bytes(result.fuzz.shrunk_case.encode(), tmp_path / "shrunk.yaml")
    assert result.fuzz.shrunk_case.split("def f(x0):")[1].split()[:3] == ["v0", "=", "to_host(x0)"]
    assert run(build_problem(shrunk, backend, seed=0)).checks["device"] == "failed"


def test_a_fault_of_the_harness_is_not_shrunk(monkeypatch):
    def broken(array, place):
        raise HarnessError("ours")

    backend = get_backend("numpy", "sim")
    monkeypatch.setattr(backend, "move", broken)
    (template,) = load_file(bundled_cases() / "programs.yaml")
    result = fuzz_case(template, backend, seed=0, examples=None)
    assert (result.outcome, result.fuzz.shrunk_case) == ("failed", None)
    assert [found.fault for found in result.findings] == ["harness"]


def test_the_fuzz_command_outlives_a_crash_and_replaces_no_file(project):
    project.add(
        case("fine"),
        case("big", "return x * 2 if x.shape[0] < 5 else x * x[0]"),
        case("aborts", "import os; os.abort()"),
    )
    project.write("reports/big-numpy-shrunk.yaml", "mine")
    finished = project.gradharness("fuzz", "cases", "--minutes=0.001", "-n3")
    assert finished.code == 1
    assert finished.outcomes == {
        "fine[numpy-fuzz]": "passed",
        "big[numpy-fuzz]": "failed",
        "aborts[numpy-fuzz]": "failed",
    }, finished.output
    shrunk = finished.results["big[numpy-fuzz]"]["fuzz"]
    assert (project.root / shrunk["shrunk_file"]).read_text() == shrunk["shrunk_case"]
    assert (project.root / "reports/big-numpy-shrunk.yaml").read_text() == "mine"
    assert "findings: 2" in finished.output
