"""What the stack says of an operation: the user's line, the pass, and the user's call into JAX.

JAX uploads small arrays of its own, such as index tables, which the user cannot avoid. Only the
arguments of the user's call tell those from the user's arrays.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from itertools import takewhile
from traceback import walk_stack
from types import FrameType
from typing import Any

import jax

from gradharness.backends.jax import _private
from gradharness.backends.jax.devices import concrete, is_numpy
from gradharness.core.names import GuardName, Phase
from gradharness.core.source_lines import Site, site_among

_WRAPPERS = ("gradharness.backends.jax.", "contextlib", "functools")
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


def jax_frames() -> Iterator[FrameType]:
    """Yield the frames of the current call into JAX, innermost first."""
    for frame, _ in walk_stack(sys._getframe(1)):
        module = module_of(frame)
        if module.partition(".")[0] in ("jax", "jaxlib", "numpy"):
            yield frame
        elif not module.startswith(_WRAPPERS):
            return


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def in_pallas_kernel() -> bool:
    return _private.PALLAS in sys.modules and any(
        module_of(frame).startswith(_private.PALLAS) for frame, _ in walk_stack(sys._getframe())
    )


def current_site() -> Site | None:
    """Return the line that JAX has on record: in a backward pass, the forward operation's."""
    return site_of(_private.source_info_util.current())


def current_phase() -> Phase | None:
    return "backward" if is_backward(_private._source_info_context.context) else None


def site_of(source_info: Any) -> Site | None:
    """Return the user's line in the traceback that JAX keeps with an operation.

    Traces are cached, so the frames outside one belong to its first caller, and are ignored.
    """
    if (traceback := source_info.traceback) is None:
        return None
    frames = zip(*traceback.raw_frames(), strict=True)
    return site_among(
        (_module_in(code.co_filename), code.co_filename, traceback.code_addr2line(code, offset))
        for code, offset in takewhile(lambda f: _private.STARTS_A_TRACE not in f[0].co_name, frames)
    )


def is_backward(source_info: Any) -> bool:
    entries = source_info.name_stack.stack
    return any(type(e).__name__ == "Transform" and e.name == "transpose" for e in entries)


@functools.cache
def _module_in(file: str) -> str:
    if file.startswith("<frozen "):
        return file.removeprefix("<frozen ").removesuffix(">")
    for name, module in sys.modules.copy().items():
        if getattr(module, "__dict__", {}).get("__file__") == file:
            return name
    return ""


def operation_name(frames: Sequence[FrameType], check: GuardName) -> str:
    """Return the name of the call with these frames, as the user would write it."""
    named = [frame for frame in frames if module_of(frame) != _private.API_WRAPPER]
    name = named[-1].f_code.co_name if named else "copy_to_host"
    if check == "transfer" and name not in _CONSTRUCTORS:
        put = any("device_put" in frame.f_code.co_name for frame in frames)
        return "jax.device_put" if put else "an operation on an array from the other side"
    return _AS_WRITTEN.get(name) or f"{name.strip('_')}(x)"


def user_passed_host_values() -> bool:
    frames = list(jax_frames())
    if not frames or frames[-1].f_code.co_name in _CONSTRUCTORS:
        return True
    return any(isinstance(v, list) or (is_numpy(v) and v.ndim > 0) for v in user_arguments())


def called_by_backward_pass() -> bool:
    """Return whether JAX's own backward pass made this call, and not a rule of the user's."""
    return any(frame.f_code.co_name.startswith(_private.BACKWARD_PASS) for frame in jax_frames())


def user_passed_only_constants() -> bool:
    """Return whether no argument is abstract. False while JAX traces a function of its own."""
    if any(_private.STARTS_A_TRACE in frame.f_code.co_name for frame in jax_frames()):
        return False
    return all(value is not None for value in user_arguments())


def user_arguments() -> Iterator[Any]:
    """Yield the concrete value of each leaf that the user passed. A list of indices is one leaf."""
    for frame in list(jax_frames())[-1:]:
        call = inspect.getargvalues(frame)
        names = filter(None, (*call.args, call.varargs, call.keywords))
        arguments: list[Any] = [call.locals.get(name) for name in names]
        indexing = "getitem" in frame.f_code.co_name or any(map(_is_at, arguments[:1]))
        for argument in arguments:
            tree = (argument.array, argument.index) if _is_at(argument) else argument
            is_leaf = (lambda node: isinstance(node, list)) if indexing else None
            yield from map(concrete, jax.tree.leaves(tree, is_leaf=is_leaf))


def _is_at(value: object) -> bool:
    """Return whether this is `x.at[index]`."""
    return type(value).__name__ == _private.AT_INDEX
