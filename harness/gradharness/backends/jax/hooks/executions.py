"""Hooks on running a compiled program, which is how JAX runs eager operations too."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import jax

from gradharness.backends.jax import _private, sim
from gradharness.backends.jax._private import Call, hooked
from gradharness.backends.jax.devices import guarded_pair
from gradharness.backends.jax.hooks.event_primitive import (
    Pending,
    PendingEvent,
    PendingRuleReport,
    mark_p,
    pending_in,
)
from gradharness.backends.jax.hooks.transfers import muted, on_device, record_transfers
from gradharness.backends.jax.jaxprs import constants
from gradharness.backends.jax.stack_frames import current_site
from gradharness.core.trees import Array
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet

runs: Counter[str] = Counter()  # of "programs" on a guarded device, and of their "callbacks"
# By jaxpr, `Lowered` or `Compiled`. Read before lowering, by which JAX has dropped unused marks.
_pending: WeakKeyDictionary[Any, list[Pending]] = WeakKeyDictionary()


def patches() -> Iterator[AbstractContextManager[None]]:
    yield hooked(_private.pjit, "_pjit_call_impl_python", _jit_called, "args", "jaxpr")
    # Without this, JAX's C++ would remember each program and run it again unseen.
    yield hooked(_private.pjit, "_get_fastpath_data", lambda _call: None)
    yield hooked(jax.stages.Traced, "lower", _lowered_ahead, "self")
    yield hooked(jax.stages.Lowered, "compile", _compiled_ahead, "self")
    yield hooked(jax.stages.Compiled, "__call__", _compiled_called, "self", "args", "kwargs")
    yield hooked(_private.pxla, "lower_sharding_computation", _lowered, "closed_jaxpr")
    yield patched(_private.pxla.MeshComputation, "compile", quiet())  # Autotuning reads the GPU.
    yield hooked(mark_p, "impl", _marked_eagerly, "array", "pending")


def _marked_eagerly(call: Call, array: Array, pending: Pending) -> Array:
    if isinstance(pending, PendingRuleReport) or on_device(array):
        pending.record()
    return call()


def _lowered(call: Call, jaxpr: Any) -> Any:
    with quiet():
        computation = call()
    if any(map(on_device, constants(jaxpr))):
        operation = "compiling a function that closes over an array"
        PendingEvent("host_read", operation, current_site(), note=True).record()
    options = computation.compile_args
    options["host_callbacks"] = [functools.partial(_counted, f) for f in options["host_callbacks"]]
    return computation


def _counted(callback: Call, *args: Any) -> Any:
    runs["callbacks"] += 1
    return callback(*args)


def _jit_called(call: Call, arrays: Sequence[Any], jaxpr: Any) -> Any:
    callbacks_before = runs["callbacks"]
    results, executable, _, const_args = returned = muted(call)
    if jaxpr not in _pending:
        _pending[jaxpr] = list(pending_in(jaxpr))
    _record_run(executable, _pending[jaxpr], [*const_args, *arrays], results, callbacks_before)
    return returned


def _lowered_ahead(call: Call, traced: Any) -> Any:
    lowered = call()
    _pending[lowered] = list(pending_in(traced.lojax.jaxpr))
    return lowered


def _compiled_ahead(call: Call, lowered: Any) -> Any:
    compiled = call()
    if lowered in _pending:
        _pending[compiled] = _pending[lowered]
    return compiled


def _compiled_called(call: Call, compiled: Any, *arguments: Any) -> Any:
    callbacks_before = runs["callbacks"]
    results = muted(call)
    executable, const_args = _private.parts_of(compiled)
    if (pending := _pending.get(compiled)) is None:  # It was lowered before the guard.
        calls_back = executable.unsafe_call.has_host_callbacks
        pending = [PendingEvent("host_read", "a callback")] if calls_back else []
    arrays = [*const_args, *jax.tree.leaves(arguments)]
    _record_run(executable, pending, arrays, jax.tree.leaves(results), callbacks_before)
    return results


def _record_run(
    executable: Any, pending: list[Pending], arrays: list[Any], results: Any, callbacks_before: int
) -> None:
    sim.note_new_arrays(results, guarded_pair().host)
    if not listeners():
        return
    first = next((a for a in (*results, *arrays) if isinstance(a, jax.Array)), None)
    ran_on_device = first is None or on_device(first)
    runs["programs"] += ran_on_device
    record_transfers(_private.used_arguments(executable, arrays), to_device=ran_on_device)
    certain = [p for p in pending if not (isinstance(p, PendingEvent) and p.conditional)]
    if len(certain) < len(pending):
        # We know only whether any callback ran. If none did, drop those inside a `cond`.
        jax.block_until_ready(results)
        jax.effects_barrier()
        pending = certain if runs["callbacks"] == callbacks_before else pending
    for each in pending:
        if isinstance(each, PendingRuleReport):
            each.record()
        elif ran_on_device:
            replace(each, site=each.site or current_site()).record()
