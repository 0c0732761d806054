"""Every private name of torch that the backend uses.

A release that lacks one raises `GuardDisarmed`: on import, or on first use for the attributes of
objects. Bisecting also imports this on releases older than we support, so a name that only recent
releases have must be looked up when it is needed.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.fx.traceback

from gradharness.hooking.patching import required

Function = TypeVar("Function", bound=Callable[..., Any])


def _bind(path: str, owner: Any = torch) -> Any:
    return functools.reduce(required, path.split("."), owner)


def _attribute(path: str) -> Callable[[Any], Any]:
    return functools.partial(_bind, path)


# The dispatcher
DispatchKey, DispatchKeySet = _bind("_C.DispatchKey"), _bind("_C.DispatchKeySet")
dispatch_keys = _bind("_C._dispatch_keys")
KEYS_BELOW_MODES = _bind("_C._dispatch_keyset_full_after")(DispatchKey.Python)
dispatch_library = _bind("_C._dispatch_library")
has_kernel_for = _bind("_C._dispatch_has_kernel_for_dispatch_key")
kernel_for = _bind("_C._dispatch_get_computed_kernel_for_dispatch_key")
registered_for = _bind("_C._dispatch_get_registrations_for_dispatch_key")
DisableAutocast = _bind("_C._DisableAutocast")
scoped_library = _bind("library._scoped_library")
DisableTorchFunction = _bind("_C.DisableTorchFunction")
DisableTorchFunctionSubclass = _bind("_C.DisableTorchFunctionSubclass")
disabled_torch_function = _bind("_C._disabled_torch_function_impl")
TorchDispatchMode = _bind("utils._python_dispatch.TorchDispatchMode")
schema_of, redispatcher_of = _attribute("_schema"), _attribute("_handle.redispatch_boxed")
HigherOrderOperator = _bind("_ops.HigherOrderOperator")
is_python_defined = _attribute("_defined_in_python")
OPS_MODULE, OPERATOR_CALLABLE = _bind("_ops").__name__, "_op"

grouped_mm = getattr(torch, "_grouped_mm", None)  # Releases that are only bisected lack it.

# Tensors, storages and modules
StorageBase = _bind("_C.StorageBase")
is_zero_tensor = _bind("Tensor._is_zerotensor")
make_wrapper_subclass = _bind("Tensor._make_wrapper_subclass")
set_conj, set_neg = _bind("_C._set_conj"), _bind("_C._set_neg")
storage_from_pointer = _bind("_C._construct_storage_from_data_pointer")
version_of, address_of = _attribute("_version"), _attribute("_cdata")
hooks_of = _attribute("_backward_hooks")
post_accumulate_hooks_of = _attribute("_post_accumulate_grad_hooks")
apply_of = _attribute("_apply")
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
parameters_of, buffers_of, cpp_module_of = map(_attribute, (*MODULE_TABLES[:2], "_c"))
_OPTIMIZER = sys.modules[torch.optim.Optimizer.__module__]
FUSED_DEVICES = _OPTIMIZER, "_get_fused_kernels_supported_devices"
PREPARE_PROFILER = torch.autograd.profiler, "_prepare_profiler"

# Autograd
RUN_BACKWARD = torch.autograd, "_engine_run_backward"
run_backward = required(*RUN_BACKWARD)
current_node = _bind("_C._current_autograd_node")
current_graph_task = _bind("_C._current_graph_task_id")
is_any_autocast_enabled = _bind("_C._is_any_autocast_enabled")
autocast_is_enabled = _attribute("_enabled")
forward_ad_level = functools.partial(_bind, "autograd.forward_ad._current_level")
function_of, sequence_number_of = _attribute("_forward_cls"), _attribute("_sequence_nr")
input_metadata_of = _attribute("_input_metadata")
input_spec_of = _attribute("_pt_metadata.input_spec")  # of an operator that takes lists
tree_leaves = _bind("utils._pytree.tree_leaves")
tree_flatten, tree_map_only = (
    _bind("utils._pytree.tree_flatten"),
    _bind("utils._pytree.tree_map_only"),
)
tree_unflatten = _bind("utils._pytree.tree_unflatten")

# torch.func
transforms_are_active = _bind("_C._are_functorch_transforms_active")
is_transform_wrapper = _bind("_C._functorch.is_functorch_wrapped_tensor")
is_batched = _bind("_C._functorch.is_batchedtensor")
unwrapped = _bind("_C._functorch.get_unwrapped")
wrap_for_grad = _bind("_functorch.autograd_function.generate_single_level_function")
wrap_for_vmap = _bind("_functorch.autograd_function.vmapify_autograd_function")

# The compilers. `torch._dynamo` is slow to import, so its names are looked up only once it is used.
FakeTensor = _bind("_subclasses.FakeTensor")
compile_context = _bind("_guards.CompileContext.try_get")
compiler_counters = functools.partial(_bind, "_dynamo.utils.counters")
find_builtin = _bind("jit._builtins._find_builtin")
register_builtin = _bind("jit._builtins._register_builtin")
Inductor = _bind("_TorchCompileInductorWrapper")
COMPILER_DISABLED = "_torchdynamo_disable"
_SKIP = _bind("_C._dynamo.eval_frame._FrameAction.SKIP")
_SKIP_WITH_CALLEES = _bind("_C._dynamo.eval_frame._FrameExecStrategy")(_SKIP, _SKIP)
_set_strategy = _bind("_C._dynamo.eval_frame.set_code_exec_strategy")

# Devices
BINDINGS = _bind("_C")
SYNCHRONIZERS = ("_cuda_synchronize", "_accelerator_synchronizeDevice")

# Settings
allow_fusion_on_gpu = _bind("_C._jit_override_can_fuse_on_gpu")
get_precision = _bind("_C._get_fp32_precision_getter")
set_precision = _bind("_C._set_fp32_precision_setter")
set_deterministic = _bind("_C._set_deterministic_algorithms")  # The public one imports Inductor.
default_device_state = _bind("_GLOBAL_DEVICE_CONTEXT")
distributions_validate = functools.partial(_bind, "distributions.Distribution._validate_args")


def switch(name: str, setter: str = "", prefix: str = "") -> tuple[Any, Any]:
    """Return the getter and the setter of one of torch's process-wide C++ settings."""
    return _bind(f"_C.{prefix}_get_{name}"), _bind(f"_C.{prefix}_set_{setter or name}")


def compiler_stance() -> Any:
    """Return the compiler's stance, or None for the default, which holds until it is imported."""
    if (frames := sys.modules.get("torch._dynamo.eval_frame")) is None:
        return None
    stance = required(frames, "_stance")
    return None if stance == type(stance)() else stance


def set_compiler_stance(stance: Any) -> None:
    _bind("_dynamo.eval_frame._set_stance")(stance or _bind("_dynamo.eval_frame.DynamoStance")())


def compiler_backend(name: str) -> Any:
    return _bind("_dynamo.lookup_backend")(name)


def exchange_device(index: int) -> Any:
    return _bind("_C._accelerator_exchangeDevice")(index)


def schema_named(name: str) -> Any:
    """Return the schema of an operator such as "aten::index.Tensor"."""
    return _bind("_C._get_schema")(*name.partition(".")[::2])


def has_python_kernel(name: str, key: str) -> bool:
    return f"{name.replace('::', '/')}/{key}" in _bind("library._impls")


def operator(name: str) -> Any:
    """Return an ATen operator by a name such as "copy_" or "index.Tensor"."""
    return _bind(f"ops.aten.{name if '.' in name else f'{name}.default'}")


def untraced(function: Function) -> Function:
    """Keep `torch.compile` out of `function` and all that it calls, without importing it."""
    _set_strategy(function.__code__, _SKIP_WITH_CALLEES)
    return function


def unwrap_function(function: Any) -> Any:
    """Return the autograd Function inside the wrappers that `torch.func`'s transforms add."""
    if getattr(function.backward, "__module__", None) != wrap_for_grad.__module__:
        return function
    inner = inspect.getclosurevars(function.backward).nonlocals.get("autograd_function")
    return unwrap_function(inner) if inner else function


def registered_backward(function: Any) -> tuple[Any, Any, bool] | None:
    """Take apart a Function that `torch.library` has generated; return None for any other.

    The parts are the operator, the user's backward, and whether lists of tensors are flattened.
    """
    if not function.__name__.startswith("GeneratedBackwardFor_"):
        return None
    closure = inspect.getclosurevars(function.backward).nonlocals
    if inner := closure.get("orig_backward"):
        closure = inspect.getclosurevars(inner).nonlocals
    return closure["op"], required(closure["info"], "_backward_fn"), bool(inner)
