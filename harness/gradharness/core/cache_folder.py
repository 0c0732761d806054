"""The folder in which compiled code is kept from one run to the next."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """Return a folder of the cache, or None if it is off or unusable, which only costs time."""
    root = os.environ.get("GRADHARNESS_CACHE")
    if root is None:
        root = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/gradharness"
    if not root:
        return None
    try:
        folder = Path(root).expanduser().absolute() / name
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    # What is in it gets executed, so nobody else may be able to write there.
    return folder if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None
