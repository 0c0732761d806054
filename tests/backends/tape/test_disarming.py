"""If a hook on NumPy or CuPy stops working, as it may in a new release, the run stops."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest

from gradharness import check
from gradharness.backends import get_backend
from gradharness.backends.numpy import array
from gradharness.backends.tape import backend, interop, transforms
from gradharness.core.errors import GuardDisarmed
from gradharness.hooking.patching import patched
from gradharness.run import arming

pytestmark = pytest.mark.gpu

# A hook is named by the function that wraps its targets. These few have many targets, which one
# mechanism reaches. Only the listed ones are tripped, since most would need a kernel compiled.
TRIPPED_TARGETS = {
    "_count": {"__neg__"},
    "_dispatch": {"broadcast_to"},
    "_watch_flat": {"__setitem__"},
    "_watch_method": {"set"},
}
# No canary notices the loss of `cupy.ndarray.__contains__`, which we add and CuPy lacks. Without it
# `in` iterates, so it gives more events and not fewer. Nor of `ndarray.dot` and `__setitem__` in
# `_dispatch`: without those CuPy refuses a traced array with an error.


@pytest.fixture
def run(monkeypatch):
    """Return a function that runs a check whose canaries have not been tripped before."""
    monkeypatch.setattr(arming, "_trip_canaries_once", arming.trip_canaries)
    return lambda on: check(on.xp.sin, on.xp.asarray(np.ones(2)), device=on.device)


@pytest.fixture
def patch_with(monkeypatch):
    """Return a function that replaces `patched` by one that is also told the hook's name."""

    def replace(new):
        def named(owner, name, wrap):
            return new(getattr(wrap, "func", wrap).__name__, owner, name, wrap)

        for name, module in sys.modules.copy().items():
            ours = name.startswith(("gradharness.backends.tape", "gradharness.backends.cupy"))
            if ours and "patched" in vars(module):
                monkeypatch.setattr(module, "patched", named)

    return replace


@pytest.fixture
def hooks(tape, run, patch_with):
    """The hook and the target's name of each patch that a check applies."""
    seen = set()
    patch_with(lambda hook, *target: seen.add((hook, target[1])) or patched(*target))
    assert run(tape).outcome == "passed"
    assert len({hook for hook, _ in seen}) == (10 if tape.name == "cupy" else 2)
    return sorted(seen)


def survivors(on, run, patch_with, hooks, replacement):
    """Return the hooks whose replacement does not stop the run."""
    survived = []
    for lost in hooks:

        def patch(hook, owner, name, wrap, lost=lost):
            return (replacement if (hook, name) == lost else patched)(owner, name, wrap)

        patch_with(patch)
        try:
            run(on)
        except GuardDisarmed:
            continue
        survived.append(lost)
    return survived


def test_a_missing_target_stops_the_run(tape, run, patch_with, hooks):
    def renamed(owner, name, wrap):
        return patched(owner, f"{name}_renamed", wrap)

    assert survivors(tape, run, patch_with, hooks, renamed) == []


def test_a_patch_with_no_effect_stops_the_run(tape, run, patch_with, hooks):
    tripped = [(hook, name) for hook, name in hooks if name in TRIPPED_TARGETS.get(hook, [name])]
    assert {hook for hook, _ in tripped} == {hook for hook, _ in hooks}
    assert survivors(tape, run, patch_with, tripped, lambda *_: nullcontext()) == []


@pytest.mark.parametrize(
    ("device", "owner", "name", "broken", "message"),
    [
        ("sim", array, "watched", nullcontext, "guard"),
        ("sim", array.SimArray, "__array_function__", lambda *_: None, "NumPy's functions"),
        ("sim", transforms, "custom_vjp", lambda f, _, inputs: f(inputs), "hand-written rules"),
        ("cpu", transforms, "custom_vjp", lambda f, _, inputs: f(inputs), "hand-written rules"),
        (
            "cpu",
            backend._CountedArray,
            "__array_wrap__",
            np.ndarray.__array_wrap__,
            "operation counts",
        ),
        ("cpu", interop, "import_module", lambda name: __import__(f"{name}_2"), "is missing"),
    ],
)
def test_so_does_any_other_lost_hook(monkeypatch, run, device, owner, name, broken, message):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(GuardDisarmed, match=message):
        run(get_backend("numpy", device))
