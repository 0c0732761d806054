"""What a run ran on, found out without importing a framework."""

import platform
import re
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

from gradharness.core.results import Environment

_RELEVANT = re.compile(
    r"gradharness|numpy|scipy|cupy.*|torch.*|triton|jax.*|array.api.*|hypothesis|cupti.*"
    r"|nvidia.(cublas|cudnn|cufft|cusolver|cuda.runtime).*"
)


def describe_environment(seed: int) -> Environment:
    return Environment(
        python=platform.python_version(),
        packages=installed_packages(),
        gpu=", ".join(dict.fromkeys(query_gpus("name"))) or None,
        seed=seed,
        platform=f"{platform.system()} {platform.machine()}",
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def installed_packages() -> dict[str, str]:
    """Read from folder names: opening every package's metadata would show in the start-up time."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        for folder in Path(entry).glob("*.dist-info"):
            name, _, version = folder.name.removesuffix(".dist-info").partition("-")
            if _RELEVANT.fullmatch(name.lower()):
                versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def query_gpus(field: str) -> list[str]:
    """One of nvidia-smi's fields for each GPU; nothing if there is no working driver."""
    if (program := shutil.which("nvidia-smi")) is None:
        return []
    command = [program, f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in answer.stdout.splitlines()]
