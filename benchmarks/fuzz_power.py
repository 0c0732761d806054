"""Does fuzzing find the planted bugs at the default budget, and spare their correct versions?"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from gradharness.backends import get_backend
from gradharness.cases.build.problem import build_problem
from gradharness.cases.loading import load_file
from gradharness.checks.runner import run
from gradharness.suite.fuzz.search import fuzz_case

PLANTED = Path(__file__).parents[1] / "tests" / "suite" / "fuzz" / "planted.yaml"


def hunt(case, backend, seeds):
    example = run(build_problem(case, backend, seed=0)).outcome
    results = [fuzz_case(case, backend, seed=seed, examples=None) for seed in range(seeds)]
    found = [result for result in results if result.outcome == "failed"]
    minimal = [r for r in found if r.reason.endswith(f"shrunk to {case.description}")]
    latest = max((result.fuzz.draws for result in found), default=0)
    print(
        f"{case.name:22} example {example}, found {len(found)}/{seeds} by draw {latest:3}, "
        f"minimal {len(minimal)}/{seeds}",
        *{result.reason for result in found if result not in minimal},
    )
    return example == "passed" and len(minimal) == seeds


def spare(case, backend, draws):
    patient = case.model_copy(update={"timeout": 3600})
    result = fuzz_case(patient, backend, seed=0, examples=draws)
    print(
        f"{case.name:22} {result.outcome} in {result.fuzz.draws} draws, "
        f"{result.fuzz.undecided} undecided",
        *[found.message for found in result.findings],
    )
    return result.outcome == "passed"


def holds(options, name):
    backend = get_backend(options.backend, options.device)
    (case,) = (case for case in load_file(PLANTED) if case.name == name)
    if case.variables["version"] == "wrong":
        return hunt(case, backend, options.seeds)
    return spare(case, backend, options.draws)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bugs", nargs="*", help="the names of some of them; by default, all")
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--processes", type=int)
    options = parser.parse_args()
    names = [case.name for case in load_file(PLANTED) if options.backend in case.backends]
    names = [name for name in names if not options.bugs or name.rpartition("_")[0] in options.bugs]
    started = time.perf_counter()
    with ProcessPoolExecutor(options.processes, get_context("spawn")) as pool:
        held = list(pool.map(partial(holds, options), names))
    seconds = time.perf_counter() - started
    print(f"{sum(held)} of {len(held)} held on {options.backend}, in {seconds:.0f} s")
    return not all(held)


if __name__ == "__main__":
    sys.exit(main())
