"""The fuzz item of a case that says `fuzz: {programs: true}`."""

import time
import zlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gradharness.backends.protocol import Backend
from gradharness.cases.build.problem import ProblemBuilder
from gradharness.cases.discovery import GENERATED
from gradharness.cases.errors import CaseError
from gradharness.cases.loading import load_bytes
from gradharness.cases.schema.case import Case
from gradharness.cases.writing import dump
from gradharness.core.names import CheckName
from gradharness.core.results import Result
from gradharness.suite.fuzz import engine
from gradharness.suite.fuzz.program_generator import programs
from gradharness.suite.fuzz.run_draw import failed_checks, judge
from gradharness.suite.fuzz.tally import Tally

_PROGRAMS = 20
_SHARE_OF_TIMEOUT = 0.75  # after which no further program is run


def fuzz_programs(
    case: Case,
    backend: Backend,
    *,
    seed: int,
    examples: int | None,
    known: Collection[CheckName] = (),
) -> Result:
    """Run programs until one fails a check that is not `known`, and shrink that program."""
    deadline = time.monotonic() + _SHARE_OF_TIMEOUT * case.timeout
    tally, results = Tally([]), dict[str, Result]()
    target: CheckName | None = None

    def fails(program: dict[str, Any]) -> bool:
        nonlocal target
        text = _case_text(program, case, backend, seed)
        if text not in results:
            if results and time.monotonic() > deadline:
                return False
            variant = _loaded(text, case)
            results[text] = judge(ProblemBuilder(variant, backend, seed=seed), variant)
            if target is None:
                tally.add(variant, results[text])
        failed = failed_checks(results[text])
        target = target or next((check for check in failed if check not in known), None)
        return target in failed

    smallest = engine.find(programs(), fails, examples or case.fuzz.examples or _PROGRAMS, seed)
    if smallest is None:
        return tally.result()
    text = _case_text(smallest, case, backend, seed)
    reason = f"program {tally.draws} failed, and shrank to:\n\n{smallest['code'].rstrip()}"
    report = replace(tally.report(), shrunk_case=text)
    return replace(results[text], kind="fuzz", reason=reason, fuzz=report)


def _case_text(program: dict[str, Any], case: Case, backend: Backend, seed: int) -> str:
    return dump(
        {
            "name": f"{case.name}_{backend.name}_{zlib.crc32(repr(program).encode()):08x}",
            "title": "Each gradient of a generated program mirrors its input",
            "backends": list(dict.fromkeys(["numpy", backend.name])),  # NumPy is the reference.
            "seed": seed,
            "fuzz": False,
            **program,
        }
    )


def _loaded(text: str, case: Case) -> Case:
    (loaded,) = load_bytes(text.encode(), case.origin.path.with_name(GENERATED))
    if isinstance(loaded, CaseError):
        raise loaded
    return loaded
