"""Tracing a function, provided that the trace does all that running it eagerly would do."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from traceback import walk_tb
from typing import Any

import jax
import numpy as np

from gradharness.backends.jax import _private
from gradharness.backends.jax._private import Call, hooked
from gradharness.backends.jax.autodiff import RandomState
from gradharness.backends.jax.devices import DevicePair
from gradharness.backends.jax.hooks.event_primitive import (
    CALLBACKS,
    Pending,
    PendingEvent,
    pending_in,
)
from gradharness.backends.jax.jaxprs import Step, walk
from gradharness.backends.jax.stack_frames import module_of, user_passed_only_constants
from gradharness.backends.jax.staging.compiling import SMALL
from gradharness.core.errors import HarnessError
from gradharness.core.source_lines import Site
from gradharness.hooking.patching import SharedPatch
from gradharness.hooking.recorder import Recorder, isolated, listeners, report_rule_site


@dataclass
class _Attempt:
    pair: DevicePair
    trace: Any = None
    names_another_device: bool = False


_attempt: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


@contextmanager
def or_else_eagerly() -> Iterator[None]:
    """Suppress what staging raises, unless the fault is ours. An eager run raises f's again."""
    try:
        # JAX would strip its frames from the traceback, and leave a hook of ours innermost.
        with _private.traceback_filtering("off"):
            yield
    except HarnessError:
        raise
    except (AttributeError, LookupError, NameError) as error:
        *_, (innermost, _) = walk_tb(error.__traceback__)
        if module_of(innermost).startswith("gradharness.backends.jax."):
            raise HarnessError(f"staging failed: {type(error).__name__}: {error}") from error
    except Exception:
        pass


def faithful_trace(pair: DevicePair, function: Callable[..., Any], *args: Any) -> Any:
    """Return the trace, or None if it would hide an event, a rule's fault or an array's device."""
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return None
    watched, recorder, attempt, traced = bool(listeners()), Recorder(), _Attempt(pair), None

    def staged(*args: Any) -> Any:
        attempt.trace = _private.trace_ctx.trace
        return function(*args)

    random_state = RandomState()
    with _hooks, isolated(recorder), ExitStack() as stack, or_else_eagerly():
        stack.callback(_attempt.reset, _attempt.set(attempt))
        traced = jax.jit(staged).trace(*args)
    if random_state.has_moved():  # What f drew would be frozen into the program.
        random_state.restore()
        return None
    if traced is None or attempt.names_another_device:
        return None
    jaxpr, body = traced.jaxpr, traced.jaxpr.jaxpr
    if (
        jaxpr.effects
        or any(output is constant for output in body.outvars for constant in body.constvars)
        or sum(np.size(constant) for constant in jaxpr.consts) > SMALL
        or any(_differs_under_jit(pair, step) for step in walk(jaxpr))
        or any(_is_on_host(pair, constant, watched) for constant in jaxpr.consts)
        or (watched and (recorder.events or recorder.rule_reports))
        or (watched and not all(map(_fails_nothing, pending_in(jaxpr))))
    ):
        return None
    for site in recorder.rule_sites:
        report_rule_site(site)
    return traced


def _fails_nothing(pending: Pending) -> bool:
    """Return whether this is harmless to record twice, as the one program runs for both passes."""
    return pending.note if isinstance(pending, PendingEvent) else isinstance(pending.report, Site)


def _differs_under_jit(pair: DevicePair, step: Step) -> bool:
    if step.name in CALLBACKS:  # It would run twice, once for each pass.
        return True
    params = step.equation.params
    targets = (*params.get("devices", ()), params.get("sharding"), params.get("to"))
    return any(_is_other_device(pair, target) for target in targets)


def _is_other_device(pair: DevicePair, target: Any) -> bool:
    if isinstance(target, _private.SingleDeviceSharding):
        return bool(target.device_set != {pair.accelerator} or "host" in target.memory_kind)
    return isinstance(target, jax.Device | jax.memory.Space) and target != pair.accelerator


def _is_on_host(pair: DevicePair, constant: Any, watched: bool) -> bool:
    """Return whether an eager run would upload or refuse a constant that a program just embeds."""
    if pair.device == "cpu":
        return False
    if isinstance(constant, jax.Array):
        return pair.place_of(constant) == "host"
    return watched and np.ndim(constant) > 0


def _placed(call: Call, target: Any) -> Any:
    """Note `jnp.zeros(..., device=)` and `jax.default_device`, which leave no sign in a jaxpr."""
    if attempt := _attempt.get():
        other = isinstance(target, str) or _is_other_device(attempt.pair, target)
        attempt.names_another_device |= other
    return call()


def _added_to_trace(call: Call, trace: Any) -> Any:
    """Compute at once what f makes from constants: it may cache that, and a tracer would expire.

    JAX's own constants stay in the trace, since each would cost a compilation.
    """
    if (attempt := _attempt.get()) is None:
        return call()
    # An eager run traces a loop's body too, but not that of a `custom_vjp` or a `custom_jvp`.
    in_custom_call = str(getattr(trace.frame.debug_info, "traced_for", "")).startswith("custom_")
    if (trace is attempt.trace or in_custom_call) and user_passed_only_constants():
        call = jax.ensure_compile_time_eval()(call)
    return _placed(call, jax.config.jax_default_device)


_ADDING = ("process_primitive", "process_custom_jvp_call", "process_custom_vjp_call", "stage_value")
_hooks = SharedPatch(
    lambda: [
        hooked(_private.lax, "full", _placed, "sharding"),
        *(hooked(_private.DynamicJaxprTrace, name, _added_to_trace, "self") for name in _ADDING),
    ]
)
