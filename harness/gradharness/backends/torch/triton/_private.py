"""Every name of Triton's that is not in its documentation. A missing one fails loudly."""

import importlib
from collections.abc import Callable
from typing import Any

from gradharness.core.errors import GuardDisarmed
from gradharness.hooking.patching import required


def _module(name: str) -> Any:
    try:
        return importlib.import_module(f"triton.{name}")
    except ImportError as error:
        raise GuardDisarmed(f"triton.{name}, which gradharness relies on: {error}") from error


core = _module("language.core")
interpreter = _module("runtime.interpreter")
libdevice = _module("language.extra.cuda.libdevice")
LIBDEVICE_STUBS = _module("language.extra.libdevice").__name__
_jit, _cuda, _standard = map(
    _module, ("runtime.jit", "backends.nvidia.compiler", "language.standard")
)

JITFunction = required(_jit, "JITFunction")
mangle_type = required(_jit, "mangle_type")
Autotuner = required(_module("runtime.autotuner"), "Autotuner")
OutOfResources = required(_module("runtime.errors"), "OutOfResources")
PTXASError = required(_module("runtime.errors"), "PTXASError")
StaticAssertionFailure = required(_module("compiler.errors"), "CompileTimeAssertionFailure")
driver = required(_module("runtime.driver"), "driver")
GPUTarget = required(_module("backends.compiler"), "GPUTarget")
LAUNCH_OPTIONS = frozenset(required(_cuda, "CUDAOptions").__dataclass_fields__)
min_dot_size = required(_cuda, "min_dot_size")
TensorDescriptor = required(_module("tools.tensor_descriptor"), "TensorDescriptor")

InterpretedFunction = required(interpreter, "InterpretedFunction")
InterpreterBuilder = required(interpreter, "InterpreterBuilder")
Handle = required(interpreter, "TensorHandle")
NUMPY_DTYPE = interpreter, "_get_np_dtype"
TritonSemantic = required(_module("language.semantic"), "TritonSemantic")

# The functions behind `tl.sum` and its kin, with the NumPy function that does the same.
COMBINERS = {
    required(_standard, name).fn: ufunc
    for name, ufunc in [
        ("_sum_combine", "add"),
        ("_prod_combine", "multiply"),
        ("_elementwise_max", "fmax"),
        ("_elementwise_min", "fmin"),
    ]
}


def combiner_of(build_region: Callable[..., None]) -> Any:
    """Return the `combine_fn` of a reduction or a scan, given what would compile it."""
    cells = dict(
        zip(build_region.__code__.co_freevars, build_region.__closure__ or (), strict=True)
    )
    if "combine_fn" not in cells:
        raise GuardDisarmed("Triton no longer hands over a reduction's combine_fn as it did")
    return cells["combine_fn"].cell_contents


def time_configuration(tuner: Any, configuration: Any, args: Any, kwargs: Any) -> None:
    """Run a kernel once as the autotuner does to time it, with the hooks that undo its writes."""
    vars(tuner)["do_bench"] = lambda call, quantiles: call()
    try:
        required(tuner, "_bench")(*args, config=configuration, **kwargs)
    finally:
        del tuner.do_bench
