"""Everything that this backend relies on and JAX does not promise: names, signatures, messages.

What a release lacks raises `GuardDisarmed`. Each of `_PATHS` is an attribute of this module, looked
up on first use: bisecting runs the device "cpu" on old releases, which lack most of them.
"""

import functools
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax

from gradharness.core.errors import GuardDisarmed
from gradharness.hooking.patching import patched, required

Call: TypeAlias = Callable[..., Any]  # makes the hooked call; keywords replace its arguments

_RANDOM = jax.random.uniform.__module__.removeprefix("jax._src.")  # It has moved between releases.
_PATHS = {
    re.split("[.:]", path)[-1]: f"jax._src.{path}"
    for path in f"""
        compiler dispatch pjit source_info_util xla_bridge interpreters.ad interpreters.pxla lax.lax
        numpy.indexing ops.scatter lib:xla_client lib.mlir:ir {_RANDOM}:prng array:ArrayImpl
        api_util:resolve_kwargs compilation_cache:get_cache_key state.types:AbstractRef
        config:traceback_filtering config:traceback_in_locations_limit
        core:EvalTrace core:eval_context core:trace_ctx core:trace_state_clean
        debugging:debug_callback_p debugging:debug_print_p sharding_impls:SingleDeviceSharding
        interpreters.partial_eval:DynamicJaxprTrace interpreters.partial_eval:dce_jaxpr
        pjit:_pjit_lower interpreters.pxla:_cached_lowering_to_hlo
        source_info_util:_source_info_context source_info_util:SourceInfo
    """.split()
} | {"random": f"jax._src.{_RANDOM}"}

# Names that are compared with those of stack frames, types and closures.
PALLAS, API_WRAPPER = "jax._src.pallas", "jax._src.traceback_util"
PALLAS_CALL, CALLBACK_LOGGER = f"{PALLAS}.pallas_call", "jax._src.callback"
INDEXING_MODULES = {
    f"jax._src.{name}" for name in ("array", "core", "numpy.array_methods", "numpy.indexing")
}
STARTS_A_TRACE, AT_INDEX = "trace_to_jaxpr", "_IndexUpdateRef"
BACKWARD_PASS, MAPS_A_TREE, MAPPED_LEAVES = "backward_pass", "tree_map.<locals>.<genexpr>", "xs"
DEFJVPS, CUSTOM_GRADIENT = ("custom_jvp.defjvps", "jvps"), ("custom_gradient", "fun")
JVP_TABLES = ("primitive_jvps", "primitive_linearizations")
RULE_TABLES = (*JVP_TABLES, "primitive_transposes", "fancy_transposes")

# Errors that have no class of their own.
TRACED_SIZE = re.compile(r"(Shapes|[Ss]lice \w+) must (be|have) .*(concrete|static).*Trace[rd]")
MIXED_DEVICES = re.compile("incompatible devices")
REFUSED_TRANSFER = re.compile(r"Disallowed (\w+-to-\w+) transfer")
MESH_ELSEWHERE = re.compile(
    r"incompatible devices.*(shard_map|pmap|sharding|mesh|reshard|device_put)", re.DOTALL
)
TOO_FEW_DEVICES = re.compile(  # from `make_mesh`, and from `pmap` when it has one device
    r"product of mesh_shape \(([0-9, ]+)\)|to squeeze out .* shape=\(([0-9]+),.*dimensions=\(0,\)"
)
NO_FORWARD_MODE = re.compile(r"forward-mode autodiff \(jvp\) to a custom_vjp")
OUT_OF_BOUNDS = re.compile("Out-of-bounds .*")  # from the interpreter of Pallas
UNKNOWN_OPTION = re.compile(r"compile option: '(\w+)'")

# Older releases are only bisected, on "cpu", with no hooks and no staging.
IS_SUPPORTED = jax.__version_info__ >= (0, 10, 1)

_signature = functools.lru_cache(256)(inspect.signature)


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        value = globals()[name] = pkgutil.resolve_name(_PATHS[name])
    except (ImportError, AttributeError) as error:
        raise _missing(_PATHS[name]) from error
    return value


def hooked(
    owner: Any, name: str, hook: Callable[..., Any], *parameters: str
) -> AbstractContextManager[None]:
    """Send calls of `owner.name` to `hook(call, *values)`, with the values of these parameters.

    They are matched by name, so a changed signature cannot hand the hook the wrong argument.
    """
    return patched(owner, name, lambda original: wrapped(original, hook, *parameters))


def wrapped(original: Any, hook: Callable[..., Any], *parameters: str) -> Callable[..., Any]:
    """Return the function that `hooked` puts in place of `original`."""
    readers = [_reader(original, name) for name in parameters]

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        def call(**changes: Any) -> Any:
            if not changes:
                return original(*args, **kwargs)
            bound = _signature(original).bind(*args, **kwargs)
            bound.arguments.update(changes)
            return original(*bound.args, **bound.kwargs)

        return hook(call, *[read(args, kwargs) for read in readers])

    return replacement


@functools.lru_cache(256)
def _reader(function: Any, name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Return what picks one argument out of a call. `bind` is too slow for every operation."""
    parameters = _signature(function).parameters
    if (p := parameters.get(name)) is None:
        raise _missing(f"the parameter {name} of {function}")
    at = sys.maxsize if p.kind is p.KEYWORD_ONLY else list(parameters).index(name)
    if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
        return lambda args, kwargs: args[at:] if p.kind is p.VAR_POSITIONAL else kwargs
    return lambda args, kwargs: args[at] if at < len(args) else kwargs.get(name, p.default)


def _missing(what: str) -> GuardDisarmed:
    return GuardDisarmed(f"JAX {jax.__version__} lacks {what}, which gradharness relies on")


def is_committed(array: Any) -> bool:
    """Return whether an array is tied to its device. The attribute is public since 0.4.35."""
    return bool(required(array, "committed" if hasattr(array, "committed") else "_committed"))


def used_arguments(executable: Any, arrays: Sequence[Any]) -> Iterator[Any]:
    """Return the arguments that a compiled program reads. JAX does not upload the others."""
    kept = required(executable, "_kept_var_idx")
    return (array for index, array in enumerate(arrays) if index in kept)


def parts_of(compiled: Any) -> tuple[Any, Sequence[Any]]:
    """Return the executable of a `jax.stages.Compiled`, and the constants that it is passed."""
    return required(compiled, "_executable"), required(compiled, "_params").const_args


def global_settings() -> dict[str, Any]:
    """Return what `jax.config.update` has set, which a `with` block hides in `config.values`."""
    if not IS_SUPPORTED:
        return dict(jax.config.values)
    holders = required(jax.config, "_value_holders").items()
    return {name: h.get_global() if hasattr(h, "get_global") else h.value for name, h in holders}
