"""The same tests hold `sim` to a recording of the real GPU, and `cuda` to the live driver too."""

import csv
import sys
from collections import defaultdict
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.conformance.catalogue import FILES_OF, expressions
from tests.conformance.compare import disagreements, recorded

HERE = Path(__file__).parent
EVERY = [(library, expression) for library in FILES_OF for expression in expressions(library)]


def _listed(*, with_other_releases):
    listed = defaultdict(set)
    with (HERE / "disagreements.tsv").open() as table:
        for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE):
            # A row that names releases is for those that work otherwise than the recorded one.
            library, releases = row["library"], row["releases"]
            installed = with_other_releases and find_spec(library) and version(library)
            if not releases or (installed and installed in SpecifierSet(releases)):
                listed[row["library"], row["device"], row["expression"]].add(row["aspect"])
    return dict(listed)


LISTED, EXPECTED = _listed(with_other_releases=False), _listed(with_other_releases=True)


@pytest.fixture(autouse=True)
def distributions_validate(monkeypatch):
    """As when recorded. Any earlier test's torch.compile has turned this off for the process."""
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("library", "expression"), EVERY, ids=[f"{library}-{e.source}" for library, e in EVERY]
)
def test_guards_agree_with_the_gpu_except_as_listed(library, expression, device):
    found = disagreements(library, device, expression)
    assert set(found) == EXPECTED.get((library, device, expression.source), set()), found


@pytest.mark.parametrize("on", ["sim", "cuda"])
@pytest.mark.parametrize("library", FILES_OF)
def test_at_least_99_percent_agree(library, on):
    total = len(expressions(library))
    assert total >= 400
    assert sum(key[:2] == (library, on) for key in LISTED) <= 0.01 * total


def test_no_read_that_the_driver_saw_is_excused():
    assert not [key for key, aspects in EXPECTED.items() if "missed" in aspects]


def test_each_listed_disagreement_is_an_expression_and_is_in_the_manual():
    manual = (HERE.parents[1] / "docs/devices/conformance.md").read_text()
    for library, _, source in LISTED:
        assert source in recorded(library)
        assert f"`{source}`" in manual


@pytest.mark.parametrize("library", FILES_OF)
def test_each_expression_is_recorded_once(library):
    assert list(recorded(library)) == [e.source for e in expressions(library)]


@pytest.mark.parametrize("library", FILES_OF)
def test_the_driver_saw_each_copy_that_a_heading_promises(library):
    for expression in expressions(library):
        row = recorded(library)[expression.source]
        if not row.raises:
            assert row.host_to_device or "upload" not in expression.words, expression
            assert row.device_to_host or "download" not in expression.words, expression
