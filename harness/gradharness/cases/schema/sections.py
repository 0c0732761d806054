"""The schema of the sections of a case other than its inputs: `code`, `bugs`, `fuzz` and so on."""

import math
import re
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, Field, PlainValidator, WithJsonSchema, model_validator

from gradharness.cases import limits
from gradharness.cases.errors import Invalid, shown
from gradharness.cases.schema import field_types as types
from gradharness.cases.schema.field_types import Keyed, Model, Several, Shorthand, word
from gradharness.cases.schema.inputs import Dim
from gradharness.cases.yaml.snippets import Snippet
from gradharness.core import names

Pattern: TypeAlias = Literal[
    "random", "zeros", "ties", "whole", "negative", "positive", "small", "large"
]
Container: TypeAlias = Literal["dict", "namedtuple", "dataclass", "list", "tuple"]
_CodeKey: TypeAlias = Literal["default", names.BackendName]


def _is_snippet(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == set(Snippet._fields)


def _snippet(value: Any) -> Snippet:
    if not _is_snippet(value):
        raise Invalid(f"expected Python code, got {shown(value)}; start it with |")
    return Snippet(**value)


def _by_backend(value: Any) -> Any:
    return value if isinstance(value, dict) and not _is_snippet(value) else {"default": value}


def _specifier(text: str) -> str:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise Invalid(f'expected versions such as "<=2.11" or "==2.11.*", got {text!r}') from None
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise Invalid(f"expected a regular expression: {error}") from None
    return text


def _allowance(value: Any) -> float:
    if str(value).casefold() == "any":
        return math.inf
    if not re.fullmatch(r"[0-9]{1,18}(\.0)?", str(value)):
        raise Invalid(f"expected a whole number of events or the word any, got {shown(value)}")
    return int(float(value))


Code = Annotated[
    Keyed[
        Annotated[_CodeKey, word("backend", _CodeKey, pytorch="torch")],
        Annotated[Snippet, PlainValidator(_snippet), WithJsonSchema({"type": "string"})],
    ],
    Shorthand(_by_backend, "string"),
]
Allowance = Annotated[
    float,
    PlainValidator(_allowance),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 0}, {"const": "any"}]}),
]


def code_for(code: Code, backend: names.BackendName) -> Snippet | None:
    return code.get(backend) or code.get("default")


class Bug(Model):
    description: str | None = None
    caught_by: Several[types.CheckName]
    match: Annotated[types.Prose, AfterValidator(_pattern)] | None = None
    backends: Several[types.BackendName] | None = None
    code: Code

    @model_validator(mode="after")
    def _names_its_failure(self) -> Self:
        if not self.caught_by:
            raise Invalid("expected at least one check", "caught_by")
        if "error" in self.caught_by and self.match is None:
            raise Invalid(
                "error needs `match` too, or any typo would count as the bug", "caught_by"
            )
        return self


class Known(Model):
    """An empty `backend`, `device`, `leaf` or `line` means every one."""

    backend: Several[types.BackendName] = Field(default_factory=list)
    device: Several[types.Device] = Field(default_factory=list)
    versions: Annotated[types.Prose, AfterValidator(_specifier)] | None = None
    kind: Literal["fuzz"] | None = None  # only draws fail, and the example is right
    check: Several[types.CheckName]
    leaf: Several[types.Prose] = Field(default_factory=list)  # leaves, or containers of them
    line: Several[types.Count | types.Prose] = Field(default_factory=list)  # code, or FILE:NUMBER
    match: Annotated[types.Prose, AfterValidator(_pattern)] | None = None  # in the message
    reason: types.Prose


class Expect(Model):
    value: Any = None
    grad: dict[str, Any] = Field(default_factory=dict)


class ToleranceSpec(Model):
    rtol: types.Amount | None = None
    atol: types.Amount | None = None


class Rules(Model):
    """The keys that `overrides` may set for one backend."""

    checks: Several[types.OptInName] | None = None
    skip: Keyed[types.CheckName, types.Prose] = Field(default_factory=dict)
    allow: Keyed[types.AllowName, Allowance] = Field(default_factory=dict)
    tolerance: ToleranceSpec | None = None


class Span(Model):
    min: types.Count | None = None
    max: types.Count | None = None


def _number_for(*keys: str) -> Shorthand:
    """Return the shorthand in which one number stands for a mapping with that at each key."""
    return Shorthand(lambda v: v if isinstance(v, dict) else dict.fromkeys(keys, v), "integer")


_ShortSpan = Annotated[Span, _number_for("min", "max")]


class Fuzz(Model):
    """The `fuzz` key. None means the default."""

    examples: Annotated[types.Count, Field(le=limits.DRAWS)] | None = None
    dims: dict[types.PythonName, _ShortSpan] = Field(default_factory=dict)
    layouts: Several[types.Layout] | None = None
    values: Several[Annotated[Pattern, word("kind of values", Pattern)]] | None = None
    dtypes: Several[types.DType] | None = None
    containers: Several[Annotated[Container, word("container", Container)]] | None = None
    checks: Several[types.OptInName] | None = None  # the subset that draws run
    programs: bool = False  # draw generated programs in place of the case's inputs


def _fuzz(value: Any) -> Any:
    switch = str(value).casefold()
    if switch in {"true", "yes", "on"}:
        return {}
    if switch in {"false", "no", "off"}:
        return {"examples": 0}
    return value if isinstance(value, dict) else {"examples": value}


ShortDim = Annotated[Dim, _number_for("default")]
ShortFuzz = Annotated[Fuzz, Shorthand(_fuzz, "boolean", "integer")]
