"""Compiling small programs quickly, and each only once.

A check runs a program a handful of times, so compiling it is nearly all of the cost.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
from jax._src import compilation_cache, compiler, config, pjit
from jax._src.interpreters import pxla
from jax._src.lib.mlir import ir

from gradharness.backends.jax.executables import Executables
from gradharness.backends.jax.settings import OPTIMISED
from gradharness.hooking.patching import SharedPatch, patched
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
    # XLA takes CUDA graphs to be unsafe under CUPTI, but knows only of its own use of that.
    "xla_gpu_enable_command_buffer": "",
}
_unknown_options: set[str] = set()  # They come and go with XLA's releases.

# Part of the key of every cache in JAX, so the user's own calls never get a program made here.
_OURS = jax.make_user_context(False)

_executables = Executables()
_requests = itertools.count(1)
_patch = SharedPatch(lambda: [patched(compiler, "compile_or_get_cached", _hook)])


@contextmanager
def quickly() -> Iterator[None]:
    """Applies to this thread alone."""
    # Writing tracebacks into a program is much of the cost of lowering it.
    with _patch, _OURS(True), config.traceback_in_locations_limit(0):
        yield


def afresh() -> AbstractContextManager[None]:
    """Inside `quickly`, use nothing that was traced before. What was compiled is still found."""
    scope: AbstractContextManager[None] = _OURS(object())
    return scope


def _hook(original: Callable[..., Any]) -> Callable[..., Any]:
    def hook(*args: Any, **kwargs: Any) -> Any:
        with quiet():
            return (_compile if _OURS.value else original)(*args, **kwargs)

    return hook


def _compile(
    client: Any, module: Any, devices: Any, options: Any, callbacks: Any, targets: Any, *_: Any
) -> Any:
    if next(_requests) % _LOWERINGS_KEPT == 0:
        _forget_lowerings()

    def build() -> Any:
        return compiler.backend_compile_and_load(client, module, targets, options, callbacks)

    users_own = options.env_option_overrides
    while True:
        ours = {k: v for k, v in _options_for(client, module).items() if k not in _unknown_options}
        options.env_option_overrides = list((ours | dict(users_own)).items())
        try:
            if callbacks:  # Their addresses are written into the program.
                return build()
            key = compilation_cache.get_cache_key(module, devices, options, client)
            return _executables.get(key, client, targets, options, build)
        except jax.errors.JaxRuntimeError as error:
            refused = {name for name in ours if f"compile option: '{name}'" in str(error)}
            if not refused:
                raise
            _unknown_options.update(refused)


def _forget_lowerings() -> None:
    """JAX keeps thousands, at over a megabyte each. Warm calls go by another cache, in C++."""
    pjit._pjit_lower.cache_clear()
    pxla._cached_lowering_to_hlo.cache_clear()


def _options_for(client: Any, module: Any) -> dict[str, Any]:
    if OPTIMISED in str(module.operation.attributes["sym_name"]):
        return {}
    main = ir.SymbolTable(module.operation)["main"].type
    shapes = [getattr(tensor, "shape", ()) for tensor in (*main.inputs, *main.results)]
    small = client.platform == "cpu" and sum(map(math.prod, shapes)) <= SMALL
    return _ALWAYS | (_LESS_OPTIMISED if small else {})
