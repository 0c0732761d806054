"""The hooks on Triton's launches: each goes to the interpreter or to the real GPU."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from gradharness.backends.torch import has_gpu, sim
from gradharness.backends.torch._private import untraced
from gradharness.backends.torch.triton import _private, autotuning, is_evaluating
from gradharness.backends.torch.triton.arguments import as_jit_function, name_of, tensors_in
from gradharness.backends.torch.triton.driver import SimulatedDriver
from gradharness.core.errors import Unsupported
from gradharness.hooking.launches import Launches, report_kernel, requested
from gradharness.hooking.patching import required
from gradharness.hooking.widening import is_widened

Run = Callable[..., Any]

_ELEMENTS_FROM_GPU = 2**20  # The interpreter is too slow for more.


def install() -> None:
    for owner, hook in [
        (_private.JITFunction, _launching),
        (_private.InterpretedFunction, _launching),  # what `jit` gives under TRITON_INTERPRET
        (_private.Autotuner, _tuning),
    ]:
        owner.run = untraced(hook(required(owner, "run")))
    if sim.is_cuda():
        _private.driver.set_active(SimulatedDriver())


def _is_simulated(args: object) -> bool:
    return any(sim.is_simulated(tensor.device) for tensor in tensors_in(args))


def _tuning(original: Run) -> Run:
    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        simulated = _is_simulated((*args, *kwargs.values()))
        if simulated or is_evaluating() or not has_gpu():
            return autotuning.run(original, tuner, args, kwargs, interpreted=simulated)
        return original(tuner, *args, **kwargs)

    return run


def _launching(original: Run) -> Run:
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        request, values = requested() or Launches(), (*args, *kwargs.values())
        report_kernel(name_of(kernel))
        if request.count and not warmup:
            request.count()

        def interpret() -> _Uncompiled:
            if not warmup:
                sim.count_launch()
                _interpreter()(as_jit_function(kernel), args, kwargs, grid)
            return _Uncompiled()

        compiles = isinstance(kernel, _private.JITFunction)
        if _is_simulated(values) or (compiles and not has_gpu()) or request.check_overflow:
            return interpret()
        tensors = list(tensors_in(values))
        if not warmup and any(tensor.is_cuda for tensor in tensors):
            small = sum(tensor.numel() for tensor in tensors) <= _ELEMENTS_FROM_GPU
            if request.check_memory:
                if small:
                    return interpret()
                raise Unsupported(f"the tensors of {name_of(kernel)} are too large to interpret")
            if small and is_widened():
                with suppress(Unsupported):
                    return interpret()
        return original(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    return run


def _interpreter() -> Run:
    if importlib.util.find_spec("ml_dtypes") is None:
        raise Unsupported("to interpret Triton kernels, install gradharness[triton]")
    from gradharness.backends.torch.triton.interpreter.launch import launch

    return launch


class _Uncompiled:
    """What a launch returns in place of the compiled kernel."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Unsupported(f"an interpreted kernel is not compiled, and has no `{name}`")

    def __getitem__(self, grid: object) -> NoReturn:
        raise Unsupported("an interpreted kernel is not compiled, and cannot be launched as such")
