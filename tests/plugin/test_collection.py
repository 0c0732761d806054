import pytest

from tests.project import case


def ids(finished):
    return [line.partition("::")[2] for line in finished.output.splitlines() if "::" in line]


def test_a_case_gives_an_example_a_fuzz_item_and_one_for_each_bug(project):
    bug = "bugs: {loop: {caught_by: scalar_index, backends: [jax], code: 'pass'}}"
    project.add(case("square", backends="torch, jax", keys=bug))
    assert ids(project.pytest("--collect-only", "-q")) == [
        "square[torch]",
        "square[torch-fuzz]",
        "square[jax]",
        "square[jax-fuzz]",
        "square[jax-bug-loop]",
    ]


def test_options_select_by_exact_name_and_backend(project):
    project.add(case("sum", backends="torch, jax"), case("cumsum", backends="torch, jax"))
    options = ["--grad-case=sum", "--grad-backend=PyTorch", "--grad-fuzz=0"]
    assert ids(project.pytest("--collect-only", "-q", *options)) == ["sum[torch]"]

    misspelt = project.pytest("--grad-case=cumsun")
    assert misspelt.code == 4
    assert "Did you mean cumsum?" in misspelt.output


def test_shards_cover_every_item_once(project):
    project.add(*(case(f"c{i}", backends="torch, jax") for i in range(5)))
    whole = ids(project.pytest("--collect-only", "-q"))
    shards = [ids(project.pytest("--collect-only", "-q", f"--grad-shard={k}/2")) for k in (1, 2)]
    assert [len(shard) for shard in shards] == [12, 8]
    assert sorted(shards[0] + shards[1]) == sorted(whole)


def test_case_folders_are_collected_beside_testpaths(project):
    project.add(case("square"))
    project.write("pytest.ini", "[pytest]\ngrad_cases = cases\ntestpaths = tests\n")
    project.write("tests/test_own.py", "def test_own(): pass")
    project.write("tests/config.yaml", "not: a case")
    assert ids(project.pytest("--collect-only", "-q", "--grad-fuzz=0")) == [
        "test_own",
        "square[numpy]",
    ]


def test_a_broken_file_fails_and_the_others_still_run(project):
    project.add(case("good"))
    project.add(case("bad").replace("title:", "titel:"), file="cases/b.yaml")
    project.add(case("good"), file="cases/c.yaml")
    finished = project.pytest("--grad-fuzz=0")
    assert finished.code == 1
    assert finished.outcomes == {"good[numpy]": "passed"}
    misspelt, repeated = finished.run["problems"]
    assert misspelt.startswith("cases/b.yaml:2:")
    assert "title" in misspelt
    assert "already the name of a case" in repeated

    asked_for = project.pytest("-k", "bad[numpy]")
    assert asked_for.code == 1
    assert "cases/b.yaml:2:" in asked_for.output


def test_the_plugin_is_inert_in_a_project_that_does_not_use_it(project):
    project.write("cases/data.yaml", "not: a case")
    project.write("harness.py", "OURS = True")
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--device')")
    project.write(
        "test_own.py",
        "import sys, harness\n"
        "def test_own():\n"
        "    assert harness.OURS\n"
        "    assert not {'numpy', 'pydantic', 'gradharness.checks.runner'} & set(sys.modules)\n",
    )
    finished = project.pytest("--device=x", "-q")
    assert finished.code == 0, finished.output
    assert "1 passed" in finished.output
    assert not finished.report.exists()

    expecting_cases = project.pytest("--grad-device=cuda")
    assert expecting_cases.code == 4
    assert "grad_cases" in expecting_cases.output


def test_one_backend_loads_no_other_framework(project):
    project.add(case("square", backends="numpy, cupy, torch, jax"))
    project.write(
        "conftest.py",
        "import sys\n"
        "def pytest_unconfigure(): print('loaded:', {'jax', 'torch', 'cupy'} & set(sys.modules))",
    )
    finished = project.pytest("-k", "square[torch]")
    assert finished.outcomes == {"square[torch]": "passed"}
    assert "loaded: {'torch'}" in finished.output


def test_no_case_folder_is_passed_over_for_its_name(project):
    project.add(case("normal"), file="cases/dist/normal.yaml")
    project.write("cases/.git/config.yaml", "not: a case")
    assert ids(project.pytest("--collect-only", "-q", "--grad-fuzz=0")) == ["normal[numpy]"]
    assert project.gradharness("validate").output == "1 valid, 0 broken\n"


def test_last_failed_includes_the_cases_that_failed(project):
    project.add(case("bad", "return x * x[0]"), case("good"))
    project.write("test_own.py", "def test_own(): assert False")
    project.pytest("--grad-fuzz=0")
    assert project.pytest("--grad-fuzz=0", "--lf").outcomes == {"bad[numpy]": "failed"}


@pytest.mark.parametrize(
    ("folder", "keys"),
    [
        ("build/cases", ""),
        (".ci/.cases", ""),
        ("../outside", ""),
        ("tests/data/grad/cases", "testpaths = tests\nnorecursedirs = data"),
        ("tests/data/cases", "norecursedirs = tests/data"),
    ],
)
def test_a_case_folder_is_collected_where_pytest_would_not_look(project, folder, keys):
    project.write("pytest.ini", f"[pytest]\ngrad_cases = {folder}\n{keys}\n")
    project.write(f"{folder}/inner/a.yaml", case("square"))
    project.write("tests/test_own.py", "def test_own(): pass")
    if not folder.startswith(".."):
        project.write(f"{folder.rpartition('/')[0]}/lib/test_copy.py", "def test_copy(): pass")
    collected = ids(project.pytest("--collect-only", "-q", "--grad-fuzz=0"))
    assert sorted(collected) == ["square[numpy]", "test_own"]


def test_other_tests_do_not_stand_in_for_a_backend_that_has_no_case(project):
    project.add(case("square"))
    project.write("test_own.py", "def test_own(): pass")
    finished = project.pytest("--grad-backend=jax")
    assert (finished.code, "no case runs on jax" in finished.output) == (4, True)
    assert project.pytest("--grad-backend=jax", "-n1").code != 0
    assert project.pytest("--grad-backend=jax", "test_own.py").code == 0
