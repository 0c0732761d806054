"""The subprocess of one step: `gradharness run`, with imports set to the version under test."""

import json
import site
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import pytest
from packaging.version import Version

from gradharness.cli.commands.run import pytest_arguments


def prepare(package: str = "", version: str = "", tree: str = "", clone: str = "") -> None:
    """Set up imports for a `version` of a `package`, or for the `clone` of a working `tree`."""
    if package:
        _import_release(package, version)
    if tree:
        redirect = _Redirect(Path(tree), Path(clone))
        # The clone's root and src come first, or a copy in site-packages would be tested.
        roots = [clone, f"{clone}/src"]
        sys.path[:] = [*roots, *(str(redirect.in_clone(entry) or entry) for entry in sys.path)]
        sys.meta_path.insert(0, redirect)


def _import_release(package: str, version: str) -> None:
    """Import the package, and exit unless it is this release.

    Later, pytest puts the project's folders on the path, and they may hold the package's source.
    """
    found = metadata.distribution(package)
    if Version(version) not in (Version(found.version), Version(Version(found.version).public)):
        sys.exit(f"cannot import {package} {version}: uv installed {found.version}")
    files = found.files or ()
    tops = {file.parts[0].partition(".")[0] for file in files if file.suffix in (".py", ".so")}
    names = {name for name in tops if name.isidentifier()} - {"test", "tests", "docs", "examples"}
    for name in sorted(names & {package.lower().replace("-", "_")} or names):
        try:
            origin = getattr(import_module(name), "__file__", None)
        except Exception as error:
            sys.exit(" ".join(f"cannot import {name}: {type(error).__name__}: {error}".split()))
        if origin and not Path(origin).is_relative_to(sys.prefix):
            sys.exit(f"cannot import {name} {version}: an import hook prefers {origin}")


class _Redirect:
    """Redirects imports from the working tree, such as an editable install's, to the clone."""

    def __init__(self, tree: Path, clone: Path) -> None:
        self._tree, self._clone = tree, clone
        installed = [sys.prefix, sys.base_prefix, *site.getsitepackages()]
        places = (Path(place).resolve() for place in (*installed, site.getusersitepackages()))
        self._installed = [place for place in places if not tree.is_relative_to(place)]

    def in_clone(self, location: str) -> Path | None:
        path = Path(location).resolve()
        if not path.is_relative_to(self._tree) or path.is_relative_to(self._clone):
            return None
        if any(path.is_relative_to(place) for place in self._installed):
            return None
        return self._clone / path.relative_to(self._tree)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "gradharness":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or not spec.has_location or not (copy := self.in_clone(spec.origin or "")):
            return spec
        folder = copy.parent if spec.submodule_search_locations is None else copy.parent.parent
        if (redirected := PathFinder.find_spec(name, [str(folder)])) is None:
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return redirected


if __name__ == "__main__":
    prepare(**json.loads(sys.argv[1]))
    # Not `gradharness run`, whose child process would lack what `prepare` has set up.
    sys.exit(pytest.main(pytest_arguments(sys.argv[2:])))
