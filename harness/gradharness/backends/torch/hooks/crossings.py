"""The operators whose CUDA kernels copy between host and device, and when they do.

On `cuda` most would be caught anyway, by the `item`, `nonzero` or `copy_` inside them. On `sim`,
where a CPU kernel runs instead, this table is all there is.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch

from gradharness.names import GuardName
from gradharness.trees import Array


class Crossing(NamedTuple):
    check: GuardName
    operation: str
    note: bool = False


Rule: TypeAlias = Callable[..., Iterator[Crossing]]  # takes the operator's arguments


def _copy(target: Array, source: Array, *_: Any) -> Iterator[Crossing]:
    if not isinstance(source, torch.Tensor) or source.is_cpu == target.is_cpu or not target.numel():
        return
    if target.is_cpu:
        yield Crossing("transfer", "a copy to the host")
    elif source.ndim:
        yield Crossing("transfer", "a copy to the device")


def _is_mask(index: Array) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _index(tensor: Array, indices: list[Array | None], **_: Any) -> Iterator[Crossing]:
    given = [index for index in indices if index is not None]
    if any(_is_mask(index) and not index.is_cpu for index in given):
        yield Crossing("host_read", "indexing with a mask")
    if any(index.is_cpu and index.ndim and index.numel() for index in given):
        yield Crossing("transfer", "indexing with a list or a host tensor")


def _index_put(
    tensor: Array, indices: list[Array | None], values: Array, accumulate: bool = False, *_: Any
) -> Iterator[Crossing]:
    given = [index for index in indices if index is not None]
    one_mask = len(given) == 1 and _is_mask(given[0]) and not given[0].is_cpu
    if accumulate or not (one_mask and values.is_cpu and values.numel() == 1):  # else a fill
        yield from _index(tensor, indices)


def _reads(operation: str, *, note: bool = False) -> Rule:
    def rule(*_: Any, **__: Any) -> Iterator[Crossing]:
        yield Crossing("host_read", operation, note)

    return rule


RULES: dict[str, Rule] = {
    "copy_": _copy,
    "_local_scalar_dense": _reads("taking a tensor's value as a number"),
    "index.Tensor": _index,
    "_index_put_impl_": _index_put,
    **{
        name: _reads(f"{name.partition('.')[0].strip('_2')}()")
        for name in (
            "nonzero",
            "masked_select",
            "_unique",
            "_unique2",
            "unique_dim",
            "unique_consecutive",
            "bincount",
            "equal",
        )
    },
    "_linalg_check_errors": _reads("a linear-algebra status check", note=True),
}
