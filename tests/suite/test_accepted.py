import random
from dataclasses import replace
from pathlib import Path

import pytest
import scipy.linalg

from gradharness.core.results import Finding, RelatedLine, Result
from gradharness.suite.accepted.file import Entry, read_entries, write_entries
from gradharness.suite.accepted.ratchet import Ratchet
from gradharness.suite.accepted.update import Update

ROOT, TEST = Path(__file__).parent, "test_accepted.py::read"
ENTRY = "  - check: host_read\n    file: a.py\n    code: x.item()\n    tests: {t: 2}\n"
FILE = f"format: 1\naccepted:\n{ENTRY}"


def read(check="host_read", device="sim", status="passed", **details):
    found = Finding(
        check, "forward", **{"message": "a read", "file": __file__, "line": 1} | details
    )
    checks = {"gradient": status, check: "failed"}
    return Result(backend="torch", device=device, outcome="failed", checks=checks, findings=[found])


def accepted(ratchet, result, test=TEST):
    return all(found.accepted for found in ratchet.accept(result, test).findings)


def entries_after(result, entries=(), unfinished=(), **options):
    ratchet = Ratchet(entries, ROOT, accepting=True, **options)
    evidence = ratchet.evidence(ratchet.accept(result, TEST), TEST)
    return Update(entries, [evidence], unfinished, ROOT).entries


def test_an_entry_is_the_same_on_sim_and_cuda():
    assert entries_after(read()) == entries_after(read(device="cuda", message="on cuda:0")) != []


def test_only_a_run_that_could_show_a_finding_removes_it():
    clean = replace(read(), outcome="passed", findings=[], checks={"host_read": "passed"})
    entries = entries_after(read())
    assert entries_after(clean, entries) == []
    assert entries_after(clean, entries, unfinished=[TEST]) == entries
    assert entries_after(replace(clean, checks={"host_read": "not_applicable"}), entries) == entries
    audited = entries_after(read(device="cuda", message="compiled code (cuMemcpy from a.so) reads"))
    assert entries_after(clean, audited) == audited
    assert entries_after(replace(clean, device="cuda"), audited) == []


def test_a_deleted_test_leaves_its_entries():
    (entry,) = entries_after(read())
    deleted = {"gone.py::test_it": 1, "test_accepted.py::test_" + "deleted[1]": 1}
    assert Update([entry.model_copy(update={"tests": deleted})], [], (), ROOT).entries == []
    assert Update([entry], [], (), ROOT).entries == [entry]


@pytest.mark.parametrize(
    "result", [read("gradient", leaf="x"), read("device", status="skipped", exception="Error")]
)
def test_what_may_hide_a_wrong_gradient_is_accepted_by_name_and_for_that_test(result):
    assert entries_after(result) == []
    ratchet = Ratchet(entries_after(result, named=[result.findings[0].check]), ROOT)
    assert accepted(ratchet, result)
    assert not accepted(ratchet, result, "another test")
    assert not accepted(ratchet, replace(result, findings=[replace(result.findings[0], leaf="y")]))


def test_a_fault_of_the_harness_is_never_accepted():
    assert entries_after(read("error", fault="harness"), named=["error"]) == []


def test_an_entry_may_cover_one_guard_in_a_dependency():
    entries = [Entry(check="host_read", package="scipy")]
    ratchet, theirs = Ratchet(entries, ROOT), scipy.linalg.__file__
    assert accepted(ratchet, read(file=theirs, count=99))
    assert accepted(ratchet, read(related=RelatedLine("inside", theirs, 1)))
    assert not accepted(ratchet, read())
    assert not accepted(ratchet, read("transfer", file=theirs))
    assert entries_after(read(file=theirs), entries) == []


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        f"---\n{FILE.rstrip()}".encode(),
    ],
)
def test_the_file_reads_however_it_was_saved(tmp_path, saved):
    (path := tmp_path / "a.yaml").write_bytes(saved)
    expected = [Entry(check="host_read", file="a.py", code="x.item()", tests={"t": 2})]
    assert read_entries(path) == expected
    write_entries(path, expected)
    assert read_entries(path) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE.replace("host_read", "reads"), "a.yaml:3: check: Input should be"),
        (FILE.replace("code", "cod"), "a.yaml:3: cod: Extra"),
        (FILE.replace("t: 2", "t: 0"), "a.yaml:3: tests: t:"),
        (FILE + ENTRY, "a.yaml:7: an earlier entry"),
        (FILE + "  - {check: gradient, package: a}", "a.yaml:7: `package` covers only a guard"),
        (FILE + "<<<<<<< HEAD\n" + ENTRY, "not valid YAML"),
        (FILE.replace("accepted", "acepted"), "expected only `format`"),
        ("- a", "expected a mapping"),
    ],
)
def test_a_broken_file_is_refused_and_left_as_it_is(tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        write_entries(path, [])
    assert path.read_text() == text


def test_any_code_and_any_test_id_survive_the_file(tmp_path):
    rng, path = random.Random(0), tmp_path / "a.yaml"
    words = [*"#:-'\"{}[]&*!|>%@`, \t", "é", "no", "null", "1", "1e3", "x" * 200]

    def text():
        return "".join(rng.choices(words, k=rng.randint(1, 4)))

    for _ in range(10):
        drawn = [Entry(check="transfer", file="a", code=text(), tests={text(): 1}) for _ in words]
        wanted = {entry.place: entry for entry in drawn}
        write_entries(path, list(wanted.values()))
        assert {entry.place: entry for entry in read_entries(path)} == wanted
