"""What a run found, as plain data: `results.json` holds these classes field for field."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from gradharness.core.names import CheckName, GuardName, Phase

CallKind: TypeAlias = Literal["check", "guard", "drop-in"]  # a call from Python
Kind: TypeAlias = Literal["example", "fuzz", "bug", CallKind]
Outcome: TypeAlias = Literal["passed", "failed", "inconclusive", "known", "fixed", "skipped"]
Status: TypeAlias = Literal["passed", "failed", "inconclusive", "not_applicable", "skipped"]
# Who is at fault for a finding. Only "code" is evidence about the function under test: "loading" is
# a failed import or a syntax error, and "harness" is gradharness itself.
Fault: TypeAlias = Literal["code", "loading", "harness"]
LeafVerdict: TypeAlias = Literal["right", "wrong", "unverified"]

CALL_KINDS: tuple[CallKind, ...] = get_args(CallKind)
NOWHERE = "none"  # the device of an item that was skipped before its backend was loaded


@dataclass(frozen=True)
class ArrayInfo:
    """An array's shape, dtype and device, which a gradient must share with its input."""

    shape: tuple[int, ...]
    dtype: str
    device: str | None  # "cpu", "sim", "cuda:0"; None for a traced value that is nowhere yet
    committed: bool = True  # False for a JAX array that follows the data it is used with

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} on {self.device or 'no device yet'}"


@dataclass(frozen=True)
class RelatedLine:
    """The other side of a call into a dependency: the library's line, or the user's."""

    role: Literal["inside", "called from"]
    file: str
    line: int
    text: str | None = None


@dataclass(frozen=True)
class Event:
    """An operation that a guard saw."""

    check: GuardName
    phase: Phase
    operation: str
    file: str | None = None
    line: int | None = None
    note: bool = False  # shown, but fails nothing
    count: int = 1
    related: RelatedLine | None = None


@dataclass(frozen=True)
class ErrorMap:
    """A window on a wrong array, for a heat map. None marks an element that was not judged."""

    errors: list[list[float | None]]  # the error, as a multiple of what is tolerated
    origin: tuple[int, ...]  # the index of the window's first element


@dataclass(frozen=True)
class Growth:
    """How the number of operations grows with a dim."""

    dim: str
    sizes: list[int]
    operations: list[int]


@dataclass(frozen=True)
class Finding:
    check: CheckName
    phase: Phase
    message: str
    file: str | None = None
    line: int | None = None
    text: str | None = None  # the source of that line
    leaf: str | None = None
    count: int = 1
    error_map: ErrorMap | None = None
    growth: Growth | None = None
    fault: Fault = "code"
    exception: str | None = None  # the name of its class, if the code raised
    related: RelatedLine | None = None
    mismatch: "LeafReport | None" = None  # an input, and a cotangent that does not match it
    culprit: str | None = None  # the rule, module or operation that is wrong by itself
    accepted: str | None = None  # why it fails nothing: `known`, or the file of accepted findings


@dataclass(frozen=True)
class Remark:
    """What a check says that is not a failure: a note, or why it could not run or decide."""

    check: CheckName
    status: Literal["note", "inconclusive", "not_applicable", "skipped"]
    message: str
    topic: Literal["unaudited"] | None = None  # for the remarks that code looks for


Report: TypeAlias = Finding | Remark  # what a check yields


@dataclass(frozen=True)
class LeafReport:
    path: str
    input: ArrayInfo
    gradient: ArrayInfo | None  # None for a leaf that is not differentiated, or after an error
    verdict: LeafVerdict | None = None  # None if `gradient` did not look at it


@dataclass(frozen=True)
class DriverCounts:
    """What the CUDA driver did during one pass."""

    kernels: int = 0
    device_to_host: int = 0
    host_to_device: int = 0


@dataclass(frozen=True)
class FuzzReport:
    draws: int
    sizes: dict[str, list[int]] = field(default_factory=dict)  # by dim
    layouts: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    undecided: int = 0  # draws on which the function was not smooth or not finite
    shrunk_case: str | None = None  # the smallest failing draw, as the text of a case file
    shrunk_file: str | None = None  # where that was written


@dataclass(frozen=True, kw_only=True)
class Result:
    id: str = ""
    case: str = ""
    backend: str
    device: str
    kind: Kind = "example"
    outcome: Outcome
    reason: str | None = None  # why the outcome is what it is, where the findings do not say
    bug: str | None = None
    checks: dict[CheckName, Status] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    remarks: list[Remark] = field(default_factory=list)
    leaves: list[LeafReport] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    audit: dict[Phase, DriverCounts] | None = None  # None when the driver was not watched
    fuzz: FuzzReport | None = None
    seconds: float = 0.0
    rerun: str | None = None
    machine: int = 0  # in a merged run, an index into `Run.machines`


@dataclass(frozen=True, kw_only=True)
class CaseInfo:
    """What a reader of the report needs to know of a case."""

    name: str
    title: str
    file: str
    line: int  # where `text` starts in the file
    text: str
    source: str | None = None
    description: str | None = None
    tags: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Environment:
    python: str
    packages: dict[str, str]
    gpu: str | None
    seed: int
    platform: str | None = None
    started: str | None = None  # ISO 8601


@dataclass(frozen=True)
class Shard:
    """One part of a split. The shards of one split differ only in `part`."""

    part: int
    parts: int
    options: str = ""  # those that choose the device and the backends
    dealt: str = ""  # a digest of the list of tests that was split

    def __str__(self) -> str:
        return f"{self.part}/{self.parts}" + (f" ({self.options})" if self.options else "")


@dataclass(frozen=True, kw_only=True)
class Run:
    format: Literal[1] = 1
    environment: Environment
    results: list[Result]
    cases: dict[str, CaseInfo] = field(default_factory=dict)
    machines: list[Environment] = field(default_factory=list)  # of a merged run
    complete: bool = True  # False after an interruption
    shards: list[Shard] = field(default_factory=list)  # those that the results come from
    missing_shards: list[Shard] = field(default_factory=list)  # of a merged run
    problems: list[str] = field(default_factory=list)  # failures of no item: a broken case file
    notices: list[str] = field(default_factory=list)  # what was left out, or not audited
