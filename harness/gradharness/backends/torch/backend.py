"""The backend protocol, answered by the modules beside this one."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import array_api_compat.torch
import torch

from gradharness.backends.protocol import (
    Arrays,
    Backend,
    Connection,
    Cotangents,
    FlatFunction,
    FlatRule,
    Pullback,
)
from gradharness.backends.torch import (
    arrays,
    counting,
    functions,
    hooks,
    marks,
    settings,
    sim,
    transforms,
    twins,
)
from gradharness.backends.torch.compiling import compiled, compiled_on_host
from gradharness.backends.torch.hooks import extensions, origins
from gradharness.backends.torch.modules import TorchDialect
from gradharness.backends.torch.sim import autocasting
from gradharness.core.dtypes import HostArray
from gradharness.core.leaves import Leaf, View
from gradharness.core.names import Device, Layout, Phase, Place
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site
from gradharness.core.trees import Array
from gradharness.hooking.recorder import listeners
from gradharness.hooking.write_detection import notes_rule_writes

_HOST = torch.device("cpu")

_MIXED_DEVICES = re.compile(
    "(?i)same (gpu|device)"
    "|expected device|device type for generator"
    r"|type \([\w.]*(cuda|lazy).* should be the same"
    r"|expected tensor to have \S+ Device"
    "|to be on (the )?(gpu|cpu)"
    "|CPU Scalar support for"
    r"|iter\.device\(arg\)\.is_cuda|get_device\(\) =="
    "|1D CPU int64 tensor, but got .* (cuda|lazy)"
    "|Could not run 'aten::slow_conv.* 'CUDA' backend"
)
_REFUSED_READ = re.compile(
    r"can't convert \S+ device type tensor to numpy"
    "|Unsupported device in DLTensor|Cannot pack tensors on lazy"
)


class TorchBackend(TorchDialect, Backend):
    name = "torch"
    xp = array_api_compat.torch
    has_views = True

    def __init__(self, device: Device) -> None:
        self.device = device
        if device == "sim":
            sim.install()
            self.accelerator = sim.DEVICE
        elif device == "cuda":
            self.accelerator = torch.device("cuda", torch.cuda.current_device())
        else:
            self.accelerator = _HOST

    def describe(self, array: Array) -> ArrayInfo:
        return arrays.describe(array)

    def layout_of(self, array: Array) -> Layout:
        return arrays.layout_of(array)

    def view_of(self, array: Array) -> View:
        return arrays.view_of(array)

    def is_frozen(self, array: Array) -> bool:
        return isinstance(array, torch.nn.Parameter) and not array.requires_grad

    def oddity(self, array: Array) -> str | None:
        return arrays.oddity(array)

    def put(self, leaf: Leaf) -> Array:
        return arrays.put(leaf, self._device_at(leaf.place))

    def fetch(self, array: Array) -> HostArray:
        return arrays.fetch(array)

    def peek(self, array: Array) -> HostArray | None:
        return arrays.peek(array)

    def move(self, array: Array, place: Place) -> Array:
        target = self._device_at(place)
        return array if array.device == target else functions.Move.apply(array, target)

    def device_of(self, array: Array) -> Any:
        return array.device

    def _device_at(self, place: Place) -> Any:
        return _HOST if place == "host" else self.accelerator

    def vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        return self._vjp(f, primals, retain=False)

    def repeatable_vjp(self, f: FlatFunction, primals: Arrays) -> tuple[Arrays, Pullback]:
        return self._vjp(f, primals, retain=True)

    def _vjp(self, f: FlatFunction, primals: Arrays, *, retain: bool) -> tuple[Arrays, Pullback]:
        with self._around_pass():
            outputs, pull = transforms.vjp(f, primals, retain=retain)

        def pullback(cotangents: Cotangents) -> Cotangents:
            with self._around_pass(), extensions.watched(outputs):
                return pull(cotangents)

        return outputs, pullback

    @contextmanager
    def _around_pass(self) -> Iterator[None]:
        # The host has no guards to install, but a rule's shape and dtype matter there too.
        with (
            hooks.on_rules() if self.device == "cpu" and listeners() else nullcontext(),
            hooks.on_cotangents() if notes_rule_writes() else nullcontext(),
            sim.within_limits() if self.device == "sim" else nullcontext(),
        ):
            yield

    @contextmanager
    def undifferentiated(self, varying: Arrays, *, inference: bool) -> Iterator[None]:
        with twins.trainable(varying), torch.set_grad_enabled(not inference):
            yield

    def connection(self, output: Array) -> Connection:
        return marks.connection(output)

    def jvp(self, f: FlatFunction, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Cotangents]:
        return transforms.jvp(f, primals, tangents)

    def custom_vjp(self, forward: FlatFunction, backward: FlatRule, inputs: Arrays) -> Arrays:
        return list(functions.CustomVjp.apply(functions.Rule(forward, backward), *inputs))

    def vmap(self, f: FlatFunction) -> FlatFunction:
        return transforms.vmap(f)

    def compile(self, f: FlatFunction) -> FlatFunction:
        return compiled_on_host(f, self) if self.device == "sim" else compiled(f)

    def count_operations(self, f: FlatFunction, primals: Arrays) -> Counter[Site | None]:
        return counting.count_operations(f, primals)

    @contextmanager
    def evaluating(self, seed: int, *, wide: bool) -> Iterator[None]:
        # The default dtype does not follow `wide`: torch needs no switch for 64 bits, and an int64
        # index beside float32 data must not change what `torch.zeros` means to the user's code.
        with (
            settings.controlled(seed, self.accelerator),
            autocasting.answering if self.device == "sim" else nullcontext(),
        ):
            yield

    def hooks(self) -> AbstractContextManager[None]:
        return hooks.on_device(self.accelerator)

    def responsible(self) -> tuple[Site | None, Phase | None]:
        return origins.responsible()[0], origins.current_phase()

    def synchronize(self, arrays: Cotangents = ()) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize(self.accelerator)

    def operations_run(self) -> int | None:
        return sim.Kernel.launches if self.device == "sim" else None

    def release_memory(self) -> None:
        if self.device == "cuda":
            torch.cuda.empty_cache()

    def classify(self, error: BaseException) -> Literal["device", "host_read"] | None:
        if not isinstance(error, RuntimeError | TypeError | ValueError | BufferError):
            return None
        if _MIXED_DEVICES.search(str(error)):
            return "device"
        return "host_read" if _REFUSED_READ.search(str(error)) else None

    def needs_differentiation(self, error: BaseException) -> bool:
        return transforms.lacks_graph(error)
