import os
import signal
import time

import pytest

from gradharness.report.writer import publish
from tests.project import case
from tests.report.samples import result, run

HANG_IN_C = "import ctypes, signal; signal.pthread_sigmask(0, [14]); ctypes.PyDLL(None).sleep(300)"


def test_a_case_that_kills_or_hangs_its_process_fails_alone(project):
    project.add(case("aborts", "import os; os.abort()"), file="cases/a.yaml")
    project.add(case("hangs", HANG_IN_C, keys="timeout: 1"), file="cases/b.yaml")
    known = "known: [{check: error, reason: a segfault upstream}]"
    project.add(
        case("segfaults", "import ctypes; ctypes.string_at(0)", keys=known), file="cases/c.yaml"
    )
    project.add(case("fine"), file="cases/d.yaml")
    finished = project.gradharness("run", "--grad-fuzz=0")
    assert finished.code == 1
    assert finished.outcomes == {
        "aborts[numpy]": "failed",
        "hangs[numpy]": "failed",
        "segfaults[numpy]": "known",
        "fine[numpy]": "passed",
    }
    assert finished.run["complete"]
    (aborted,) = finished.results["aborts[numpy]"]["findings"]
    assert (aborted["file"], aborted["line"]) == ("cases/a.yaml", 8)
    assert "Aborted" in aborted["message"]
    (hung,) = finished.results["hangs[numpy]"]["findings"]
    assert "timed out after 1 s" in hung["message"]


def test_exits_endless_loops_and_changed_settings_harm_no_other_case(project):
    spoil = """\
        import os
        os.chdir("/")
        if "torch" in xp.__name__:
            import torch
            torch.set_default_dtype(torch.float64)
            torch.set_grad_enabled(False)
        else:
            import jax
            jax.config.update("jax_enable_x64", True)
        """
    notice = """\
        import os
        assert os.path.exists("pytest.ini")
        assert xp.asarray(1.0).dtype == xp.float32
        """
    endless = "while True:\n    try: sum(range(9))\n    except Exception: pass"
    project.add(
        case("exits", "import sys; sys.exit(0)"),
        case("cancels", "import asyncio; raise asyncio.CancelledError", keys="timeout: 1e12"),
        case("loops", endless, keys="timeout: 0.5"),
        case("spoils", backends="torch, jax", setup=spoil),
        case("notices", backends="torch, jax", setup=notice),
    )
    finished = project.pytest("--grad-fuzz=0", "--grad-device=sim")
    assert "SystemExit" in finished.results["exits[numpy]"]["findings"][0]["message"]
    assert "CancelledError" in finished.results["cancels[numpy]"]["findings"][0]["message"]
    assert "timed out" in finished.results["loops[numpy]"]["findings"][0]["message"]
    assert finished.outcomes["notices[torch]"] == finished.outcomes["notices[jax]"] == "passed"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("workers", ["-n0", "--dist=worksteal"])  # Both keep the items' order.
def test_finished_results_outlive_an_interruption(project, how, workers):
    # A shell's background job ignores Ctrl-C, and so do its children.
    waits = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    waits += "import pathlib, time; pathlib.Path('waiting').touch(); time.sleep(100)"
    project.write("cases/0.yaml", "broken: [")
    project.add(case("first"), case("waits", waits))
    process = project.start("-m", "gradharness", "run", "--grad-fuzz=0", workers)
    while not (project.root / "waiting").exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.05)
    os.killpg(process.pid, how)
    process.communicate()
    assert process.returncode != 0

    finished = project.gradharness("report", "reports")
    assert finished.outcomes == {"first[numpy]": "passed"}
    assert finished.run["complete"] is False
    assert [problem.partition(":")[0] for problem in finished.run["problems"]] == ["cases/0.yaml"]


def test_a_killed_hunt_keeps_what_it_found_and_not_the_last_report(project):
    project.add(case("fine"), case("loop", "return x * x[0]"))
    assert project.gradharness("run", "-k", "fine and not fuzz").code == 0
    process = project.start("-m", "gradharness", "fuzz", "cases", "--grad-case=loop", "-n1")
    assert "loop[numpy-fuzz]" in process.stdout.readline()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    finished = project.gradharness("report", "reports")
    assert (finished.code, finished.outcomes) == (1, {"loop[numpy-fuzz]": "failed"})

    # The journal is still there, and must not replace what is written after it.
    project.gradharness("run", "-k", "fine and not fuzz", "--grad-report=later")
    project.gradharness("report", "later", "-o", "reports")
    assert project.gradharness("report", "reports").outcomes == {"fine[numpy]": "passed"}


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_a_device_side_assert_or_a_full_gpu_fails_one_case(project):
    out_of_range = "return x[xp.arange(3, device=x.device) + 100]"
    too_much = "return x + xp.zeros(2**40, device=x.device)[:3]"
    project.add(
        case("asserts", out_of_range, backends="torch"),
        case("after", backends="torch"),
        case("exhausts", too_much, backends="torch"),
        case("last", backends="torch"),
    )
    finished = project.gradharness("run", "--grad-fuzz=0", "--grad-device=cuda")
    assert finished.outcomes == {
        "asserts[torch]": "failed",
        "after[torch]": "passed",
        "exhausts[torch]": "failed",
        "last[torch]": "passed",
    }, finished.output
    assert "device-side assert" in finished.results["asserts[torch]"]["findings"][0]["message"]
    assert "out of memory" in finished.results["exhausts[torch]"]["findings"][0]["message"]


def test_a_crash_in_the_first_item_leaves_no_earlier_report_standing(project):
    project.add(case("aborts", "import os; os.abort()"))
    publish(run(result()), project.root / "reports")
    assert project.pytest("--grad-fuzz=0").code != 0
    assert not (project.root / "reports/index.html").exists()


ABORT = "import os; os.abort()"
SLEEP = "import time; time.sleep(60)"


def with_bug(name, bug, match, clean="return x * x", caught_by="error", keys=""):
    entry = f"{{caught_by: {caught_by}, match: {match}, code: 'def f(x): {bug}'}}"
    return case(name, clean, keys=f"bugs: {{b: {entry}}}\n{keys}")


def test_a_crash_or_a_hang_catches_a_bug_only_as_the_bug_says(project):
    project.add(
        with_bug("crashes", ABORT, "Aborted"),
        with_bug("hangs", SLEEP, "timed out", keys="timeout: 2"),
        with_bug("crashes_otherwise", ABORT, "Segmentation"),
        with_bug("hangs_instead", SLEEP, "Aborted", keys="timeout: 2"),
        with_bug("crashes_anyway", ABORT, "Aborted", clean=ABORT),
        with_bug("hangs_anyway", SLEEP, "timed out", clean=SLEEP, keys="timeout: 1"),
        with_bug("raises_without", ABORT, "Aborted", clean="raise KeyError"),
        with_bug("another_check", ABORT, "Aborted", caught_by="gradient"),
    )
    finished = project.pytest("-k", "bug-b", "-n1")
    caught = {name for name, outcome in finished.outcomes.items() if outcome != "failed"}
    assert caught == {"crashes[numpy-bug-b]", "hangs[numpy-bug-b]"}, finished.output
    assert "6 failed, 2 passed" in finished.output
    assert finished.run["complete"]


def test_the_time_of_the_clean_run_is_not_the_bugs_hanging(project):
    slow = case("slow", setup="import time; time.sleep(3)\n", keys="timeout: 5.5")
    project.add(slow + "bugs: {b: {caught_by: error, match: timed out, code: 'pass'}}")
    assert project.pytest("-k", "bug-b").outcomes == {"slow[numpy-bug-b]": "failed"}


def test_expected_crashes_are_green_unless_they_end_the_run(project):
    known = "known: [{check: error, reason: upstream}]"
    project.add(with_bug("bug", ABORT, "Aborted"), case("known", ABORT, keys=known), case("last"))
    assert project.gradharness("run", "--grad-case=bug", "--grad-fuzz=0").code == 0
    assert project.pytest("--grad-fuzz=0", "-n1").code == 0
    cut_short = project.pytest("--grad-fuzz=0", "-n1", "--max-worker-restart=0")
    assert (cut_short.code, cut_short.run["complete"]) == (2, False)


def test_known_does_not_excuse_code_that_dies_as_it_loads(project):
    known = "known: [{check: error, reason: upstream}]\ntimeout: 2"
    project.add(
        case("aborts", setup=f"{ABORT}\n", keys=known),
        case("hangs", setup=f"{SLEEP}\n", keys=known),
        case("f_hangs", SLEEP, keys=known),
    )
    assert project.pytest("--grad-fuzz=0", "-n1").outcomes == {
        "aborts[numpy]": "failed",
        "hangs[numpy]": "failed",
        "f_hangs[numpy]": "known",
    }


EXITS = ["import os; os._exit(0)", "import ctypes; ctypes.CDLL(None).exit(0)"]


@pytest.mark.parametrize("ending", [*EXITS, HANG_IN_C])
def test_the_only_item_cannot_take_the_report_with_it(project, ending):
    project.add(case("ends", ending, keys="timeout: 1"))
    finished = project.gradharness("run", "--grad-fuzz=0")
    assert (finished.code, finished.outcomes) == (1, {"ends[numpy]": "failed"})


@pytest.mark.parametrize(
    ("option", "ending"), [("-n0", EXITS[0]), ("-s", EXITS[1]), ("-n0", ABORT)]
)
def test_without_workers_an_ended_process_gives_an_incomplete_report(project, option, ending):
    project.add(case("fine"), case("ends", ending))
    finished = project.gradharness("run", "--grad-fuzz=0", option)
    assert (finished.code, finished.outcomes) == (2, {"fine[numpy]": "passed"})
    assert "Incomplete" in finished.output


def test_a_module_that_crashes_on_import_does_not_restart_workers_for_ever(project):
    project.add(case("fine"))
    project.write("test_own.py", f"open('imports', 'a').write('x'); {ABORT}")
    assert project.pytest("-n1").code != 0
    assert (project.root / "imports").read_text() == "x" * 5  # xdist's own limit


def test_a_run_whose_workers_cannot_start_is_not_green(project):
    project.add(case("fine"))
    project.write("conftest.py", "import os\nif 'PYTEST_XDIST_WORKER' in os.environ: os._exit(0)")
    assert project.gradharness("run").code != 0
