"""Letting a setting last that a library makes as it is imported, which it does only once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from gradharness.core.source_lines import called_on_import
from gradharness.hooking.patching import SharedPatch, patched

Saved: TypeAlias = dict[Any, Any]


class ImportedSettings:
    """Watches the function `setter` of `owner`. `changes` takes its arguments, and names them."""

    def __init__(self, owner: object, setter: str, changes: Callable[..., Saved]) -> None:
        self._changes = changes
        self._to_restore: dict[int, Saved] = {}  # for each evaluation that is under way
        self._patch = SharedPatch(lambda: [patched(owner, setter, self._hook)])

    @contextmanager
    def written_into(self, saved: Saved) -> Iterator[None]:
        """`saved` holds the settings that will be put back."""
        self._to_restore[id(saved)] = saved
        try:
            with self._patch:
                yield
        finally:
            del self._to_restore[id(saved)]

    def _hook(self, original: Callable[..., None]) -> Callable[..., None]:
        def hook(*args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if called_on_import():
                for saved in list(self._to_restore.values()):
                    saved.update(self._changes(*args, **kwargs))

        return hook
