"""The settings under which JAX is evaluated, and putting the user's back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax
import jax.experimental

from gradharness.backends.jax import _private, sim
from gradharness.backends.jax.devices import DevicePair
from gradharness.hooking.import_time_settings import ImportedSettings
from gradharness.hooking.recorder import listeners

OPTIMISED = "gradharness_optimised"  # a function of this name is compiled as the user's would be

_IMPORTED = ImportedSettings(jax.config, "update", lambda name, val: {name: val})


@contextmanager
def evaluating(pair: DevicePair, *, wide: bool) -> Iterator[None]:
    watched = bool(listeners())
    # On "cpu" nothing hooks a program's runs, so a rule is seen only while it is being traced.
    retrace = watched and pair.device == "cpu"
    with _settings_restored(), ExitStack() as stack:
        stack.enter_context(jax.default_device(pair.accelerator))
        if pair.device == "sim":
            stack.enter_context(sim.listed_as_the_only_device)
        if not watched:  # The user's transfer guard holds in the watched run; the others are ours.
            stack.enter_context(jax.transfer_guard("allow"))
        if _private.IS_SUPPORTED:
            from gradharness.backends.jax import own_copies, pallas, rng_under_x64
            from gradharness.backends.jax.hooks import rules
            from gradharness.backends.jax.staging import compiling

            stack.enter_context(compiling.quickly(retrace=retrace))
            stack.enter_context(rules.hooks)
            stack.enter_context(own_copies.zeros_allowed)
            if pair.device != "cuda":
                stack.enter_context(pallas.interpreted())
            if wide and not jax.config.jax_enable_x64:
                stack.enter_context(rng_under_x64.as_in_32_bits())
        elif retrace:
            jax.clear_caches()
        if wide:
            module = jax if hasattr(jax, "enable_x64") else jax.experimental  # before JAX 0.8
            stack.enter_context(module.enable_x64(True))
        if pair.device == "cuda" and jax.config.jax_default_matmul_precision is None:
            # By default a GPU multiplies float32 matrices in TF32, with 10 bits of significand.
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


@contextmanager
def default_mode() -> Iterator[None]:
    """Step out of the user's trace, mesh and debugging modes, to trip the hooks."""
    from gradharness.backends.jax.hooks.event_primitive import apart_from_the_caller

    with _private.eval_context(), apart_from_the_caller(), ExitStack() as stack:
        for mode in (jax.disable_jit, jax.enable_x64, jax.debug_nans, jax.debug_infs):
            stack.enter_context(mode(False))
        stack.enter_context(jax.transfer_guard("allow"))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield


@contextmanager
def _settings_restored() -> Iterator[None]:
    before = _private.global_settings()
    try:
        with _IMPORTED.written_into(before):
            yield
    finally:
        if _private.global_settings() != before:
            # Last first, and read again each time: `jax_transfer_guard` sets three earlier ones.
            for name, value in reversed(before.items()):
                if _private.global_settings()[name] != value:
                    jax.config.update(name, value)
