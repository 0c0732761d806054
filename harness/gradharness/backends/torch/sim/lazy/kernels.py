"""The simulated device's kernels: each operator runs its CPU kernel on the same memory."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from gradharness.backends.torch import _private
from gradharness.backends.torch._private import operator
from gradharness.backends.torch.sim import limits, memory, strictness
from gradharness.backends.torch.sim.lazy.register_device import is_simulated_generator
from gradharness.backends.torch.sim.memory import CPU_KEY, HOST, LAZY, on_device, on_host
from gradharness.backends.torch.sim.more_dtypes import MORE_DTYPES
from gradharness.core.trees import Array

# On `cuda` these have a generic kernel, which torch does not use for `lazy`.
_SCATTERS = ("select_scatter", "slice_scatter", "diagonal_scatter", "as_strided_scatter")
# Left to their generic kernels, these would take a branch meant for another kind of device.
_UNDECOMPOSED = (
    *("convolution", "convolution_backward", "native_layer_norm", "native_group_norm"),
    *("addr", "silu_backward", "mish_backward", "one_hot", "_linalg_check_errors"),
    "_is_any_true",  # for its hook
)
_FILLS = ("zeros", "ones", "full")
# Common enough to be worth one trip through Python, where their generic kernels make two.
_SHORTCUTS = ["clone", "scalar_tensor", *_FILLS, *(f"{name}_like" for name in _FILLS)]
_OTHER_LAYOUTS = (
    *("_sparse_coo_tensor_with_dims_and_tensors", "sparse_compressed_tensor.comp_plain_value_size"),
    *("sparse_compressed_tensor.comp_plain_value", "_nested_tensor_from_tensor_list"),
)
# torch cannot find a fallback while a dispatch mode is suspended, as it is in `torch.tensor`.
_UNDER_MODES = ("_local_scalar_dense", "empty.memory_format", "empty_strided", "fill_.Scalar")
_TO_COPY = operator("_to_copy")


class Kernel:
    """One operator on the simulated device, with its schema analysed once."""

    launches: ClassVar[int] = 0
    # The guards' hooks, by operator. Each takes the kernel, and then its arguments.
    hooks: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init__(self, op: Any) -> None:
        schema = _private.schema_of(op)
        self._op, self._name = op, op.name().removeprefix("aten::")
        self._on_cpu = _private.redispatcher_of(op)
        self._writes, self._is_custom = schema.is_mutable, op.namespace != "aten"
        tensors = [(i, a) for i, a in enumerate(schema.arguments) if "Tensor" in str(a.type)]
        self._positions = [i for i, argument in tensors if not argument.kwarg_only]
        self._keywords = [argument.name for _, argument in tensors if argument.kwarg_only]
        self._names = [argument.name for argument in schema.arguments]
        self._no_integers = strictness.refuses_integers(self._name)
        self._always_strict = self._no_integers or "generator" in self._names
        self._as_on_cuda = self.run
        if wrapper := (MORE_DTYPES | strictness.REFUSALS).get(self._name):
            self._as_on_cuda = functools.partial(wrapper, self.run)

    @_private.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        Kernel.launches += 1
        if self._is_custom:
            limits.note_other_kernel(self._op)
        with _private.DisableTorchFunction():
            if self.hooks and (hook := self.hooks.get(self._name)):
                return hook(self._as_on_cuda, *args, **kwargs)
            return self._as_on_cuda(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        operands = _Operands()
        host_args, options = list(args), kwargs.copy()
        for position in self._positions:
            if position < len(args):
                host_args[position] = operands.to_host(args[position])
        for name in self._keywords:
            if name in kwargs:
                options[name] = operands.to_host(kwargs[name])
        target = kwargs.get("device")
        leaves_device = target is not None and target.type != LAZY.type
        if target is not None and not leaves_device:
            options["device"] = HOST
        if operands.any_on_host or self._always_strict:
            self._refuse_as_cuda_does(dict(zip(self._names, args, strict=False)) | kwargs)
        try:
            if operands.any_number:  # Only the Python binding can wrap a number as torch did.
                result = self._op.overloadpacket(*host_args, **options)
            else:
                result = self._on_cpu(CPU_KEY, *host_args, **options)
        except RuntimeError as error:
            limits.refuse_if_limit(error)
            raise
        return result if leaves_device else operands.to_device(result, self._writes)

    def _refuse_as_cuda_does(self, given: dict[str, Any]) -> None:
        name = self._name.partition(".")[0]
        for argument, value in given.items():
            for x in value if isinstance(value, list | tuple) else [value]:
                if (
                    isinstance(x, torch.Tensor)
                    and x.is_cpu
                    and not strictness.may_be_on_host(self._op.name(), argument, x.ndim, x.numel())
                ):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {LAZY} and cpu! (`{argument}` of {name} is on cpu)"
                    )
        if (generator := given.get("generator")) and not is_simulated_generator(generator):
            raise RuntimeError("Expected a 'lazy' device type for generator but found 'cpu'")
        first = given[self._names[0]]
        if (
            self._no_integers
            and first.numel()
            and not (first.is_floating_point() or first.is_complex())
        ):
            raise NotImplementedError(f"{name} is not implemented for {first.dtype} on CUDA")


class _Operands:
    """Converts one call's arguments to host tensors, and its results to simulated ones."""

    __slots__ = ("any_number", "any_on_host", "pairs")

    def __init__(self) -> None:
        self.pairs: list[tuple[Array, Array]] = []  # (device, host)
        self.any_on_host = self.any_number = False

    def to_host(self, value: Any, number: bool = True) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                self.any_on_host = True
                return value
            # One host tensor for each, since some kernels ask whether two arguments are the same.
            # Only the first few are searched, or a long list would take quadratic time.
            for tensor, host in self.pairs[:4]:
                if tensor is value:
                    return host
            host = on_host(value)
            self.pairs.append((value, host))
            return host
        if type(value) in (list, tuple):
            return [self.to_host(item, number=False) for item in value]
        if number and value is not None:
            self.any_number = True
        return value

    def to_device(self, value: Any, writes: bool) -> Any:
        """Convert a result. An operator that `writes` may return an argument, perhaps resized."""
        if type(value) in (list, tuple):
            return type(value)(self.to_device(item, writes) for item in value)
        if not isinstance(value, torch.Tensor):
            return value
        for tensor, host in self.pairs if writes else ():
            if host is value:
                memory.point_at(tensor, host, self._storage_over(host))
                return tensor
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            limits.refuse_layout()
        return on_device(value, self._storage_over(value))

    def _storage_over(self, result: Array) -> Any:
        """Return the storage of the argument that `result` is a view of, if it is one."""
        storage = result.untyped_storage()
        for tensor, host in self.pairs:
            if host.untyped_storage() is storage:
                return tensor.untyped_storage()
        return None


_kernels: dict[int, Kernel] = {}  # by the operator's id, which hashes faster than it does


@_private.untraced
def run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    kernel = _kernels.get(id(op)) or _kernels.setdefault(id(op), Kernel(op))
    return kernel(*args, **kwargs)


def register() -> list[Any]:
    """Register the kernels and return their libraries. They last only while those are kept."""
    library, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    fallbacks.fallback(run, "Lazy")
    for name in (*memory.PORTABLE, *_SCATTERS):
        on_cpu = functools.partial(_private.redispatcher_of(operator(name)), CPU_KEY)
        library.impl(name, on_cpu, "Lazy")
    for name in (*_UNDECOMPOSED, *_UNDER_MODES, *_SHORTCUTS):
        library.impl(name, Kernel(operator(name)), "Lazy")
    library.impl("copy_", _Copy(operator("copy_")), "Lazy")
    library.impl("_to_copy", _to_copy, "Lazy")
    library.impl("_efficientzerotensor", Kernel(operator("zeros")), "Lazy")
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
        return on_device(torch.empty_like(tensor, device="cpu", **options)).copy_(
            tensor, non_blocking
        )
