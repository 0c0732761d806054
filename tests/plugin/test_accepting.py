from tests.project import case

FILE = "gradharness-accepted.yaml"
LIBRARY = """
from gradharness import custom_vjp

def reads(x, times=1):
    for _ in range(times):
        float(x.sum())
    return x * x

def clean(x):
    return x * x

@custom_vjp
def square(x): return x * x
@square.backward
def _(g, x): return 2 * x * g
"""
TESTS = """
import numpy as np, pytest
from gradharness import CheckFailed, accelerator, check, guard, namespace
import lib

def test_once(): assert check(lib.reads, np.ones(3)).outcome == "passed"
def test_often(): check(lib.reads, np.ones(3), 5)
def test_clean(): check(lib.clean, np.ones(3))
def test_rule(): check(lib.square, np.ones(3))
def test_guard():
    with guard("numpy"):
        lib.reads(namespace("numpy").ones(3, device=accelerator("numpy")))
"""


def red(done):
    lines = [line for line in done.output.splitlines() if line.startswith("FAILED")]
    return {line.partition("::")[2].split()[0] for line in lines}


def test_the_ratchet_from_adoption_to_the_last_fix(project):
    project.add(case("old", "return lib.reads(x)", setup="import lib\n", keys="fuzz: 4"))
    project.write("pytest.ini", "[pytest]\ngrad_cases = cases\npythonpath = .\n")
    project.write("lib.py", LIBRARY)
    project.write("test_lib.py", TESTS)
    file = project.root / FILE
    assert project.pytest("--grad-accept", "-n2").code == 0
    assert file.read_text().partition("format: 1\n")[2] == (
        "accepted:\n  - check: host_read\n    file: lib.py\n    function: reads\n"
        "    code: float(x.sum())\n    tests:\n      old[numpy-fuzz]: any\n      old[numpy]: 1\n"
        "      test_lib.py::test_guard: 1\n      test_lib.py::test_often: 5\n"
        "      test_lib.py::test_once: 1\n"
    )
    file.write_text(file.read_text().replace("    tests:", "    reason: a log  # ours\n    tests:"))
    accepted = file.read_text()

    moved = "\n\nimport os\n" + LIBRARY
    project.write("lib.py", moved)
    project.write("test_new.py", TESTS.partition("def test_often")[0])
    done = project.pytest()
    assert (done.code, done.results["test_often"]["reason"]) == (0, "a log")

    planted = moved.replace("clean(x):", "clean(x):\n    float(x.sum())").replace("2 * x", "3 * x")
    project.write("lib.py", planted.replace("times=1", "times=2"))
    done = project.pytest("test_lib.py")
    assert red(done) == {"test_clean", "test_rule", "test_once", "test_guard"}
    assert "it grew: 2 now, and 1 accepted" in done.output
    assert file.read_text() == accepted

    project.write("lib.py", planted)
    done = project.pytest("--grad-accept", "test_lib.py")
    assert red(done) == {"test_rule"}
    assert "add --grad-accept-check=gradient" in done.output
    assert project.pytest("--grad-accept-check=gradient", "-k", "rule").code == 0
    assert "reason: a log  # ours" in file.read_text()

    project.write("lib.py", moved)
    done = project.pytest()
    assert done.code == 0
    assert "gone: host_read in lib.py, clean: float(x.sum())" in done.output
    assert "gone: gradient in lib.py" in done.output
    assert project.pytest("--grad-accept", "test_lib.py").code == 0
    assert file.read_text() == accepted


def test_a_test_that_expects_its_finding_is_not_accepted(project):
    project.write("lib.py", LIBRARY)
    expects = "def test_it():\n    with pytest.raises(CheckFailed): check(lib.reads, np.ones(3))"
    project.write("test_lib.py", TESTS.partition("def test_once")[0] + expects)
    assert "not accepted: test_lib.py::test_it" in project.pytest("--grad-accept").output
    done = project.pytest()  # The file alone opts the project in.
    assert (done.code, done.outcomes) == (0, {"test_it": "known"})
    project.write(FILE, "format: 2")
    done = project.pytest()
    assert (done.code, "upgrade" in done.output) == (4, True)
