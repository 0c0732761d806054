"""The top-level keys of a case. Rules that involve several keys are in `consistency`."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, InstanceOf, model_validator
from pydantic.json_schema import SkipJsonSchema

from gradharness.cases.errors import Origin
from gradharness.cases.schema import field_types as types
from gradharness.cases.schema import sections
from gradharness.cases.schema.field_types import Keyed, Several
from gradharness.cases.schema.inputs import (
    ArraySpec,
    ConstSpec,
    Dim,
    Input,
    ModuleSpec,
    dims_of,
    rewritten,
    walk,
)
from gradharness.cases.schema.ranks import MeshAxes, ranks_of, with_axes_as_dims
from gradharness.cases.schema.sections import Rules, ToleranceSpec, code_for
from gradharness.core import names
from gradharness.core.ranks import AxisType, Ranks
from gradharness.core.results import CaseInfo


class Case(Rules):
    internal_fields: ClassVar[frozenset[str]] = frozenset({"origin", "variables"})
    preprocessed_keys: ClassVar[tuple[str, ...]] = ("matrix",)

    name: types.ItemName
    title: types.Prose
    source: str | None = None
    description: str | None = None
    tags: Several[types.Prose] = Field(default_factory=list)
    named_backends: Several[types.BackendName] | None = Field(None, alias="backends")
    dims: Keyed[types.PythonName, sections.ShortDim] = Field(default_factory=dict)
    inputs: Keyed[types.PythonName, Input]
    ranks: MeshAxes = Field(default_factory=list)  # the dims that are the axes of a mesh
    placements: dict[str, Any] = Field(default_factory=dict)
    axis_type: Annotated[AxisType, types.word("axis type", AxisType)] = "auto"
    code: sections.Code
    bugs: Keyed[types.ItemName, sections.Bug] = Field(default_factory=dict)
    writes: Several[types.Prose] = Field(default_factory=list)  # inputs, or "cotangent"
    expect: sections.Expect | None = None
    requires: Several[types.Prose] = Field(default_factory=list)
    overrides: Keyed[types.BackendName, Rules] = Field(default_factory=dict)
    timeout: Annotated[types.Amount, Field(gt=0)] = 120
    known: Several[sections.Known] = Field(default_factory=list)
    fuzz: sections.ShortFuzz = Field(default_factory=sections.Fuzz)
    slow: bool = False
    seed: Annotated[int, Field(ge=0)] | None = None  # in place of the run's

    origin: SkipJsonSchema[InstanceOf[Origin]] = Field(default_factory=Origin)
    variables: SkipJsonSchema[dict[str, Any]] = Field(default_factory=dict)  # from `matrix`

    _axes_as_dims = model_validator(mode="before")(with_axes_as_dims)

    @property
    def mesh(self) -> Ranks | None:
        sizes = {name: self.dims[name].default for name in self.ranks}
        return ranks_of(sizes, self.placements, self.axis_type) if sizes else None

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
        """The size of each dim in the example."""
        return {name: dim.default for name, dim in self.dims.items()}

    @property
    def arrays(self) -> dict[str, ArraySpec]:
        return {path: spec for path, _, spec in walk(self.inputs) if isinstance(spec, ArraySpec)}

    @property
    def modules(self) -> dict[str, ModuleSpec]:
        return {path: spec for path, _, spec in walk(self.inputs) if isinstance(spec, ModuleSpec)}

    @property
    def written_dims(self) -> set[str]:
        """The dims that the inputs and `ranks` name. A module's factory may take others."""
        return {*self.ranks, *(dim for _, _, spec in walk(self.inputs) for _, dim in dims_of(spec))}

    @property
    def choices(self) -> dict[str, ConstSpec]:
        """The constants that fuzzing draws other values for."""
        return {p: s for p, _, s in walk(self.inputs) if isinstance(s, ConstSpec) and s.choices}

    @property
    def fuzzes(self) -> bool:
        drawable = (
            self.written_dims
            or (self.modules and self.dims)
            or any(spec.shape is not None for spec in self.arrays.values())
            or self.choices
            or self.fuzz.programs
            or self.fuzz.dtypes
            or self.fuzz.containers
        )
        return self.fuzz.examples != 0 and bool(drawable)

    def with_arrays(self, changes: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return the case with some keys changed in the arrays at these paths, unvalidated."""

        def change(path: str, spec: Input) -> Input:
            return spec.model_copy(update=changes[path]) if path in changes else spec

        return self.model_copy(update={"inputs": rewritten(self.inputs, change)})

    def runnable(self, name: str) -> Dim:
        """Return a dim as fuzzing and `scaling` see it. `overflow` keeps `max` to itself."""
        in_outline = any("overflow" in (r.checks or ()) for r in (self, *self.overrides.values()))
        return self.dims[name].model_copy(update={"max": None}) if in_outline else self.dims[name]

    def fuzzed_sizes(self, dim: str) -> range:
        own, span = self.runnable(dim).sizes, self.fuzz.dims.get(dim) or sections.Span()
        low = own.start if span.min is None else span.min
        return range(low, own.stop if span.max is None else span.max + 1)

    def rules_on(self, backend: names.BackendName) -> Rules:
        """Return the rules with the backend's overrides: mappings merge, and `checks` replaces."""
        own = self.overrides.get(backend) or Rules()
        tolerances = (t.model_dump(exclude_none=True) for t in (self.tolerance, own.tolerance) if t)
        return Rules.model_construct(
            checks=self.checks if own.checks is None else own.checks,
            skip=self.skip | own.skip,
            allow=self.allow | own.allow,
            tolerance=ToleranceSpec(**{key: value for t in tolerances for key, value in t.items()}),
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
    """Return the format as JSON Schema, for editors."""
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
