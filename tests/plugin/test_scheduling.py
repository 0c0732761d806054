from types import SimpleNamespace

import pytest

from gradharness.core.names import BACKENDS
from gradharness.plugin.scheduling import BackendScheduling


class Worker:
    shutting_down = False
    gateway = SimpleNamespace(id="gw")

    def __init__(self):
        self.queue, self.ran = [], []

    def send_runtest_some(self, indices):
        self.queue += indices

    def shutdown(self):
        self.shutting_down = True


def schedule(ids, count):
    options = {"tx": [f"{count}*popen"], "maxschedchunk": None}
    scheduler = BackendScheduling(
        SimpleNamespace(getvalue=options.get, getoption=options.get), None
    )
    nodes = [Worker() for _ in range(count)]
    for node in nodes:
        scheduler.add_node(node)
        scheduler.add_node_collection(node, ids)
    scheduler.schedule()
    while busy := [node for node in nodes if node.queue]:
        for node in busy:
            index = node.queue.pop(0)
            node.ran.append(ids[index])
            scheduler.mark_test_complete(node, index)
    return nodes


@pytest.mark.parametrize("count", [1, 3, 4, 8])
def test_every_item_runs_once_and_a_worker_loads_few_frameworks(count):
    ids = [
        f"a.yaml::c{i}[{name}{kind}]"
        for i in range(20)
        for name in BACKENDS
        for kind in ("", "-fuzz")
    ]
    nodes = schedule(ids, count)
    assert sorted(name for node in nodes for name in node.ran) == sorted(ids)
    loaded = [{name for name in BACKENDS if any(name in id_ for id_ in node.ran)} for node in nodes]
    assert max(map(len, loaded)) == -(-len(BACKENDS) // count)
