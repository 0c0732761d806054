"""Run a case's code as a module that `import`, `inspect` and tracebacks can find and read."""

import copy
import itertools
import linecache
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from gradharness.backends import using
from gradharness.backends.protocol import Arrays, Backend
from gradharness.cases.build import arguments
from gradharness.cases.errors import Invalid
from gradharness.cases.schema import inputs
from gradharness.cases.schema.case import Case
from gradharness.cases.schema.inputs import ModuleSpec, StructSpec, walk
from gradharness.cases.schema.sections import code_for
from gradharness.cases.yaml.snippets import Snippet, compiled
from gradharness.core.dtypes import WIDE
from gradharness.core.source_lines import Site, definition_site
from gradharness.core.trees import Flat, flatten
from gradharness.hooking.recorder import quiet
from gradharness.run.observe import blaming, evaluating, seeded
from gradharness.run.problem import Function

_numbers = itertools.count()
_owners: dict[str, weakref.ref[object]] = {}  # by module name; what keeps each in sys.modules
_added: list[str] = []  # to sys.path, for the case that ran last
_ever_added: set[str] = set()


def case_settings(case: Case, backend: Backend, seed: int) -> AbstractContextManager[None]:
    """Return the context to build and run a case in. It undoes changes to framework settings."""
    wide = any(spec.dtype in WIDE for spec in case.arrays.values())
    return backend.evaluating(seed if case.seed is None else case.seed, wide=wide)


def snippets_on(case: Case, backend: Backend, bug: str | None) -> list[Snippet]:
    codes = [case.code]
    if bug is not None and backend.name in case.bug_backends(bug):
        codes.append(case.bugs[bug].code)
    return [snippet for code in codes if (snippet := code_for(code, backend.name))]


class LoadedCode:
    """A case's code, run once on one backend. The methods take the case at any sizes or values."""

    def __init__(self, case: Case, backend: Backend, seed: int, bug: str | None) -> None:
        self.backend, self._seed = backend, seed
        snippets = snippets_on(case, backend, bug)
        with quiet(), using(backend), seeded(seed), blaming("forward"):
            self._code = _execute(case, snippets, backend, owner=self)
        if not callable(getattr(self._code, "f", None)):
            raise Invalid(f"expected it to define the function f, for {backend.name}", "code")
        self._first_line = Site(str(case.origin.path), snippets[0].line(1))
        self._factories: dict[str, tuple[Callable[..., Any], list[str]]] = {}
        builtin = (*inputs.NAMED_CONTAINERS, *inputs.SEQUENCES)
        for path, key, spec in walk(case.inputs):
            if isinstance(spec, StructSpec) and spec.struct not in builtin:
                arguments.defined(self._code, spec.struct, "class", (*key, "struct"), builtin)
            elif isinstance(spec, ModuleSpec):
                factory = arguments.defined(self._code, spec.module, "function", (*key, "module"))
                dims = arguments.dims_taken(factory, list(case.dims), (*key, "module"))
                self._factories[path] = factory, dims

    def defines(self, role: str) -> bool:
        return callable(getattr(self._code, role, None))

    @property
    def factory_dims(self) -> set[str]:
        return {dim for _, dims in self._factories.values() for dim in dims}

    def modules(self, case: Case) -> dict[str, Flat]:
        """Call the factory of each `module:` input, and flatten what it returns."""
        built = {}
        for i, (path, (factory, dims)) in enumerate(self._factories.items()):
            # Two modules from one factory must not come out equal.
            with quiet(), evaluating(self.backend, [], self._seed + i), blaming("forward"):
                module = factory(**{dim: case.sizes[dim] for dim in dims})
            built[path] = flatten(module, self.backend, path)
        return built

    def function(
        self, role: str, case: Case, built: dict[str, Flat], paths: Sequence[str]
    ) -> Function:
        """Return the code's `f` or `reference`, as a function of the arrays at `paths`."""
        f = getattr(self._code, role)
        call = arguments.caller(f, role, list(case.inputs))
        scope = arguments.Scope(self.backend, self._code, case.sizes, built)
        builders = {
            name: arguments.builder(spec, (name,), scope) for name, spec in case.inputs.items()
        }

        def on_arrays(arrays: Arrays, _keeps_module_importable: LoadedCode = self) -> Any:
            by_path = dict(zip(paths, arrays, strict=True))
            return call(**{name: build(by_path) for name, build in builders.items()})

        return Function(self.backend, on_arrays, definition_site(f) or self._first_line)


def _execute(
    case: Case, snippets: Sequence[Snippet], backend: Backend, owner: object
) -> ModuleType:
    """Run the snippets in one fresh module, which can be imported for as long as `owner` lives."""
    path = case.origin.path
    import_beside(case)
    module = ModuleType(f"gradharness_case_{next(_numbers)}")
    vars(module).update(copy.deepcopy(case.variables), xp=backend.xp, __file__=str(path))
    sys.modules[module.__name__] = module
    # Removed here, since a finalizer could run while other code iterates over sys.modules.
    for name in [name for name, alive in _owners.items() if alive() is None]:
        del _owners[name]
        sys.modules.pop(name, None)
    _owners[module.__name__] = weakref.ref(owner)
    for snippet in snippets:
        exec(compiled(snippet, str(path)), vars(module))
    return module


def publish_source(case: Case, snippets: Sequence[Snippet]) -> None:
    """Make `linecache` show the file as Python: the code on its own lines, and the YAML blank."""
    rows: dict[int, str] = {}
    for snippet in {tuple(snippet.lines): snippet for snippet in snippets}.values():
        for line, row in zip(snippet.lines, snippet.text.split("\n"), strict=True):
            rows[line] = f"{rows[line]} {row.strip()}".rstrip() if rows.get(line) else row
    lines = [rows.get(line, "") + "\n" for line in range(1, max(rows) + 1)]
    file = str(case.origin.path)
    linecache.cache[file] = (0, None, lines, file)  # An entry with no mtime never goes stale.


def import_beside(case: Case) -> None:
    """Make the case's folder and the working directory importable.

    They stay so until the next case, since `f` may import when it is called.
    """
    folders = [str(case.origin.path.parent), str(Path.cwd())]
    if _added == folders == sys.path[: len(folders)]:
        return
    for folder in _added:
        if folder in sys.path:
            sys.path.remove(folder)
    sys.path[:0] = _added[:] = folders
    # Two folders may each have their own `mylib`, and a case must never test the other's.
    loaded = sys.modules.copy()
    shadowed = {_top(name) for name, module in loaded.items() if _is_shadowed(name, module)}
    for name in (name for name in loaded if _top(name) in shadowed):
        del sys.modules[name]
    _ever_added.update(folders)


def _is_shadowed(name: str, module: object) -> bool:
    """Return whether this case's folders have a module of the same name as an earlier case's."""
    file = str(getattr(module, "__dict__", {}).get("__file__"))
    home, found, rest = file.rpartition(os.sep + name.replace(".", os.sep))
    if not found or home not in _ever_added:
        return False
    return next((f for f in _added if Path(f + found + rest).exists()), home) != home


def _top(name: str) -> str:
    return name.partition(".")[0]
