import textwrap

import pytest

from gradharness.cases.loading import load_file


@pytest.fixture
def load(tmp_path):
    """Saves text as a case file and gives its entries."""

    def save_and_load(text, name="case.yaml", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        path.write_bytes(data)
        return load_file(path, **options)

    return save_and_load


@pytest.fixture
def case(load):
    """The one case in some text."""

    def only(text, name="case.yaml"):
        (entry,) = load(text, name)
        if isinstance(entry, Exception):
            raise entry
        return entry

    return only
