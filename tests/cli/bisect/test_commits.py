"""Repositories that the tests make."""

import os
import subprocess
from pathlib import Path

import pytest

from gradharness.cli.bisect.commits import Commits
from gradharness.cli.bisect.probe import Probe
from gradharness.cli.main import main
from gradharness.suite.settings import Settings
from tests.cli.bisect.library import CASE, RIGHT, UNIMPORTABLE, WRONG


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    (tmp_path / "my project").mkdir()
    monkeypatch.chdir(tmp_path / "my project")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    git("init", "--initial-branch=main")
    git("config", "user.name", "Test")
    git("config", "user.email", "test@example.org")


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def commit(subject, files=None):
    for name, text in (files or {}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    git("add", ".")
    git("commit", "--allow-empty", "-m", subject)
    git("tag", subject)
    return git("log", "-1", "--format=%h %s").strip()


def judged(tmp_path, revision, case=CASE, *, setup=None, check=None, file="square.yaml"):
    Path(file).write_text(case)
    settings = Settings(fuzz=0, strict=True)
    probe = Probe(Path(file).resolve(), "square", "numpy", settings, check)
    return Commits(tmp_path / "scratch", setup).judge(probe)(revision)


def everything_on_disk():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_it_finds_the_commit_inside_a_merge_and_leaves_the_repository_as_it_was(capsys):
    commit("start", {"src/squarelib.py": RIGHT, "cases/square.yaml": "an older: [case"})
    git("switch", "-c", "feature")
    last_good = commit("harmless")
    skipped = commit("half-done", {"src/squarelib.py": "def square(:"})
    first_bad = commit("faster", {"src/squarelib.py": WRONG})
    git("switch", "main")
    commit("meanwhile")
    git("merge", "--no-ff", "feature", "-m", "merge")
    Path("cases/square.yaml").write_text(CASE)
    Path("src/squarelib.py").write_text("# work in progress")
    before = everything_on_disk()

    assert main(["bisect", "cases/square.yaml::square[numpy]", "--good=start", "--bad=HEAD"]) == 0
    assert capsys.readouterr().out.split("\n\n")[1].splitlines()[:4] == [
        "square[numpy] broke between these commits:",
        f"  last good: {last_good}",
        f"  skipped: {skipped}",
        f"  first bad: {first_bad}",
    ]
    assert everything_on_disk() == before


def test_an_editable_install_does_not_lead_back_to_the_working_tree(tmp_path, monkeypatch):
    commit("old", {"python/squarelib/__init__.py": WRONG})
    commit("new", {"python/squarelib/__init__.py": RIGHT})
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys, importlib.machinery as m\n"
        "class Editable:\n"
        "    def find_spec(name, path=None, target=None):\n"
        f"        return m.PathFinder.find_spec(name, [{str(Path('python').resolve())!r}])\n"
        "sys.meta_path.append(Editable)\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert judged(tmp_path, "old").checks == {"gradient"}


@pytest.mark.parametrize("options", ["--filter=blob:none", "--filter=tree:0 --depth=3"])
def test_a_partial_clone_is_bisected_and_left_as_it_was(options, tmp_path, monkeypatch, capsys):
    commit("cut-off")
    commit("start", {"squarelib.py": RIGHT, "square.yaml": CASE})
    first_bad = commit("faster", {"squarelib.py": WRONG})
    commit("end", {"squarelib.py": f"{WRONG}# a comment"})
    git("config", "uploadpack.allowFilter", "true")
    git("clone", *options.split(), Path.cwd().as_uri(), str(tmp_path / "partial"))
    monkeypatch.chdir(tmp_path / "partial")
    before = everything_on_disk()

    assert main(["bisect", "square.yaml", "--good=start", "--bad=HEAD"]) == 0
    assert f"first bad: {first_bad}" in capsys.readouterr().out
    assert everything_on_disk() == before


def test_a_link_at_an_old_commit_leads_no_write_out_of_the_clone(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/square.yaml").write_text("mine")
    Path("cases").symlink_to(tmp_path / "elsewhere")
    commit("linked", {"squarelib.py": RIGHT})
    Path("cases").unlink()
    Path("cases").mkdir()
    assert judged(tmp_path, "linked", file="cases/square.yaml").state == "passes"
    assert (tmp_path / "elsewhere/square.yaml").read_text() == "mine"


def test_a_fault_of_the_harness_is_no_failure_of_the_commit(tmp_path):
    source = "from gradharness.core.errors import HarnessError\ndef square(x): raise HarnessError"
    commit("ours", {"squarelib.py": source})
    assert judged(tmp_path, "HEAD").state == "skipped"


def test_setup_builds_each_commit_and_new_helpers_come_along(tmp_path):
    commit("template", {"square.in": RIGHT, "squarelib.py": UNIMPORTABLE})
    Path("helper.py").write_text("from squarelib import square")
    case = CASE.replace("squarelib", "helper")
    setup = "git describe --tags && cp square.in squarelib.py"
    assert judged(tmp_path, "HEAD", case, setup=setup).state == "passes"


def test_one_check_can_be_singled_out(tmp_path):
    commit("wrong", {"squarelib.py": WRONG})
    judgement = judged(tmp_path, "HEAD", check="value")
    assert (judgement.state, judgement.checks) == ("passes", {"value"})


def test_a_crash_is_a_failure(tmp_path):
    commit("crash", {"squarelib.py": "import os\ndef square(x): os._exit(139)"})
    assert judged(tmp_path, "HEAD").state == "fails"


@pytest.mark.parametrize(
    ("case", "good", "complaint"),
    [
        ("square", "absent", "'absent' is not a commit"),
        ("square", "HEAD", "the same commit"),
        ("square", "side", "neither of side and HEAD descends from the other"),
        ("sqare", "start", "did you mean square"),
        ("absent.yaml", "start", "no such file"),
    ],
)
def test_bad_input_is_named(case, good, complaint, capsys):
    commit("start", {"cases/square.yaml": CASE, "pytest.ini": "[pytest]\ngrad_cases = cases"})
    commit("side")
    git("reset", "start")
    commit("end")
    assert main(["bisect", case, f"--good={good}", "--bad=HEAD"]) == 4
    assert complaint in capsys.readouterr().err
