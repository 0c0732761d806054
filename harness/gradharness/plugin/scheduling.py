"""An xdist scheduler that keeps each worker on one backend, so that it loads few frameworks."""

import re
from collections import Counter, deque
from typing import Any

from xdist.scheduler import LoadScheduling

from gradharness.core.names import BACKENDS

_BACKEND_IN_ID = re.compile(rf"\[({'|'.join(BACKENDS)})[-\]]")
_QUEUED = 2  # A worker starts an item only once it has the next. More would unbalance the end.


class BackendScheduling(LoadScheduling):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.maxschedchunk = _QUEUED
        self._backend_of_node: dict[Any, str] = {}
        self._queues: dict[str, deque[int]] = {}  # `pending` by backend, and "" for other tests

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if node.shutting_down:
            return
        if self.pending:
            self._send_tests(node, _QUEUED - len(self.node2pending[node]))
        else:
            node.shutdown()

    def _send_tests(self, node: Any, num: int) -> None:
        if sum(map(len, self._queues.values())) != len(self.pending):  # at first, or after a crash
            self._queues = {name: deque() for name in ("", *BACKENDS)}
            for index in self.pending:
                *_, backend = "", *_BACKEND_IN_ID.findall(self.collection[index])
                self._queues[backend].append(index)
        if sent := [self._take(node) for _ in range(min(num, len(self.pending)))]:
            self.node2pending[node].extend(sent)
            node.send_runtest_some(sent)

    def _take(self, node: Any) -> int:
        """Pop an item of the worker's backend, or else of the one with most items per worker."""
        queues, backends = self._queues, self._backend_of_node
        if node not in backends or not queues[backends[node]]:
            workers = Counter(map(backends.get, self.nodes))
            backends[node] = max(queues, key=lambda name: len(queues[name]) / (1 + workers[name]))
        self.pending.remove(index := queues[backends[node]].popleft())
        return index
