import re
import shlex
import shutil
from xml.etree import ElementTree

import pytest

from gradharness.report.folder import ReportFolder
from gradharness.report.storage import load_run
from gradharness.report.writer import ReportWriter, publish
from tests.project import case
from tests.report.samples import environment, result, run

LOOP = "return xp.stack([x[i] * 2 for i in range(3)])"


def test_a_failure_reads_well_and_its_rerun_command_works(project):
    project.add(case("loop", LOOP), case("other_loop"), file="cases/my cases.yaml")
    finished = project.pytest("--grad-fuzz=0", "--grad-seed=7", "--junitxml=junit.xml")
    assert finished.code == 1
    for expected in (
        "scalar_index: forward pass",
        "3 times",
        "at cases/my cases.yaml:8",
        f"> {LOOP}",
        "usual cause:",
        "way out:",
        "float32[3] on sim",
    ):
        assert expected in finished.output
    assert ".py:" not in finished.output

    (found,) = finished.results["loop[numpy]"]["findings"]
    assert (found["file"], found["line"], found["count"]) == ("cases/my cases.yaml", 8, 3)
    assert finished.run["environment"]["seed"] == 7
    properties = ElementTree.parse(project.root / "junit.xml").iter("property")
    assert "finding.scalar_index" in {entry.get("name") for entry in properties}

    program, *arguments = shlex.split(finished.results["loop[numpy]"]["rerun"])
    assert program == "pytest"
    again = project.pytest(*arguments)
    assert again.outcomes == {"loop[numpy]": "failed"}
    assert again.run["environment"]["seed"] == 7


def test_workers_give_the_same_results_as_one_process(project):
    project.add(case("square"), case("loop", LOOP), case("cube", "return x ** 3"))

    def without_times(finished):
        return [each | {"seconds": 0} for each in finished.run["results"]]

    serial = without_times(project.pytest("--grad-fuzz=3"))
    parallel = project.pytest("--grad-fuzz=3", "-n", "2")
    assert without_times(parallel) == serial
    assert len(serial) == 6
    assert "loop" in (parallel.report / "index.html").read_text()


def test_a_shrunk_draw_is_saved_as_a_case_that_fails_by_itself(project):
    project.add(case("big", "return x * 2 if x.shape[0] < 5 else x * x[0]"))
    finished = project.pytest()
    assert finished.results["big[numpy-fuzz]"]["outcome"] == "failed"
    saved = finished.results["big[numpy-fuzz]"]["fuzz"]["shrunk_file"]
    assert saved in finished.output

    shutil.copy(project.root / saved, project.root / "cases/shrunk.yaml")
    (shrunk,) = project.pytest("cases/shrunk.yaml", "--grad-fuzz=0").results.values()
    assert shrunk["checks"]["scalar_index"] == "failed"
    assert shrunk["leaves"][0]["input"]["shape"] == [5]


def test_a_baseline_shows_what_regressed_even_if_it_is_about_to_be_replaced(project):
    project.add(case("square"))
    assert project.pytest("--grad-fuzz=0").code == 0
    project.add(case("square", LOOP))
    finished = project.pytest("--grad-fuzz=0", "--grad-baseline=reports/results.json")
    assert "regressed: square[numpy]" in finished.output


def test_a_run_that_verified_nothing_is_not_green(project):
    project.add(case("square", keys="requires: [no_such_package]"), case("slow", keys="slow: true"))
    finished = project.pytest("--grad-fuzz=0")
    assert finished.code == 1
    assert "needs the package no_such_package" in finished.output
    assert "add --grad-slow" in finished.output
    assert "Nothing was verified" in finished.output
    assert project.pytest("--grad-fuzz=0", "-k", "slow").outcomes == {"slow[numpy]": "passed"}


def test_a_missing_framework_is_a_skip_that_names_the_extra(project):
    project.add(case("square", backends="numpy, jax"))
    project.write("conftest.py", "import sys; sys.modules['jax'] = None")
    finished = project.pytest("--grad-fuzz=0")
    assert finished.code == 0
    assert finished.outcomes == {"square[jax]": "skipped", "square[numpy]": "passed"}
    assert "gradharness[jax]" in finished.output
    quiet = project.python("-m", "pytest", "-q", "--grad-fuzz=0")
    assert re.search(r"^\. +\[100%\]", quiet.output, re.M), quiet.output


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_cuda_without_a_gpu_fails_and_says_why(project, name):
    project.add(case("square", backends=f"numpy, {name}"))
    project.env["CUDA_VISIBLE_DEVICES"] = ""
    finished = project.pytest("--grad-fuzz=0", "--grad-device=cuda")
    assert finished.code == 1
    assert finished.outcomes[f"square[{name}]"] == "failed"
    assert f"needs a GPU for every selected backend, but {name}" in finished.output


@pytest.mark.parametrize(
    ("unverified", "said"),
    [
        (case("c").replace("[n]", "[0]"), "inconclusive on numpy"),
        (case("c", "return x * float('nan')"), "the value of f is not finite"),
        (case("c", keys="requires: [nunpy]"), "did you mean numpy?"),
    ],
    ids=["empty", "nan", "misspelt"],
)
def test_an_unverified_case_fails_beside_tests_that_pass(project, unverified, said):
    project.add(case("good"), unverified)
    project.write("test_own.py", "def test_own(): pass")
    finished = project.pytest("--grad-fuzz=0")
    assert finished.code == 1
    assert "1 failed, 2 passed" in finished.output
    assert said in finished.output
    assert project.gradharness("report", "reports").code == 1


def test_undecided_fuzzing_fails_only_a_strict_run(project):
    project.add(case("good"), case("nan", "return x * float('nan')"))
    selection = "--grad-fuzz=2", "-k", "numpy-fuzz"
    finished = project.pytest(*selection)
    assert (finished.code, "(1 inconclusive, 1 passed)" in finished.output) == (0, True)
    assert project.pytest(*selection, "--grad-strict").code == 1


def test_a_merge_passes_only_with_every_shard_even_an_empty_one(project):
    project.add(case("square"), case("cube", "return x ** 3"))
    codes = [
        project.pytest("--grad-fuzz=0", f"--grad-shard={k}/3", f"--grad-report=s{k}").code
        for k in (1, 2, 3)
    ]
    assert codes == [0, 0, pytest.ExitCode.NO_TESTS_COLLECTED]
    partial = project.gradharness("report", "s2")
    assert partial.code == 2
    assert "Incomplete: no results of shard 1/3, 3/3" in partial.output
    whole = project.gradharness("report", "s1", "s2", "s3")
    assert (whole.code, len(whole.results)) == (0, 2)


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_merge_notices_shards_that_split_other_lists(project, workers):
    def shard(k):
        options = "--grad-fuzz=0", f"--grad-shard={k}/2", f"--grad-report=s{k}"
        assert project.pytest(workers, *options).code == 0

    project.add(case("b"), case("c"))
    shard(1)
    project.add(case("a"), file="cases/later.yaml")
    shard(2)  # It takes b again, and nobody takes c.
    merged = project.gradharness("report", "s1", "s2")
    assert (merged.code, "did not collect the same tests" in merged.output) == (2, True)
    shard(1)
    assert project.gradharness("report", "s1", "s2").code == 0


def test_a_merge_answers_for_the_other_tests_that_were_dealt_out(project):
    project.add(case("square"))
    project.write("test_own.py", "def test_own(): assert False")
    project.pytest("--grad-fuzz=0", "--grad-shard=1/1")
    merged = project.gradharness("report", "reports")
    assert (merged.code, merged.run["problems"]) == (1, ["test_own.py::test_own failed"])


def test_other_tests_make_up_for_skipped_cases_unless_cases_were_asked_for(project):
    project.add(case("square", keys="requires: [no_such_package]"))
    project.write("test_own.py", "def test_own(): pass")
    options = ("-q", "--grad-backend=numpy", "--grad-device=cuda", "--grad-strict")
    assert [project.pytest(option).code for option in options] == [0, 1, 1, 1]


def test_a_required_module_may_lie_beside_the_case(project):
    project.add(case("square", keys="requires: [mylib]"))
    project.write("cases/mylib.py", "")
    assert project.pytest("--grad-fuzz=0").outcomes == {"square[numpy]": "passed"}


def test_an_item_that_a_marker_skips_is_in_the_report(project):
    project.add(case("marked"), case("plain"))
    project.write(
        "conftest.py",
        "import pytest\n"
        "def pytest_collection_modifyitems(items):\n"
        "    items[0].add_marker(pytest.mark.skip(reason='not today'))",
    )
    finished = project.pytest("--grad-fuzz=0")
    assert finished.outcomes == {"marked[numpy]": "skipped", "plain[numpy]": "passed"}
    assert finished.results["marked[numpy]"]["reason"] == "not today"
    assert "1 passed, 1 skipped" in finished.output


@pytest.mark.parametrize("option", ["--setup-plan", "--fixtures", "-ktest_own", "test_broken.py"])
def test_a_run_without_cases_leaves_the_last_report(project, option):
    project.add(case("square"))
    project.write("test_own.py", "def test_own(): pass")
    if option.endswith(".py"):
        project.write(option, "import nope")
    publish(last := run(result()), project.root / "reports")
    assert load_run(project.pytest(option).report) == last


@pytest.mark.parametrize("how", ["-n0", "-n1", "--grad-shard=1/1"])
def test_a_report_folder_that_cannot_be_made_is_a_usage_error(project, how):
    project.add(case("square"))
    finished = project.pytest("--grad-report=pytest.ini", how)
    assert (finished.code, "--grad-report: cannot write to" in finished.output) == (4, True)
    assert "INTERNALERROR" not in finished.output


@pytest.mark.parametrize("command", [["run"], ["fuzz", "cases"]])
def test_a_run_stops_before_it_would_replace_the_users_files(project, command):
    project.add(case("square", "open('ran', 'w'); return x"))
    project.write("reports/index.html", "mine")
    finished = project.gradharness(*command)
    assert finished.code == 4
    assert "index.html, which gradharness did not write" in finished.output
    assert "--grad-report" in finished.output
    assert {path.name: path.read_text() for path in finished.report.iterdir()} == {
        "index.html": "mine"
    }
    assert not (project.root / "ran").exists()


def test_a_folder_in_use_refuses_cases_but_not_other_tests(project):
    project.add(case("square"))
    project.write("test_own.py", "def test_own(): pass")
    with ReportWriter(ReportFolder(project.root / "reports")) as writer:
        writer.start_run(environment())
        for refused in (project.pytest(), project.gradharness("run", "-n0")):
            assert (refused.code, "another run is writing" in refused.output) == (4, True)
        assert project.pytest("-k", "test_own").code == 0
        assert [path.name for path in refused.report.glob("[!.]*")] == ["journal.jsonl"]


@pytest.mark.parametrize(
    ("file", "text", "workers"),
    [
        ("test_own.py", "import nope", "-n0"),
        ("test_own.py", "import nope", "-n1"),
        ("test_own.py", "import os; os.abort()", "-n0"),
        ("conftest.py", "import nope", "-n0"),
        ("conftest.py", "import os; os.abort()", "-n0"),
    ],
)
def test_a_run_that_dies_in_collection_leaves_no_green_report(project, file, text, workers):
    project.add(case("square"))
    publish(run(result()), project.root / "reports")
    project.write(file, text)
    finished = project.pytest("--grad-fuzz=0", workers)
    assert finished.code != 0
    assert not any("Passed" in path.read_text() for path in finished.report.glob("[!.]*"))
    assert project.gradharness("report", "reports").code != 0


def test_failures_reach_the_terminal_when_the_disk_is_full(project):
    project.add(*(case(f"loop{i}", LOOP) for i in range(3)))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    project.write("conftest.py", limit)
    finished = project.gradharness("run", "--grad-fuzz=0", "-p", "no:cacheprovider")
    assert finished.code == 4
    assert finished.output.count("scalar_index: forward pass") == 3
    for name in ("journal.jsonl", "results.json", "index.html"):
        assert f"cannot write {finished.report / name}: File too large" in finished.output
    assert "INTERNALERROR" not in finished.output


def test_a_cache_folder_that_cannot_be_made_stops_nothing(project):
    project.add(case("square"))
    assert project.pytest("--grad-fuzz=0", "-o", "cache_dir=pytest.ini/cache").code == 0


def test_only_the_ends_of_a_long_output_are_shown(project):
    project.add(case("loud", LOOP, setup="print('first', 'x' * 10**6, 'last')\n"))
    finished = project.pytest("--grad-fuzz=0")
    assert len(finished.output) < 20_000
    assert all(word in finished.output for word in ("first x", "characters left out", "x last"))
