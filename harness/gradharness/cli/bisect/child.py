"""`gradharness run`, after making sure that imports find the version under test and no other."""

import json
import os
import site
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

import pytest

from gradharness.cli.commands.run import pytest_arguments


def prepare(package: str | None = None, tree: str | None = None, clone: str = "") -> None:
    if package is not None:
        _import_release(package)
    if tree is not None:
        redirect = _Redirect(Path(tree), Path(clone))
        # The clone's root and src come first, or a copy in site-packages would be tested.
        roots = [clone, f"{clone}/src"]
        sys.path[:] = [*roots, *(str(redirect.twin(entry) or entry) for entry in sys.path)]
        sys.meta_path.insert(0, redirect)


def _import_release(package: str) -> None:
    """Now, before pytest puts the project's folders, which may hold its source, on the path."""
    files = metadata.distribution(package).files or ()
    tops = {file.parts[0].partition(".")[0] for file in files if file.suffix in (".py", ".so")}
    names = {name for name in tops if name.isidentifier()} - {"test", "tests", "docs", "examples"}
    for name in sorted(names & {package.lower().replace("-", "_")} or names):
        try:
            import_module(name)
        except Exception as error:
            sys.exit(" ".join(f"cannot import {name}: {type(error).__name__}: {error}".split()))


class _Redirect:
    """Sends an import that would land in the working tree, as an editable install's does, to the
    same place in the clone."""

    def __init__(self, tree: Path, clone: Path) -> None:
        self._tree, self._clone = tree, clone
        installed = [
            sys.prefix,
            sys.base_prefix,
            *site.getsitepackages(),
            site.getusersitepackages(),
        ]
        places = (Path(place).resolve() for place in installed)
        self._installed = [place for place in places if not tree.is_relative_to(place)]

    def twin(self, location: str) -> Path | None:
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
        if spec is None or not spec.has_location or not (twin := self.twin(spec.origin or "")):
            return spec
        folder = twin.parent if spec.submodule_search_locations is None else twin.parent.parent
        if (redirected := PathFinder.find_spec(name, [os.fspath(folder)])) is None:
            raise ModuleNotFoundError(f"No module named {name!r} at this commit", name=name)
        return redirected


if __name__ == "__main__":
    prepare(**json.loads(sys.argv[1]))
    # Not `gradharness run`, whose child process would lack what `prepare` has set up.
    sys.exit(pytest.main(pytest_arguments(sys.argv[2:])))
