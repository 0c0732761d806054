"""The case library in parallel, beside the same run in one process. Arguments go to both."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def timed(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Neither run may profit from what the other compiled.
        caches = {"GRADHARNESS_CACHE": f"{folder}/jax", "CUPY_CACHE_DIR": f"{folder}/cupy"}
        command = [sys.executable, "-m", "gradharness", "run", "-qq", f"--grad-report={folder}"]
        started = time.perf_counter()
        subprocess.run([*command, *arguments], cwd=ROOT, env=os.environ | caches, check=True)
        return time.perf_counter() - started


def main() -> None:
    parallel, serial = timed(*sys.argv[1:]), timed("-n0", *sys.argv[1:])
    print(f"parallel {parallel:.0f} s, serial {serial:.0f} s: {serial / parallel:.1f} times faster")


if __name__ == "__main__":
    main()
