"""`torch.compile`, for the `compiled` check."""

import re
import warnings

import torch

from gradharness.backends import backend_for, get_backend, using
from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.backends.torch import _private
from gradharness.backends.torch.error_patterns import NO_COMPILER, NON_LEAF_GRAD_WARNING
from gradharness.backends.torch.module_copy import TorchTreeAdapter
from gradharness.backends.torch.transforms import hiding_graph
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Flat, flatten


def compiled(f: FlatFunction) -> FlatFunction:
    # After a few versions of one function the compiler gives up and silently runs it eagerly.
    torch.compiler.reset()
    # These are ours, and not worth tracing.
    for helper in (flatten, Flat.rebuild, backend_for, TorchTreeAdapter.copy_tensor_metadata):
        vars(_private.untraced(helper))[_private.COMPILER_DISABLED] = True
    optimised = torch.compile(lambda arrays: list(f(arrays)), dynamic=False)
    graphs_before = _private.compiler_counters()["stats"]["unique_graphs"]

    def run(arrays: Arrays) -> Arrays:
        try:
            with warnings.catch_warnings():
                # The compiler triggers this warning itself, and fails if warnings are errors.
                warnings.filterwarnings("ignore", NON_LEAF_GRAD_WARNING)
                outputs: Arrays = optimised(list(arrays))
        except RuntimeError as error:
            if NO_COMPILER in str(error):
                raise Unsupported("torch.compile needs a C++ compiler, and found none") from error
            raise
        if _private.compiler_counters()["stats"]["unique_graphs"] == graphs_before:
            raise Unsupported("torch.compile found nothing that it could compile, and ran eagerly")
        return outputs

    return run


def compiled_on_host(f: FlatFunction, simulated: Backend) -> FlatFunction:
    """Compile and run f on the CPU, since the compiler has no code for the simulated device."""
    optimised = compiled(f)

    def run(arrays: Arrays) -> Arrays:
        on_host = [simulated.move(array, "host") for array in arrays]
        try:
            with using(get_backend("torch", "cpu")), hiding_graph():
                outputs = optimised(on_host)
        except RuntimeError as error:
            if not re.search("lazy|cuda", str(error)):
                raise
            raise Unsupported(
                "under 'sim' the compiled code runs on the CPU, and this function holds a tensor "
                "on the simulated device: pass that tensor as an argument"
            ) from error
        return [simulated.move(output, "device") for output in outputs]

    return run
