"""Counting operations. A dispatch mode alters some derivatives, so this run serves nothing else."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradharness.backends.protocol import Arrays, FlatFunction
from gradharness.backends.torch.transforms import vjp
from gradharness.sites import Site, user_site


class _Counting(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Site | None] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping the compiler would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts[user_site()] += 1
        return op(*args, **(kwargs or {}))


def count_operations(f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
    with _Counting() as mode:
        outputs, pullback = vjp(f, primals)
        pullback([torch.ones_like(y) if y.requires_grad else None for y in outputs])
    return mode.counts
