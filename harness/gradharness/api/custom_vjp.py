"""`custom_vjp`: one way to write a backward rule, for every backend."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from gradharness.backends import backend_for
from gradharness.backends.protocol import Arrays, Backend, Cotangents
from gradharness.core.dtypes import is_complex, is_inexact
from gradharness.core.errors import BadCotangent
from gradharness.core.findings import finding
from gradharness.core.results import ArrayInfo
from gradharness.core.source_lines import Site, definition_site
from gradharness.core.trees import Array, Flat, child_path, flatten, open_node
from gradharness.hooking.cotangent_match import inspect_cotangent
from gradharness.hooking.recorder import report_rule, report_rule_site
from gradharness.hooking.rule_calls import RuleCall, make_call
from gradharness.hooking.write_detection import detect_rule_writes

Rule = TypeVar("Rule", bound=Callable[..., Any])


class custom_vjp:
    """Decorate a function whose gradient is written by hand, and its rule with `.backward`.

    The rule gets the cotangent and then the function's arguments. For one argument it returns that
    argument's cotangent; for several, a tuple with one each. None stands for zero.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        functools.update_wrapper(self, forward)
        self._forward = forward
        try:
            self._signature = inspect.signature(forward)
        except ValueError:
            raise TypeError(
                f"custom_vjp cannot tell the arguments of {forward!r}: call it from a function"
            ) from None
        self._name = getattr(forward, "__name__", "a custom_vjp function")
        self._rule: Callable[..., Any] | None = None

    def backward(self, rule: Rule) -> Rule:
        self._rule = rule
        return rule

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = f"the rule of {self._name}"
        return make_call(RuleCall(name, self, args, kwargs, self._with_rule, self._forward))

    def _with_rule(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        backend = backend_for(bound.args)
        if backend is None:
            return self._forward(*args, **kwargs)
        if flatten(bound.kwargs, backend).arrays:
            raise TypeError(f"{self._name} cannot differentiate a keyword-only array argument")
        inputs = flatten(bound.args, backend)
        outputs: Flat

        def forward(arrays: Arrays) -> Arrays:
            nonlocal outputs
            outputs = flatten(self._forward(*inputs.rebuild(arrays), **bound.kwargs), backend)
            return outputs.arrays

        def backward(cotangents: Arrays, arrays: Arrays) -> Cotangents:
            if self._rule is None:
                raise TypeError(f"{self._name} has no rule: add one with @{self._name}.backward")
            arguments = inputs.rebuild(arrays)
            matcher = _Matcher(backend, f"the rule of {self._name}", definition_site(self._rule))
            with detect_rule_writes(cotangents, backend.peek, matcher.rule, matcher.site):
                returned = self._rule(outputs.rebuild(cotangents), *arguments, **bound.kwargs)
            report_rule_site(matcher.site)
            return list(matcher.arguments(_positional_names(bound), arguments, returned))

        arrays = backend.custom_vjp(forward, backward, inputs.arrays)
        return outputs.rebuild(arrays)


def _positional_names(bound: inspect.BoundArguments) -> list[str]:
    names = []
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            names += [child_path(name, i) for i in range(len(value))]
        else:
            names.append(name)
    return names[: len(bound.args)]


@dataclass(frozen=True)
class _Matcher:
    """Pairs what a rule returned with its inputs, before a framework can cast or move it."""

    backend: Backend
    rule: str
    site: Site | None

    def arguments(
        self, names: list[str], arguments: tuple[Any, ...], returned: Any
    ) -> Iterator[Array | None]:
        if len(arguments) == 1 or returned is None:
            returned = (returned,) * len(arguments)
        elif not isinstance(returned, tuple) or len(returned) != len(arguments):
            self._refuse(
                f"returns {self._kind(returned)}, not a tuple with one cotangent for each of "
                f"{', '.join(names)} (None stands for zero)"
            )
        for name, argument, cotangent in zip(names, arguments, returned, strict=True):
            yield from self._tree(name, argument, cotangent)

    def _tree(self, path: str, primal: Any, cotangent: Any) -> Iterator[Array | None]:
        arrays = flatten(primal, self.backend).arrays
        if cotangent is None or not any(is_inexact(self.backend.describe(a).dtype) for a in arrays):
            yield from [None] * len(arrays)
        elif self.backend.is_array(primal):
            yield self._array(path, primal, cotangent)
        else:
            ours, theirs = self._children(primal), self._children(cotangent)
            unmatched = [
                child
                for key, child in (ours | theirs).items()
                if key not in ours or key not in theirs
            ]
            if type(cotangent) is not type(primal) or flatten(unmatched, self.backend).arrays:
                self._refuse_structure(path, primal, cotangent)
            for key, child in ours.items():
                yield from self._tree(child_path(path, key), child, theirs.get(key))

    def _array(self, path: str, primal: Array, cotangent: Any) -> Array:
        backend, expected = self.backend, self.backend.describe(primal)
        if not backend.is_array(cotangent):
            if isinstance(cotangent, np.ndarray):
                found = ArrayInfo(cotangent.shape, str(cotangent.dtype), "cpu")
                inspect_cotangent(self.rule, path, expected, found, self.site)
            self._refuse_structure(path, primal, cotangent)
        found = backend.describe(cotangent)
        failed = inspect_cotangent(self.rule, path, expected, found, self.site)
        if "shape" in failed:
            raise BadCotangent(f"what {self.rule} returns is {found}, but {path} is {expected}")
        # Corrected here, so that the pass goes on and the other checks can run.
        if "device" in failed:
            cotangent = backend.move(cotangent, "host" if expected.device == "cpu" else "device")
        if "dtype" in failed:
            if is_complex(found.dtype) and not is_complex(expected.dtype):
                cotangent = backend.xp.real(cotangent)
            cotangent = backend.xp.astype(cotangent, primal.dtype)
        return cotangent

    def _children(self, value: Any) -> dict[Any, Any]:
        node = None if self.backend.is_array(value) else open_node(value, self.backend)
        return node.children if node else {}

    def _kind(self, value: Any) -> str:
        if self.backend.is_array(value):
            return f"an array, {self.backend.describe(value)}"
        name, keys = type(value).__name__, list(self._children(value))
        if keys and all(isinstance(key, str) for key in keys):
            return f"a {name} with {', '.join(keys)}"
        return f"a {name} of {len(keys)}" if keys else f"a {name}"

    def _refuse_structure(self, path: str, primal: Any, cotangent: Any) -> NoReturn:
        self._refuse(
            f"returns {self._kind(cotangent)} for {path}, but {path} is {self._kind(primal)}", path
        )

    def _refuse(self, complaint: str, path: str | None = None) -> NoReturn:
        message = f"{self.rule} {complaint}"
        report_rule(finding("structure", "backward", message, self.site, leaf=path))
        raise BadCotangent(message)
