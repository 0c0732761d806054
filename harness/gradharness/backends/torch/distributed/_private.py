"""Every private name of torch that running on ranks uses. A release that lacks one fails here."""

import functools
import sys
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from gradharness.hooking.patching import required


def _bind(path: str, owner: Any = torch) -> Any:
    return functools.reduce(required, path.split("."), owner)


# torch's own process group for ranks that are threads. It holds the collectives.
_threaded = import_module("torch.testing._internal.distributed.multi_threaded_pg")
THREADED = "threaded"  # `DeviceMesh` knows by this name that the ranks share a process
ProcessLocalGroup, ThreadLocalWorld = (
    required(_threaded, name) for name in ("ProcessLocalGroup", "ThreadLocalWorld")
)
AllReduce, Broadcast = required(_threaded, "AllReduce"), required(_threaded, "Broadcast")
finished_work = required(_threaded, "ret_work")
START_COLLECTIVE = ProcessLocalGroup, "_start_coll"
COUNT_DDP_STEP = _bind("_C._distributed_c10d.Reducer"), "prepare_for_forward"
CALLED = {
    required(_threaded, kind): name
    for kind, name in {
        "AllReduce": "all_reduce",
        "AllGather": "all_gather",
        "ReduceScatter": "reduce_scatter",
        "AllToAll": "all_to_all",
        "AllToAllBase": "all_to_all_single",
        "Broadcast": "broadcast",
        "Scatter": "scatter",
        "Gather": "gather",
    }.items()
}

WORLD = dist.distributed_c10d, "_world"
NEW_GROUP = dist.distributed_c10d, "_new_process_group_helper"
PLUGINS, Plugin = (dist.Backend, "_plugins"), _bind("Backend._BackendPlugin", dist)
isolate_threads = _bind("_C._distributed_c10d._set_thread_isolation_mode")

# What torch keeps for each thread
function_modes = _bind("overrides._get_current_function_mode_stack")
push_function_mode, pop_function_mode = _bind("overrides._push_mode"), _bind("overrides._pop_mode")
dispatch_modes = _bind("utils._python_dispatch._get_current_dispatch_mode_stack")
push_dispatch_mode = _bind("utils._python_dispatch._push_mode")
pop_dispatch_mode = _bind("utils._python_dispatch._pop_mode")
keeps_graph = _bind("_C._autograd._get_current_graph_task_keep_graph")

FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"


def has_compiler() -> bool:
    return "torch._dynamo" in sys.modules
