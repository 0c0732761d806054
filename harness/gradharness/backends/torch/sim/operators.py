"""Registering the kernels, and the few operators that are more than their CPU kernel."""

import functools
from typing import Any

import torch

from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.kernels import Kernel, run
from gradharness.backends.torch.sim.memory import CPU_KEY, on_device, on_host
from gradharness.backends.torch.untraced import untraced
from gradharness.core.trees import Array

aten = torch.ops.aten

# Their CPU kernels only describe memory or call other operators, and so serve any device.
_PORTABLE = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    *("is_set_to", "select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter"),
)
# Left to their generic kernels, these would take a branch meant for another kind of device.
_WHOLE = (
    *("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"),
    *("addr", "silu_backward", "mish_backward", "one_hot", "_linalg_check_errors"),
)
# Common enough to be worth one trip through Python, where their generic kernels make two.
_SHORTCUTS = (
    "clone",
    "zeros",
    "ones",
    "full",
    "scalar_tensor",
    "zeros_like",
    "ones_like",
    "full_like",
)
_OTHER_LAYOUTS = (
    *("_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor.comp_plain_value_size"),
    *("sparse_compressed_tensor.comp_plain_value", "_nested_tensor_from_tensor_list"),
)

# torch cannot find a fallback while a dispatch mode is suspended, as it is in `torch.tensor`.
_BEHIND_MODES = ("_local_scalar_dense", "empty.memory_format", "empty_strided", "fill_.Scalar")


def register() -> list[Any]:
    """A registration lasts as long as the library that made it, so keep what this returns."""
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(run, "Lazy")
    kernels = {
        **{
            name: functools.partial(_op(name)._handle.redispatch_boxed, CPU_KEY)
            for name in _PORTABLE
        },
        **{name: Kernel(_op(name)) for name in _WHOLE + _SHORTCUTS + _BEHIND_MODES},
        "copy_": _Copy(aten.copy_.default),
        "_to_copy": _to_copy,
        "_efficientzerotensor": Kernel(aten.zeros.default),
    }
    for name, kernel in kernels.items():
        library.impl(name, kernel, "Lazy")
    for name in _OTHER_LAYOUTS:  # at autograd's key, the last that they share with dense tensors
        library.impl(name, limits.refuse_layout, "AutogradLazy")
    # Or `Module.to` would make new parameters, and so untie tied ones.
    for key in ("Lazy", "AutogradLazy"):
        library.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    return [library, fallbacks]


def _op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


class _Copy(Kernel):
    def run(self, *args: Any, **kwargs: Any) -> Array:
        target, source = (on_host(x) if _is_simulated(x) else x for x in args[:2])
        target.copy_(source)
        return args[0]


def _is_simulated(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "lazy"


@untraced
def _to_copy(
    tensor: Any, *, device: Any = None, non_blocking: bool = False, **options: Any
) -> Array:
    """The generic kernel, except that it keeps strides, as it does for a GPU."""
    options.pop("pin_memory", None)
    if not isinstance(tensor, torch.Tensor):  # a number that torch had wrapped
        return torch.full((), tensor, dtype=options.get("dtype"), device=device)
    if _is_simulated(tensor) and (device is None or device.type == "lazy"):
        return run(aten._to_copy.default, tensor, **options)
    with torch._C.DisableTorchFunction():
        if _is_simulated(tensor):
            return torch.empty_like(on_host(tensor), device=device, **options).copy_(tensor)
        return on_device(torch.empty_like(tensor, device="cpu", **options)).copy_(tensor)
