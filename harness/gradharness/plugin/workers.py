"""Running on pytest-xdist: how many workers there are, and what each may use."""

import os
from typing import Any

import pytest

from gradharness.environment import query_gpus

_MIB_PER_WORKER = 1500  # a CUDA context with three frameworks' libraries loaded, and room to work
_RESTARTS = 1000  # xdist gives up after a few crashes, but each case may crash on each backend


class Workers:
    def __init__(self, config: pytest.Config) -> None:
        if worker := getattr(config, "workerinput", None):
            number = "".join(filter(str.isdecimal, worker["workerid"]))
            _take_share(int(number or 0), worker["workercount"])
        elif config.option.maxworkerrestart is None:
            config.option.maxworkerrestart = str(_RESTARTS)

    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        from gradharness.plugin.scheduling import BackendScheduling

        return BackendScheduling(config, log) if config.getvalue("dist") == "load" else None


def affordable_workers() -> int:
    """One for each core, as far as the GPUs' free memory goes."""
    free = [int(mib) for mib in query_gpus("memory.free") if mib.isdecimal()]
    room = sum(mib // _MIB_PER_WORKER for mib in free) if free else _cores()
    return max(1, min(_cores(), room))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _take_share(number: int, workers: int) -> None:
    """Before any framework is imported, as they read these once."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // workers)))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = query_gpus("index") if visible is None else visible.split(",")
    if len(gpus) > 1:
        # Rotated, not narrowed: a project's other tests may want every GPU.
        first = number % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first:] + gpus[:first])
