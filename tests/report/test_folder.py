import shutil
from pathlib import Path

import pytest

from gradharness.cli.main import main
from gradharness.core.results import FuzzReport
from gradharness.report.folder import (
    JOURNAL,
    PAGE,
    RESULTS,
    SUMMARY,
    ReportFolder,
    write_atomically,
)
from gradharness.report.writer import ReportWriter, publish
from tests.report.samples import RELEASED, environment, result, run


def names(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


@pytest.mark.parametrize("name", [RESULTS, PAGE, SUMMARY, JOURNAL])
@pytest.mark.parametrize(
    "text", ["", "mine", '{"format": 1}', "<!doctype html><title>Mine</title>"]
)
def test_a_file_that_is_not_ours_is_never_replaced(tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text)
    assert main(["report", str(RELEASED / RESULTS), "-o", str(tmp_path)]) == 4
    assert "--grad-report" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: text}


def test_a_file_that_appears_during_the_run_is_kept_too(tmp_path):
    writer = ReportWriter(ReportFolder(tmp_path))
    (tmp_path / PAGE).write_text("mine")
    with pytest.raises(ValueError, match=r"index\.html, which gradharness did not write"), writer:
        writer.publish(run(result()))
    assert (names(tmp_path), (tmp_path / PAGE).read_text()) == ([PAGE, RESULTS, SUMMARY], "mine")


@pytest.mark.parametrize("released", [False, True])
def test_a_new_run_removes_the_last_report_and_nothing_else(tmp_path, released):
    if released:
        shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    else:
        publish(run(result()), tmp_path)
    (tmp_path / "notes.md").write_text("mine")
    with ReportWriter(ReportFolder(tmp_path)) as writer:
        writer.start_run(environment())
        assert names(tmp_path) == [JOURNAL, "notes.md"]


def test_the_report_command_does_not_write_into_a_running_run(tmp_path, capsys):
    with ReportWriter(ReportFolder(tmp_path)) as writer:
        writer.start_run(environment())
        assert main(["report", str(tmp_path)]) == 4
        assert "another run is writing" in capsys.readouterr().err
        assert names(tmp_path) == [JOURNAL]


def test_shrunk_cases_never_replace_each_other(tmp_path):
    def save(name, text):
        failed = result(name, kind="fuzz", outcome="failed", fuzz=FuzzReport(1, shrunk_case=text))
        with ReportWriter(ReportFolder(tmp_path)) as writer:
            return writer.save_shrunk_case(failed, tmp_path).fuzz.shrunk_file

    cases = ["q" * 60 + "_float32", "q" * 60 + "_float64", "a b", "a/b", "a b"]
    files = [save(name, f"title: {name}") for name in cases]
    assert [(tmp_path / file).read_text() for file in files] == [f"title: {c}" for c in cases]
    assert files[2:] == [f"a_b-torch{number}-shrunk.yaml" for number in ("", "-2", "")]


def test_a_failed_write_names_its_file_and_leaves_no_draft(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(IsADirectoryError) as raised:
        write_atomically(tmp_path / "taken", "text")
    assert raised.value.filename == str(tmp_path / "taken")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_on_a_full_disk_the_report_command_keeps_its_input(tmp_path, monkeypatch, capsys):
    def full(*_):
        raise OSError(28, "No space left on device")

    publish(run(result(outcome="failed")), tmp_path)
    before = (tmp_path / RESULTS).read_text()
    monkeypatch.setattr(Path, "write_bytes", full)
    assert main(["report", str(tmp_path)]) == 4
    out, err = capsys.readouterr()
    assert out.startswith("Failed: 1 of 1 item")
    assert f"cannot write {tmp_path / PAGE}: No space left on device" in err
    assert (tmp_path / RESULTS).read_text() == before
