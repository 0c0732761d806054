"""Run git, uv and build commands."""

import subprocess
from collections.abc import Mapping
from pathlib import Path


class ToolFailed(ValueError):
    """A program exited with an error. The message is its output."""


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
        output = " ".join((done.stderr or done.stdout).split())
        raise ToolFailed(output or f"exit code {done.returncode}")
    return done.stdout
