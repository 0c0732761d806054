import json

import pytest

from gradharness.cases.schema.case import json_schema
from gradharness.cli.main import main
from tests.project import case

NO_FRAMEWORK = (
    "import sys; from gradharness.cli.main import main; code = main(sys.argv[1:]); "
    "assert not {'torch', 'jax', 'cupy'} & set(sys.modules); sys.exit(code)"
)


def test_a_new_case_passes_and_is_never_overwritten(project):
    assert project.gradharness("new", "мой тест").code == 0
    finished = project.gradharness("run", "cases", "--grad-backend=numpy")
    assert finished.code == 0, finished.output
    assert finished.outcomes == {
        "мой тест[numpy]": "passed",
        "мой тест[numpy-fuzz]": "passed",
        "мой тест[numpy-bug-wrong_sign]": "passed",
    }

    project.write("cases/мой тест.yaml", "my work")
    assert project.gradharness("new", "мой тест").code == 4
    assert (project.root / "cases/мой тест.yaml").read_text() == "my work"


def test_a_name_that_the_terminal_cannot_show_is_escaped(project):
    project.add(case("café"))
    project.env["PYTHONIOENCODING"] = "ascii"
    finished = project.gradharness("list")
    assert (finished.code, "caf\\xe9" in finished.output) == (0, True)


def test_list_and_validate_find_the_projects_cases_and_load_no_framework(project):
    project.add(case("square", backends="torch, jax"))
    project.write("conftest.py", "import torch")
    listed = project.python("-c", NO_FRAMEWORK, "list")
    assert (listed.code, listed.output) == (0, "square  torch,jax  About square\n")

    project.add(case("bad").replace("shape", "shap"), file="cases/b.yml")
    validated = project.python("-c", NO_FRAMEWORK, "validate", "cases")
    assert validated.code == 1
    assert "cases/b.yml:5:" in validated.output
    assert "1 valid, 1 broken" in validated.output


def test_run_takes_the_bundled_cases_and_no_python_tests(project, tmp_path):
    project.write("test_own.py", "raise SystemExit")
    elsewhere = tmp_path / "out"
    elsewhere.mkdir()
    finished = project.gradharness("run", "-k", "chunk[numpy]", "--grad-report", str(elsewhere))
    assert finished.code == 0, finished.output
    (result,) = json.loads((elsewhere / "results.json").read_text())["results"]
    assert result["id"] == "cases/chunk.yaml::chunk[numpy]"


def test_schema_prints_the_json_schema(capsys):
    assert main(["schema"]) == 0
    assert json.loads(capsys.readouterr().out) == json_schema()


def test_doctor_tells_an_armed_guard_from_a_disarmed_one(capsys, monkeypatch):
    monkeypatch.setattr("gradharness.cli.commands.doctor.BACKENDS", ["numpy"])
    assert main(["doctor"]) == 0
    assert "armed: scalar_index, host_read, transfer" in capsys.readouterr().out

    monkeypatch.setattr("gradharness.hooking.recorder.listeners", list)
    assert main(["doctor"]) == 1
    assert "did not fire" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["list", "validate"])
def test_a_path_that_does_not_exist_is_named(capsys, command):
    assert main([command, "no/such/folder"]) == 4
    assert "no/such/folder" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["validate"], ["run", "-q", "-k", "chunk[numpy]"]])
def test_the_bundled_cases_are_not_passed_off_as_the_projects(project, command):
    plain = project.gradharness(*command).output
    assert ("these are the bundled cases" in plain, "./cases" in plain) == (True, False)
    project.write("cases/mine.yaml", case("chunk"))
    assert "not those in ./cases" in project.gradharness(*command).output
    assert "bundled" not in project.gradharness(*command, "cases").output


def test_a_mistyped_option_is_a_usage_error(capsys):
    with pytest.raises(SystemExit) as ended:
        main(["report", "reports", "--basline"])
    assert ended.value.code == pytest.ExitCode.USAGE_ERROR
    assert "--basline" in capsys.readouterr().err


def test_the_case_folders_are_found_without_the_projects_plugins(project):
    project.write("grad/a.yaml", "broken: [")
    keys = "grad_cases = grad\nrequired_plugins = pytest-xdist\nfilterwarnings = error::torch.Odd"
    project.write("pytest.ini", f"[pytest]\n{keys}\n")
    project.env["PYTEST_ADDOPTS"] = "-n2"
    finished = project.python("-c", NO_FRAMEWORK, "validate")
    assert (finished.code, "0 valid, 1 broken" in finished.output) == (1, True), finished.output


def test_the_bundled_cases_do_not_stand_in_for_a_configuration_that_cannot_be_read(project):
    project.write("pyproject.toml", "[tool.pytest.ini_options")
    finished = project.gradharness("validate")
    assert (finished.code, "pyproject.toml" in finished.output) == (4, True)
