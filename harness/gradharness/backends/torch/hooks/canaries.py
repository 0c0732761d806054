"""Deliberate faults that show that the hooks work on the installed release of torch."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import array_api_compat.torch
import torch

from gradharness.backends.protocol import Canary
from gradharness.backends.torch import _private, hooks, sim
from gradharness.backends.torch.hooks import elements, kernels, origins, rules, waits
from gradharness.backends.torch.sim.lazy.questions import within_lazy
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array
from gradharness.hooking.recorder import Recorder, isolated

# Most hooks heed only the user's code, which they tell from ours by the name of its module.
__name__ = "gradharness_canaries"


def canaries(device: Any) -> Iterator[Canary]:
    yield _canary("hand-written rules", _rules())
    yield _canary("the backward of torch.library operators", _library_operator())
    if device.type != "cpu":
        yield _canary("single elements", _elements(device))
        yield _canary("reads and copies", _reads(device))
    if device.type != "cpu" and waits.are_possible():
        yield _canary("synchronize()", _waits())
    if device.type == "lazy":
        yield _canary("questions about the device", _questions(device))
        yield _canary("autocast", _autocast())
    elif sim.is_simulated(device):
        yield _canary("torch.cuda", _simulated_cuda())


def _canary(name: str, trips: Iterator[bool]) -> Canary:
    """Make a canary of a generator that yields, for each hook, whether it fired.

    It runs in a new thread. Grad mode, autocast, transforms, dispatch modes and a running backward
    pass are all thread-local, so the caller's neither affect it nor are affected.
    """
    fired: list[bool] = []

    def trip() -> None:
        with hooks.on_rules, ThreadPoolExecutor(1) as pool:
            pool.submit(_recorded, fired.extend, trips).result()

    return Canary(name, trip, lambda _: set(fired) == {True})


def _recorded(call: Callable[..., object], *args: object) -> Recorder:
    with isolated(Recorder()) as recorder:
        call(*args)
    return recorder


def _reports(operation: str, call: Callable[..., object], *args: object) -> bool:
    return [event.operation for event in _recorded(call, *args).events] == [operation]


def _leaf() -> Array:
    return torch.zeros((), dtype=torch.float32, requires_grad=True)


class _WrongShape(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Array) -> tuple[Array, Array]:
        ctx.mark_non_differentiable(marked := x.clone())
        return x.clone(), marked

    @staticmethod
    def backward(ctx: Any, *_: Array) -> Array:
        ctx.multithreaded = torch.autograd.is_multithreading_enabled()
        return torch.zeros(1, dtype=torch.float32)


class _Boxed(_WrongShape):
    boxed_grads_call = True  # Recent releases call such a Function through another method.


def _rules() -> Iterator[bool]:
    for function in (_WrongShape, _Boxed):
        with rules.recording_non_differentiable:
            y, marked = function.apply(_leaf())
        yield rules.connection(marked) == "waived"
        yield origins.origin_of(y.grad_fn).site is not None
        yield bool(_recorded(y.backward).rule_reports)
        yield not y.grad_fn.multithreaded
    # Only the wrappers that `torch.func` makes: running a transform would import the compiler.
    wrapped = _private.wrap_for_vmap(_WrongShape, (0,), 1, "error")
    wrapped = _private.wrap_for_grad(SimpleNamespace(level=lambda: 1), wrapped)
    yield _private.unwrap_function(wrapped) is _WrongShape


def _library_operator() -> Iterator[bool]:
    with _private.scoped_library(__name__, "FRAGMENT") as library:
        library.define("first(Tensor[] xs) -> Tensor")
        library.impl("first", lambda xs: xs[0].clone(), "CPU")
        torch.library.register_autograd(f"{__name__}::first", lambda _, g: [g[None]], lib=library)
        y = getattr(torch.ops, __name__).first([_leaf()])
        yield bool(_recorded(y.backward).rule_reports)


def _elements(device: Any) -> Iterator[bool]:
    x, i = torch.zeros(1, device=device), torch.zeros((), dtype=torch.int64, device=device)
    yield _reports("indexing", lambda: x[0])
    yield _reports("assignment by index", x.__setitem__, 0, i)
    yield _reports("iteration", list, x)
    yield _reports("unstack()", array_api_compat.torch.unstack, x)
    for result, arguments, names in [
        (i, (0, 0), ("select", "select_copy")),
        (i, (), ("unbind", "unbind_copy")),
        (i, (i,), ("take",)),
        (x, ((i,), i), ("index_put", "index_put_")),
        (x, (i, i), ("put", "put_")),
        (x, (i, 0, 0), ("select_scatter",)),
    ]:
        for name in names:
            stub = _answering(name, result)
            spellings = [getattr(owner, name, None) for owner in (torch, torch.Tensor)]
            for call in filter(None, spellings + elements.operators(name)):
                yield _reports(f"{name}()", call, stub, *arguments)


def _answering(name: str, result: Array) -> Array:
    """Return a tensor for which each operation of this name gives `result`, and runs no kernel.

    So every overload takes the same arguments, and deterministic mode allows it. Otherwise it is a
    real tensor, as a library may have wrapped the operation, and look at its arguments.
    """

    def answer(_: type, f: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
        with _private.DisableTorchFunction():
            return result if f.__name__.startswith(name) else f(*args, **kwargs or {})

    kind = type("Stub", (torch.Tensor,), {"__torch_function__": classmethod(answer)})
    return torch.zeros(1).as_subclass(kind)


def _reads(device: Any) -> Iterator[bool]:
    x = torch.zeros((), dtype=torch.int64, device=device)
    arguments: dict[str, list[object]] = {"__contains__": [0], "__format__": [""]}
    for name, label in kernels.CONVERSIONS.items():
        yield _reports(label, getattr(x, name), *arguments.get(name, ()))
    yield _reports("pickling", pickle.dumps, x)
    yield _reports("a copy to the host", x.cpu)
    yield _reports("nonzero()", x.nonzero)


def _waits() -> Iterator[bool]:
    streams = torch.cuda.current_stream(), torch.accelerator.current_stream()
    for owner in (torch.cuda, torch.accelerator, torch.cuda.Event(), torch.Event(), *streams):
        with isolated(Recorder(waits=[])) as recorder:
            owner.synchronize()
        yield len(recorder.waits or ()) == 1


def _questions(device: Any) -> Iterator[bool]:
    x = torch.zeros((), device=device)
    yield bool(_recorded(lambda: x.is_cuda).rule_reports)
    yield bool(_recorded(lambda: x.device.type == "cuda").rule_reports)
    yield (
        bool(_recorded(lambda: torch.cuda.is_available()).rule_reports) or torch.cuda.is_available()
    )


def _autocast() -> Iterator[bool]:
    yield torch.get_autocast_dtype("lazy") == torch.get_autocast_dtype("cuda")
    yield not torch.is_autocast_enabled("lazy")
    context = torch.autocast("cuda", enabled=False)  # Enabling it would warn of the missing GPU.
    yield not context.requested_by_user
    context.requested_by_user = True
    try:
        with within_lazy(), context:
            yield False
    except Unsupported:
        yield True


def _simulated_cuda() -> Iterator[bool]:
    yield torch.cuda.is_available() and torch.accelerator.is_available()
    with torch.cuda.device(1), torch.cuda.stream(stream := torch.cuda.Stream()):
        yield torch.cuda.current_stream() == stream != torch.cuda.default_stream()
        x = torch.ones(1, 1, device="cuda", dtype=torch.float32)
        yield x.device.index == torch.cuda.current_device() == 1
        yield torch.cuda.memory_allocated() > 0
    context = torch.autocast("cuda", torch.bfloat16, enabled=False)
    context.requested_by_user = True  # as if it had been made while torch saw no GPU
    with context:
        yield (x @ x).dtype == torch.bfloat16
