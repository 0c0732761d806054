import pytest

from gradharness.cli.main import main
from gradharness.core.results import Shard
from gradharness.report.folder import ReportFolder
from gradharness.report.matrix import Column, address, lay_out, shown_result
from gradharness.report.merge import merge
from gradharness.report.storage import load_run
from gradharness.report.verdict import verdict_of
from gradharness.report.writer import ReportWriter, publish
from tests.report.samples import case_info, environment, result, run

GPU = environment(gpu="NVIDIA H100")


def test_shards_are_one_machine_whenever_they_started():
    merged = merge([run(result(name), environment=environment(started=name)) for name in "ab"])
    assert ([r.case for r in merged.results], merged.machines) == (["a", "b"], [])


@pytest.mark.parametrize("outcomes", [("failed", "passed"), ("passed", "failed")])
def test_a_pass_in_another_shard_does_not_hide_a_failure(outcomes):
    merged = merge([run(result(outcome=outcome)) for outcome in outcomes])
    assert [r.outcome for r in merged.results] == ["failed"]
    assert "shown as failed" in merged.notices[0]


def test_one_bad_shard_spoils_the_whole():
    merged = merge([run(result("a")), run(result("b"), complete=False, problems=["broken"])])
    assert (merged.complete, merged.problems) == (False, ["broken"])


def test_a_shard_of_one_split_does_not_stand_in_for_anothers():
    first, second = (run(result(str(k)), shards=[Shard(k, 2)]) for k in (1, 2))
    on_gpu = run(result(device="cuda"), shards=[Shard(2, 2, "--grad-device=cuda")])
    assert verdict_of(merge([merge([first]), second, second])).state == "passed"
    lacking = verdict_of(merge([first, second, on_gpu]))
    assert lacking.headline == "Incomplete: no results of shard 1/2 (--grad-device=cuda)"


@pytest.mark.parametrize(("outcome", "code"), [("passed", 0), ("failed", 1), ("skipped", 1)])
def test_the_command_exits_with_the_verdict(tmp_path, outcome, code):
    publish(run(result(outcome=outcome)), tmp_path)
    assert main(["report", str(tmp_path)]) == code


def test_machines_get_their_own_columns_only_where_they_overlap():
    laptop = run(
        result(backend="numpy"), result(), result(backend="cupy", outcome="skipped", device="none")
    )
    on_gpu = [result(backend=backend, device="cuda") for backend in ("cupy", "torch")]
    merged = merge([laptop, run(result(backend="numpy"), *on_gpu, environment=GPU)])
    assert lay_out(merged).columns == [
        Column("numpy", "sim", 0),
        Column("numpy", "sim", 1),
        Column("cupy", "cuda", None),
        Column("torch", "sim", None),
        Column("torch", "cuda", None),
    ]
    assert len(set(map(address, merged.results))) == len(merged.results)
    assert merge([merged, laptop]) == merged


@pytest.mark.parametrize(
    ("sim", "cuda", "disagree"),
    [
        ({}, {}, False),
        ({}, {"outcome": "failed"}, True),
        ({"outcome": "known"}, {}, True),
        ({"outcome": "failed"}, {"outcome": "failed"}, False),
        ({"outcome": "failed"}, {"outcome": "failed", "failing": ["host_read"]}, True),
        ({"outcome": "skipped"}, {"outcome": "failed"}, False),
    ],
)
def test_where_sim_and_cuda_disagree(sim, cuda, disagree):
    merged = merge([run(result(**sim)), run(result(device="cuda", **cuda), environment=GPU)])
    (row,) = lay_out(merged).rows
    assert bool(row.device_disagreements()) == disagree
    assert not row.backends_disagree()


@pytest.mark.parametrize(
    ("example", "bug", "shown"),
    [
        ("passed", "failed", "failed"),
        ("skipped", "passed", "skipped"),
        ("passed", "skipped", "passed"),
    ],
)
def test_a_cell_is_no_greener_than_its_items(example, bug, shown):
    items = [result(outcome=bug, kind="bug", bug="b"), result(outcome=example)]
    (cell,) = lay_out(run(*items)).rows[0].cells.values()
    assert shown_result(cell).outcome == shown


def test_the_command_merges_without_writing_over_an_input(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    laptop = run(result())
    publish(laptop, tmp_path / "reports")
    publish(run(result(outcome="failed", device="cuda"), environment=GPU), tmp_path / "gpu")

    assert main(["report", "reports", "gpu/results.json", "--baseline", "reports"]) == 1
    assert "1 regressed" in capsys.readouterr().out
    assert load_run("reports") == laptop
    assert "sim and cuda disagree" in (tmp_path / "reports/merged/index.html").read_text()


def test_the_command_reports_a_killed_run_as_incomplete(tmp_path, capsys):
    with ReportWriter(ReportFolder(tmp_path)) as writer:
        writer.start_run(environment())
        writer.add_result(result(), case_info())
    assert main(["report", str(tmp_path)]) == 2
    assert "Incomplete" in capsys.readouterr().out
    assert load_run(tmp_path) == run(result(), complete=False)


def test_an_item_that_was_skipped_unplaced_joins_its_backends_column():
    results = [result("a", device="cuda"), result("b", outcome="skipped", device="none")]
    assert lay_out(run(*results)).columns == [Column("torch", "cuda", None)]
