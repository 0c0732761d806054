import json
import math
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradharness.core.results import ErrorMap, Finding, Result
from gradharness.report.folder import JOURNAL, ReportFolder
from gradharness.report.storage import from_plain, load_run, read_journal, to_plain
from gradharness.report.writer import ReportWriter, publish
from tests.report.samples import RELEASED, case_info, environment, result, run

MINIMAL = {
    "format": 1,
    "environment": {"python": "3.11.7", "packages": {"torch": "2.13.0"}, "gpu": None, "seed": 0},
    "results": [
        {
            "id": "cases/chunk.yaml::chunk[torch]",
            "case": "chunk",
            "backend": "torch",
            "device": "sim",
            "kind": "example",
            "outcome": "failed",
            "checks": {"scalar_index": "failed"},
            "findings": [{"check": "scalar_index", "phase": "backward", "message": "a loop"}],
            "from_a_later_release": True,
        }
    ],
}


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Result,
        reason=st.text(),
        findings=st.lists(st.builds(Finding, growth=..., line=...), max_size=2),
        leaves=...,
        events=...,
        audit=...,
        fuzz=...,
    )
)
def test_a_result_survives_json(original):
    assert from_plain(Result, json.loads(json.dumps(to_plain(original)))) == original


def test_numpy_numbers_and_infinite_errors_become_strict_json(tmp_path):
    errors = ErrorMap([[np.float32(2), math.inf, math.nan, None]], (np.int64(3),))
    finding = Finding("gradient", "backward", "wrong", error_map=errors)
    publish(run(result(outcome="failed", findings=[finding])), tmp_path)

    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    loaded = load_run(tmp_path).results[0].findings[0].error_map
    assert loaded == ErrorMap([[2, sys.float_info.max, sys.float_info.max, None]], (3,))


def test_lone_surrogates_are_written_as_escapes(tmp_path):
    publish(run(result("caf\udce9", outcome="failed")), tmp_path)
    assert load_run(tmp_path).results[0].case == r"caf\udce9"
    assert r"caf\udce9" in (tmp_path / "index.html").read_text()


def test_the_minimal_file_loads_and_makes_a_report(tmp_path):
    (tmp_path / "given.json").write_text(json.dumps(MINIMAL))
    publish(load_run(tmp_path / "given.json"), tmp_path / "out")
    assert "a loop" in (tmp_path / "out/index.html").read_text()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[]", "not results of gradharness"),
        ({**MINIMAL, "format": 2}, "format 2.*upgrade"),
        ({"format": 1, "results": []}, "environment: Field required"),
        ({**MINIMAL, "results": [{**MINIMAL["results"][0], "outcome": "ok"}]}, "results.0.outcome"),
        ({**MINIMAL, "results": [{**MINIMAL["results"][0], "machine": 2}]}, "machine"),
    ],
)
def test_anything_else_is_refused_with_file_and_cause(tmp_path, content, cause):
    file = tmp_path / "results.json"
    if content is not None:
        file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=f"{re.escape(str(file))}: .*{cause}"):
        load_run(tmp_path)


def test_a_journal_torn_anywhere_gives_the_results_that_were_whole(tmp_path):
    results = [result("a", reason="two\nlines ✓"), result("b", outcome="failed")]
    with ReportWriter(ReportFolder(tmp_path)) as writer:
        writer.start_run(environment())
        for each in results:
            writer.add_result(each, case_info(each.case))
        written = (tmp_path / JOURNAL).read_bytes()
        writer.publish(run(*results))
    assert not (tmp_path / JOURNAL).exists()

    header, *ends = [match.start() for match in re.finditer(b"\n", written)]
    for length in [*range(header, len(written), 37), *ends, len(written)]:
        (tmp_path / JOURNAL).write_bytes(written[:length])
        whole = results[: sum(end <= length for end in ends)]
        assert read_journal(tmp_path / JOURNAL) == run(*whole, complete=False)


def test_damage_within_a_journal_is_not_passed_over(tmp_path):
    (tmp_path / JOURNAL).write_text(json.dumps(to_plain(run())) + "\n{torn\n{}\n")
    with pytest.raises(ValueError, match=r"journal\.jsonl:2: not a journal entry"):
        read_journal(tmp_path / JOURNAL)


def assert_holds(whole, part):
    """Later releases may add keys, but must keep each key and value of `part`."""
    if isinstance(part, dict):
        for key, value in part.items():
            assert_holds(whole[key], value)
    elif isinstance(part, list):
        for pair in zip(whole, part, strict=True):
            assert_holds(*pair)
    else:
        assert whole == part


def test_results_of_the_first_release_open_whole():
    stored = json.loads((RELEASED / "results.json").read_text())
    loaded = load_run(RELEASED)
    assert_holds(to_plain(loaded), stored)

    findings = [found for each in loaded.results for found in each.findings]
    assert any(found.error_map for found in findings)
    assert any(found.growth for found in findings)
    assert any(each.fuzz and each.fuzz.shrunk_case for each in loaded.results)
    assert {"known", "skipped", "inconclusive"} < {each.outcome for each in loaded.results}
    assert all([loaded.shards, loaded.missing_shards, loaded.problems, loaded.notices])


def test_a_journal_of_the_first_release_opens_whole():
    header, *entries = map(json.loads, (RELEASED / JOURNAL).read_text().splitlines())
    stored = header | {
        "results": [entry["result"] for entry in entries if "result" in entry],
        "cases": {entry["case"]["name"]: entry["case"] for entry in entries if "case" in entry},
        "problems": [entry["problem"] for entry in entries if "problem" in entry],
    }
    assert all(stored[key] for key in ("results", "cases", "problems"))
    assert_holds(to_plain(read_journal(RELEASED / JOURNAL)), stored)
