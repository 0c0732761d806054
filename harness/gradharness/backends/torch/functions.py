"""The two autograd Functions that the harness adds: a hand-written rule, and a device move."""

from dataclasses import dataclass
from typing import Any

import torch

from gradharness.backends.protocol import Arrays, Cotangents, FlatFunction, FlatRule
from gradharness.core.errors import Unsupported
from gradharness.core.trees import Array
from gradharness.hooking.recorder import quiet


def is_inexact(tensor: Array) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


@dataclass(frozen=True)  # Not a tuple, which `torch.func` would look inside.
class Rule:
    forward: FlatFunction
    backward: FlatRule


class CustomVjp(torch.autograd.Function):  # type: ignore[misc]
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: Rule, *inputs: Array) -> tuple[Array, ...]:
        # torch will not save an input that is also an output.
        return tuple(
            output.view_as(output) if any(output is x for x in inputs) else output
            for output in rule.forward(inputs)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Arrays) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> Cotangents:
        return None, *ctx.rule.backward(cotangents, ctx.saved_tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Array) -> None:
        raise Unsupported("a custom_vjp function has no forward-mode rule")


class Move(torch.autograd.Function):  # type: ignore[misc]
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
        return Move.apply(cotangent, ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Array, _: None) -> Array:
        return Move.apply(tangent, ctx.target)
