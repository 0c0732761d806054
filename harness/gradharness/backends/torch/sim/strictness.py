"""Refusing what CUDA refuses and a CPU kernel accepts, as measured on torch's operator samples."""

import functools
from typing import Any, NoReturn

from gradharness.backends.torch import _private
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function

# Operators that take a 0-d host tensor for any argument that they only read.
_TAKE_HOST_SCALARS = {
    *("add", "sub", "rsub", "mul", "div", "floor_divide", "fmod", "remainder", "pow", "ldexp"),
    *("atan2", "copysign", "hypot", "heaviside", "xlogy", "fmax", "fmin", "maximum", "minimum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "where", "linspace", "logspace"),
}
_FAMILIES_TAKING_HOST_SCALARS = ("bitwise_", "logical_", "special_", "__", "_foreach_", "_fused_")
# By operator, the arguments that may be a 0-d host tensor, and those that may have any shape.
_HOST_SCALARS = {
    **dict.fromkeys(("fill", "masked_fill", "index_fill"), ("value",)),
    "addcmul": ("tensor2",),
    "lerp": ("weight",),
    "linalg_pinv": ("atol", "rtol"),
}
_HOST_ARRAYS = {
    **dict.fromkeys(("index", "_index_put_impl"), ("indices",)),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), ("input_lengths", "target_lengths")),
    **dict.fromkeys(
        ("_nested_view_from_buffer", "_nested_from_padded"),
        ("nested_size", "nested_strides", "offsets", "cpu_nested_shape_example"),
    ),
    **dict.fromkeys(("_foreach_addcmul", "_foreach_addcdiv"), ("scalars",)),
}

_NOT_FOR_INTEGERS = {
    *("mm", "bmm", "addmm", "addmv", "addbmm", "baddbmm", "dot", "vdot", "convolution"),
    *("avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"),
}


def refuses_integers(name: str) -> bool:
    """Return whether CUDA refuses an integer first argument to an operator such as "mm.out"."""
    return name.partition(".")[0].removesuffix("_") in _NOT_FOR_INTEGERS


def may_be_on_host(operator: str, argument: str, ndim: int, numel: int) -> bool:
    """Return whether an operator such as "aten::add.Tensor" takes this host tensor on CUDA."""
    namespace, _, name = operator.partition(".")[0].partition("::")
    base = name.removesuffix("_")
    if argument in _HOST_ARRAYS.get(base, ()):
        return True
    if (base, argument, numel) == ("_index_put_impl", "values", 1):
        return True  # With a mask, it is taken for the value to fill in.
    if ndim or argument in _written_by(operator):
        return False
    return (
        namespace != "aten"
        or base in _TAKE_HOST_SCALARS
        or name.startswith(_FAMILIES_TAKING_HOST_SCALARS)
        or argument in _HOST_SCALARS.get(base, ())
    )


@functools.cache
def _written_by(operator: str) -> set[str]:
    return {a.name for a in _private.schema_named(operator).arguments if a.is_write}


def _not_on_cuda(name: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(f"{name} is not implemented on CUDA")


def _only_gels(kernel: Function, /, *args: Array, **kwargs: Any) -> Any:
    if kwargs.get("driver") not in (None, "gels"):
        raise RuntimeError(
            "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
        )
    return kernel(*args, **kwargs)


# Each takes the CPU's kernel, and then the operator's arguments.
REFUSALS: dict[str, Function] = {
    **{
        name: functools.partial(_not_on_cuda, name.partition(".")[0])
        for name in (
            *("histogram.bin_ct", "histogram.bins_tensor"),
            *("_histogramdd_bin_edges", "_histogramdd_from_bin_tensors"),
        )
    },
    "linalg_lstsq.out": _only_gels,
}
