"""Running one launch: its arguments become Triton's values, and its programs run in turn."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from gradharness.backends.torch import _private as torch_private
from gradharness.backends.torch.triton import _private
from gradharness.backends.torch.triton.arguments import tensors_in
from gradharness.backends.torch.triton.interpreter.builder import Builder, numpy_dtype
from gradharness.backends.torch.triton.interpreter.checked_memory import CheckedMemory, Reporter
from gradharness.backends.torch.triton.interpreter.language import Language, plain
from gradharness.backends.torch.triton.interpreter.memory import Memory
from gradharness.backends.torch.triton.interpreter.overflow import (
    ExactBuilder,
    SampledLanguage,
    SampledMemory,
)
from gradharness.backends.torch.triton.interpreter.semantic import WidenedSemantic, taking_float64
from gradharness.core.errors import Unsupported
from gradharness.core.source_lines import Site
from gradharness.hooking.launches import Launches, requested
from gradharness.hooking.patching import patched
from gradharness.hooking.recorder import listeners, quiet
from gradharness.hooking.widening import is_widened

_AS_WRITTEN, _WIDENED = Language(Builder()), Language(Builder(), WidenedSemantic)
_SAMPLED = SampledLanguage(ExactBuilder())
_one_at_a_time = threading.RLock()


def launch(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], grid: Any) -> None:
    if kernel.is_gluon():
        raise Unsupported("the interpreter cannot run a Gluon kernel")
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    given = _bound(kernel, args, kwargs)
    sizes = [operator.index(size) for size in (grid(given) if callable(grid) else grid)]
    language, memory = _mode(kernel)
    with _interpreting(language, memory):
        values = [_parameter(language, parameter, given) for parameter in kernel.params]
        run, builder = language.callee(kernel), language.builder
        builder.set_grid_dim(*[*sizes, 1, 1][:3])
        for backwards in itertools.product(*map(memory.along, reversed(sizes))):
            program = backwards[::-1]  # Axis 0 is the fastest, as on a GPU.
            builder.set_grid_idx(*[*program, 0, 0][:3])
            memory.begin(program)
            run(*values)
        memory.finish()


def _bound(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments by name. Raises what Triton does on a GPU."""
    named = {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    if unknown := kwargs.keys() - named.keys() - _private.LAUNCH_OPTIONS:
        raise KeyError(f"Keyword argument {min(unknown)} was specified but unrecognised")
    bound = kernel.signature.bind(*args, **named)
    bound.apply_defaults()
    for name, value in bound.arguments.items():
        for tensor in tensors_in(value):
            if tensor.is_cpu and tensor.numel() and not tensor.is_pinned():
                raise ValueError(
                    f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)"
                )
    return dict(bound.arguments)


def _mode(kernel: Any) -> tuple[Language, Memory]:
    """Return how to run a kernel. Its memory is checked if a check or a guard is there to hear."""
    request, recorders = requested() or Launches(), listeners()
    if request.check_overflow:
        return _SAMPLED, SampledMemory(Reporter("overflow", kernel.__name__, request, ()))
    language = _WIDENED if is_widened() else _AS_WRITTEN
    if not (request.check_memory or recorders):
        return language, Memory()
    site = Site(kernel.fn.__code__.co_filename, kernel.starting_line_number)
    return language, CheckedMemory(Reporter("memory", kernel.__name__, request, recorders), site)


@contextmanager
def _interpreting(language: Language, memory: Memory) -> Iterator[None]:
    patches: list[tuple[Any, str, Callable[[Any], Any]]] = [
        (*_private.NUMPY_DTYPE, lambda _: numpy_dtype),
        (tl.dtype, "to_ir", lambda _: lambda dtype, builder: dtype),  # It would drop the sign.
    ]
    if language is _WIDENED:
        patches.append((_private.core, "extern_elementwise", taking_float64))
    with _one_at_a_time, ExitStack() as stack:
        for context in (quiet(), torch_private.DisableTorchFunction(), np.errstate(all="ignore")):
            stack.enter_context(context)
        for patch in patches:
            stack.enter_context(patched(*patch))
        language.builder.memory = memory
        stack.callback(delattr, language.builder, "memory")
        yield


def _parameter(language: Language, parameter: Any, given: dict[str, Any]) -> Any:
    value = given[parameter.name]
    if parameter.is_constexpr:
        return plain(value)
    if parameter.annotation_type and isinstance(value, int | float):
        dtype = tl.str_to_ty(parameter.annotation_type, None)
        if not dtype.is_ptr():
            return language.semantic.scalar_constant(value, dtype)
    return _value(language, parameter.name, value, specialise=not parameter.do_not_specialize)


def _value(language: Language, name: str, value: Any, *, specialise: bool) -> Any:
    """Return an argument as the kernel sees it. As on a GPU, the integer 1 is a constant."""
    semantic = language.semantic
    if isinstance(value, tuple):
        items = [
            _value(language, f"{name}[{i}]", item, specialise=specialise)
            for i, item in enumerate(value)
        ]
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, _private.TensorDescriptor):
        base = _value(language, name, value.base, specialise=False)
        blocks = list(map(tl.constexpr, value.block_shape))
        return semantic.make_tensor_descriptor(
            base, value.shape, value.strides, blocks, value.padding
        )
    if (kind := _private.mangle_type(value, specialise)) == "constexpr":
        return plain(value)
    dtype = tl.str_to_ty(kind, None)
    if not isinstance(value, torch.Tensor | triton.TensorWrapper):
        return semantic.scalar_constant(value, dtype)
    address = language.builder.memory.add(name, next(tensors_in(value)))
    return tl.tensor(_private.Handle(np.array([address], np.uint64), dtype), dtype)
