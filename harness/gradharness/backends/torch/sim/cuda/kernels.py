"""Deciding, for each operator, what the simulated device runs in place of its CUDA kernel."""

import functools
import threading
from typing import Any

from gradharness.backends.torch import _private
from gradharness.backends.torch.overriding import override
from gradharness.backends.torch.sim import limits, memory, strictness
from gradharness.backends.torch.sim.cuda import attention, cuda_only, library, recurrent
from gradharness.backends.torch.sim.cuda.library import Kind, host_key
from gradharness.backends.torch.sim.more_dtypes import MORE_DTYPES
from gradharness.hooking.cpython import Function
from gradharness.hooking.recorder import quiet

KEYS = ("CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA")

# Their generic kernels choose among CUDA's own libraries.
_UNDECOMPOSED = {"aten::copy_", "aten::convolution", "aten::convolution_backward"}
_PORTABLE = {
    *memory.PORTABLE,
    *("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"),
}
_TORCHS_OWN = ("aten::", "c10d::")
_WRITTEN_IN_PYTHON = cuda_only.KERNELS | attention.KERNELS | recurrent.KERNELS

_registered = _private.registered_for
_lock = threading.RLock()
_simulated: dict[str, set[str]] = {key: set() for key in KEYS}
_libraries: dict[str, Any] = {}  # by namespace. Kernels last only while these are kept.


def register() -> None:
    library.install(_may_be_on_host, _simulate_new_operators)
    _simulate_new_operators()
    for name, hook in (MORE_DTYPES | strictness.REFUSALS | cuda_only.WRAPPERS).items():
        _override(f"aten::{name}", "CUDA", hook)
    for name, kernel in _WRITTEN_IN_PYTHON.items():
        _override(f"aten::{name}", "CUDA", functools.partial(_instead, kernel))
    for name, hook in recurrent.LAYERS.items():
        _override(f"aten::{name}", "AutogradCUDA", hook)


def _instead(kernel: Function, _: Function, /, *args: Any, **kwargs: Any) -> Any:
    with quiet(), _private.DisableAutocast():
        return kernel(*args, **kwargs)


@_private.untraced
def _simulate_new_operators() -> None:
    """Replace each compiled CUDA kernel, which would call the driver, and add those missing."""
    with _lock:
        for key in KEYS:
            on_host, on_gpu = set(_registered(host_key(key))), set(_registered(key))
            wanted = on_host | on_gpu | (_UNDECOMPOSED if key == "CUDA" else set())
            for name in wanted - _simulated[key]:
                _simulated[key].add(name)
                if name.startswith(_TORCHS_OWN):
                    _simulate(name, key, name in on_host)
                elif not _private.has_python_kernel(name, key if name in on_gpu else host_key(key)):
                    _simulate(name, key, name in on_host)
                    note = functools.partial(_noting, name, name in on_gpu)
                    _override(name, key, note)


def _simulate(name: str, key: str, has_host_kernel: bool) -> None:
    short = name.removeprefix("aten::")
    kind = Kind.PLAIN
    if short == "copy_":
        kind = Kind.COPY
    elif key == "CUDA" and strictness.refuses_integers(short):
        kind = Kind.NO_INTEGERS
    elif short in _PORTABLE and (key == "CUDA" or short.startswith("_nested")):
        kind = Kind.PORTABLE
    elif not has_host_kernel and name not in _UNDECOMPOSED:
        if _private.has_kernel_for(name, "CompositeImplicitAutograd"):
            # Its derivative is that of the CUDA kernel. The host differentiates its parts instead.
            library.simulate(name, "AutogradCUDA", Kind.PORTABLE)
        kind = Kind.PORTABLE
    library.simulate(name, key, kind)


def _override(name: str, key: str, hook: Function) -> None:
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = _private.dispatch_library("IMPL", namespace, "")
    if key in KEYS and name not in _simulated[key]:  # so that there is a kernel to override
        _simulated[key].add(name)
        library.simulate(name, key, Kind.PLAIN)
    override(_libraries[namespace], name, key, hook)


def _noting(name: str, has_cuda_kernel: bool, kernel: Function, /, *args: Any, **kw: Any) -> Any:
    limits.note_cpu_kernel(name, has_cuda_kernel)
    return kernel(*args, **kw)


@_private.untraced
def _may_be_on_host(operator: bytes, argument: bytes, ndim: int, numel: int) -> bool:
    return strictness.may_be_on_host(operator.decode(), argument.decode(), ndim, numel)
