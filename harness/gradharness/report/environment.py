"""The packages and GPUs of this machine, found without importing a framework."""

import os
import platform
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from gradharness.core.results import Environment

_RELEVANT = re.compile(
    r"gradharness|numpy|scipy|cupy.*|torch.*|triton|jax.*|array.api.*|hypothesis|cupti.*"
    r"|nvidia.(cublas|cudnn|cufft|cusolver|cuda.runtime).*"
)


class Gpu(NamedTuple):
    id: str  # its name in CUDA_VISIBLE_DEVICES
    name: str
    free_mib: int | None  # None for a MIG instance, or for memory that is shared with the host


def describe_environment(seed: int) -> Environment:
    return Environment(
        python=platform.python_version(),
        packages=_installed_packages(),
        gpu=", ".join(sorted({gpu.name for gpu in visible_gpus()})) or None,
        seed=seed,
        platform=f"{platform.system()} {platform.machine()}",
        started=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _installed_packages() -> dict[str, str]:
    """Read versions from folder names, which is some 40 times as fast as importlib.metadata."""
    versions: dict[str, str] = {}
    for entry in sys.path:
        for folder in Path(entry).glob("*.dist-info"):
            name, _, version = folder.name.removesuffix(".dist-info").partition("-")
            if _RELEVANT.fullmatch(name.lower()):
                versions.setdefault(name.lower().replace("_", "-"), version)
    return dict(sorted(versions.items()))


def visible_gpus() -> list[Gpu]:
    """Return the GPUs that CUDA shows this process. nvidia-smi lists the hidden ones too."""
    rows = _query_gpus("index", "uuid", "mig.mode.current", "memory.free", "name")
    # CUDA numbers GPUs of different models fastest first, and nvidia-smi does not.
    alike = len({row[-1] for row in rows}) == 1
    everything = ",".join(index if alike else uuid for index, uuid, *_ in rows)
    visible: list[Gpu] = []
    for entry in map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", everything).split(",")):
        matches = [
            Gpu(entry, name, int(free) if free.isdecimal() and mig != "Enabled" else None)
            for index, uuid, mig, free, name in rows
            if entry == index
            or (entry.startswith("GPU-") and uuid.startswith(entry))
            or (entry.startswith("MIG-") and mig == "Enabled")
        ]
        if not matches:  # CUDA ignores an invalid entry, such as -1, and all that follow it.
            break
        visible.append(matches[0])
    return visible


def _query_gpus(*fields: str) -> list[list[str]]:
    """Return nvidia-smi's fields for each GPU, or nothing if there is no working driver."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.strip().split(", ", len(fields) - 1) for line in answer.stdout.splitlines())
    return [row for row in rows if len(row) == len(fields)]  # It prints warnings there too.
