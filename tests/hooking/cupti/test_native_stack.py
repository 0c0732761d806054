"""The stacks are those seen on a GPU, with shorter paths."""

import pytest

from gradharness.hooking.cupti.native_stack import caller, caller_among

ABOVE = ["/lib/libffi.so.8", "/bin/python", "/s/nvidia/lib/libcupti.so.13", "/lib/libcuda.so.1"]
CUDART, SOLVER = "/s/torch/lib/../../nvidia/lib/libcudart.so.13", "/s/nvidia/libcusolver.so.12"
TORCH = ["/s/torch/lib/libtorch_cuda.so", "/s/torch/lib/libtorch_python.so"]
XLA = ["/s/jax_plugins/xla_cuda13/xla_cuda_plugin.so", "/s/jaxlib/libjax_common.so"]


@pytest.mark.parametrize(
    ("stack", "kind"),
    [
        ([CUDART, *TORCH], "framework"),
        (["/s/cupy_backends/cuda/api/runtime.so", "/s/cupy/cuda/memory.so"], "framework"),
        ([XLA[0], "/lib/libc.so.6"], "framework"),
        ([CUDART, *TORCH, "/bin/python", *XLA], "framework"),
        (XLA, "routine"),
        ([SOLVER, "/home/ext.so"], "routine"),
        ([CUDART, TORCH[0], "/s/torch/lib/libtorch_cuda_linalg.so"], "routine"),
        ([CUDART, "/lib/libffi.so.8"], "third_party"),
        ([CUDART, "/home/torch/ext.so", *TORCH], "third_party"),
        ([CUDART, "/s/torchvision/libtorchvision.so", *TORCH], "third_party"),
        (["/s/jax_kernels/ffi.so", *XLA], "third_party"),
        (["/s/nvidia/libcublas.so.13", "/home/ext.so"], "third_party"),
        ([CUDART, ""], "third_party"),
    ],
)
def test_who_called_the_driver(stack, kind):
    assert caller_among([*ABOVE, *stack, "/bin/python"], "/bin/python").kind == kind


def test_a_stack_without_the_driver_blames_nobody():
    assert caller() == ("an unknown library", "framework")
