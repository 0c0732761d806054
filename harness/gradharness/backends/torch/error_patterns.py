"""The texts by which we recognise torch's errors and warnings."""

import re

MIXED_DEVICES = re.compile(
    "(?i)same (gpu|device)"
    "|expected device|device type for generator"
    r"|type \([\w.]*(cuda|lazy).* should be the same"
    r"|expected tensor to have \S+ Device"
    "|to be on (the )?(gpu|cpu)"
    "|CPU Scalar support for|cannot be accessed from Triton"
    r"|iter\.device\(arg\)\.is_cuda|get_device\(\) =="
    "|1D CPU int64 tensor, but got .* (cuda|lazy)"
    "|Could not run 'aten::slow_conv.* 'CUDA' backend"
)
REFUSED_READ = re.compile(
    r"can't convert \S+ device type tensor to numpy"
    "|Unsupported device in DLTensor|Cannot pack tensors on lazy"
)
NEEDS_A_LEAF = re.compile(
    "only change requires_grad flags of leaf variables"
    "|can't optimize a non-leaf Tensor"
    r"|\(graph leaves\) support the deepcopy protocol"
)
# Code has asked for the graph of a tensor that has none.
NO_GRAPH = re.compile(
    "(doesn't|does not) require grad|has requires_grad=False"
    "|'NoneType' object has no attribute '(register_hook|register_prehook|next_functions)'"
)
# torch has no rule to apply, which is not the same as a rule that fails.
NO_RULE = re.compile(
    "must implement the jvp function"
    "|Trying to use forward AD with"
    "|Nested forward mode AD is not supported"
    "|must override the setup_context"
    "|does not have vmap support"
    "|Tensor that doesn't have storage"
    "|Batching rule not implemented"
    "|that would mutate a captured Tensor"
    "|don't yet support saved tensor hooks"
    "|does not currently support double backward"
    "|Double backwards is not supported"
    "|derivative for .*_backward.* is not implemented"
    "|compiled with non-empty donated buffers"
    "|inside of a function being transformed by a functorch transform"
)
REENTRANT = re.compile("heckpoint.* is incompatible with .grad()")
NO_COMPILER = "No working C++ compiler"

# Each with the end of the sentence "the simulated device ...".
SIM_LIMITS = {
    r"'(Sparse|SparseCsr|Quantized|Nested\w+)Lazy'|new_compressed_tensor": "has dense tensors only",
    r"quantized tensors are not simulated|'QuantizedCUDA'": "has no quantized tensors",
    r"with arguments from the 'CPU' backend"
    r"|'aten::(?!slow_conv)\S+' with arguments from the 'CUDA' backend": (
        "cannot run an operator that has no CPU kernel"
    ),
    r"not implemented for '(Half|BFloat16|ComplexHalf)'|Unsupported dtype (Half|BFloat16)": (
        "lacks half precision for an operator whose CPU kernel does"
    ),
    r"(?i)not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers|driver version is"
    r"|libcuda\.so|NVML|without ATen_cuda|dummy base class|torch\._C' has no attribute '_cu(da|dnn)"
    r"|device_allocator INTERNAL|device_ready_queues_|Allocator not initialized for device": (
        "cannot run code that calls CUDA's driver or libraries itself"
    ),
    r"Cannot access accelerator device": "has no pinned memory",
    r"resize_: got unexpected device type lazy": "cannot resize a storage",
    r"invalid type: 'torch\.lazy\.": "has no legacy tensor types",
}

NEEDS_CUDA_TYPE = re.compile("be a CUDA tensor|Expected a cuda device|requires CUDA support")

NON_LEAF_GRAD_WARNING = "The .grad attribute of a Tensor that is not"
EMPTY_TRACE_WARNING = r"Error detected in \S+ (No forward|Traceback .*:\s*\(Trig)"
