"""How worker processes share a machine's cores and GPUs."""

import os

from gradharness.report.environment import Gpu, visible_gpus

_MIB_PER_WORKER = 1500  # a CUDA context with three frameworks' libraries loaded, and room to work
_MIB_IF_UNKNOWN = 4800  # the smallest MIG instance


def affordable_workers() -> int:
    """Return one worker for each core, or as many as fit in the GPUs' free memory if fewer."""
    gpus = visible_gpus()
    return max(1, min(_cores(), len(_gpu_slots(gpus)))) if gpus else _cores()


def take_share(number: int, workers: int) -> None:
    """Set this worker's threads and first GPU. Frameworks read both once, when imported."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // workers)))
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if len(gpus := visible_gpus()) > 1 and (slots := _gpu_slots(gpus)):
        # The others stay visible, since a project's own tests may need them.
        first = slots[number % len(slots)]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.id for gpu in gpus[first:] + gpus[:first])


def _gpu_slots(gpus: list[Gpu]) -> list[int]:
    """Return a GPU's position for each worker that fits, taking the GPUs in turn."""
    free = [_MIB_IF_UNKNOWN if gpu.free_mib is None else gpu.free_mib for gpu in gpus]
    room = [mib // _MIB_PER_WORKER for mib in free]
    return [i for turn in range(max(room)) for i, fits in enumerate(room) if turn < fits]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
