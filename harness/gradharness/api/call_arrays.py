"""Finding the arrays in a call `f(*args)`, and repeating the call with others in their place."""

import functools
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, runtime_checkable

from gradharness.api.closures import opened
from gradharness.backends.protocol import Arrays, Backend
from gradharness.core.source_lines import definition_site, positional_names
from gradharness.core.trees import Array, Flat, flatten
from gradharness.run.capture import lacking_requires_grad
from gradharness.run.problem import Function

Rebuild = Callable[[Any], Callable[..., Any]]


@runtime_checkable
class MetadataCopier(Protocol):
    """A backend whose arrays may carry what a copy lacks: a class, attributes, gradient hooks."""

    def has_tensor_metadata(self, array: Array) -> bool: ...

    def copy_tensor_metadata(self, originals: Arrays, copies: Arrays, *, hooks: bool) -> None: ...


def contents(f: Callable[..., Any]) -> tuple[Any, Rebuild]:
    """Return the part of a callable that may hold arrays, and how to rebuild it from that."""
    if isinstance(f, types.MethodType):
        return f.__self__, lambda owner: types.MethodType(f.__func__, owner)
    if isinstance(f, functools.partial):
        inner, rebuild = contents(f.func)
        parts = {"func": inner, "args": f.args, "keywords": f.keywords}
        return parts, lambda p: functools.partial(rebuild(p["func"]), *p["args"], **p["keywords"])
    return f, lambda copy: copy


@dataclass(frozen=True)
class Call:
    backend: Backend
    f: Callable[..., Any]
    own: Flat  # the arrays inside f, such as a module's parameters
    args: list[Flat]
    kwargs: dict[str, Flat]
    # By the id of f or of a plain function beside it: what it closes over, as a callable container.
    closures: Mapping[int, Flat] = field(default_factory=dict)

    @classmethod
    def of(
        cls, backend: Backend, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Self:
        names = argument_names(f, len(args))
        own = flatten(contents(f)[0], backend)
        taken = {*names, *kwargs}
        if any(path.partition(".")[0].partition("[")[0] in {"", *taken} for path in own.paths):
            own = flatten(contents(f)[0], backend, "self")
        positional = [flatten(a, backend, name) for a, name in zip(args, names, strict=True)]
        return cls(
            backend, f, own, positional, {k: flatten(v, backend, k) for k, v in kwargs.items()}
        )

    @classmethod
    def with_closures(
        cls,
        backend: Backend,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        plain: Collection[Callable[..., Any]],
    ) -> Self:
        """Like `of`, with the tensors that the test's own functions close over.

        The other backends' constants follow the data by themselves, or are NumPy's.
        """
        call, functions = cls.of(backend, f, args, kwargs), [f, *plain]
        if backend.name != "torch":
            return call
        found = {
            id(g): flatten(opened(g, backend), backend) for g in functions if inspect.isfunction(g)
        }
        return replace(call, closures={key: flat for key, flat in found.items() if flat.arrays})

    @functools.cached_property
    def closed_over(self) -> Collection[str]:
        """The paths of the arrays that are no argument, and no part of a module that f is."""
        given = {
            id(a) for part in (*self.args, *self.kwargs.values(), self.own) for a in part.arrays
        }
        pairs = zip(self.arrays.paths, self.arrays.arrays, strict=True)
        return dict.fromkeys(path for path, array in pairs if id(array) not in given)

    def lacking_requires_grad(self) -> list[str]:
        pairs = zip(self.arrays.paths, self.arrays.arrays, strict=True)
        given = {path: array for path, array in pairs if path not in self.closed_over}
        return lacking_requires_grad(replace(self.arrays, paths=[*given], arrays=[*given.values()]))

    @functools.cached_property
    def arrays(self) -> Flat:
        """All the call's arrays. One that is given twice is one leaf, under its first name."""
        first: dict[int, tuple[str, Array]] = {}
        state: set[str] = set()
        taken: set[str] = set()
        for part in (*self.args, *self.kwargs.values(), self.own, *self.closures.values()):
            for path, array in zip(part.paths, part.arrays, strict=True):
                if id(array) not in first:
                    name = path if path not in taken else f"{path} ({len(first)})"
                    first[id(array)] = name, array
                    taken.add(name)
                state |= {first[id(array)][0]} if path in part.state else set()
        paths, arrays = [path for path, _ in first.values()], [a for _, a in first.values()]
        return Flat(paths, arrays, state, list)

    def function(self, reference: Callable[..., Any] | None = None) -> Function:
        """Return f, or a `reference` with the same arguments, as a function of `arrays`."""
        f = self.f if reference is None else reference
        holder, rebuild = contents(f)
        own = self.own if reference is None else self._matching_own(flatten(holder, self.backend))
        closure = self.closures.get(id(f))
        position = {id(array): index for index, array in enumerate(self.arrays.arrays)}
        originals, copier = self.arrays.arrays, self._metadata_copier()

        def call(arrays: Arrays) -> Any:
            def new(part: Flat) -> list[Array]:
                return [arrays[position[id(array)]] for array in part.arrays]

            if copier is not None:
                copier.copy_tensor_metadata(originals, arrays, hooks=reference is None)
            copy = rebuild(own.rebuild(new(self.own))) if own else f
            copy = closure.rebuild(new(closure)) if closure else copy
            args = [part.rebuild(new(part)) for part in self.args]
            return _invoke(
                copy, *args, **{k: part.rebuild(new(part)) for k, part in self.kwargs.items()}
            )

        return Function(self.backend, call, definition_site(f))

    def _metadata_copier(self) -> MetadataCopier | None:
        backend = self.backend
        if isinstance(backend, MetadataCopier) and any(
            map(backend.has_tensor_metadata, self.arrays.arrays)
        ):
            return backend
        return None

    def _matching_own(self, theirs: Flat) -> Flat | None:
        if not self.own.arrays:
            return None if theirs.arrays else theirs
        if [a.shape for a in theirs.arrays] != [a.shape for a in self.own.arrays]:
            raise ValueError(
                f"f holds arrays ({', '.join(self.own.paths[:3])}) that the reference would not "
                "see: give a reference that holds the same ones, or pass the module as an "
                "argument, as in check(lambda m, x: m(x), model, x, reference=lambda m, x: ...)"
            )
        return theirs

    def left_on_host(self) -> Iterator[str]:
        """Yield the names that f closes over, and that hold arrays on the host."""
        f = inspect.unwrap(getattr(self.f, "func", self.f))
        code = getattr(f, "forward", f)
        if id(self.f) in self.closures or not (inspect.isfunction(code) or inspect.ismethod(code)):
            return
        closure = inspect.getclosurevars(code)
        for name, value in {**closure.globals, **closure.nonlocals}.items():
            arrays = flatten(contents(value)[0], self.backend).arrays
            if any(self.backend.describe(array).device == "cpu" for array in arrays):
                yield name


def _invoke(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call f, in a frame that `torch.compile` can trace even when f is one of torch's modules."""
    return f(*args, **kwargs)


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """Return the names by which findings call f's first `count` arguments."""
    names = positional_names(getattr(f, "forward", f))
    if not names and count == 1:
        return ["x"]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]
