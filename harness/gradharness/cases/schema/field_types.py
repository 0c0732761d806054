"""Pydantic types for the schema. They accept unambiguous other spellings, and word the errors."""

import functools
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import ErrorDetails, core_schema

from gradharness.cases.errors import Invalid, shown, unknown
from gradharness.cases.schema.sizes import identifier
from gradharness.core import names

K = TypeVar("K")
T = TypeVar("T")

_EXPECTED = {
    "bool": "true or false",
    "dict": "a mapping",
    "float": "a number",
    "finite": "a finite number",
    "int": "a whole number",
    "list": "a list",
    "model": "a mapping",
    "string": "text",
}


class Model(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        defer_build=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    internal_fields: ClassVar[frozenset[str]] = frozenset()  # not keys of the format
    preprocessed_keys: ClassVar[tuple[str, ...]] = ()  # keys of the format that are not fields

    @classmethod
    @functools.cache
    def key_names(cls) -> list[str]:
        fields = cls.model_fields.items()
        return [field.alias or name for name, field in fields if name not in cls.internal_fields]

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        keys = cls.key_names()
        for key in data:
            if key not in keys:
                raise Invalid(unknown("key", key, [*keys, *cls.preprocessed_keys]), key)
        # A key with no value counts as absent.
        return {key: value for key, value in data.items() if value is not None or key == "const"}


class Shorthand:
    """Annotates a type that has a short form, which `expand` rewrites to the full one."""

    def __init__(self, expand: Callable[[Any], Any], *json_types: str) -> None:
        self._expand, self._json_types = expand, list(json_types)  # none: one item of the list

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self._expand, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        full = handler(schema)
        return {"anyOf": [full, {"type": self._json_types} if self._json_types else full["items"]]}


def word(kind: str, vocabulary: Any, **synonyms: str) -> BeforeValidator:
    """Return a validator for a `Literal` that accepts capitals, synonyms and `torch.` prefixes."""
    choices = get_args(vocabulary)
    spellings = {_normalised(choice): choice for choice in choices} | synonyms

    def recognise(value: Any) -> str:
        if value in choices:
            return str(value)
        if not isinstance(value, str):
            raise Invalid(f"expected one of {', '.join(choices)}, got {shown(value)}")
        if (found := spellings.get(_normalised(value))) is None:
            raise Invalid(unknown(kind, value, choices))
        return str(found)

    return BeforeValidator(recognise)


def _normalised(spelling: str) -> str:
    bare = re.sub(r"^(torch|np|numpy|jnp|cp|xp)\.", "", identifier(spelling).strip().casefold())
    return re.sub(r"[\s_-]", "", bare)


def _listed(value: Any) -> Any:
    if isinstance(value, str) and "," in value:
        value = [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, list) else [value]


def _once_each(values: list[Any]) -> list[Any]:
    return [value for i, value in enumerate(values) if value not in values[:i]]


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise Invalid(f"expected a number, got {shown(value)}")
    return value


def _python_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise Invalid(f"expected a name that Python allows, got {shown(name)}")
    return identifier(name)


def _item_name(name: str) -> str:
    if not name.strip() or re.search(r"::|[/\\\x00-\x1f]", name):
        raise Invalid(f"expected a name on one line, without slashes or '::', got {shown(name)}")
    return name.strip()


def _not_blank(text: str) -> str:
    if not text.strip():
        raise Invalid("expected some text")
    return text.strip()


def _distinct_keys(data: Any, validate: Callable[[Any], Mapping[Any, Any]]) -> Any:
    mapping = validate(data)
    if len(mapping) < len(data):
        raise Invalid(f"two of {', '.join(data)} mean the same")
    return mapping


Keyed = Annotated[dict[K, T], WrapValidator(_distinct_keys)]  # for keys with several spellings
Several = Annotated[list[T], AfterValidator(_once_each), Shorthand(_listed)]
Count = Annotated[int, Field(ge=0, le=10**18), BeforeValidator(_no_boolean)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_no_boolean)]
Prose = Annotated[str, AfterValidator(_not_blank)]
PythonName = Annotated[str, AfterValidator(_python_name)]
ItemName = Annotated[str, AfterValidator(_item_name)]

BackendName = Annotated[names.BackendName, word("backend", names.BackendName, pytorch="torch")]
Device = Annotated[names.Device, word("device", names.Device, gpu="cuda")]
CheckName = Annotated[names.CheckName, word("check", names.CheckName)]
OptInName = Annotated[names.OptInName, word("opt-in check", names.OptInName)]
AllowName = Annotated[names.AllowName, word("guard", names.AllowName)]
Layout = Annotated[names.Layout, word("layout", names.Layout)]
Domain = Annotated[names.Domain, word("domain", names.Domain)]
Place = Annotated[names.Place, word("place", names.Place, cpu="host", cuda="device", gpu="device")]
_C_NAMES = {"half": "float16", "double": "float64", "long": "int64", "boolean": "bool"}
_SHORT_NAMES = {f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)}
DType = Annotated[
    names.DType, word("dtype", names.DType, bf16="bfloat16", **_C_NAMES, **_SHORT_NAMES)
]


def as_invalid(error: ErrorDetails) -> Invalid:
    """Reword one of pydantic's errors in the terms of the case format."""
    key = [part for part in error["loc"] if not str(part).startswith(("<", "[key]"))]
    cause, kind = error.get("ctx", {}).get("error"), error["type"]
    if isinstance(cause, Invalid):
        return Invalid(cause.message, *key, *cause.key)
    if kind == "missing":
        return Invalid("required, but missing", *key)
    expected = _EXPECTED.get(kind.partition("_")[0])
    expected = expected or error["msg"].replace("Input should be", "a value")
    return Invalid(f"expected {expected}, got {shown(error['input'])}", *key)
