"""Making `torch.cuda` and `torch.accelerator` answer for the simulated device.

What its tensors need to keep working stays for the rest of the process. Whether there is a GPU,
and of what kind, is answered differently only inside `simulating`.
"""

import ctypes
import functools
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from gradharness.backends.torch import _private
from gradharness.backends.torch.sim import limits
from gradharness.backends.torch.sim.cuda import streams
from gradharness.backends.torch.sim.cuda.library import DEVICE_COUNT, library
from gradharness.core.trees import Array
from gradharness.hooking.cpython import Function
from gradharness.hooking.patching import SharedPatch, patched, required

_MEMORY = 80 * 2**30
_ABSENT = object()


def start_autograd() -> None:
    """Run a backward pass while there is no device, so that autograd starts no thread for one.

    Such threads would keep every forked child of this process from using autograd.
    """

    def run() -> None:
        x = torch.zeros((), dtype=torch.float32, requires_grad=True)
        _private.run_backward((x,), (x.detach(),), False, False, (), True, accumulate_grad=True)

    with ThreadPoolExecutor(1) as pool:  # A new thread has none of the caller's modes.
        pool.submit(run).result()


class _Generators(tuple[Any, ...]):
    """The default generators, whose length is 0 outside the simulation.

    They outlive it, but code that counts them is asking whether there is a GPU.
    """

    def __len__(self) -> int:
        return super().__len__() if torch.cuda.is_available() else 0


def register() -> None:
    """Make the changes that stay for the rest of the process."""
    truth = torch.accelerator.current_accelerator() if torch.version.cuda else None
    _assign(_distinct(_permanent(truth)))
    _private.allow_fusion_on_gpu(False)  # TorchScript would compile fused operators with NVRTC.
    with simulating:
        # torch initialises a device type on its first use, and never asks again.
        generators = tuple(torch.Generator(f"cuda:{index}") for index in range(DEVICE_COUNT))
        torch.empty(0, device="cuda")
    for index, generator in enumerate(generators):
        library().set_default_generator(index, ctypes.c_void_p(_private.address_of(generator)))
        generator.manual_seed(torch.initial_seed())
    torch.cuda.default_generators = _Generators(generators)
    torch.serialization.register_package(19, lambda _: None, _restore)


def _permanent(accelerator: Any) -> dict[Any, dict[str, Any]]:
    run_backward = required(*_private.RUN_BACKWARD)
    return {
        _private.BINDINGS: {
            "_accelerator_getAccelerator": lambda: accelerator,
            "_cuda_hasPrimaryContext": lambda index: True,
            "_cuda_init": _nothing,  # That of a CUDA build would drop the devices' generators.
        },
        torch.cuda: {
            "_initialized": True,  # Without it a checkpoint would not save the random state.
            "is_initialized": lambda: False,
            "_exchange_device": _exchange_device,
            "_maybe_exchange_device": _exchange_device,
        },
        torch.cuda.memory: {"is_initialized": lambda: False},
        torch.cuda.random: {
            "_lazy_init": lambda: None,
            "_lazy_call": lambda call, **_: call(),
            "device_count": lambda: DEVICE_COUNT,
            "current_device": _current_device,
        },
        torch.backends.cudnn.m: {"is_acceptable": lambda tensor: False},
        torch.autograd: {_private.RUN_BACKWARD[1]: functools.partial(_unthreaded, run_backward)},
        torch.UntypedStorage: {"__new__": _new_storage, "resize_": _resize_storage},
        torch.autocast: {"__init__": limits.remembering_request(torch.autocast.__init__)},
        _private.Inductor: {"__call__": _sparing_inductor(_private.Inductor.__call__)},
    }


def _answers() -> dict[Any, dict[str, Any]]:
    """Return what `simulating` sets: mostly not public names, which may be imported already."""
    classes = {"Stream": streams.Stream, "Event": streams.Event}
    no_graphs = functools.partial(_refuse, "has no CUDA graphs")
    return {
        _private.BINDINGS: {
            "_has_cuda": True,
            "_cuda_getDeviceCount": lambda: DEVICE_COUNT,
            "_cuda_getDevice": _current_device,
            "_cuda_setDevice": torch.accelerator.set_device_index,
            "_cuda_canDeviceAccessPeer": lambda a, b: a != b,
            "_cuda_getArchFlags": lambda: "sm_80",
            "_cuda_getCurrentStream": lambda i: _identity(torch.accelerator.current_stream(i)),
            "_cuda_getDefaultStream": lambda i: (
                0,
                *_identity(torch.accelerator.current_stream(i))[1:],
            ),
            "_cuda_getCurrentRawStream": lambda i: torch.accelerator.current_stream(i).stream_id,
            "_cuda_setStream": lambda **identity: torch.accelerator.set_stream(
                torch.Stream(**identity)
            ),
            "_cuda_get_sync_debug_mode": lambda: 0,
            "_cuda_set_sync_debug_mode": _set_sync_debug_mode,
            "_cuda_get_cudnn_benchmark_limit": lambda: 10,
            "_cuda_getAllocatorBackend": lambda: "native",
            # `torch.compiler.reset` imports these two where there is a GPU.
            "_cuda_CUDAAllocator_AllocatorState": object,
            "_set_cached_tensors_enabled": _nothing,
            "_accelerator_getAccelerator": lambda: torch.device("cuda"),
            "_scatter": _scatter,
            "_gather": lambda xs, dim, to: torch.cat([x.to(_device(to)) for x in xs], dim),
            "_broadcast_coalesced": lambda xs, ids, _: [
                [x.cuda(i).detach() for x in xs] for i in ids
            ],
            "_accelerator_isAllocatorInitialized": lambda: True,
            "_accelerator_getMemoryInfo": _free_and_total,
            **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), _memory_stats),
            **dict.fromkeys(
                ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"),
                lambda i: library().reset_peak(i),
            ),
            **dict.fromkeys(
                (
                    *("_cuda_synchronize", "_cuda_sleep", "_cuda_ipc_collect", "_cuda_emptyCache"),
                    *("_cuda_setMemoryFraction", "_cuda_resetAccumulatedMemoryStats"),
                    *("_cuda_clearCublasWorkspaces", "_accelerator_emptyCache"),
                    *("_accelerator_resetAccumulatedStats", "_cuda_set_cudnn_benchmark_limit"),
                ),
                _nothing,
            ),
        },
        torch.version: {"cuda": torch.version.cuda or "13.0"},
        torch.cuda: {
            **classes,
            **dict.fromkeys(("CUDAGraph", "graph", "make_graphed_callables"), no_graphs),
            "is_initialized": lambda: True,
            "memory_summary": lambda *_, **__: f"{torch.cuda.memory_allocated():,} bytes in use",
            "_cached_device_count": DEVICE_COUNT,
            "_get_device_properties": _properties,
            "_cudart": _module(cudaMemGetInfo=_free_and_total),
        },
        torch.backends.cudnn.m: {"is_available": lambda: True, "version": lambda: 91000},
        torch.cuda.streams: classes,
        torch.cuda.nccl: {"is_available": lambda tensors: False},
        torch.cuda.memory: {"is_initialized": lambda: True},
        torch.cuda.graphs: {"_cuda_isCurrentStreamCapturing": lambda: False},
        torch.cuda.nvtx: {
            "_nvtx": _module(
                **dict.fromkeys(
                    ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA"), _nothing
                )
            )
        },
    }


def _module(**functions: Function) -> ModuleType:
    module = ModuleType("simulated")
    vars(module).update(functions)
    return module


def _distinct(table: dict[Any, dict[str, Any]]) -> dict[Any, dict[str, Any]]:
    """Give each name a function of its own: the compiler tells torch's functions by identity."""

    def copy(value: Any) -> Any:
        if not isinstance(value, FunctionType | functools.partial):
            return value
        return functools.wraps(value)(lambda *args, **kwargs: value(*args, **kwargs))

    return {owner: {n: copy(v) for n, v in names.items()} for owner, names in table.items()}


_distinct_answers = functools.cache(lambda: _distinct(_answers()))


def _assign(table: dict[Any, dict[str, Any]]) -> None:
    for owner, attributes in table.items():
        for name, value in attributes.items():
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


@contextmanager
def _answering() -> Iterator[None]:
    """Set the answers inside. A build of torch with no CUDA lacks many of their names."""
    table = _distinct_answers()
    saved = {
        owner: {name: vars(owner).get(name, _ABSENT) for name in names}
        for owner, names in table.items()
    }
    _assign(table)
    try:
        yield
    finally:
        _assign(saved)


simulating = SharedPatch(
    lambda: [_answering(), patched(torch.autocast, "__enter__", limits.enabling_as_requested)]
)


def _nothing(*_: object) -> None:
    pass


def _current_device() -> int:
    return int(library().get_device())


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(_private.exchange_device(index))


def _identity(stream: Any) -> tuple[int, int, int]:
    return stream.stream_id, stream.device_index, stream.device_type


def _device(index: int | None) -> Any:
    return torch.device("cpu") if index == -1 else torch.device("cuda", index)


def _scatter(x: Array, devices: list[int], sizes: Any, dim: int, _: Any) -> list[Array]:
    parts = x.split(sizes, dim) if sizes else x.chunk(len(devices), dim)
    return [part.cuda(index) for part, index in zip(parts, devices, strict=False)]


def _refuse(what: str, *_: object, **__: object) -> None:
    limits.refuse(what)


def _set_sync_debug_mode(mode: int) -> None:
    if mode:
        limits.refuse("has no sync debug mode", "the check `sync` does its work")


@functools.cache
def _properties(index: int) -> SimpleNamespace:
    """Those of an A100: it has bfloat16, and none of the later features that need new kernels."""
    return SimpleNamespace(
        name="Simulated NVIDIA GPU",
        major=8,
        minor=0,
        total_memory=_MEMORY,
        multi_processor_count=4,  # Kernels launch a program for each, and those run in turn.
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=166912,
        shared_memory_per_multiprocessor=167936,
        L2_cache_size=40 * 2**20,
        warp_size=32,
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName="Simulated NVIDIA GPU",
        uuid=uuid.UUID(int=index),
    )


def _free_and_total(index: int) -> tuple[int, int]:
    return _MEMORY - library().get_allocated(index), _MEMORY


def _memory_stats(index: int) -> dict[str, Any]:
    """Return the bytes in use. Nothing is cached, so as many are reserved as are allocated."""
    used = {"current": library().get_allocated(index), "peak": library().get_peak(index)}
    kinds = ("allocated", "active", "requested", "reserved")
    return {f"{kind}_bytes": {"all": used} for kind in kinds}


def _unthreaded(run_backward: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.set_multithreading_enabled(False):
        return run_backward(*args, **kwargs)


def _as_bytes(storage: Any) -> Array:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    """torch would take the memory from CUDA's own allocator."""
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _private.StorageBase.__new__(cls, *args, **kwargs)
    host = _as_bytes(cls(*args))
    has_data = args and not isinstance(args[0], int)
    return (
        host.to(device) if has_data else torch.empty_like(host, device=device)
    ).untyped_storage()


def _resize_storage(storage: Any, size: int) -> Any:
    if storage.device.type != "cuda":
        return _private.StorageBase.resize_(storage, size)
    with torch.cuda.device(storage.device):
        library().resize(ctypes.c_void_p(_private.address_of(storage)), ctypes.c_size_t(size))
    return storage


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    return _as_bytes(storage).to(location).untyped_storage()


def _sparing_inductor(compile_graph: Function) -> Function:
    """Run a graph of simulated tensors as it was traced, since Inductor would build GPU code."""

    @functools.wraps(compile_graph)
    def run(self: Any, graph: Any, inputs: list[Any], **options: Any) -> Any:
        traced = [node.meta.get("example_value") for node in graph.graph.nodes]
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in (*inputs, *traced)):
            return _private.compiler_backend("aot_eager")(graph, inputs)
        return compile_graph(self, graph, inputs, **options)

    return run
