"""The tables of what a real GPU did, one for each library."""

from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).with_name("recorded")


class Row(NamedTuple):
    raises: str  # the exception's type, or nothing
    device_to_host: int
    host_to_device: int
    waits: int = 0  # as torch's sync debug mode counts them; for torch only


def load(library):
    lines = (FOLDER / f"{library}.tsv").read_text().splitlines()[1:]
    cells = (line.split("\t") for line in lines)
    return {source: Row(raises, *map(int, counts)) for source, raises, *counts in cells}


def save(library, rows, folder):
    table = [("expression", *Row._fields), *((source, *row) for source, row in rows.items())]
    folder.mkdir(parents=True, exist_ok=True)
    text = "".join("\t".join(map(str, cells)) + "\n" for cells in table)
    (folder / f"{library}.tsv").write_text(text)
