"""What array-api-compat cannot be told through its public interface."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from gradharness.guards.patching import patched
from gradharness.tape.libraries import OWNER, Function
from gradharness.tape.namespace import adopting, namespace_of


def shared(scope: Callable[[], AbstractContextManager[None]]) -> Function:
    """A process-wide scope that the first of its users enters and the last one leaves."""
    lock, entered, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def join() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                entered.enter_context(scope())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    entered.close()

    return join


@shared
@contextmanager
def shared_namespaces() -> Iterator[None]:
    """Under a trace, `array_namespace` takes traced arrays and plain ones for one library.

    Nor does `is_lazy_array` read one of ours to find out.
    """
    from array_api_compat.common import _helpers

    with (
        patched(_helpers, "_cls_to_namespace", _ours_if_tracing),
        patched(_helpers, "_is_lazy_cls", _ours_are_eager),
    ):
        yield


def _ours_if_tracing(original: Function) -> Function:
    def namespace_for(kind: type, *options: Any) -> Any:
        library = OWNER[kind] if adopting.get() else None
        if library is None or library.device is None:
            return original(kind, *options)
        return namespace_of(library), None

    return namespace_for


def _ours_are_eager(original: Function) -> Function:
    return lambda kind: False if OWNER[kind] else original(kind)
