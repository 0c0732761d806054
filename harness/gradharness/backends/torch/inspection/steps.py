"""Recording the modules and built-in operations that a function itself calls."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from gradharness.backends.inspection import Part
from gradharness.backends.protocol import Backend
from gradharness.backends.torch import _private
from gradharness.backends.torch.inspection.functions import Nesting
from gradharness.core.source_lines import user_site
from gradharness.core.trees import flatten
from gradharness.hooking.patching import patched


class _Steps(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, backend: Backend) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self.nesting, self._backend = Nesting(), backend
        self._root: Any = None  # the module that f is, or the one that it is calling

    @_private.untraced
    def __torch_function__(
        self, f: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.nesting.depth:
            return f(*args, **kwargs)
        part = self._part("operation", torch.overrides.resolve_name(f) or str(f), f, args, kwargs)
        result = f(*args, **kwargs)
        if part and any(getattr(y, "requires_grad", False) for y in _private.tree_leaves(result)):
            self.parts.append(part)
        return result

    def module_called(self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        """Record a call of a child of the outermost module, and nothing inside that child."""
        if self.nesting.depth:
            return call(module, *args, **kwargs)
        if self._root is None:
            self._root = module
            try:
                return call(module, *args, **kwargs)
            finally:
                self._root = None
        self.nesting.depth += 1
        try:
            if part := self._part("module", type(module).__name__, module, args, kwargs):
                self.parts.append(replace(part, place=path_to(module, self._root)))
            return call(module, *args, **kwargs)
        finally:
            self.nesting.depth -= 1

    def _part(
        self, kind: Literal["module", "operation"], name: str, f: Any, args: Any, kwargs: Any
    ) -> Part | None:
        tensors = flatten((args, kwargs), self._backend).arrays
        copies: dict[int, Any] = {id(x): x.detach().clone() for x in tensors}
        varying = [copies[id(x)] for x in tensors if x.requires_grad]
        varying += [x for x in f.parameters() if x.requires_grad] if kind == "module" else []
        if not varying:
            return None
        try:  # A deep copy, since a module may change an argument, as attention does its cache.
            args, kwargs = copy.deepcopy((args, kwargs), copies)
        except (TypeError, RuntimeError):
            return None
        return Part(kind, name, f, args, kwargs, varying, user_site())


def steps_in(run: Callable[[], object], backend: Backend) -> list[Part]:
    steps = _Steps(backend)

    def recording(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda module, /, *args, **kwargs: steps.module_called(call, module, args, kwargs)

    with steps.nesting.tracked(), patched(torch.nn.Module, "__call__", recording), steps:
        run()
    return steps.parts


def path_to(module: Any, root: Any) -> str | None:
    return next((path for path, other in root.named_modules() if other is module), None)
