"""Run agreement.py's calls and models.py's models with no GPU, and print one table.

A finding about placement is true if the GPU has it too. Any other is a false alarm unless it is
listed below, or is a planted fault. Exits with 1 on a false alarm or a planted fault that passes.
"""

import argparse
from collections import Counter, defaultdict

import agreement
import models

PLACEMENT = {"device", "host_read", "scalar_index", "sync", "transfer"}
# Model-labelled, by a text in the call.
TRUE_FINDINGS = {
    ".eval()": {"error"},  # cuDNN has no backward pass for a recurrent layer in eval mode.
    "binary_cross_entropy": {"autocast"},  # torch refuses it under autocast.
    "complete_box_iou_loss": {"gradient"},  # It holds a weight fixed, which `allow` would say.
    "log_normal_cdf": {"gradient"},  # docs/findings.md has this one and the next two.
    "liger_cross_entropy": {"layout", "mutation"},
    "liger_fused_linear_cross_entropy": {"gradient", "repeatable"},
    "liger_swiglu": {"mutation", "repeatable"},  # The gradients overwrite the saved inputs.
    "liger_geglu": {"mutation", "repeatable"},
    "liger_rms_norm": {"mutation"},  # The gradient overwrites the cotangent.
    "chunk_simple_gla": {"dtype"},  # It returns float32 for a bfloat16 gate, which torch casts.
}
COLUMNS = ("calls", "verified", "true findings", "false alarms", "not verified", "as on the GPU")


def column_of(source, found, gpu):
    outcome, *failed = found.split()
    if outcome != "failed":
        return "verified" if outcome == "passed" else "not verified"
    listed = (checks for text, checks in TRUE_FINDINGS.items() if text in source)
    true = PLACEMENT.intersection(gpu.split()).union(*listed)
    return "true findings" if true.issuperset(failed) else "false alarms"


def of_calls(text, jobs):
    """Yield a row's name, what a call adds to it, and the seconds."""
    libraries = agreement.libraries(text)
    for source, found, gpu, seconds in agreement.compared(list(libraries), jobs):
        counts = {column_of(source, found, gpu): 1, "as on the GPU": int(found == gpu)}
        yield libraries[source], counts, seconds


def of_models(text, jobs, faults):
    trials = models.trials_of(text, faults=faults)
    rows = list(models.run(trials, jobs, "cpu")) if trials else []
    models.summarise(rows)
    for (_, _, fault), (verdict, _, seconds, *_) in rows:
        failed = "true findings" if fault else "false alarms"
        column = {"passed": "verified", "failed": failed}.get(verdict, verdict)
        yield "planted faults" if fault else "stock models", {column: 1}, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-k", default="", help="only the calls and models that contain this")
    parser.add_argument("--no-faults", action="store_true")
    given = parser.parse_args()
    table, total = defaultdict(Counter), Counter()
    for name, counts, seconds in (
        *of_calls(given.k, given.jobs),
        *of_models(given.k, given.jobs, not given.no_faults),
    ):
        for row in (table[name], total):
            row.update(counts, calls=1, seconds=seconds)
    print(f"\n{'':16}", *COLUMNS, "seconds", sep="  ")
    for name, row in (*table.items(), ("all", total)):
        cells = (f"{row.get(column, '-'):>{len(column)}}" for column in COLUMNS)
        print(f"{name:16}", *cells, f"{row['seconds']:7.0f}", sep="  ")
    raise SystemExit(bool(total["false alarms"] or table["planted faults"]["verified"]))


if __name__ == "__main__":
    main()
