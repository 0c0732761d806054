"""The schema of `dims` and `inputs`, which describe the arguments of `f`."""

import math
from collections.abc import Callable, Iterator, Mapping
from keyword import iskeyword
from typing import Annotated, Any, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, Key, dotted, shown, unknown
from gradharness.cases.schema import field_types as types
from gradharness.cases.schema import literals
from gradharness.cases.schema.field_types import Model, Shorthand
from gradharness.cases.schema.sizes import dims_in, resolve

NAMED_CONTAINERS = ("dict", "namedtuple", "dataclass")
SEQUENCES = ("list", "tuple")


class Dim(Model):
    default: types.Count
    min: types.Count | None = None
    max: types.Count | None = None
    loop: bool = False

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.default not in self.sizes:
            raise Invalid(f"expected min <= default <= max, but the default is {self.default}")
        return self

    @property
    def sizes(self) -> range:
        """The sizes that fuzzing draws from."""
        low = min(1, self.default) if self.min is None else self.min
        return range(low, (max(8, 2 * self.default) if self.max is None else self.max) + 1)


def _size(value: Any) -> int | str:
    if isinstance(value, str):
        return value.strip() if dims_in(value) else resolve(value, {})
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise Invalid(f"expected a whole number or a size such as 2*n, got {shown(value)}")


def _bound(value: Any) -> float | str:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return _size(value)
    if isinstance(value, bool) or not math.isfinite(number):
        raise Invalid(f"expected a finite number, got {shown(value)}")
    if isinstance(value, int):
        return value
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _tuple(value: Any) -> Any:
    """Read `(3, 4)` and `n` as lists."""
    if isinstance(value, list):
        return value
    if not isinstance(value, str):
        return [value]
    text = value.strip()
    if text[:1] + text[-1:] in {"()", "[]"} and ("," in text or "(" not in text[1:]):
        text = text[1:-1]
    return [part.strip() for part in text.rstrip(", ").split(",")] if text.strip() else []


def _pair(bounds: list[Any]) -> list[Any]:
    if len(bounds) != 2:
        raise Invalid(f"expected [low, high], got a list of {len(bounds)}")
    return bounds


def _literal(value: Any) -> Any:
    numbers = literals.numbers(value)
    literals.shape_of(numbers)
    return numbers


_AS_TUPLE = Shorthand(_tuple, "string", "integer")
Size = Annotated[int | str, BeforeValidator(_size)]
Bound = Annotated[int | float | str, BeforeValidator(_bound)]


class ArraySpec(Model):
    shape: Annotated[list[Size], _AS_TUPLE] | None = None
    value: Annotated[Any, AfterValidator(_literal)] = None
    dtype: types.DType = "float32"
    device: types.Place = "device"
    range: Annotated[list[Bound], AfterValidator(_pair), _AS_TUPLE] | None = None
    domain: types.Domain | None = None
    layout: types.Layout = "contiguous"
    grad: bool = True

    @model_validator(mode="before")
    @classmethod
    def _dtype_of_value(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("dtype") is None and "value" in data:
            try:
                kinds = set(map(type, literals.elements(literals.numbers(data["value"]))))
            except Invalid:
                return data  # The validator of `value` reports this, under its own key.
            if complex in kinds or kinds == {bool}:
                return data | {"dtype": "complex64" if complex in kinds else "bool"}
        return data

    @model_validator(mode="after")
    def _has_a_shape(self) -> Self:
        if self.shape is None and self.value is None:
            raise Invalid("expected one of the keys shape, value, const, size, struct or module")
        if len(self.shape or literals.shape_of(self.value)) > limits.AXES:
            raise Invalid(f"an array may have at most {limits.AXES} axes")
        return self

    @property
    def inexact(self) -> bool:
        return "float" in self.dtype or "complex" in self.dtype

    @property
    def differentiated(self) -> bool:
        return self.grad and self.inexact

    def drawn_shape(self, dims: Mapping[str, int]) -> literals.Shape:
        if self.shape is None:
            return literals.shape_of(self.value)
        return tuple(resolve(size, dims) for size in self.shape)

    def example_shape(self, dims: Mapping[str, int]) -> literals.Shape:
        return self.drawn_shape(dims) if self.value is None else literals.shape_of(self.value)

    def bounds(self, dims: Mapping[str, int]) -> tuple[float, float] | None:
        if self.range is None:
            return None
        low, high = (end if isinstance(end, float) else resolve(end, dims) for end in self.range)
        return low, high


class ConstSpec(Model):
    const: Any
    choices: list[Any] | None = None  # further values, for fuzzing


class SizeSpec(Model):
    size: Size


class ModuleSpec(Model):
    module: types.PythonName


def _container(name: str) -> str:
    folded = name.casefold().replace("_", "")
    # Not `Dict` or `List`: a class in `code` may well be called that.
    return folded if folded in {"namedtuple", "dataclass"} else name


class StructSpec(Model):
    struct: Annotated[types.PythonName, AfterValidator(_container)]
    fields: "dict[str, Input] | None" = None
    items: "list[Input] | None" = None

    @model_validator(mode="after")
    def _has_children(self) -> Self:
        wanted, other = ("items", "fields") if self.struct in SEQUENCES else ("fields", "items")
        if getattr(self, other) is not None:
            raise Invalid(f"a {self.struct} has {wanted}, not {other}", other)
        if getattr(self, wanted) is None:
            raise Invalid("required, but missing", wanted)
        if refused := [name for name in self.fields or () if not self.can_hold(self.struct, name)]:
            raise Invalid(f"a {self.struct} cannot have a field of this name", "fields", refused[0])
        return self

    @staticmethod
    def can_hold(struct: str, name: str) -> bool:
        hidden = struct == "namedtuple" and name.startswith("_")
        return struct == "dict" or (name.isidentifier() and not iskeyword(name) and not hidden)

    @property
    def children(self) -> "Mapping[Any, Spec]":
        return dict(enumerate(self.items or ())) if self.fields is None else self.fields


Spec: TypeAlias = ArraySpec | ConstSpec | SizeSpec | ModuleSpec | StructSpec
_KINDS = ("const", "size", "module", "struct")


def _mapping(data: Any) -> Any:
    if not isinstance(data, dict):
        example = "{shape: [n]}, {value: [1, 2]} or {const: 2}"
        raise Invalid(f"expected a mapping such as {example}, got {shown(data)}")
    if not any(kind in data for kind in _KINDS):
        for key in data:
            if key not in ArraySpec.key_names():
                raise Invalid(unknown("key", key, [*ArraySpec.key_names(), *_KINDS]), key)
    return data


def _kind(data: Any) -> str:
    keys = data if isinstance(data, dict) else type(data).model_fields
    return next((f"<{kind}>" for kind in _KINDS if kind in keys), "<array>")


Input: TypeAlias = Annotated[
    Annotated[ArraySpec, Tag("<array>")]
    | Annotated[ConstSpec, Tag("<const>")]
    | Annotated[SizeSpec, Tag("<size>")]
    | Annotated[ModuleSpec, Tag("<module>")]
    | Annotated[StructSpec, Tag("<struct>")],
    Field(discriminator=Discriminator(_kind)),
    BeforeValidator(_mapping),
]


def walk(
    specs: Mapping[Any, Spec], path: Key = (), key: Key = ("inputs",)
) -> Iterator[tuple[str, Key, Spec]]:
    """Yield each input at any depth, parents first, with its leaf path and its key in the file."""
    for name, spec in specs.items():
        yield dotted((*path, name)), (*key, name), spec
        if isinstance(spec, StructSpec):
            under = "items" if spec.fields is None else "fields"
            yield from walk(spec.children, (*path, name), (*key, name, under))


def rewritten(
    specs: Mapping[Any, Spec], change: Callable[[str, Spec], Spec], path: Key = ()
) -> dict[Any, Spec]:
    """Return the inputs, with each at any depth replaced by `change(path, spec)`."""
    result = {}
    for name, spec in specs.items():
        if isinstance(spec, StructSpec):
            children = rewritten(spec.children, change, (*path, name))
            named = spec.fields is not None
            update = {"fields": children} if named else {"items": list(children.values())}
            spec = spec.model_copy(update=update)
        result[name] = change(dotted((*path, name)), spec)
    return result


def dims_of(spec: Spec) -> Iterator[tuple[str, str]]:
    """Yield each dim that an input names, with the key under which it does."""
    for key in ("size", "shape", "range"):
        sizes = getattr(spec, key, None) or []
        for size in sizes if isinstance(sizes, list) else [sizes]:
            yield from ((key, dim) for dim in sorted(dims_in(size)))
