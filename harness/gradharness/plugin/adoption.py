"""`--grad-adopt`: sending every call of the frameworks' own checkers to our drop-ins."""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gradharness.hooking.cpython import Interception

_CHECKERS = {"torch": ("gradcheck", "gradgradcheck"), "jax": ("check_grads",)}


class Adoption:
    """Intercepts a framework's checkers once it is imported, under whatever name they have.

    It is an import finder, so that a framework loads when it would have, after the suite has set
    its environment variables.
    """

    def __init__(self) -> None:
        self._undo = ExitStack()
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        for framework in filter(sys.modules.get, _CHECKERS):
            self._intercept(framework)

    def close(self) -> None:
        self._undo.close()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CHECKERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_intercept(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    self._intercept(name)

            vars(loader)["exec_module"] = execute_and_intercept
        return spec

    def _intercept(self, framework: str) -> None:
        from gradharness.api.drop_ins.originals import original

        for name in _CHECKERS[framework]:
            self._undo.enter_context(Interception(original(name), _to_drop_in(name)))


def _to_drop_in(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def wrap(own: Callable[..., Any]) -> Callable[..., Any]:
        def adopted(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            from gradharness.api.drop_ins import checkers, originals

            return (own if originals.is_running() else getattr(checkers, name))(*args, **kwargs)

        return adopted

    return wrap
