"""A call `f(*args)` taken apart into its arrays, and put together again around others."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from gradharness.backends.protocol import Arrays, Backend
from gradharness.core.source_lines import definition_site
from gradharness.core.trees import Array, Flat, flatten
from gradharness.run.problem import Function

Rebuild = Callable[[Any], Callable[..., Any]]


@runtime_checkable
class MetadataCopier(Protocol):
    """A backend whose arrays may carry what a copy lacks: a class, attributes, gradient hooks."""

    def has_tensor_metadata(self, array: Array) -> bool: ...

    def copy_tensor_metadata(
        self, originals: Arrays, stand_ins: Arrays, *, hooks: bool
    ) -> None: ...


def contents(f: Callable[..., Any]) -> tuple[Any, Rebuild]:
    """Whatever in a callable may hold arrays, and how to make the callable from that."""
    if isinstance(f, types.MethodType):
        return f.__self__, lambda owner: types.MethodType(f.__func__, owner)
    if isinstance(f, functools.partial):
        inner, rebuild = contents(f.func)
        parts = {"func": inner, "args": f.args, "keywords": f.keywords}
        return parts, lambda p: functools.partial(rebuild(p["func"]), *p["args"], **p["keywords"])
    return f, lambda twin: twin


@dataclass(frozen=True)
class Call:
    backend: Backend
    f: Callable[..., Any]
    own: Flat  # the arrays inside f, such as a module's parameters
    args: list[Flat]
    kwargs: dict[str, Flat]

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

    @functools.cached_property
    def arrays(self) -> Flat:
        """An array that is given twice is one leaf, under its first name."""
        first: dict[int, tuple[str, Array]] = {}
        state: set[str] = set()
        for part in (*self.args, *self.kwargs.values(), self.own):
            state |= part.state
            for path, array in zip(part.paths, part.arrays, strict=True):
                first.setdefault(id(array), (path, array))
        paths, arrays = [path for path, _ in first.values()], [a for _, a in first.values()]
        return Flat(paths, arrays, state, list)

    def function(self, stand_in: Callable[..., Any] | None = None) -> Function:
        """f as a function of `arrays`; or `stand_in`, which takes the same arguments."""
        f = self.f if stand_in is None else stand_in
        holder, rebuild = contents(f)
        own = self.own if stand_in is None else self._twin_of_own(flatten(holder, self.backend))
        position = {id(array): index for index, array in enumerate(self.arrays.arrays)}
        originals, copier = self.arrays.arrays, self._metadata_copier()

        def call(arrays: Arrays) -> Any:
            def new(part: Flat) -> list[Array]:
                return [arrays[position[id(array)]] for array in part.arrays]

            if copier is not None:
                copier.copy_tensor_metadata(originals, arrays, hooks=stand_in is None)
            twin = rebuild(own.rebuild(new(self.own))) if own else f
            args = [part.rebuild(new(part)) for part in self.args]
            return _invoke(
                twin, *args, **{k: part.rebuild(new(part)) for k, part in self.kwargs.items()}
            )

        return Function(self.backend, call, definition_site(f))

    def _metadata_copier(self) -> MetadataCopier | None:
        backend = self.backend
        if isinstance(backend, MetadataCopier) and any(
            map(backend.has_tensor_metadata, self.arrays.arrays)
        ):
            return backend
        return None

    def _twin_of_own(self, theirs: Flat) -> Flat | None:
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
        """The names that f closes over, and that hold arrays on the host."""
        f = inspect.unwrap(getattr(self.f, "func", self.f))
        code = getattr(f, "forward", f)
        if not inspect.isfunction(code) and not inspect.ismethod(code):
            return
        closure = inspect.getclosurevars(code)
        for name, value in {**closure.globals, **closure.nonlocals}.items():
            arrays = flatten(contents(value)[0], self.backend).arrays
            if any(self.backend.describe(array).device == "cpu" for array in arrays):
                yield name


def _invoke(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A frame that `torch.compile` can take whole, even when f is one of torch's own modules."""
    return f(*args, **kwargs)


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(getattr(f, "forward", f)).parameters.values())
    except (TypeError, ValueError):  # a built-in function
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if not names and count == 1:
        return ["x"]
    return [names[index] if index < len(names) else f"args[{index}]" for index in range(count)]
