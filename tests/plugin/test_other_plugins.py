"""Cases beside the pytest plugins and options that projects commonly use."""

import subprocess
import sys

import pytest

from tests.project import case


@pytest.mark.parametrize("workers", [[], ["-n0"]])
def test_coverage_includes_what_runs_on_import(project, workers):
    project.add(case("square", "return mylib.square(x)", setup="import mylib\n"))
    project.write("mylib.py", "POWER = 2\ndef square(x):\n    return x**POWER\n")
    project.write("conftest.py", "import mylib")
    options = "--grad-fuzz=0", "--cov=mylib", "--cov-fail-under=100", *workers
    finished = project.gradharness("run", *options)
    assert (finished.code, "100.00%" in finished.output) == (0, True), finished.output


@pytest.mark.parametrize(
    ("failure", "workers"),
    [("raise KeyError", "-n0"), ("raise KeyError", "-n1"), ("os.abort()", "-n1")],
)
def test_only_the_last_attempt_of_a_rerun_case_counts(project, failure, workers):
    once = f"import os\nif not os.path.exists('tried'): open('tried', 'w'); {failure}\n"
    project.add(case("flaky", setup=once))
    finished = project.pytest("--grad-fuzz=0", "--reruns=1", workers)
    assert finished.code == 0, finished.output
    assert [result["outcome"] for result in finished.run["results"]] == ["passed"]
    assert finished.run["notices"] == ["passed only on a rerun: cases/a.yaml::flaky[numpy]"]


def test_a_case_that_fails_every_rerun_fails(project):
    project.add(case("wrong", "raise KeyError"))
    finished = project.pytest("--grad-fuzz=0", "--reruns=1")
    assert (finished.code, len(finished.run["results"])) == (1, 1)


@pytest.mark.parametrize(
    ("ours", "theirs", "said"), [(100, 3, "pytest-timeout"), (1, 100, "timed out after 1 s")]
)
def test_the_shorter_of_two_timeouts_applies(project, ours, theirs, said):
    project.add(case("sleeps", "import time; time.sleep(60)", keys=f"timeout: {ours}"))
    finished = project.pytest("--grad-fuzz=0", f"--timeout={theirs}", "-otimeout_func_only=true")
    assert said in finished.results["sleeps[numpy]"]["findings"][0]["message"]


def test_plain_pytest_keeps_its_garbage_collector_as_it_was(project):
    project.add(case("square"))
    project.write(
        "conftest.py",
        "import gc\nbefore = gc.get_freeze_count()\n"
        "def pytest_unconfigure(): print('gc:', gc.isenabled(), gc.get_freeze_count() > before)",
    )
    assert "gc: True False" in project.pytest("--grad-fuzz=0").output


@pytest.mark.parametrize("option", ["-s", "--pdb"])
def test_the_debugger_has_the_terminal(project, option):
    project.add(case("stops", setup="secret = 41\nbreakpoint()\npass\n"))
    finished = subprocess.run(
        [sys.executable, "-m", "gradharness", "run", "--grad-fuzz=0", option],
        input="p f'<{secret + 1}>'\n" + "c\n" * 9,
        cwd=project.root,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert (finished.returncode, "<42>" in finished.stdout) == (0, True), finished.stdout


def test_few_items_get_one_worker_unless_the_project_chose(project):
    project.add(*(case(f"c{i}") for i in range(9)))
    assert "created: 1/1 worker" in project.gradharness("run", "-k", "c1[numpy]").output
    project.env["PYTEST_ADDOPTS"] = "-n2"
    assert "created: 2/2 workers" in project.gradharness("run", "-k", "c1[numpy]").output
