"""`pytest -k 'chunk[torch]'`, beside a pytest run of one test that takes one torch gradient."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PEER = """
import torch

def test_gradient():
    x = torch.ones(3, requires_grad=True)
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
"""


def timed(arguments: list[str], folder: Path) -> tuple[float, float]:
    """Seconds on the clock, and of processor time."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, sum(after[:2]) - sum(before[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_peer.py").write_text(PEER)
        ours = ["-k", "chunk[torch]", f"--grad-report={folder}/reports"]
        # Interleaved, so that both meet the same load; the first pair fills the caches.
        pairs = [(timed(ours, ROOT), timed([], Path(folder))) for _ in range(repeats + 1)][1:]
    print(f"{'median of ' + str(repeats):12} {'ours':>8} {'peer':>8} {'ratio':>6}")
    for column, name in enumerate(("wall", "processor")):
        mine, peer = (statistics.median(pair[side][column] for pair in pairs) for side in (0, 1))
        print(f"{name:12} {mine:7.2f}s {peer:7.2f}s {mine / peer:6.2f}")


if __name__ == "__main__":
    main()
