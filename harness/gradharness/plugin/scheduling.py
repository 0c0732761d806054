"""An xdist scheduler that keeps each worker on one backend, so that it loads few frameworks."""

import functools
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from typing import Any

from xdist.scheduler import LoadScheduling

from gradharness.core.names import BACKENDS

_BACKEND_IN_ID = re.compile(rf"\[({'|'.join(BACKENDS)})[-\]]")
_GROUPS = ("", *BACKENDS)  # the first is for tests that name no backend
_QUEUED = 2  # a worker runs an item only once it knows the next; more would unbalance the end


class BackendScheduling(LoadScheduling):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.maxschedchunk = _QUEUED
        self._group_of_node: dict[Any, str] = {}
        self._sorted_length = 0

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if node.shutting_down:
            return
        if self.pending:
            self._send_tests(node, _QUEUED - len(self.node2pending[node]))
        else:
            node.shutdown()

    def _send_tests(self, node: Any, num: int) -> None:
        if len(self.pending) != self._sorted_length:  # at the start, and after a crash
            self.pending.sort(key=self._group)
        sent = [self._take(node) for _ in range(min(num, len(self.pending)))]
        self._sorted_length = len(self.pending)
        if sent:
            self.node2pending[node].extend(sent)
            node.send_runtest_some(sent)

    def _take(self, node: Any) -> int:
        group = self._group_of_node.get(node)
        if group is None or not self._span(group):
            busy = Counter(map(self._group_of_node.get, self.nodes))
            group = max(_GROUPS, key=lambda name: len(self._span(name)) / (1 + busy[name]))
            self._group_of_node[node] = group
        return int(self.pending.pop(self._span(group).start))

    def _span(self, group: str) -> range:
        """Where a group's items lie in `pending`."""
        start = bisect_left(self.pending, group, key=self._group)
        return range(start, bisect_right(self.pending, group, start, key=self._group))

    def _group(self, index: int) -> str:
        return _backend_in(self.collection[index])


@functools.cache
def _backend_in(nodeid: str) -> str:
    return next(reversed(_BACKEND_IN_ID.findall(nodeid)), "")
