"""The case format. What one key must agree with in another is in `consistency`."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    Field,
    InstanceOf,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from gradharness import names
from gradharness.cases.errors import Fault, shown
from gradharness.cases.fields import (
    Amount,
    BackendName,
    CheckName,
    Count,
    Device,
    DType,
    GuardName,
    ItemName,
    Keyed,
    Layout,
    Model,
    OptInName,
    Prose,
    PythonName,
    Several,
    Shorthand,
    word,
)
from gradharness.cases.inputs import (
    ArraySpec,
    Dim,
    Input,
    ModuleSpec,
    Spec,
    rewritten,
    sizes_in,
    walk,
)
from gradharness.cases.origin import Origin
from gradharness.cases.sizes import dims_in
from gradharness.cases.snippets import Snippet
from gradharness.results import CaseInfo

Pattern: TypeAlias = Literal[
    "random", "zeros", "ties", "whole", "negative", "positive", "small", "large"
]
Container: TypeAlias = Literal["dict", "namedtuple", "dataclass", "list", "tuple"]
_CodeKey: TypeAlias = Literal["default", names.BackendName]


def _is_snippet(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == set(Snippet._fields)


def _snippet(value: Any) -> Snippet:
    if not _is_snippet(value):
        raise Fault(f"expected Python code, got {shown(value)}; start it with |")
    return Snippet(**value)


def _by_backend(value: Any) -> Any:
    return value if isinstance(value, dict) and not _is_snippet(value) else {"default": value}


def _specifier(text: str) -> str:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        SpecifierSet(text)
    except InvalidSpecifier:
        raise Fault(f'expected versions such as "<=2.11" or "==2.11.*", got {text!r}') from None
    return text


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise Fault(f"expected a regular expression: {error}") from None
    return text


def _allowance(value: Any) -> float:
    if str(value).casefold() == "any":
        return math.inf
    if not re.fullmatch(r"[0-9]{1,18}(\.0)?", str(value)):
        raise Fault(f"expected a whole number of events or the word any, got {shown(value)}")
    return int(float(value))


Code = Annotated[
    Keyed[
        Annotated[_CodeKey, word("backend", _CodeKey, pytorch="torch")],
        Annotated[Snippet, PlainValidator(_snippet), WithJsonSchema({"type": "string"})],
    ],
    Shorthand(_by_backend, lambda _: {"type": "string"}),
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
    caught_by: Several[CheckName]
    match: Annotated[Prose, AfterValidator(_pattern)] | None = None
    backends: Several[BackendName] | None = None
    code: Code

    @model_validator(mode="after")
    def _can_be_told_apart(self) -> Self:
        if not self.caught_by:
            raise Fault("expected at least one check", "caught_by")
        if "error" in self.caught_by and self.match is None:
            raise Fault("error needs `match` too, or any typo would count as the bug", "caught_by")
        return self


class Known(Model):
    """An empty `backend` or `device` means every one."""

    backend: Several[BackendName] = Field(default_factory=list)
    device: Several[Device] = Field(default_factory=list)
    versions: Annotated[Prose, AfterValidator(_specifier)] | None = None
    check: Several[CheckName]
    reason: Prose


class Expect(Model):
    value: Any = None
    grad: dict[str, Any] = Field(default_factory=dict)


class Tolerance(Model):
    rtol: Amount | None = None
    atol: Amount | None = None


class Rules(Model):
    """The keys that `overrides` may set for one backend."""

    checks: Several[OptInName] | None = None
    skip: Keyed[CheckName, Prose] = Field(default_factory=dict)
    allow: Keyed[GuardName, Allowance] = Field(default_factory=dict)
    tolerance: Tolerance | None = None


class Span(Model):
    min: Count | None = None
    max: Count | None = None


def _span(value: Any) -> Any:
    return value if isinstance(value, dict) else {"min": value, "max": value}


class Fuzz(Model):
    """None leaves a choice as it is by default."""

    examples: Count | None = None
    dims: dict[PythonName, Annotated[Span, Shorthand(_span, lambda _: {"type": "integer"})]] = (
        Field(default_factory=dict)
    )
    layouts: Several[Layout] | None = None
    values: Several[Annotated[Pattern, word("kind of values", Pattern)]] | None = None
    dtypes: Several[DType] | None = None
    containers: Several[Annotated[Container, word("container", Container)]] | None = None
    checks: Several[OptInName] | None = None  # of the case's own, those that the draws run
    programs: bool = False  # draw generated programs in place of the case's inputs


def _fuzz(value: Any) -> Any:
    switch = str(value).casefold()
    if switch in {"true", "yes", "on"}:
        return {}
    if switch in {"false", "no", "off"}:
        return {"examples": 0}
    return value if isinstance(value, dict) else {"examples": value}


def _dim(value: Any) -> Any:
    return value if isinstance(value, dict) else {"default": value}


class Case(Rules):
    unwritten: ClassVar[frozenset[str]] = frozenset({"origin", "variables"})
    read_earlier: ClassVar[tuple[str, ...]] = ("matrix",)

    name: ItemName
    title: Prose
    source: str | None = None
    description: str | None = None
    tags: Several[Prose] = Field(default_factory=list)
    named_backends: Several[BackendName] | None = Field(None, alias="backends")
    dims: Keyed[PythonName, Annotated[Dim, Shorthand(_dim, lambda _: {"type": "integer"})]] = Field(
        default_factory=dict
    )
    inputs: Keyed[PythonName, Input]
    code: Code
    bugs: Keyed[ItemName, Bug] = Field(default_factory=dict)
    expect: Expect | None = None
    requires: Several[Prose] = Field(default_factory=list)
    overrides: Keyed[BackendName, Rules] = Field(default_factory=dict)
    timeout: Annotated[Amount, Field(gt=0)] = 120
    known: Several[Known] = Field(default_factory=list)
    fuzz: Annotated[Fuzz, Shorthand(_fuzz, lambda _: {"type": ["boolean", "integer"]})] = Field(
        default_factory=Fuzz
    )
    slow: bool = False
    seed: Annotated[Count, Field(lt=2**63)] | None = None  # in place of the run's

    origin: SkipJsonSchema[InstanceOf[Origin]] = Origin()
    variables: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict)  # from `matrix`

    @property
    def backends(self) -> list[names.BackendName]:
        if self.named_backends is not None:
            return self.named_backends
        return [backend for backend in names.BACKENDS if code_for(self.code, backend)]

    def bug_backends(self, name: str) -> list[names.BackendName]:
        bug = self.bugs[name]
        return [
            backend
            for backend in self.backends
            if code_for(bug.code, backend) and (bug.backends is None or backend in bug.backends)
        ]

    @property
    def sizes(self) -> dict[str, int]:
        """Of the dims, in the example."""
        return {name: dim.default for name, dim in self.dims.items()}

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        return {path: spec for path, _, spec in walk(self.inputs) if isinstance(spec, ArraySpec)}

    @property
    def modules(self) -> dict[str, ModuleSpec]:
        return {path: spec for path, _, spec in walk(self.inputs) if isinstance(spec, ModuleSpec)}

    @property
    def written_dims(self) -> set[str]:
        """The dims that the inputs name. A module's factory may take others."""
        sizes = (size for _, _, spec in walk(self.inputs) for _, size in sizes_in(spec))
        return {dim for size in sizes for dim in dims_in(size)}

    @property
    def fuzzes(self) -> bool:
        drawable = (
            self.written_dims
            or (self.modules and self.dims)
            or any(spec.shape is not None for spec in self.arrays.values())
            or self.fuzz.programs
            or self.fuzz.dtypes
            or self.fuzz.containers
        )
        return self.fuzz.examples != 0 and bool(drawable)

    def with_arrays(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """The case with some keys changed in the arrays at these paths. Nothing is validated."""

        def change(path: str, spec: Spec) -> Spec:
            return spec.model_copy(update=changes[path]) if path in changes else spec

        return self.model_copy(update={"inputs": rewritten(self.inputs, change)})

    def fuzzed_sizes(self, dim: str) -> range:
        own, span = self.dims[dim].sizes, self.fuzz.dims.get(dim) or Span()
        low = own.start if span.min is None else span.min
        return range(low, own.stop if span.max is None else span.max + 1)

    def rules_on(self, backend: names.BackendName) -> Rules:
        """With the backend's overrides: mappings merge, and `checks` replaces."""
        own = self.overrides.get(backend) or Rules()
        tolerances = (t.model_dump(exclude_none=True) for t in (self.tolerance, own.tolerance) if t)
        return Rules.model_construct(
            checks=self.checks if own.checks is None else own.checks,
            skip=self.skip | own.skip,
            allow=self.allow | own.allow,
            tolerance=Tolerance(**{key: value for t in tolerances for key, value in t.items()}),
        )

    def info(self) -> CaseInfo:
        return CaseInfo(
            name=self.name,
            title=self.title,
            file=self.origin.file,
            line=self.origin.line,
            text=self.origin.text,
            source=self.source,
            description=self.description,
            tags=self.tags,
        )


def json_schema() -> dict[str, Any]:
    """The format as JSON Schema, for editors."""
    case = Case.model_json_schema()
    definitions = case.pop("$defs")
    case["required"].remove("name")
    case["properties"]["matrix"] = {"type": "null"}
    # A matrix may supply any key and put $variable for any value, so only the keys are checked.
    keys = dict.fromkeys(case["properties"], True) | {"matrix": {"type": "object"}}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gradharness case",
        "$defs": definitions,
        "if": {"required": ["matrix"]},
        "then": {"properties": keys, "additionalProperties": False},
        "else": case,
    }
