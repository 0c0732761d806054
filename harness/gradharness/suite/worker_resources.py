"""How worker processes share a machine's cores and GPUs."""

import os

from gradharness.report.environment import query_gpus

_MIB_PER_WORKER = 1500  # a CUDA context with three frameworks' libraries loaded, and room to work


def affordable_workers() -> int:
    """One for each core, as far as the GPUs' free memory goes."""
    free = [int(mib) for mib in query_gpus("memory.free") if mib.isdecimal()]
    room = sum(mib // _MIB_PER_WORKER for mib in free) if free else _cores()
    return max(1, min(_cores(), room))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def take_share(number: int, workers: int) -> None:
    """Before any framework is imported, as they read these once."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // workers)))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = query_gpus("index") if visible is None else visible.split(",")
    if len(gpus) > 1:
        # Rotated, not narrowed: a project's other tests may want every GPU.
        first = number % len(gpus)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[first:] + gpus[:first])
