"""The user's call into JAX that is under way: what it is called, and what it was given.

JAX copies small tables of its own making to the device, which are no more the user's affair than a
scalar is. Only the arguments of the call tell them from the user's arrays.
"""

import inspect
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import jax
from jax._src import source_info_util

from gradharness.backends.jax.callers import (
    is_backward,
    jax_frames,
    module_of,
    site_of,
    starts_a_trace,
)
from gradharness.backends.jax.devices import concrete, is_numpy
from gradharness.core.names import GuardName, Phase
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array

_CONSTRUCTORS = ("array", "asarray", "make_array_from_callback")
_AS_WRITTEN = {
    "__array__": "converting x to NumPy",
    "__getitem__": "x[...]",
    "_getitem": "x[...]",
    "__index__": "using x as an integer",
    "__reduce__": "pickling x",
    "_item": "x.item()",
    "tobytes": "x.tobytes()",
    "tolist": "x.tolist()",
    "array": "jnp.array(x)",
    "asarray": "jnp.asarray(x)",
}


def current_site() -> Site | None:
    """In a backward pass, this is the line of the forward operation."""
    return site_of(source_info_util.current().traceback)


def current_phase() -> Phase | None:
    return "backward" if is_backward(source_info_util.current_name_stack()) else None


def operation_name(frames: Sequence[FrameType], check: GuardName) -> str:
    named = [frame for frame in frames if module_of(frame) != "jax._src.traceback_util"]
    name = named[-1].f_code.co_name if named else "copy_to_host"
    if check == "transfer" and name not in _CONSTRUCTORS:
        put = any("device_put" in frame.f_code.co_name for frame in frames)
        return "jax.device_put" if put else "an operation on an array from the other side"
    return _AS_WRITTEN.get(name) or f"{name.strip('_')}(x)"


def gave(array: Array) -> bool:
    """Whether the user passed this very array."""
    return any(value is array for value in _given())


def gave_host_values() -> bool:
    frames = list(jax_frames())
    if not frames or frames[-1].f_code.co_name in _CONSTRUCTORS:
        return True
    return any(isinstance(v, list) or (is_numpy(v) and v.ndim > 0) for v in _given())


def gave_only_constants() -> bool:
    """False too if JAX is tracing a function of its own, whose arguments are not the user's."""
    if any(map(starts_a_trace, (frame.f_code for frame in jax_frames()))):
        return False
    return all(value is not None for value in _given())


def _given() -> Iterator[Any]:
    """The leaves of the arguments. A list of indices counts as one, since it becomes an array."""
    for frame in list(jax_frames())[-1:]:
        call = inspect.getargvalues(frame)
        names = filter(None, (*call.args, call.varargs, call.keywords))
        arguments: list[Any] = [call.locals.get(name) for name in names]
        indexing = "getitem" in frame.f_code.co_name or _is_at(arguments[0] if arguments else None)
        for argument in arguments:
            tree = (argument.array, argument.index) if _is_at(argument) else argument
            is_leaf = (lambda node: isinstance(node, list)) if indexing else None
            yield from map(concrete, jax.tree.leaves(tree, is_leaf=is_leaf))


def _is_at(value: object) -> bool:
    """Whether this is `x.at[index]`."""
    return type(value).__name__ == "_IndexUpdateRef"
