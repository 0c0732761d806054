"""The torch backend: torch's own autograd, on a real GPU, a simulated one or the host."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeVar

import array_api_compat.torch
import torch

from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Canary,
    Cotangents,
    FlatFunction,
    FlatRule,
    Pullback,
)
from gradharness.backends.torch import (
    arrays,
    checkpointing,
    counting,
    hooks,
    outline,
    settings,
    sim,
    training,
    transforms,
    triton,
)
from gradharness.backends.torch.compiling import compiled, compiled_on_host
from gradharness.backends.torch.device_asserts import raising_on_host
from gradharness.backends.torch.error_patterns import MIXED_DEVICES, REFUSED_READ
from gradharness.backends.torch.gpu_residence import with_leaves_on_gpu
from gradharness.backends.torch.hooks import canaries, origins, rules
from gradharness.backends.torch.host_run import stopping_before_kernels
from gradharness.backends.torch.module_copy import TorchTreeAdapter, trainable
from gradharness.backends.torch.new_memory import FillingNewMemory
from gradharness.backends.torch.overflow import RaisingOnOverflow
from gradharness.backends.torch.sim.lazy.questions import within_lazy
from gradharness.backends.training import Parameters
from gradharness.core.errors import Unsupported
from gradharness.core.leaves import Leaf
from gradharness.core.names import Device, Phase, Place
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import listeners, quiet
from gradharness.hooking.write_detection import collects_rule_writes

T = TypeVar("T")

TREE_ADAPTER = TorchTreeAdapter()


def has_gpu() -> bool:
    return not sim.is_cuda() and bool(torch.cuda.is_available())


def create(device: Device) -> "TorchBackend":
    return TorchBackend(device)


class TorchBackend(TorchTreeAdapter, Backend):
    name = "torch"
    xp = array_api_compat.torch
    has_views = True

    describe = staticmethod(arrays.describe)
    layout_of = staticmethod(arrays.layout_of)
    view_of = staticmethod(arrays.view_of)
    unsupported_reason = staticmethod(arrays.unsupported_reason)
    fetch = staticmethod(arrays.fetch)
    fetch_beside = staticmethod(arrays.fetch_beside)
    peek = staticmethod(arrays.peek)
    connection = staticmethod(rules.connection)
    jvp = staticmethod(transforms.jvp)
    vmap = staticmethod(transforms.vmap)
    needs_differentiation = staticmethod(transforms.lacks_graph)
    evaluation = staticmethod(training.evaluation)
    checkpointed = staticmethod(checkpointing.checkpointed)
    saved_random_state = staticmethod(settings.saved_random_state)
    raising_on_overflow = staticmethod(RaisingOnOverflow)
    count_operations = staticmethod(counting.count_operations)

    def __init__(self, device: Device) -> None:
        self.device = device
        if device == "sim":
            self.accelerator = sim.devices()[0]
        elif device == "cuda":
            self.accelerator = torch.device("cuda", torch.cuda.current_device())
        else:
            self.accelerator = sim.HOST
        if device != "cpu":
            triton.install()

    def is_frozen(self, array: Array) -> bool:
        return isinstance(array, torch.nn.Parameter) and not array.requires_grad

    def put(self, leaf: Leaf) -> Array:
        return arrays.put(leaf, self._device_at(leaf.place))

    def with_leaves_at_hand(self, work: Callable[[Sequence[Leaf]], T], leaves: Sequence[Leaf]) -> T:
        if self.device != "cuda":
            return work(leaves)
        return with_leaves_on_gpu(work, leaves, self.accelerator)

    def move(self, array: Array, place: Place) -> Array:
        target = self._device_at(place)
        return array if array.device == target else _Move.apply(array, target)

    def device_of(self, array: Array) -> Any:
        return array.device

    def _device_at(self, place: Place) -> Any:
        return sim.HOST if place == "host" else self.accelerator

    def on_host(self) -> Backend:
        return self._with_arrays_on(sim.HOST)

    def on_second_device(self) -> Backend:
        count = len(sim.devices()) if self.device == "sim" else torch.cuda.device_count()
        if self.device == "cpu" or count < 2:
            raise Unsupported(f"there is no second device beside {self.accelerator}")
        return self._with_arrays_on(torch.device("cuda", (self.accelerator.index + 1) % count))

    def _with_arrays_on(self, accelerator: Any) -> Backend:
        other = copy.copy(self)
        other.accelerator = accelerator
        return other

    def safe_on_host(self) -> AbstractContextManager[None]:
        return stopping_before_kernels() if self.device == "cuda" else nullcontext()

    def autocast(self, f: FlatFunction, dtype: str) -> FlatFunction:
        def run(arrays: Arrays) -> Arrays:
            with torch.autocast(self.accelerator.type, getattr(torch, dtype)):
                return f(arrays)

        return run

    @contextmanager
    def training(self, arrays: Arrays) -> Iterator[Parameters]:
        with self._within_limits(), training.training(arrays) as parameters:
            yield parameters

    def repeatable_vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        return self.vjp(f, primals, retain=True)

    def vjp(
        self, f: FlatFunction, primals: Arrays, retain: bool = False
    ) -> tuple[Arrays, Pullback]:
        with self._around_pass():
            outputs, pull = transforms.vjp(f, primals, retain=retain)

        def pullback(cotangents: Cotangents) -> Cotangents:
            with self._around_pass(), rules.watching_cpp_rules(outputs):
                return pull(cotangents)

        return outputs, pullback

    @contextmanager
    def _around_pass(self) -> Iterator[None]:
        # The host has no guards to install, but a rule's shape and dtype matter there too.
        with (
            hooks.on_rules if self.device == "cpu" and listeners() else nullcontext(),
            hooks.on_cotangents if collects_rule_writes() else nullcontext(),
            self._within_limits(),
        ):
            yield

    @contextmanager
    def _within_limits(self) -> Iterator[None]:
        with (
            sim.within_limits() if self.device == "sim" else nullcontext(),
            within_lazy() if self.accelerator.type == "lazy" else nullcontext(),
        ):
            yield

    @contextmanager
    def undifferentiated(self, varying: Arrays, *, inference: bool) -> Iterator[None]:
        with trainable(varying), torch.set_grad_enabled(not inference), self._within_limits():
            if inference:  # That path zeroes padded positions. `evaluating` turns it on again.
                torch.backends.mha.set_fastpath_enabled(False)
            yield

    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        return list(_CustomVjp.apply(forward, backward, *inputs))

    def compile(self, f: FlatFunction) -> FlatFunction:
        return compiled_on_host(f, self) if self.device == "sim" else compiled(f)

    @contextmanager
    def evaluating(self, seed: int, *, wide: bool) -> Iterator[None]:
        # The default dtype does not follow `wide`: torch needs no switch for 64 bits, and an int64
        # index beside float32 data must not change what `torch.zeros` means to the user's code.
        with (
            sim.simulating() if self.device == "sim" else nullcontext(),
            settings.controlled(seed, on_gpu=self.device == "cuda"),
            triton.evaluating(),
            raising_on_host() if self.device == "cuda" and not listeners() else nullcontext(),
        ):
            yield

    def run_in_outline(self, f: FlatFunction, leaves: Sequence[Leaf]) -> None:
        outline.run_in_outline(f, leaves, self._device_at)

    def filling_new_memory(self) -> AbstractContextManager[object]:
        return FillingNewMemory()

    def hooks(self) -> AbstractContextManager[None]:
        return hooks.on_device(self.accelerator)

    def canaries(self) -> Iterator[Canary]:
        return canaries.canaries(self.accelerator)

    def responsible(self) -> tuple[Site | None, Phase | None]:
        return origins.responsible()[0], origins.current_phase()

    def synchronize(self, arrays: Cotangents = ()) -> None:
        if self.device == "cuda":
            with quiet():
                torch.cuda.synchronize()

    def operations_run(self) -> int | None:
        return sim.launches() if self.device == "sim" else None

    def release_memory(self) -> None:
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        if not isinstance(error, RuntimeError | TypeError | ValueError | BufferError):
            return None
        if MIXED_DEVICES.search(str(error)):
            return "device"
        return "host_read" if REFUSED_READ.search(str(error)) else None


class _CustomVjp(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(forward: FlatFunction, _: FlatRule, *inputs: Array) -> tuple[Array, ...]:
        # torch will not save an input that is also an output. And the rule may refer to an output,
        # which with a graph of its own would be a cycle that is never freed.
        return tuple(
            output.view_as(output) if any(output is x for x in inputs) else output.detach()
            for output in forward(inputs)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        ctx.rule = inputs[1]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Cotangents:
        return None, None, *ctx.rule(cotangents, ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> None:
        raise Unsupported("a custom_vjp function has no forward-mode rule")


class _Move(torch.autograd.Function):  # type: ignore[misc]
    """A deliberate `Tensor.to(device)`: neither it nor any derivative of it is a guard event."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Array, device: Any) -> Array:
        with quiet():
            return tensor.to(device, copy=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Array, Any], output: Array) -> None:
        ctx.source, ctx.target = inputs[0].device, inputs[1]

    @staticmethod
    def backward(ctx: Any, cotangent: Array) -> tuple[Array, None]:
        return _Move.apply(cotangent, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, _: None) -> Array:
        return _Move.apply(tangent, ctx.target)
