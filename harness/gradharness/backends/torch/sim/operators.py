"""Registering the kernels, and the few operators that need more than the fallback."""

import functools
from typing import Any

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch._private import operator
from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.kernels import Kernel, run
from gradharness.backends.torch.sim.memory import CPU_KEY, on_device, on_host
from gradharness.core.trees import Array

# Their CPU kernels only change metadata or call other operators, and so serve any device.
_PORTABLE = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    *("is_set_to", "select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
)
# Left to their generic kernels, these would take a branch meant for another kind of device.
_UNDECOMPOSED = (
    *("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"),
    *("addr", "silu_backward", "mish_backward", "one_hot", "_linalg_check_errors"),
    "_is_any_true",  # for its hook
)
# Common enough to be worth one trip through Python, where their generic kernels make two.
_SHORTCUTS = (
    *("zeros", "ones", "full", "zeros_like", "ones_like", "full_like"),
    *("clone", "scalar_tensor"),
)
_OTHER_LAYOUTS = (
    *("_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor.comp_plain_value_size"),
    *("sparse_compressed_tensor.comp_plain_value", "_nested_tensor_from_tensor_list"),
)
# torch cannot find a fallback while a dispatch mode is suspended, as it is in `torch.tensor`.
_NEEDED_UNDER_MODES = (
    "_local_scalar_dense",
    "empty.memory_format",
    "empty_strided",
    "fill_.Scalar",
)
_TO_COPY = operator("_to_copy")


def register() -> list[Any]:
    """Register the kernels and return their libraries. They last only while those are kept."""
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(run, "Lazy")
    kernels = {
        **{
            name: functools.partial(_private.redispatcher_of(operator(name)), CPU_KEY)
            for name in _PORTABLE
        },
        **{
            name: Kernel(operator(name))
            for name in _UNDECOMPOSED + _SHORTCUTS + _NEEDED_UNDER_MODES
        },
        "copy_": _Copy(operator("copy_")),
        "_to_copy": _to_copy,
        "_efficientzerotensor": Kernel(operator("zeros")),
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "Lazy")
    for name in _OTHER_LAYOUTS:  # at autograd's key, the last that they share with dense tensors
        library.impl(name, limits.refuse_layout, "AutogradLazy")
    # Without this `Module.to` would make new parameters, and so untie tied ones.
    for key in ("Lazy", "AutogradLazy"):
        library.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    return [library, fallbacks]


class _Copy(Kernel):
    def run(self, *args: Any, **kwargs: Any) -> Array:
        target, source = (on_host(x) if _is_simulated(x) else x for x in args[:2])
        target.copy_(source)
        return args[0]


def _is_simulated(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "lazy"


@_private.untraced
def _to_copy(
    tensor: Any, *, device: Any = None, non_blocking: bool = False, **options: Any
) -> Array:
    """Copy as the generic kernel does, but keep the strides, as on a GPU."""
    options.pop("pin_memory", None)
    if not isinstance(tensor, torch.Tensor):  # a number that torch had wrapped
        return torch.full((), tensor, dtype=options.get("dtype"), device=device)
    if _is_simulated(tensor) and (device is None or device.type == "lazy"):
        return run(_TO_COPY, tensor, **options)
    with _private.DisableTorchFunction():
        if _is_simulated(tensor):
            return torch.empty_like(on_host(tensor), device=device, **options).copy_(tensor)
        return on_device(torch.empty_like(tensor, device="cpu", **options)).copy_(tensor)
