"""Calling git and uv."""

import subprocess
from collections.abc import Mapping
from pathlib import Path


class ToolFailed(ValueError):
    """Its message is what the program said."""


def call(
    *command: str | Path,
    folder: Path | None = None,
    given: str = "",
    env: Mapping[str, str] | None = None,
) -> str:
    done = subprocess.run(
        command,
        cwd=folder,
        input=given,
        env=env,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
    )
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise ToolFailed(said or f"exit code {done.returncode}")
    return done.stdout
