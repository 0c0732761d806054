"""Disposable virtual environments, made by uv and layered over the current one.

An environment holds only the packages that must differ for one release. It imports the rest from
the current environment, so a case finds its usual packages and no framework is downloaded twice.
"""

import contextlib
import hashlib
import itertools
import json
import os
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

# Of the project's uv settings, only those that say where packages come from are kept. Overrides
# and constraints would change which release is tested, and `output-file` writes into the project.
_LOCATIONS = {"index-url", "extra-index-url", "find-links", "url"}
_ACCESS = {"keyring-provider", "allow-insecure-host", "native-tls", "system-certs", "offline"}
_KEPT = {"pip", "index", "no-index", "index-strategy", "torch-backend", *_LOCATIONS, *_ACCESS}
_DROPPED_VARIABLES = {"UV_OVERRIDE", "UV_CONSTRAINT", "UV_EXCLUDE"}


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    published: datetime | None
    files: str  # URLs and hashes, which distinguish builds of the same version

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


class Environments:
    def __init__(self, cache: Path, index_options: Sequence[str]) -> None:
        self._program = _find_uv()
        self._cache = cache
        self._index_options = index_options
        self._settings = _project_index_settings()
        # Reversed, so that of two installed copies the one that Python imports wins.
        self._installed: dict[str, str] = {
            canonicalize_name(found.name): found.version.partition("+")[0]
            for found in reversed(list(metadata.distributions()))
            if found.name
        }

    def resolve(self, requirements: Sequence[str], *options: str) -> list[Pin]:
        lock = self._compile(requirements, "pylock.toml", "", *options)
        return [_pin(entry) for entry in tomllib.loads(lock).get("packages", [])]

    def resolve_near_installed(self, requirements: Sequence[str]) -> list[Pin]:
        """Resolve, preferring the versions that are installed."""
        installed = "".join(f"{name}=={version}\n" for name, version in self._installed.items())
        pins = self._compile(requirements, "requirements.txt", installed, "--no-annotate")
        return self.resolve(pins.splitlines(), "--no-deps")

    def python_with(self, pins: Iterable[Pin], package: str) -> str:
        """Return the interpreter of an environment with these versions, and its own `package`."""
        needed = [
            pin
            for pin in pins
            if pin.name == package or self._installed.get(pin.name) != pin.version.partition("+")[0]
        ]
        key = hashlib.sha256(repr((sys.version, sys.prefix, needed)).encode()).hexdigest()[:12]
        version = next(pin.version for pin in needed if pin.name == package)
        homes = (self._cache / f"{package}-{version}-{key}-{n}" for n in itertools.count())
        # A folder with no interpreter is damaged, or not ours. Either way it is left alone.
        home = next(h for h in homes if _python(h).exists() or not os.path.lexists(h))
        if not home.exists():
            self._build(home, needed)
        lines = (f"import site; site.addsitedir({entry!a})\n" for entry in _import_path())
        write_atomically(
            next(home.glob("[Ll]ib/**/site-packages")) / "borrowed.pth", "".join(lines)
        )
        return str(_python(home))

    def _build(self, home: Path, pins: Sequence[Pin]) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=self._cache) as folder:
            draft = Path(folder, "environment")
            self._uv("venv", "-q", "--relocatable", f"--python={sys.executable}", draft)
            # uv would serve a rebuilt local wheel from its own cache.
            local = [f"--reinstall-package={pin.name}" for pin in pins if "file:" in pin.files]
            options = [f"--python={_python(draft)}", "--no-deps", *self._index_options, *local]
            self._uv("pip", "install", *options, *map(str, pins))
            try:
                draft.rename(home)
            except OSError:
                if not _python(home).exists():  # If it does, another search was faster.
                    raise

    def _compile(self, requirements: Sequence[str], name: str, preferred: str, *extra: str) -> str:
        """Return the resolution, in the format that the file name `name` implies."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, name)
            if preferred:  # uv keeps the versions in an existing output file wherever it can.
                output.write_text(preferred)
            options = [f"--python={sys.executable}", "--no-header", *self._index_options, *extra]
            return self._uv("pip", "compile", "-", "-o", output, *options, given=requirements)

    def _uv(self, *arguments: str | Path, given: Sequence[str] = ()) -> str:
        """Run uv for a stand-in project. It still reads the user's and the system's settings."""
        env = {name: value for name, value in os.environ.items() if name not in _DROPPED_VARIABLES}
        with tempfile.TemporaryDirectory() as project:
            Path(project, "pyproject.toml").write_bytes(f"tool.uv = {self._settings}".encode())
            command = (self._program, "--color=never", f"--project={project}", *arguments)
            return call(*command, given="\n".join(given), env=env)


def _pin(entry: dict[str, Any]) -> Pin:
    files = [*entry.get("wheels", []), *filter(None, [entry.get("sdist")])]
    if "version" not in entry or not files:
        raise ToolFailed(f"{entry['name']} does not come from an index")
    times = [file["upload-time"] for file in files if "upload-time" in file]
    return Pin(entry["name"], entry["version"], min(times, default=None), repr(files))


def _project_index_settings() -> str:
    """Return the nearest index settings in or above the working directory, as a TOML table."""
    folders = (Path.cwd(), *Path.cwd().parents)
    for file in (folder / name for folder in folders for name in ("uv.toml", "pyproject.toml")):
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8")) if file.is_file() else {}
        except ValueError as error:
            raise ValueError(f"{file}: {error}") from None
        table = table if file.name == "uv.toml" else table.get("tool", {}).get("uv", {})
        if kept := _kept(table):
            return _toml(kept, file.parent)
    return "{}"


def _kept(table: dict[str, Any]) -> dict[str, Any]:
    kept = {key: _kept(v) if key == "pip" else v for key, v in table.items() if key in _KEPT}
    return {key: value for key, value in kept.items() if value != {}}


def _toml(value: Any, folder: Path, key: str = "") -> str:
    """Return a setting as inline TOML, with paths that were relative to `folder` made absolute."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{k} = {_toml(v, folder, k)}' for k, v in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(_toml(item, folder, key) for item in value)}]"
    is_path = key in _LOCATIONS and "://" not in value
    return json.dumps(str(folder / value) if is_path else value, ensure_ascii=False)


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
