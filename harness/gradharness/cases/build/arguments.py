"""Build the arguments of `f` from its arrays, and match them to its parameters."""

import collections
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeAlias

from gradharness.backends.protocol import Backend
from gradharness.cases.errors import Invalid, Key, dotted, unknown
from gradharness.cases.schema import inputs
from gradharness.cases.schema.inputs import ConstSpec, SizeSpec, Spec, StructSpec
from gradharness.cases.schema.sizes import resolve
from gradharness.core.trees import Array, Flat

Builder: TypeAlias = Callable[[Mapping[str, Array]], Any]  # from the arrays, by path


@dataclasses.dataclass(frozen=True)
class Scope:
    backend: Backend
    code: ModuleType
    dims: Mapping[str, int]
    modules: Mapping[str, Flat]  # by the input's path


def builder(spec: Spec, path: Key, scope: Scope) -> Builder:
    name = dotted(path)
    match spec:
        case ConstSpec():
            return lambda _: copy.deepcopy(spec.const)
        case SizeSpec():
            return lambda _: resolve(spec.size, scope.dims)
        case inputs.ModuleSpec():
            flat = scope.modules[name]
            return lambda arrays: flat.rebuild([arrays[leaf] for leaf in flat.paths])
        case StructSpec():
            make = _constructor(spec, scope)
            parts = {
                key: builder(child, (*path, key), scope) for key, child in spec.children.items()
            }
            return lambda arrays: make({key: part(arrays) for key, part in parts.items()})
    return lambda arrays: arrays[name]


def _constructor(spec: StructSpec, scope: Scope) -> Callable[[dict[Any, Any]], Any]:
    if spec.struct in inputs.SEQUENCES:
        sequence = list if spec.struct == "list" else tuple
        return lambda parts: sequence(parts.values())
    if spec.struct in inputs.NAMED_CONTAINERS:
        static = tuple(name for name, child in spec.children.items() if _is_static(child))
        cls = _named_container(scope.backend, spec.struct, tuple(spec.children), static)
    else:
        cls = getattr(scope.code, spec.struct)
    return lambda parts: cls(**parts)


def _is_static(spec: Spec) -> bool:
    if isinstance(spec, StructSpec):
        return all(map(_is_static, spec.children.values()))
    return isinstance(spec, ConstSpec | SizeSpec)


@functools.cache
def _named_container(
    backend: Backend, kind: str, fields: tuple[str, ...], static: tuple[str, ...]
) -> Any:
    if kind != "dataclass":
        return dict if kind == "dict" else collections.namedtuple("Struct", fields)
    cls = dataclasses.make_dataclass("Struct", fields)
    backend.declare_struct(cls, static)
    return cls


def defined(code: ModuleType, name: str, kind: str, key: Key, others: Sequence[str] = ()) -> Any:
    """Return the function or class that the code defines under this name."""
    if callable(found := getattr(code, name, None)):
        return found
    names = [other for other, value in vars(code).items() if callable(value) and other[0] != "_"]
    raise Invalid(unknown(f"{kind} in `code`:", name, [*others, *names]), *key)


def dims_taken(factory: Callable[..., Any], dims: Sequence[str], key: Key) -> list[str]:
    parameters = _parameters(factory) or []
    for parameter in filter(_is_required, parameters):
        if parameter.name not in dims:
            raise Invalid(f"it takes an {unknown('dim', parameter.name, dims)}", *key)
    return [parameter.name for parameter in parameters if parameter.name in dims]


def caller(f: Callable[..., Any], role: str, names: Sequence[str]) -> Callable[..., Any]:
    """Wrap `f` to take the inputs by name. Those that it has no name for are passed in order."""
    parameters = _parameters(getattr(f, "forward", f))
    if parameters is None:
        return lambda **inputs: f(*inputs.values())
    kinds = [parameter.kind for parameter in parameters]
    by_name = [p.name for p in parameters if p.kind in {p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY}]
    slots = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
    rest = [name for name in names if name not in by_name]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        # What comes before *args must go by position too.
        leading = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] if rest else []
        ordered = [name for name in leading if name in names] + rest
    else:
        ordered = slots if set(slots) <= set(rest) else rest[: len(slots)]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for name in (name for name in rest if name not in ordered):
                raise Invalid(
                    unknown(f"argument of {role}:", name, slots + by_name), "inputs", name
                )
    for parameter in filter(_is_required, parameters):
        if parameter.name in by_name and parameter.name not in names:
            raise Invalid(f"{role} takes {parameter.name}, which is not among them", "inputs")
    return lambda **inputs: f(*[inputs.pop(name) for name in ordered], **inputs)


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # as with most compiled functions
        return None


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in {parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD}
    return parameter.default is parameter.empty and not variadic
