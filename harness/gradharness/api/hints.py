"""Notes on how `check` was called, for what its caller may not have meant."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gradharness.api.call_arrays import Call
from gradharness.api.overlooked import overlooked
from gradharness.core.results import Remark, Result
from gradharness.run.capture import unmarked

# By what f raised.
_WAYS_OUT = {
    "not differentiable with respect to": "name the arguments to differentiate with wrt=[...]",
    "(doesn't|does not) require grad": "only what is differentiated has requires_grad: name the "
    "tensor in wrt=[...], or call requires_grad_() on it inside f",
    "1D CPU int64 tensor": "name the arguments that have to stay on the host with host=[...]",
    r"tape\.tracer.* valid JAX type": 'for a JAX function on NumPy arrays, give backend="jax"',
    "Tensor.*, not Tracer": "a torch function needs tensors, and was given NumPy arrays",
}


def on_what_is_held_fixed(call: Call, arguments: Mapping[str, Any]) -> Iterator[Remark]:
    if fixed := unmarked(call.arrays):
        reason = f"not differentiated, having no requires_grad: {', '.join(fixed)}"
        yield Remark("gradient", "note", reason)
    if others := list(overlooked(arguments, call.backend)):
        reason = (
            f"not differentiated, being no {call.backend.name} array in a container that can be "
            f"rebuilt: {', '.join(others[:8])}{', ...' * (len(others) > 8)}"
        )
        yield Remark("gradient", "note", reason)


def on_failures(result: Result, call: Call, args: tuple[Any, ...]) -> Iterator[Remark]:
    found = next((f for f in result.findings if f.check in ("device", "transfer", "error")), None)
    if found is None:
        return
    for symptom, way_out in _WAYS_OUT.items():
        if re.search(symptom, found.message):
            yield Remark(found.check, "note", way_out)
    is_a_misfit = found.exception in ("TypeError", "AttributeError")
    if is_a_misfit and len(args) == 1 and type(args[0]) is tuple:
        yield Remark(
            found.check,
            "note",
            "f was given one tuple: check takes the arguments one by one, as in check(f, x, y)",
        )
    if result.device != "cpu" and (names := ", ".join(call.left_on_host())):
        yield Remark(
            found.check,
            "note",
            f"f closes over {names}, which stayed on the host: only the arguments are moved to "
            f"the device. Pass {names} as an argument, or move it with to_device, or check with "
            'device="cpu"',
        )
