"""Notes that point out likely mistakes in how `check` was called."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from gradharness.api.call_arrays import Call
from gradharness.core.results import Remark, Result
from gradharness.core.trees import TreeAdapter, child_path, open_node

# By a pattern in the exception that f raised.
_ADVICE = {
    "not differentiable with respect to": "name the arguments to differentiate with wrt=[...]",
    "(doesn't|does not) require grad": "only what is differentiated has requires_grad: name the "
    "tensor in wrt=[...], or call requires_grad_() on it inside f",
    r"cuda:0 and cpu! \(`": "if the code chose the host as it was imported, when torch saw no GPU, "
    "call gradharness.simulate_cuda() before that import",
    "1D CPU int64 tensor": "name the arguments that have to stay on the host with host=[...]",
    r"tape\.tracer.* valid JAX type": 'for a JAX function on NumPy arrays, give backend="jax"',
    "Tensor.*, not Tracer": "a torch function needs tensors, and was given NumPy arrays",
}


def notes_on_fixed_values(
    call: Call, arguments: Mapping[str, Any], checked: Collection[str]
) -> Iterator[Remark]:
    if fixed := call.lacking_requires_grad():
        reason = (
            f"these have no requires_grad, so their gradients were not checked: {', '.join(fixed)}"
        )
        yield Remark("gradient", "note", reason)
    if others := [x for x in _ignored_numbers(arguments, call.backend) if x not in checked]:
        named = ", ".join(others[:8]) + ", ..." * (len(others) > 8)
        reason = (
            f"these are not {call.backend.name} arrays, or their container cannot be rebuilt, so "
            f"their gradients were not checked: {named}"
        )
        yield Remark("gradient", "note", reason)


def notes_on_closures(call: Call) -> Iterator[Remark]:
    if names := list(dict.fromkeys(re.split(r"[.\[]", path)[0] for path in call.closed_over)):
        reason = f"copies of what f closes over went with the arguments: {', '.join(names[:8])}"
        yield Remark("device", "note", reason)


def notes_on_failure(result: Result, call: Call, args: tuple[Any, ...]) -> Iterator[Remark]:
    found = next((f for f in result.findings if f.check in ("device", "transfer", "error")), None)
    if found is None:
        return
    for symptom, advice in _ADVICE.items():
        if re.search(symptom, found.message):
            yield Remark(found.check, "note", advice)
    wrong_arguments = found.exception in ("TypeError", "AttributeError")
    if wrong_arguments and len(args) == 1 and type(args[0]) is tuple:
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


def _ignored_numbers(tree: Any, adapter: TreeAdapter) -> Iterator[str]:
    """Yield the paths of Python floats, other libraries' arrays, and arrays that are sealed in."""
    seen: dict[int, object] = {}  # kept alive, so that their ids stay theirs

    def walk(value: Any, path: str, sealed: bool) -> Iterator[str]:
        if adapter.is_array(value) and not _holds_objects(value):
            if sealed:
                yield path
        elif _is_inexact(value):
            yield path
        elif id(value) not in seen and not callable(value):  # A module's floats are its settings.
            seen[id(value)] = value
            node = open_node(value, adapter)
            opened = node.children if node else {}
            for key, child in (opened or _sealed_children(value)).items():
                yield from walk(child, child_path(path, key), sealed or not opened)

    return walk(tree, "", False)


def _holds_objects(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _is_inexact(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fc"
    return isinstance(value, float | complex)


def _sealed_children(value: Any) -> Mapping[Any, Any]:
    """Return the children of a container that cannot be rebuilt around other arrays."""
    if _holds_objects(value):
        return dict(enumerate(value.flat))
    if isinstance(value, set | frozenset):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}
