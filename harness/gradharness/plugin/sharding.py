"""Splitting a run's items over machines, and saying which split a run was part of."""

import hashlib
from typing import Any

import pytest

from gradharness.core.results import Shard
from gradharness.plugin import options
from gradharness.plugin.nodes import CaseItem
from gradharness.suite.settings import Settings

_DEALT = pytest.StashKey[str]()
_DEALT_BY_WORKER = "grad_dealt"


def deal(config: pytest.Config, items: list[pytest.Item]) -> list[pytest.Item]:
    """Whole cases are dealt out in turn, so that every shard gets some of each backend."""
    part, parts = config.option.grad_shard
    hands = [node.item.case.name if isinstance(node, CaseItem) else node.nodeid for node in items]
    # Sorted, since `--ff` or another plugin may order the items differently on each machine.
    deck = sorted(set(hands))
    config.stash[_DEALT] = hashlib.sha256(ascii(deck).encode()).hexdigest()[:12]
    getattr(config, "workeroutput", {})[_DEALT_BY_WORKER] = config.stash[_DEALT]
    ours = set(deck[part - 1 :: parts])
    return [node for node, hand in zip(items, hands, strict=True) if hand in ours]


def learn_from(worker: Any) -> None:
    """xdist's controller collects nothing itself."""
    if dealt := getattr(worker, "workeroutput", {}).get(_DEALT_BY_WORKER):
        worker.config.stash[_DEALT] = dealt


def shards(config: pytest.Config) -> list[Shard]:
    option = config.option
    if option.grad_shard is None:
        return []
    chosen = Settings(device=options.settings(config).device).as_options()
    if option.grad_backend:
        chosen.append(f"--grad-backend={','.join(sorted(set(option.grad_backend)))}")
    part, parts = option.grad_shard
    return [Shard(part, parts, " ".join(chosen), config.stash.get(_DEALT, ""))]
