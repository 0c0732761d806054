"""What the simulated device cannot do. Each is `Unsupported`: no fault of the user's code."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from gradharness.core.errors import Unsupported
from gradharness.core.results import Remark
from gradharness.hooking.recorder import report_rule

# How torch says that it met one, and what that means.
_SYMPTOMS = {
    r"'(Sparse|SparseCsr|Quantized|Nested\w+)Lazy'|new_compressed_tensor": "has dense tensors only",
    r"with arguments from the 'CPU' backend": "cannot run an operator that has no CPU kernel",
    r"not implemented for '(Half|BFloat16|ComplexHalf)'|Unsupported dtype (Half|BFloat16)": (
        "lacks half precision for an operator whose CPU kernel does"
    ),
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|0 active drivers|be a CUDA tensor": (
        "cannot run code that asks for CUDA itself"
    ),
    r"Cannot access accelerator device": "has no pinned memory",
    r"resize_: got unexpected device type lazy": "cannot resize a storage",
    r"invalid type: 'torch\.lazy\.": "has no legacy tensor types",
}


def refuse(what: str, detail: str = "") -> NoReturn:
    raise Unsupported(
        f"the simulated device {what}{detail and f' ({detail})'}: run this on the device 'cuda', "
        "or on 'cpu' without the device checks"
    ) from None


def refuse_layout(*_: object, **__: object) -> NoReturn:
    refuse("has dense tensors only", "none that are sparse, nested or quantized")


def refuse_if_limit(error: Exception) -> None:
    if isinstance(error, Unsupported):
        return
    for symptom, what in _SYMPTOMS.items():
        if re.search(symptom, str(error)):
            refuse(what, re.split(r"\. |\n", str(error))[0])


def note_other_kernel(op: Any) -> None:
    """Only a note: a library built without CUDA lacks kernels that it has beside a GPU."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has("CUDA"):
        caveat = "has a CUDA kernel of its own, which the simulated device does not run"
    elif not has("CompositeExplicitAutograd") and not has("CompositeImplicitAutograd"):
        caveat = "has no CUDA kernel here, and ran its CPU kernel: a GPU would refuse it"
    else:
        return
    report_rule(Remark("device", "note", f"{op.name()} {caveat}"))


@contextmanager
def told_apart() -> Iterator[None]:
    """For the limits that are met outside any kernel of ours."""
    try:
        yield
    except Exception as error:
        refuse_if_limit(error)
        raise
