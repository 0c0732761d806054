"""List where the guards depart from the real GPU, or from what an expression says of itself.

    python -m tests.conformance.compare LIBRARY [--device cuda] [-k TEXT]

The aspects, which disagreements.tsv names:

    raises                  it raises if and only if it did on the GPU
    reads                   a guard reports a read if and only if the driver saw a copy to the host
    scalar_index, transfer  the guard fires if and only if the expression's heading says so
    sync                    the check fires if and only if torch's sync debug mode saw a wait
    line                    each event is at the expression's own line
    table                   on `cuda`, the driver still reads back where it did when recorded
    missed                  on `cuda`, each expression that reads back has an event
"""

import argparse
import contextlib
import functools
import io
import warnings

from gradharness import guard
from gradharness.backends import get_backend
from gradharness.core.names import GUARDS
from tests.conformance import scopes, truth
from tests.conformance.catalogue import FILES_OF, expressions

recorded = functools.cache(truth.load)


@functools.cache
def _bench(library, device):
    backend = get_backend("numpy" if (library, device) == ("cupy", "sim") else library, device)
    return backend, scopes.SCOPE_OF[library](backend.xp, backend.accelerator)


def disagreements(library, device, expression):
    """By aspect, what is amiss. The second run finds whatever the first has left in a cache."""
    row = recorded(library)[expression.source]
    found = {}
    with _bench(library, device)[0].evaluating(0, wide=False):  # in which JAX compiles quickly
        for _ in ("cold", "warm"):
            error, result = _run(library, device, expression)
            found = dict(_compare(expression, row, error, result.events)) | found
        if library == "torch" and not (error or row.raises):
            found |= _compare_waits(expression, row, _run(library, device, expression, "sync")[1])
    if device == "cuda" and not error:
        live = result.audit["forward"].device_to_host
        if bool(live) != bool(row.device_to_host):
            found["table"] = f"{live} copies to the host now, {row.device_to_host} when recorded"
        telling = {"host_read", "transfer"} if "download" in expression.words else {"host_read"}
        if live and telling.isdisjoint(event.check for event in result.events):
            found["missed"] = f"the driver saw {live} copies to the host, and the guards none"
    return found


def _compare_waits(expression, row, result):
    ours = [found.message for found in result.findings if found.check == "sync"]
    # torch's debug mode does not see the copies that cuSOLVER and others make for themselves,
    # nor a call of `synchronize()`.
    waits = row.waits or "synchronize()" in expression.source
    if bool(ours) != bool(waits) and not (ours and row.device_to_host):
        return {"sync": f"the GPU waits {row.waits} times; we saw {ours}"}
    return {}


def _run(library, device, expression, checks=()):
    backend, scope = _bench(library, device)
    names, error = scope.fresh(), None
    everything = guard(
        backend.name, device=device, allow=dict.fromkeys(GUARDS, "any"), checks=checks
    )
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        try:
            with everything as seen:
                scope.wait(eval(expression.compiled(), names))
        except Exception as raised:
            error = raised
    return error, seen.result


def _compare(expression, row, error, events):
    if error or row.raises:
        if not (error and row.raises):
            ours = f"{type(error).__name__}: {error}".splitlines()[0][:160] if error else "nothing"
            yield "raises", f"the GPU raises {row.raises or 'nothing'}, and this {ours}"
        return

    words, failing = expression.words, [event for event in events if not event.note]
    fired = {name: sorted({e.operation for e in failing if e.check == name}) for name in GUARDS}
    fired["scalar_index"] = [e.operation for e in events if e.check == "scalar_index"]  # fused too
    reads = fired["host_read"] + (fired["transfer"] if "download" in words else [])
    if bool(reads) != (row.device_to_host > 0 and "notes" not in words):
        yield "reads", f"the GPU makes {row.device_to_host} copies to the host; we saw {reads}"
    expected = {"scalar_index": "scalar_index" in words, "transfer": words & {"upload", "download"}}
    for name, due in expected.items():
        if bool(fired[name]) != bool(due):
            yield name, "silent" if due else f"false alarm for {fired[name]}"
    for event in failing:
        here = (event.file, event.line) == (expression.file, expression.line)
        if not here and event.file != scopes.__file__:
            yield "line", f"{event.operation} is put at {event.file}:{event.line}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("library", choices=FILES_OF)
    parser.add_argument("--device", choices=("sim", "cuda"), default="sim")
    parser.add_argument("-k", default="", help="only the expressions that contain this")
    options = parser.parse_args()
    chosen = [e for e in expressions(options.library) if options.k in e.source]
    chosen = [e for e in chosen if e.source in recorded(options.library)]
    agreeing = 0
    for each in chosen:
        amiss = disagreements(options.library, options.device, each)
        agreeing += not amiss
        for aspect, detail in amiss.items():
            print(f"{each.source}  [{aspect}] {detail}", flush=True)
    print(f"{options.library} on {options.device}: {agreeing} of {len(chosen)} agree in every way")
