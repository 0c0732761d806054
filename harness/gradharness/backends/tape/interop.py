"""Teaching array-api-compat about our arrays. Only this module uses its private names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from types import ModuleType
from typing import Any

from gradharness.backends.tape.libraries import LIBRARY_OF, Function
from gradharness.backends.tape.namespace import namespace_of, new_array_wrapper
from gradharness.core.errors import GuardDisarmed
from gradharness.hooking.patching import SharedPatch, patched, required


def _private(module: str) -> ModuleType:
    """Return a private module of array-api-compat, which is imported on first use."""
    try:
        return import_module(f"array_api_compat.{module}")
    except ImportError as error:
        raise GuardDisarmed(f"a module that gradharness relies on is missing: {error}") from error


def compat_wrappers() -> str:
    """Return the name of the module whose frames wrap array-api-compat's functions."""
    return str(required(_private("_internal"), "get_xp").__module__)


def _patches() -> Iterator[AbstractContextManager[None]]:
    helpers = _private("common._helpers")
    yield patched(helpers, "_cls_to_namespace", _ours_if_tracing)
    yield patched(helpers, "_is_lazy_cls", _ours_are_eager)


# Inside this, `array_namespace` gives the same namespace for traced and plain arrays while tracing,
# and `is_lazy_array` answers without reading the array.
shared_namespaces = SharedPatch(_patches)


def _ours_if_tracing(original: Function) -> Function:
    def namespace_for(kind: type, *options: Any) -> Any:
        library = LIBRARY_OF[kind] if new_array_wrapper.get() else None
        if library is None or library.device is None:
            return original(kind, *options)
        return namespace_of(library), None

    return namespace_for


def _ours_are_eager(original: Function) -> Function:
    return lambda kind: False if LIBRARY_OF[kind] else original(kind)
