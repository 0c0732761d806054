"""Running f under a transformation with the guards on, since that calls other rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from gradharness.backends.protocol import Backend, FlatFunction
from gradharness.core.leaves import Leaf
from gradharness.core.results import Event
from gradharness.hooking.recorder import Recorder
from gradharness.hooking.write_detection import Snapshot, changed_since
from gradharness.run.arming import one_pass, watching
from gradharness.run.observe import blaming, evaluating


@dataclass(frozen=True)
class Watched:
    events: Sequence[Event]
    overwritten: Sequence[str]  # the paths of leaves


def watch(backend: Backend, work: FlatFunction, leaves: Sequence[Leaf], seed: int) -> Watched:
    """Call `work`, which transforms and runs f itself, on fresh arrays for the leaves."""
    recorder = Recorder()
    with watching(backend, recorder), evaluating(backend, leaves, seed) as arrays:
        with blaming("forward"), one_pass(backend, recorder, "forward"):
            backend.synchronize(work(arrays))
        pairs = zip(leaves, arrays, strict=True) if backend.mutable else ()
        snapshots = [Snapshot("input", x.path, x.value, array) for x, array in pairs if not x.state]
        changed = changed_since(backend.fetch_beside, snapshots, "forward")
    return Watched(recorder.events, [snapshot.path for snapshot in changed])
