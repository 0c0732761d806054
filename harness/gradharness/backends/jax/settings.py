"""The settings under which JAX is evaluated, and putting the user's back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax
import jax.experimental

from gradharness.backends.jax.devices import Sides, listing_the_default_device
from gradharness.hooking.import_time_settings import ImportedSettings
from gradharness.hooking.recorder import listeners

OPTIMISED = "gradharness_optimised"  # a function of this name is compiled as the user's would be

_IMPORTED = ImportedSettings(jax.config, "update", lambda name, val: {name: val})


def knows_internals(sides: Sides) -> bool:
    """Whether private interfaces may be used: "cpu" has to work on any release, old or new."""
    return sides.device != "cpu" or (0, 10) <= jax.__version_info__ < (0, 13)


@contextmanager
def evaluating(sides: Sides, *, wide: bool) -> Iterator[None]:
    # On "cpu" no hook tells a cached trace's marks, so rules report only while they are traced.
    retrace = sides.device == "cpu" and bool(listeners())
    with _settings_restored(), ExitStack() as stack:
        stack.enter_context(jax.default_device(sides.accelerator))
        if sides.device == "sim":
            stack.enter_context(listing_the_default_device)
        if knows_internals(sides):
            from gradharness.backends.jax import compiling, draws, native_rules

            stack.enter_context(compiling.quickly())
            if retrace:
                stack.enter_context(compiling.afresh())
            stack.enter_context(native_rules.watching_rules)
            if wide and not jax.config.jax_enable_x64:
                stack.enter_context(draws.as_in_32_bits())
        elif retrace:
            jax.clear_caches()
        if wide:
            module = jax if hasattr(jax, "enable_x64") else jax.experimental  # as it was until 0.8
            stack.enter_context(module.enable_x64(True))
        if sides.device == "cuda" and jax.config.jax_default_matmul_precision is None:
            # By default a GPU multiplies float32 matrices in TF32, with 10 bits of significand.
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


@contextmanager
def _settings_restored() -> Iterator[None]:
    before = dict(jax.config.values)
    try:
        with _IMPORTED.written_into(before):
            yield
    finally:
        for name, value in jax.config.values.items():
            if name in before and value is not before[name] and value != before[name]:
                jax.config.update(name, before[name])
