"""Keeping a setting that a library changes when it is imported during an evaluation.

The import runs only once, so restoring that setting would leave the library without it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from gradharness.core.source_lines import called_on_import
from gradharness.hooking.patching import SharedPatch, patched

Saved: TypeAlias = dict[Any, Any]


class ImportedSettings:
    """Hooks `owner.setter`. `changes` maps its arguments to the settings that they change."""

    def __init__(self, owner: object, setter: str, changes: Callable[..., Saved]) -> None:
        self._changes = changes
        self._to_restore: dict[int, Saved] = {}  # for each evaluation that is under way
        self._patch = SharedPatch(lambda: [patched(owner, setter, self._hook)])

    @contextmanager
    def written_into(self, saved: Saved) -> Iterator[None]:
        """Update `saved`, the settings to be restored, with what imports set inside the block."""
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
