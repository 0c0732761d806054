"""Tracing a function, if its trace does all that running it eagerly would do."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.partial_eval import DynamicJaxprTrace
from jax._src.lax import lax
from jax._src.sharding_impls import SingleDeviceSharding

from gradharness.backends.jax.compiling import SMALL
from gradharness.backends.jax.constants import evaluated_at_once
from gradharness.backends.jax.devices import Sides
from gradharness.backends.jax.jaxprs import Step, walk
from gradharness.backends.jax.marks import News, Sighting
from gradharness.backends.jax.programs import CALLBACKS, news_in
from gradharness.core.source_lines import Site
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import Recorder, isolated, listeners, report_rule_site

_one_at_a_time = threading.RLock()  # The patches below are process-wide.


def faithful_trace(sides: Sides, function: Callable[..., Any], *args: Any) -> Any:
    """None if the trace would hide an event, a fault of a rule or where an array is."""
    if jax.config.jax_disable_jit or jax.config.jax_debug_nans or jax.config.jax_debug_infs:
        return None
    watched, recorder = bool(listeners()), Recorder()
    doubts: list[str] = []
    try:
        with isolated(recorder), _noting_placement(sides, doubts), _noting_randomness(doubts):
            traced = jax.jit(evaluated_at_once()(function)).trace(*args)
    except Exception:  # If the fault is not tracing's, the eager run raises it again.
        return None
    jaxpr, body = traced.jaxpr, traced.jaxpr.jaxpr
    if (
        doubts
        or jaxpr.effects
        or any(output is constant for output in body.outvars for constant in body.constvars)
        or sum(np.size(constant) for constant in jaxpr.consts) > SMALL
        or any(_acts_otherwise_in_jit(sides, step) for step in walk(jaxpr))
        or any(_is_elsewhere(sides, constant, watched) for constant in jaxpr.consts)
    ):
        return None
    if watched and (
        recorder.events or recorder.rule_reports or not all(map(_is_note, news_in(jaxpr)))
    ):
        return None
    for site in recorder.rule_sites:
        report_rule_site(site)
    return traced


def _is_note(news: News) -> bool:
    """The hooks tell these when the program runs. Told for both passes, they still fail nothing."""
    return news.note if isinstance(news, Sighting) else isinstance(news.report, Site)


def _acts_otherwise_in_jit(sides: Sides, step: Step) -> bool:
    if step.name in CALLBACKS:  # It would run twice, once for each pass.
        return True
    params = step.equation.params
    targets = (*params.get("devices", ()), params.get("sharding"), params.get("to"))
    return any(_is_other_device(sides, target) for target in targets)


def _is_other_device(sides: Sides, target: Any) -> bool:
    if isinstance(target, SingleDeviceSharding):
        return bool(target.device_set != {sides.accelerator} or "host" in target.memory_kind)
    return isinstance(target, jax.Device | jax.memory.Space) and target != sides.accelerator


def _is_elsewhere(sides: Sides, constant: Any, watched: bool) -> bool:
    """A program takes in what it closes over, where an eager run would copy it or refuse it."""
    if sides.device == "cpu":
        return False
    if isinstance(constant, jax.Array):
        return sides.place_of(constant) == "host"
    return watched and np.ndim(constant) > 0


@contextmanager
def _noting_placement(sides: Sides, doubts: list[str]) -> Iterator[None]:
    """Tracing drops `jnp.zeros(..., device=)` and `jax.default_device` without a trace."""

    def note(target: Any) -> None:
        if isinstance(target, str) or _is_other_device(sides, target):
            doubts.append("placement")

    def full(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any, sharding: Any = None, **kwargs: Any) -> Any:
            note(sharding)
            return original(*args, sharding=sharding, **kwargs)

        return hook

    def process(original: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any) -> Any:
            note(jax.config.jax_default_device)
            return original(*args)

        return hook

    with (
        _one_at_a_time,
        patched(lax, "full", full),
        patched(DynamicJaxprTrace, "process_primitive", process),
    ):
        yield


@contextmanager
def _noting_randomness(doubts: list[str]) -> Iterator[None]:
    """Numbers drawn while tracing would be frozen into the program, and missed by the eager run."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        same_numpy = all(map(np.array_equal, np.random.get_state(), numpy_state))
        if random.getstate() != python_state or not same_numpy:
            doubts.append("randomness")
            random.setstate(python_state)
            np.random.set_state(numpy_state)
