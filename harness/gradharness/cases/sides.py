"""A case's code on one backend: the side that is tested, or the side that is the reference."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from gradharness.backends import using
from gradharness.backends.protocol import Arrays, Backend
from gradharness.cases import arguments, modules
from gradharness.cases.errors import Fault
from gradharness.cases.inputs import NAMED_CONTAINERS, SEQUENCES, ModuleSpec, StructSpec, walk
from gradharness.cases.parts import code_for
from gradharness.cases.schema import Case
from gradharness.cases.snippets import Snippet
from gradharness.core.dtypes import WIDE
from gradharness.core.source_lines import Site, definition_site
from gradharness.core.trees import Flat, flatten
from gradharness.hooking.recorder import quiet
from gradharness.run.observe import blaming, evaluating, seeded
from gradharness.run.problem import Function


def surroundings(case: Case, backend: Backend, seed: int) -> AbstractContextManager[None]:
    """To pose and run a case in. A framework setting that its code changes lasts until the end."""
    wide = any(spec.dtype in WIDE for spec in case.arrays.values())
    return backend.evaluating(seed if case.seed is None else case.seed, wide=wide)


def snippets_on(case: Case, backend: Backend, bug: str | None) -> list[Snippet]:
    codes = [case.code]
    if bug is not None and backend.name in case.bug_backends(bug):
        codes.append(case.bugs[bug].code)
    return [snippet for code in codes if (snippet := code_for(code, backend.name))]


class Side:
    """Runs the code once. Its methods take the case again, at other sizes or with other values."""

    def __init__(self, case: Case, backend: Backend, seed: int, bug: str | None) -> None:
        self.backend, self._seed = backend, seed
        snippets = snippets_on(case, backend, bug)
        with quiet(), using(backend), seeded(seed), blaming("forward"):
            self._code = modules.execute(case, snippets, backend, owner=self)
        if not callable(getattr(self._code, "f", None)):
            raise Fault(f"expected it to define the function f, for {backend.name}", "code")
        self._first_line = Site(str(case.origin.path), snippets[0].line(1))
        self._factories: dict[str, tuple[Callable[..., Any], list[str]]] = {}
        builtin = (*NAMED_CONTAINERS, *SEQUENCES)
        for path, key, spec in walk(case.inputs):
            if isinstance(spec, StructSpec) and spec.struct not in builtin:
                arguments.defined(self._code, spec.struct, "class", (*key, "struct"), builtin)
            elif isinstance(spec, ModuleSpec):
                factory = arguments.defined(self._code, spec.module, "function", (*key, "module"))
                dims = arguments.dims_taken(factory, list(case.dims), (*key, "module"))
                self._factories[path] = factory, dims

    @property
    def has_reference(self) -> bool:
        return callable(getattr(self._code, "reference", None))

    @property
    def factory_dims(self) -> set[str]:
        return {dim for _, dims in self._factories.values() for dim in dims}

    def modules(self, case: Case) -> dict[str, Flat]:
        """What each `module:` input's factory returns, taken apart."""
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
        """The code's `f` or `reference`, as a function of the arrays at `paths`."""
        f = getattr(self._code, role)
        call = arguments.caller(f, role, list(case.inputs))
        around = arguments.Surroundings(self.backend, self._code, case.sizes, built)
        builders = {
            name: arguments.builder(spec, (name,), around) for name, spec in case.inputs.items()
        }

        def on_arrays(arrays: Arrays, _keeps_module_importable: Side = self) -> Any:
            by_path = dict(zip(paths, arrays, strict=True))
            return call(**{name: build(by_path) for name, build in builders.items()})

        return Function(self.backend, on_arrays, definition_site(f) or self._first_line)
