"""Real uv environments, from a folder of wheels that the tests build."""

import zipfile
from pathlib import Path

import pytest

from gradharness.cli.bisect.environments import Environments
from gradharness.cli.bisect.probe import Probe
from gradharness.cli.bisect.releases import Releases
from gradharness.cli.main import main
from gradharness.suite.settings import Settings
from tests.cli.bisect.library import CASE, RIGHT, UNIMPORTABLE, WRONG


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    Path("wheels").mkdir()
    Path("square.yaml").write_text(CASE)


@pytest.fixture
def releases(tmp_path):
    environments = Environments(tmp_path / "cache", ["--no-index", "--find-links=wheels"])
    return Releases("SquareLib", [], environments)


def publish(version, source=RIGHT, *, name="squarelib", requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": "\n".join(["Metadata-Version: 2.1", *metadata]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(f"wheels/{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{info}/RECORD", "".join(f"{p},,\n" for p in [*files, f"{info}/RECORD"]))


def bisect(*arguments):
    local = ["--no-index", "--find-links=wheels", "--cache-dir=cache"]
    return main(["bisect", "square.yaml", "--package=squarelib", *local, *arguments])


def judged(releases, version):
    probe = Probe(Path("square.yaml").resolve(), "square", "numpy", Settings(fuzz=0, strict=True))
    return releases.judge(probe)(version)


def test_it_finds_a_fix_past_releases_that_cannot_be_installed_or_imported(capsys):
    publish("0.8", WRONG)
    publish("0.9", UNIMPORTABLE)
    publish("0.10", WRONG, requires=["never-published"])
    publish("0.11")
    publish("1.0")
    Path("squarelib.py").write_text(RIGHT)  # The project's own copy must not stand in for them.

    assert bisect("--good=1.0", "--bad=0.8") == 0
    said = capsys.readouterr().out
    assert "0.9: skipped (cannot import squarelib: ModuleNotFoundError" in said
    assert "0.10: skipped (cannot be installed" in said
    assert said.split("\n\n")[1].splitlines()[:5] == [
        "square[numpy] was fixed between these releases:",
        "  last bad: squarelib 0.8",
        "  skipped: squarelib 0.9",
        "  skipped: squarelib 0.10",
        "  first good: squarelib 0.11",
    ]


def test_the_line_holds_the_final_releases_between_its_ends(releases):
    for version in ["0.1", "0.9", "0.9.post1", "0.9.1", "0.10", "0.11rc1", "0.11", "1.0rc1", "2.0"]:
        publish(version)
    expected = ["0.9", "0.9.post1", "0.9.1", "0.10", "0.11", "1.0rc1"]
    assert releases.line("1.0rc1", "0.9") == expected


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def versions_found(cache, *options):
    """The releases from 1.0 to 1.2, and the one that is installed for 1.1."""
    environments = Environments(cache, options)
    line = Releases("squarelib", [], environments).line("1.0", "1.2")
    python = environments.python_with(
        environments.resolve_near_installed(["squarelib==1.1"]), "squarelib"
    )
    (installed,) = Path(python).parents[1].rglob("*.dist-info")
    return line, installed.stem


EXPECTED = (["1.0", "1.1", "1.2"], "squarelib-1.1")


@pytest.fixture
def three_releases():
    for version in EXPECTED[0]:
        publish(version)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", "[tool.uv]\noverride-dependencies = ['squarelib==1.2']"),
        ("pyproject.toml", "[tool.uv]\nconstraint-dependencies = ['squarelib!=1.1']"),
        ("pyproject.toml", "[tool.uv.pip]\noutput-file = 'requirements.txt'\ntarget = 'vendor'"),
        ("uv.toml", "constraint-dependencies = ['squarelib!=1.1']"),
        ("config/uv/uv.toml", "[pip]\noutput-file = 'requirements.txt'"),
        ("constraints.txt", "squarelib!=1.1"),
    ],
)
def test_uv_settings_neither_choose_the_release_nor_write_into_the_project(
    three_releases, file, text, tmp_path, monkeypatch
):
    write(file, text)
    write("requirements.txt", "mine")
    if file == "constraints.txt":
        monkeypatch.setenv("UV_CONSTRAINT", file)
    assert versions_found(tmp_path / "cache", "--no-index", "--find-links=wheels") == EXPECTED
    assert Path("requirements.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("pyproject.toml", "[tool.uv]\nno-index = true\nfind-links = ['wheels']"),
        ("uv.toml", "[pip]\nno-index = true\nfind-links = ['wheels']"),
        ("uv.toml", "[[index]]\nname = 'ours'\nurl = 'wheels'\nformat = 'flat'\ndefault = true"),
        ("config/uv/uv.toml", "no-index = true\nfind-links = ['{root}/wheels']"),
    ],
)
def test_index_settings_still_apply(three_releases, file, text, tmp_path, monkeypatch):
    write(file, text.format(root=tmp_path))
    write("member/pyproject.toml", "[tool.uv]\npackage = true")
    monkeypatch.chdir("member")
    assert versions_found(tmp_path / "cache") == EXPECTED


def test_an_override_in_the_users_own_settings_is_named(three_releases, capsys):
    write("config/uv/uv.toml", "override-dependencies = ['squarelib==1.2']")
    assert bisect("--good=1.0", "--bad=1.2") == 4
    assert "uv gave squarelib==1.2 for squarelib==1.0" in capsys.readouterr().err


def test_a_release_is_not_judged_by_another_version(three_releases, releases):
    write("config/uv/uv.toml", "override-dependencies = ['squarelib==1.2']")
    with pytest.raises(ValueError, match=r"uv gave squarelib==1\.2"):
        judged(releases, "1.0")


def test_a_release_is_not_judged_by_an_editable_install(releases, tmp_path, monkeypatch):
    publish("1.0", WRONG)
    write("source/squarelib.py", RIGHT)
    write("site/editable.pth", "import editable")
    write(
        "site/editable.py",
        "import sys, importlib.machinery as m\n"
        "class Editable:\n"
        "    def find_spec(name, path=None, target=None):\n"
        f"        return m.PathFinder.find_spec(name, [{str(tmp_path / 'source')!r}])\n"
        "sys.meta_path.insert(0, Editable)\n",
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "skipped (cannot import squarelib 1.0: an import hook" in str(judged(releases, "1.0"))


def test_a_damaged_environment_is_not_deleted(three_releases, tmp_path):
    arguments = (tmp_path / "cache", "--no-index", "--find-links=wheels")
    versions_found(*arguments)
    (home,) = Path("cache").iterdir()
    (home / "bin/python").unlink()
    write(home / "notes.txt", "mine")
    assert versions_found(*arguments) == EXPECTED
    assert (home / "notes.txt").read_text() == "mine"


def test_a_cache_that_cannot_be_written_is_named(three_releases, tmp_path, capsys):
    write("cache", "mine")
    assert bisect("--good=1.0", "--bad=1.2") == 4
    assert f"File exists: '{tmp_path / 'cache'}'" in capsys.readouterr().err
    assert Path("cache").read_text() == "mine"


def test_an_environment_is_kept_until_its_wheel_changes(releases):
    publish("1.0", requires=["helper"])
    publish("1.0", "", name="helper")
    assert judged(releases, "1.0").state == "passes"
    (environment,) = Path("cache").iterdir()
    (environment / "untouched").touch()
    assert judged(releases, "1.0").state == "passes"
    assert list(Path("cache").glob("*/untouched")) == [environment / "untouched"]
    publish("1.0", UNIMPORTABLE, requires=["helper"])
    assert judged(releases, "1.0").state == "skipped"


def test_where_the_guards_cannot_work_the_other_checks_still_run(releases):
    without_hooks = (
        "from gradharness.backends import numpy as backend\n"
        "create = backend.create\n"
        "backend.create = lambda device: create(device) if device == 'cpu' else backend.no_hook\n"
    )
    publish("1.0", without_hooks + WRONG)
    judgement = judged(releases, "1.0")
    assert (judgement.state, judgement.checks) == ("fails", {"gradient"}), judgement.detail
    assert judgement.detail.endswith("on the cpu, without guards")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--good=main", "--bad=1.0"], "'main' is not a version"),
        (["--good=1.0", "--bad=1.0.0"], "the same release"),
        (["--good=1.0", "--bad=7"], "no release of squarelib is numbered 7"),
        (["--good=1.0", "--bad=2.0", "--package=squarelib>1"], "takes a name"),
        (["--good=1.0", "--bad=2.0", "--package=absent"], "no release of absent"),
        (["--good=1.0", "--bad=2.0", "--grad-backend=jax"], "runs on numpy, not on jax"),
        (["--good=1.0", "--bad=2.0", "--setup=make"], "--setup is for commits"),
    ],
)
def test_bad_input_is_named(arguments, complaint, capsys):
    publish("1.0")
    publish("2.0")
    assert bisect(*arguments) == 4
    assert complaint in capsys.readouterr().err
