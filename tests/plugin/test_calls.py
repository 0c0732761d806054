"""`check`, `guard` and the drop-ins in a project's own tests."""

from tests.project import case

CALLS = '''
import numpy as np, pytest
from gradharness import CheckFailed, accelerator, check, custom_vjp, guard, namespace

@custom_vjp
def square(x): return x * x
@square.backward
def _(g, x): return 3 * x * g

check(lambda x: x * x, np.ones(2))

def test_wrong():
    """A wrong rule."""
    check(lambda x: 2 * x, np.ones(3))
    check(square, np.ones(3))

def test_expected():
    with pytest.raises(CheckFailed):
        check(square, np.ones(3))

def test_guarded():
    x = namespace("numpy").ones(3, device=accelerator("numpy"))
    for _ in range(50):
        with guard("numpy"):
            x + x

def test_idle():
    with pytest.warns(UserWarning), guard("numpy"):
        pass

def test_plain():
    assert False
'''


def test_every_call_is_reported_under_its_test(project):
    project.write("test_calls.py", CALLS)
    done = project.pytest("--grad-report=reports", "-n2")
    results = {result["id"]: result for result in done.run["results"]}
    assert {name: (r["kind"], r["outcome"]) for name, r in results.items()} == {
        "test_calls.py": ("check", "passed"),
        "test_calls.py::test_wrong": ("check", "passed"),
        "test_calls.py::test_wrong #2": ("check", "failed"),
        "test_calls.py::test_expected": ("check", "known"),
        "test_calls.py::test_guarded": ("guard", "passed"),
        "test_calls.py::test_idle": ("guard", "inconclusive"),
    }
    wrong = results["test_calls.py::test_wrong #2"]
    assert (wrong["findings"][0]["file"], wrong["leaves"][0]["path"]) == ("test_calls.py", "x")
    assert wrong["rerun"] == "pytest test_calls.py::test_wrong"
    assert results["test_calls.py::test_guarded"]["reason"] == "one of 50 calls alike"
    info = done.run["cases"]["test_calls.py::test_wrong"]
    assert (info["title"], info["text"].splitlines()[0]) == ("A wrong rule.", "def test_wrong():")
    assert done.run["problems"] == ["test_calls.py::test_plain failed"]
    assert done.code == project.gradharness("report", "reports").code == 1


def test_the_report_is_never_greener_than_the_run(project):
    project.add(case("sine", keys="fuzz: false"))
    project.write("test_calls.py", CALLS)
    project.write(
        "conftest.py",
        "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_runtestloop(session):\n"
        "    yield\n    session.testsfailed += 1\n    return True",
    )
    for selection in (["-k", "sine or wrong"], ["test_calls.py::test_wrong"], ["-k", "sine"]):
        done = project.pytest(*selection)
        assert done.code == 1
        assert "gradharness: Failed" in (done.report / "summary.md").read_text()


def test_a_report_that_was_asked_for_and_holds_nothing_fails(project):
    project.write("test_own.py", "def test_own(): pass")
    done = project.pytest("--grad-report=reports")
    assert (done.code, "Nothing was verified" in done.output) == (1, True)


def test_adopting_needs_no_edit_however_the_checker_was_imported(project):
    project.write("conftest.py", "from torch.autograd import gradcheck as early")
    project.write(
        "test_old.py",
        """
import sys, torch
from conftest import early
x = torch.ones(3, dtype=torch.float64, requires_grad=True)

def test_by_name(): assert early(lambda x: x * x if x.sum() else x, x)
def test_second(): assert torch.autograd.gradgradcheck(torch.sin, x)
def test_late_import():
    assert "jax" not in sys.modules
    from jax.test_util import check_grads
    check_grads(lambda x: x * x, (2.0,), order=1)
""",
    )
    done = project.pytest("--grad-adopt")
    assert done.outcomes == {
        "test_by_name": "failed",
        "test_late_import": "passed",
        "test_second": "passed",
    }
    assert done.results["test_by_name"]["rerun"] == "pytest test_old.py::test_by_name --grad-adopt"
