"""What array-api-compat cannot be told through its public interface."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from gradharness.backends.tape.libraries import OWNER, Function
from gradharness.backends.tape.namespace import adopting, namespace_of
from gradharness.hooking.patching import SharedPatch, patched


def _patches() -> Iterator[AbstractContextManager[None]]:
    from array_api_compat.common import _helpers

    yield patched(_helpers, "_cls_to_namespace", _ours_if_tracing)
    yield patched(_helpers, "_is_lazy_cls", _ours_are_eager)


# Under a trace, `array_namespace` takes traced arrays and plain ones for one library. Nor does
# `is_lazy_array` read one of ours to find out.
shared_namespaces = SharedPatch(_patches)


def _ours_if_tracing(original: Function) -> Function:
    def namespace_for(kind: type, *options: Any) -> Any:
        library = OWNER[kind] if adopting.get() else None
        if library is None or library.device is None:
            return original(kind, *options)
        return namespace_of(library), None

    return namespace_for


def _ours_are_eager(original: Function) -> Function:
    return lambda kind: False if OWNER[kind] else original(kind)
