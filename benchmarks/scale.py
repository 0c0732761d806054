"""Large suites: collecting 1,000 cases, and running 1,000 and 10,000 items, beside plain tests."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASE = """\
name: scaled_{i}
title: Scaling by {i}
backends: [{backends}]
dims: {{n: 4}}
inputs:
  x: {{shape: [n]}}
code: |
  def f(x):
      return {i} * xp.sin(x)
"""
PLAIN_TEST = """
def test_scaled_{i}():
    assert {i} * 2 == {i} + {i}
"""
PER_FILE = 10


def write(folder: Path, count: int, template: str, suffix: str, backends: str = "") -> None:
    (folder / "cases").mkdir(parents=True)
    (folder / "pytest.ini").write_text("[pytest]\ngrad_cases = cases\n")
    for first in range(1, count + 1, PER_FILE):
        parts = [template.format(i=i, backends=backends) for i in range(first, first + PER_FILE)]
        separator = "---\n" if suffix == "yaml" else "\n"
        (folder / "cases" / f"test_{first}.{suffix}").write_text(separator.join(parts))


def measure(folder: Path, *arguments: str) -> str:
    command = [sys.executable, "-m", "pytest", "-qq", "-p", "gradharness.plugin", *arguments]
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed in {folder}")
    return f"{time.perf_counter() - started:7.2f} s {usage.ru_maxrss / 1024:6.0f} MB"


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        write(root / "ours", 1000, CASE, "yaml", "numpy, cupy, torch, jax")
        write(root / "peer", 8000, PLAIN_TEST, "py")
        for cache in ("cold", "cached"):
            print(f"collect 1,000 cases (8,000 items), {cache:6}", measure(root / "ours", "--co"))
            print(f"collect 8,000 plain tests, {cache:14}", measure(root / "peer", "--co"))
        for count in (1000, 10000):
            write(root / str(count), count, CASE, "yaml", "numpy")
            print(f"run {f'{count:,} items':37}", measure(root / str(count), "--grad-fuzz=0"))


if __name__ == "__main__":
    main()
