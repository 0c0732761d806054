"""The operators whose CUDA kernels copy between host and device, and when they do.

On `cuda` most would be caught anyway, by the `item`, `nonzero` or `copy_` inside them. On `sim`,
where a CPU kernel runs instead, only this table finds them. It was measured with the driver on
torch's operator samples, and `tests/backends/torch/test_opinfo.py` compares it with a GPU.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from gradharness.core.names import GuardName
from gradharness.core.trees import Array
from gradharness.hooking.recorder import NON_BLOCKING, watches_waits


class Transfer(NamedTuple):
    check: GuardName | Literal["sync"]  # "sync" for one that only that check minds
    operation: str
    note: bool = False


Rule: TypeAlias = Callable[..., Iterable[Transfer]]  # takes the operator's arguments
_NUMBER = Transfer("sync", "a copy of a number to the device")


def _copy(target: Array, source: Any, non_blocking: bool = False) -> Iterator[Transfer]:
    if not isinstance(source, torch.Tensor) or source.is_meta or target.is_meta:
        return
    if target.is_cpu == source.is_cpu or not target.numel():
        return
    if target.is_cpu:
        queued = non_blocking and target.is_pinned()
        yield Transfer("transfer", f"a copy to the host{NON_BLOCKING * queued}")
    elif not source.ndim:
        yield from () if non_blocking else [_NUMBER]
    # Whoever asks for `sync` uploads without blocking on purpose: it is that check's way out.
    elif not (non_blocking and watches_waits()):
        yield Transfer("transfer", f"a copy to the device{NON_BLOCKING * non_blocking}")


def _is_device_mask(index: Array) -> bool:
    return index.dtype in (torch.bool, torch.uint8) and not index.is_cpu


def _index(tensor: Array, indices: list[Array | None], **_: Any) -> Iterator[Transfer]:
    given = [index for index in indices if index is not None]
    if any(map(_is_device_mask, given)):
        yield Transfer("host_read", "indexing with a mask")
    if on_host := [index for index in given if index.is_cpu and index.ndim and index.numel()]:
        masks = all(index.dtype == torch.bool for index in on_host)
        operation = f"a copy of a mask{NON_BLOCKING}" if masks else None
        yield Transfer("transfer", operation or "indexing with a host tensor")


def _index_put(
    tensor: Array, indices: list[Array | None], values: Array, accumulate: bool = False, *_: Any
) -> Iterator[Transfer]:
    given = [index for index in indices if index is not None]
    one_mask = len(given) == 1 and _is_device_mask(given[0])
    if accumulate or not (one_mask and values.is_cpu and values.numel() == 1):  # else a fill
        yield from _index(tensor, indices)
        yield from _numbers_uploaded(values)


def _numbers_uploaded(*arguments: Array) -> Iterator[Transfer]:
    if any(argument.is_cpu and not argument.ndim for argument in arguments):
        yield _NUMBER


def _reads(operation: str, when: Callable[..., Any] = lambda *_, **__: True) -> Rule:
    read = Transfer("host_read", operation)
    return lambda *args, **kwargs: [read] if when(*args, **kwargs) else []


def _not_empty(tensor: Array, *_: Any, **__: Any) -> bool:
    return bool(tensor.numel())


def _value_on_device(*args: Any) -> bool:
    return isinstance(args[-1], torch.Tensor) and not args[-1].is_cpu


def _calls_unique(elements: Array, among: Array, *, assume_unique: bool = False, **_: Any) -> bool:
    """Return whether `isin` has so many values to look among that it calls `unique`."""
    return not assume_unique and among.numel() >= int(10 * elements.numel() ** 0.145) > 0


_STATUS = Transfer("host_read", "a linear-algebra status check", note=True)
_LENGTHS = Transfer("transfer", "ctc_loss(), for its lengths,")
RULES: dict[str, Rule] = {
    "copy_": _copy,
    "where.self": _numbers_uploaded,
    "_local_scalar_dense": _reads("taking a tensor as a number"),
    "equal": _reads(
        "equal()", lambda a, b: a.shape == b.shape and a.numel() and not a.is_set_to(b)
    ),
    # Shapes that depend on the data
    **dict.fromkeys(("index.Tensor", "index.Tensor_out"), _index),
    "_index_put_impl_": _index_put,
    **dict.fromkeys(("nonzero", "nonzero.out"), _reads("nonzero()")),
    **dict.fromkeys(("masked_select", "masked_select.out"), _reads("masked_select()")),
    **dict.fromkeys(("_unique", "_unique2", "unique_dim"), _reads("unique()", _not_empty)),
    **dict.fromkeys(
        ("_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc"),
        _reads("making a tensor sparse"),
    ),
    "unique_consecutive": _reads("unique_consecutive()", _not_empty),
    "bincount": _reads("bincount()", _not_empty),
    "repeat_interleave.Tensor": _reads(
        "repeat_interleave() with no output_size",
        lambda repeats, output_size=None: output_size is None and repeats.numel(),
    ),
    "one_hot": _reads("one_hot() with no num_classes", lambda _, classes=-1: classes == -1),
    # Arguments that the kernel needs, or validates, on the host
    "masked_fill_.Tensor": _reads("masked_fill() with a tensor for its value", _value_on_device),
    "index_fill_.int_Tensor": _reads("index_fill() with a tensor for its value", _value_on_device),
    "histc": _reads("histc() with no range", lambda _, bins=100, low=0, high=0: low == high),
    **dict.fromkeys(
        ("normal.Tensor_Tensor", "normal.float_Tensor"),
        _reads("normal() with a tensor for its std", lambda _, std, **__: std.numel()),
    ),
    **dict.fromkeys(
        ("searchsorted.Tensor", "searchsorted.Scalar"),
        _reads(
            "searchsorted() with a sorter",
            lambda *_, sorter=None, **__: sorter is not None and sorter.numel(),
        ),
    ),
    "segment_reduce": _reads(
        "segment_reduce()",
        lambda *_, lengths=None, unsafe=False, **__: lengths is not None and not unsafe,
    ),
    **dict.fromkeys(("_ctc_loss", "_ctc_loss_backward"), lambda *_, **__: [_LENGTHS]),
    # Algorithms that the host controls
    "isin.Tensor_Tensor": _reads("isin()", _calls_unique),
    "mode": _reads("mode()", lambda x, dim=-1, *_: x.ndim and x.shape[dim] > 2048),
    **dict.fromkeys(
        (
            *("_linalg_check_errors", "_linalg_svd", "_linalg_eigh", "linalg_eig"),
            *("_linalg_eigvals", "linalg_lstsq.out", "linalg_matrix_exp"),
            *(["cholesky"] if hasattr(torch.ops.aten, "cholesky") else []),  # gone by torch 2.16
            *("linalg_ldl_factor_ex", "linalg_ldl_solve", "linalg_pinv.atol_rtol_tensor"),
        ),
        lambda *_, **__: [_STATUS],
    ),
}

_COALESCING = _reads(
    "coalescing a sparse tensor",
    lambda *args, **_: any(
        getattr(x, "is_sparse", False) and not x.is_coalesced() and x._nnz() > 1 for x in args
    ),
)
SPARSE_RULES = dict.fromkeys(("_coalesce", "mm", "addmm", "_sparse_softmax"), _COALESCING)

# These derivatives read on every device but CUDA, so their reads on `sim` are not reported.
SILENT_ON_CUDA = {"MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"}
