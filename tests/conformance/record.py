"""Measure the expressions on a real GPU, with the driver as the judge and none of our hooks.

    python -m tests.conformance.record [--jobs N] [--missing] [--out DIR] [LIBRARY ...]

Each expression runs once to warm up, and once on fresh arrays under CUPTI.
"""

import argparse
import ctypes
import functools
import multiprocessing
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from gradharness.backends import get_backend
from tests.conformance import truth
from tests.conformance.catalogue import FILES_OF, expressions
from tests.conformance.scopes import SCOPE_OF


class Driver:
    """Counts copies. It shares no code with the audit, which is among the things it judges."""

    def __init__(self):
        from cupti import cupti

        self._cupti, self._cuda, self._seen = cupti, ctypes.CDLL("libcuda.so.1"), Counter()
        cupti.activity_register_callbacks(lambda: (1 << 20, 0), self._count)
        cupti.activity_enable(cupti.ActivityKind.MEMCPY)

    def _count(self, records):
        self._seen.update(self._cupti.ActivityMemcpyKind(r.copy_kind).name for r in records)

    def copies(self):
        """Those since the last call, to the host and to the device."""
        context = ctypes.c_void_p()
        self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        self._cuda.cuCtxSetCurrent(context)
        if status := self._cuda.cuCtxSynchronize():
            raise RuntimeError(f"the CUDA context is broken (error {status})")
        self._cupti.activity_flush_all(1)
        seen, self._seen = self._seen, Counter()
        return seen["DTOH"], seen["HTOD"]


@functools.cache
def _bench(library):
    warnings.simplefilter("ignore")
    backend = get_backend(library, "cuda")
    scope = SCOPE_OF[library](backend.xp, backend.accelerator)
    scope.fresh()
    return scope, Driver()


def measure(library, expression):
    scope, driver = _bench(library)
    for _ in ("warm up", "measure"):
        names, raised = scope.fresh(), ""
        driver.copies()
        try:
            with scope.counting_waits() as waits:
                result = eval(expression.compiled(), names)
        except Exception as error:
            result, raised = None, type(error).__name__
        scope.wait(result)
        copies = driver.copies()
    return truth.Row(raised, *copies, len(waits))


def record(library, jobs, missing, folder):
    wanted = expressions(library)
    rows = truth.load(library) if missing else {}
    todo = [expression for expression in wanted if expression.source not in rows]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        measured = pool.map(functools.partial(measure, library), todo, chunksize=8)
        for expression, row in zip(todo, measured, strict=True):
            rows[expression.source] = row
            # After every row, so that a run that is cut short can go on with --missing.
            kept = {e.source: rows[e.source] for e in wanted if e.source in rows}
            truth.save(library, kept, folder)
    print(f"{library}: measured {len(todo)} of {len(wanted)} expressions")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("libraries", nargs="*", default=list(FILES_OF))
    parser.add_argument("--jobs", type=int, default=4, help="processes for each library")
    parser.add_argument("--missing", action="store_true", help="keep the rows already recorded")
    parser.add_argument("--out", type=Path, default=truth.FOLDER)
    options = parser.parse_args()
    for name in options.libraries:
        record(name, options.jobs, options.missing, options.out)
