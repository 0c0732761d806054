"""The wheel, as a stranger gets it."""

import subprocess
import sys
import zipfile

from tests.project import SOURCE_ROOT


def test_the_wheel_runs_its_bundled_cases_away_from_the_checkout(project, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist"]
    subprocess.run(build, cwd=SOURCE_ROOT.parent, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    site = project.root / ".venv" / "site-packages"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(site)
    data = ["py.typed", "hooking/cupti/callbacks.c"]
    assert {f"gradharness/{name}" for name in data} <= set(names)
    assert all(name.startswith("gradharness") for name in names)

    project.env["PYTHONPATH"] = str(site)
    where = project.python("-c", "import gradharness; print(gradharness.__file__)")
    assert where.output.startswith(str(site))
    finished = project.gradharness("run", "-k", "chunk_list", "--grad-backend=numpy", "-Werror")
    assert finished.code == 0, finished.output
    assert finished.run["results"][0]["id"].startswith("cases/chunk.yaml::chunk_list[numpy")
    assert "chunk_list" in (finished.report / "index.html").read_text()
    assert project.gradharness("new", "mine").code == 0
