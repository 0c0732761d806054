"""Compiling small programs quickly, and each only once.

A check runs a program a handful of times, so compiling it is nearly all of the cost.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from gradharness.backends.jax import _private
from gradharness.backends.jax.settings import OPTIMISED
from gradharness.backends.jax.staging.executable_cache import cached
from gradharness.hooking.patching import SharedPatch, required
from gradharness.hooking.recorder import quiet

SMALL = 2**16  # elements; with more, unoptimised code costs more than optimising it
_LOWERINGS_KEPT = 300

_LESS_OPTIMISED = {
    # Not 0, at which multiply-adds are fused only here and there. A value that XLA computes twice
    # then differs from itself, which makes the gradient of `max` NaN, and tanh never reaches 1.
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_ALWAYS = {
    "xla_allow_excess_precision": False,  # A staged function must round wherever an eager one does.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # XLA turns CUDA graphs off as unsafe under its own use of CUPTI, but does not know of ours.
    "xla_gpu_enable_command_buffer": "",
}
_unknown_options: set[str] = set()  # XLA retires options, and only a failed compilation says which.

# Part of the key of every cache in JAX, so the user's own calls never get a program made here.
_OURS = jax.make_user_context(False)
_compilations = itertools.count(1)


@contextmanager
def quickly(*, retrace: bool) -> Iterator[None]:
    """Compile quickly inside, in this thread alone. With `retrace`, reuse no earlier trace."""
    # Writing tracebacks into a program is much of the cost of lowering it.
    no_tracebacks = _private.traceback_in_locations_limit(0)
    with _hook, _OURS(object() if retrace else True), no_tracebacks:
        yield


@quiet()
def _compiled(
    call: _private.Call, client: Any, module: Any, options: Any, callbacks: Any, devices: Any
) -> Any:
    if not _OURS.value:
        return call()
    if next(_compilations) % _LOWERINGS_KEPT == 0:
        # JAX keeps thousands, at over a megabyte each. Warm calls use another cache, in C++.
        _private._pjit_lower.cache_clear()
        _private._cached_lowering_to_hlo.cache_clear()
    build = functools.partial(
        required(_private.compiler, "backend_compile_and_load"),
        backend=client,
        module=module,
        executable_devices=devices,
        options=options,
        host_callbacks=callbacks,
    )
    users_own = options.env_option_overrides
    while True:
        ours = {k: v for k, v in _options_for(client, module).items() if k not in _unknown_options}
        options.env_option_overrides = list((ours | dict(users_own)).items())
        try:
            if callbacks:  # Their addresses are written into the program.
                return build()
            key = _private.get_cache_key(
                module, devices=np.array(list(devices)), compile_options=options, backend=client
            )
            return cached(key, client, devices, options, build)
        except jax.errors.JaxRuntimeError as error:
            if not (refused := ours.keys() & _private.UNKNOWN_OPTION.findall(str(error))):
                raise
            _unknown_options.update(refused)


def _options_for(client: Any, module: Any) -> dict[str, Any]:
    if OPTIMISED in str(module.operation.attributes["sym_name"]):
        return {}
    main = _private.ir.SymbolTable(module.operation)["main"].type
    shapes = [getattr(tensor, "shape", ()) for tensor in (*main.inputs, *main.results)]
    small = client.platform == "cpu" and sum(map(math.prod, shapes)) <= SMALL
    return _ALWAYS | (_LESS_OPTIMISED if small else {})


_PARAMETERS = ("backend", "computation", "compile_options", "host_callbacks", "executable_devices")
_hook = SharedPatch(
    lambda: [_private.hooked(_private.compiler, "compile_or_get_cached", _compiled, *_PARAMETERS)]
)
