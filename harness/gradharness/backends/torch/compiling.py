"""`torch.compile`, for the `compiled` check."""

import warnings

import torch

from gradharness.backends import backend_for, get_backend, using
from gradharness.backends.protocol import Arrays, Backend, FlatFunction
from gradharness.backends.torch.modules import TorchDialect
from gradharness.backends.torch.transforms import transformed
from gradharness.backends.torch.untraced import untraced
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Flat, flatten


def compiled(f: FlatFunction) -> FlatFunction:
    # After a few versions of one function the compiler gives up and, unasked, runs it eagerly.
    torch.compiler.reset()
    # These are ours, and not worth tracing.
    for plumbing in (flatten, Flat.rebuild, backend_for, TorchDialect.dress):
        vars(untraced(plumbing))["_torchdynamo_disable"] = True
    optimised, before = torch.compile(lambda arrays: list(f(arrays)), dynamic=False), _graphs()

    def run(arrays: Arrays) -> Arrays:
        try:
            with warnings.catch_warnings():
                # The compiler provokes this itself, and fails if warnings are errors.
                warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not")
                outputs: Arrays = optimised(list(arrays))
        except RuntimeError as error:
            if "No working C++ compiler" in str(error):
                raise Unsupported("torch.compile needs a C++ compiler, and found none") from error
            raise
        if _graphs() == before:
            raise Unsupported("torch.compile found nothing that it could compile, and ran eagerly")
        return outputs

    return run


def _graphs() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


def compiled_on_host(f: FlatFunction, simulated: Backend) -> FlatFunction:
    """The compiler leaves code for the simulated device alone, so it is given the CPU's."""
    optimised = compiled(f)

    def run(arrays: Arrays) -> Arrays:
        on_host = [simulated.move(array, "host") for array in arrays]
        try:
            with using(get_backend("torch", "cpu")), transformed():
                outputs = optimised(on_host)
        except RuntimeError as error:
            if "lazy" not in str(error):
                raise
            raise Unsupported(
                "under 'sim' the compiled code runs on the CPU, and this function holds a tensor "
                "on the simulated device: pass that tensor as an argument"
            ) from error
        return [simulated.move(output, "device") for output in outputs]

    return run
