"""Throw-away environments made by uv, each laid over the current one.

An environment holds only what must differ for one release. All else is borrowed from the current
environment, so a case finds what it usually does, and no framework is downloaded twice.
"""

import contextlib
import hashlib
import shutil
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

import gradharness
from gradharness.cli.bisect.tools import ToolFailed, call
from gradharness.report.folder import write_atomically


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    published: datetime | None
    files: str  # their URLs and hashes, which tell apart builds of the same version

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Environments:
    def __init__(self, cache: Path, index_options: Sequence[str]) -> None:
        self._uv = _find_uv()
        self._cache = cache
        self._index_options = index_options
        # Reversed, so that of two copies the one that Python imports is kept.
        self._installed: dict[str, str] = {
            canonicalize_name(found.name): found.version.partition("+")[0]
            for found in reversed(list(metadata.distributions()))
            if found.name
        }

    def resolve(self, requirements: Iterable[str], *options: str) -> list[Pin]:
        lock = self._compile(requirements, "--format=pylock.toml", *options)
        return [_pin(entry) for entry in tomllib.loads(lock).get("packages", [])]

    def resolve_near_installed(self, requirements: Sequence[str]) -> list[Pin]:
        with tempfile.TemporaryDirectory() as folder:
            # uv keeps the versions in an existing output file wherever it can.
            wishes = Path(folder, "wishes.txt")
            wishes.write_text("".join(f"{n}=={v}\n" for n, v in self._installed.items()))
            pins = self._compile(requirements, "--no-annotate", f"--output-file={wishes}")
        return self.resolve(pins.splitlines(), "--no-deps")

    def python_with(self, pins: Iterable[Pin], package: str) -> str:
        """The interpreter of an environment with these versions. `package` is never borrowed."""
        needed = [
            pin
            for pin in pins
            if pin.name == package or self._installed.get(pin.name) != pin.version.partition("+")[0]
        ]
        key = hashlib.sha256(repr((sys.version, sys.prefix, needed)).encode()).hexdigest()[:12]
        version = next(pin.version for pin in needed if pin.name == package)
        home = self._cache / f"{package}-{version}-{key}"
        if not _python(home).exists():
            self._build(home, needed)
        borrowing = (f"import site; site.addsitedir({entry!a})\n" for entry in _import_path())
        packages = next(home.glob("[Ll]ib/**/site-packages"))
        write_atomically(packages / "borrowed.pth", "".join(borrowing))
        return str(_python(home))

    def _build(self, home: Path, pins: Sequence[Pin]) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self._cache) as workshop:
            draft = Path(workshop, "environment")
            call(self._uv, "venv", "-q", "--relocatable", f"--python={sys.executable}", draft)
            # uv would take a local wheel that has been rebuilt from its own cache.
            local = [f"--refresh-package={pin.name}" for pin in pins if "file:" in pin.files]
            self._pip("install", _python(draft), "--no-deps", *local, *map(str, pins))
            if not _python(home).exists():
                shutil.rmtree(home, ignore_errors=True)
                with contextlib.suppress(FileExistsError):  # another search was faster
                    draft.rename(home)

    def _compile(self, requirements: Iterable[str], *options: str) -> str:
        return self._pip(
            "compile", sys.executable, "-", "--no-header", *options, given="\n".join(requirements)
        )

    def _pip(self, verb: str, python: str | Path, *options: str, given: str = "") -> str:
        common = [f"--python={python}", "--color=never", *self._index_options]
        return call(self._uv, "pip", verb, *common, *options, given=given)


def _pin(entry: dict[str, Any]) -> Pin:
    files = [*entry.get("wheels", []), *filter(None, [entry.get("sdist")])]
    if "version" not in entry or not files:
        raise ToolFailed(f"{entry['name']} does not come from an index")
    times = [file["upload-time"] for file in files if "upload-time" in file]
    return Pin(entry["name"], entry["version"], min(times, default=None), repr(files))


def _import_path() -> list[str]:
    entries = [*sys.path, str(Path(gradharness.__file__).parents[1])]
    return [str(Path(entry).resolve()) for entry in entries if Path(entry).is_dir()]


def _python(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def _find_uv() -> str:
    with contextlib.suppress(ImportError, FileNotFoundError):
        import uv

        return str(uv.find_uv_bin())
    if (program := shutil.which("uv")) is None:
        raise ValueError("bisecting releases needs uv: install the extra gradharness[bisect]")
    return program
