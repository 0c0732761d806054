"""A failing draw as a case file that needs nothing else."""

from gradharness.backends.protocol import Backend
from gradharness.cases.errors import CaseError
from gradharness.cases.inputs import Dim
from gradharness.cases.loading import load_bytes
from gradharness.cases.parts import Fuzz, code_for
from gradharness.cases.posing import pose
from gradharness.cases.schema import Case
from gradharness.cases.writing import write_case
from gradharness.checks.runner import run
from gradharness.core.names import CheckName
from gradharness.run.observe import RunFailed
from gradharness.suite.fuzz.judging import failed_checks


def standalone(case: Case, backend: Backend, seed: int, check: CheckName) -> str:
    # NumPy stays, as it is the reference.
    backends = [name for name in case.backends if name in {"numpy", backend.name}]
    used = [code_for(case.code, name) for name in backends]
    update = {
        "name": f"{case.name}_{backend.name}_shrunk",
        "description": f"The smallest draw of {case.name} that fails `{check}` on {backend.name}.",
        "named_backends": backends,
        "dims": {name: _admitting_default(dim) for name, dim in case.dims.items()},
        "code": {key: snippet for key, snippet in case.code.items() if snippet in used},
        "overrides": {name: rules for name, rules in case.overrides.items() if name in backends},
        "bugs": {},
        "known": [],
        "fuzz": Fuzz(examples=0),
        "slow": False,
        "seed": seed,
    }
    return write_case(case.model_copy(update=update))


def fails_by_itself(text: str, original: Case, backend: Backend, check: CheckName) -> bool:
    path = original.origin.path
    (case,) = load_bytes(text.encode(), path.with_name(f"{path.stem}-shrunk.yaml"))
    if isinstance(case, CaseError):
        return False
    try:
        return check in failed_checks(run(pose(case, backend, seed=0), only={check}))
    except RunFailed:
        return check == "error"


def _admitting_default(dim: Dim) -> Dim:
    """`fuzz: {dims: ...}` may have drawn a size beyond the dim's own bounds."""
    return dim if dim.default in dim.sizes else Dim(default=dim.default, loop=dim.loop)
