"""The keywords of `check` that state a mesh of ranks, and finding devices for one."""

import math
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from numbers import Integral
from typing import Any, cast, get_args

from gradharness.api.call_arrays import Call
from gradharness.backends.distributed import DISTRIBUTED
from gradharness.backends.protocol import Backend
from gradharness.core.errors import Unsupported
from gradharness.core.ranks import MOST_RANKS, UNNAMED, AxisType, Ranks, read_placements
from gradharness.core.results import Result
from gradharness.run.distributed import distributed
from gradharness.run.problem import Problem


def read_ranks(
    ranks: object, placements: object, axis_type: object, backend: Backend
) -> Ranks | None:
    _refuse_inside_a_job(backend, has_ranks=ranks is not None)
    if ranks is None:
        if placements or axis_type != "auto":
            raise ValueError("placements and axis_type need ranks too, as in ranks=2")
        return None
    if backend.name not in DISTRIBUTED:
        raise ValueError(f"ranks needs torch or JAX arrays, and these are {backend.name}'s")
    mesh: dict[str, Any] = dict(ranks) if isinstance(ranks, Mapping) else {UNNAMED: ranks}
    if not mesh or not all(isinstance(name, str) and _is_size(n) for name, n in mesh.items()):
        raise ValueError(
            f'ranks is 1 or more, or a size for each axis, as in {{"dp": 2, "tp": 2}}: {ranks!r}'
        )
    if (count := math.prod(mesh.values())) > MOST_RANKS:
        raise ValueError(f"ranks asks for {count} ranks, and at most {MOST_RANKS} can be simulated")
    if axis_type not in get_args(AxisType):
        raise ValueError(f'axis_type is "auto" or "explicit": {axis_type!r}')
    if not isinstance(placements := placements or {}, Mapping):
        raise TypeError(f'placements is a mapping, as in {{"w": "shard(1)"}}: {placements!r}')
    read = {}
    for name, given in placements.items():
        try:
            read[str(name)] = read_placements(given, list(mesh))
        except ValueError as error:
            raise ValueError(f"placements of {name}: {error}") from None
    return Ranks({name: int(n) for name, n in mesh.items()}, read, cast(AxisType, axis_type))


def _is_size(n: object) -> bool:
    return isinstance(n, Integral) and not isinstance(n, bool) and int(n) > 0


def _refuse_inside_a_job(backend: Backend, *, has_ranks: bool) -> None:
    """Each rank would perturb its own inputs, and make another number of collective calls."""
    dist = sys.modules.get("torch.distributed")
    if backend.name == "torch" and dist and dist.is_available() and dist.is_initialized():
        count, how = dist.get_world_size(), "give it whole tensors with ranks={0} and placements"
    elif backend.name == "jax":
        count, how = sys.modules["jax"].process_count(), "give it whole arrays with ranks"
    else:
        return
    if count > 1:
        raise RuntimeError(
            f"check was called inside a job of {count} ranks, but it starts the ranks itself. Call "
            f"it from one plain process, with no launcher, and {how.format(count)}"
        )


def lacks_devices(call: Call, ranks: Ranks | None) -> bool:
    """Return whether JAX is on a real GPU, but the mesh is on CPUs or needs more GPUs."""
    if (call.backend.name, call.backend.device) != ("jax", "cuda"):
        return False
    spread = [a.devices() for a in call.arrays.arrays if call.backend.sharding_of(a)]
    on_cpus = any(each.platform == "cpu" for devices in spread for each in devices)
    return on_cpus or (ranks is not None and ranks.count > sys.modules["jax"].local_device_count())


def with_devices_for_its_mesh(
    run: Callable[[Problem], Result], problem: Problem
) -> tuple[Problem, Result]:
    """Run a problem. If f turns out to use a JAX mesh of its own, pose it on that many devices.

    Arguments are otherwise committed to the one accelerator, which shows host arrays among them.
    """
    result = run(problem)
    if problem.subject.backend.name != "jax" or problem.ranks or result.outcome != "failed":
        return problem, result
    devices_needed = import_module("gradharness.backends.jax.meshes").devices_needed
    counts = (devices_needed(found.message) for found in result.findings if found.exception)
    if (count := next(filter(None, counts), None)) is None or count > MOST_RANKS:
        return problem, result
    try:
        problem = distributed(problem, Ranks({UNNAMED: count}))
    except Unsupported as limit:
        reason = f'{limit}: device="sim" has as many as it needs'
        return problem, Result(backend="jax", device="cuda", outcome="skipped", reason=reason)
    return problem, run(problem)
