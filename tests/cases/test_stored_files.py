"""Case files that version 0.1.0 wrote or accepted. Never edit the files in `format_0_1`.

`every_key` is written by hand, `new` by `gradharness new`, `shrunk` by the fuzzer and `program` by
the program generator. `as_read.txt` is what 0.1.0 read from them, written out again.
"""

from pathlib import Path

import pytest

from gradharness.backends import get_backend
from gradharness.cases.loading import load_all, load_file
from gradharness.cases.writing import write_case
from gradharness.suite.items import items_of, run_item
from gradharness.suite.settings import Settings

FOLDER = Path(__file__).with_name("format_0_1")


def test_every_key_has_the_value_that_it_had():
    cases, errors = load_all([FOLDER])
    assert errors == []
    assert "---\n".join(map(write_case, cases)) == (FOLDER / "as_read.txt").read_text()


@pytest.mark.parametrize(
    ("name", "outcomes"),
    [
        ("every_key", ["passed"] * 10),
        ("new", ["passed"] * 6),
        ("program", ["passed"] * 2),
        ("shrunk", ["failed"]),
    ],
)
def test_it_runs_as_it_did(name, outcomes):
    settings = Settings(fuzz=4)
    results = [
        run_item(item, get_backend(item.backend, "sim"), settings)
        for case in load_file(FOLDER / f"{name}.yaml")
        for item in items_of(case, settings)
        if item.backend in ("numpy", "torch")
    ]
    assert [result.outcome for result in results] == outcomes
    assert name != "shrunk" or [found.check for found in results[0].findings] == ["gradient"]
