import os
import sys

import pytest

from gradharness.report.environment import describe_environment
from gradharness.suite import worker_resources
from gradharness.suite.worker_resources import affordable_workers, take_share

THREE = [
    "0, GPU-aa11, Disabled, 80000, H100",
    "1, GPU-bb22, [N/A], 6000, H100",
    "2, GPU-cc33, Disabled, 200, H100",
]
MIG = ["0, GPU-aa11, Enabled, [Insufficient Permissions], A100"]
MIXED = ["0, GPU-aa11, [N/A], 1000, T400", "1, GPU-bb22, Disabled, 80000, H100"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives a machine of 32 cores, whose nvidia-smi prints these rows."""

    def set_up(rows, visible):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!{sys.executable} -S\nprint(*{rows!r}, sep='\\n')")
        program.chmod(0o755)
        hidden = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
        monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path), **hidden})
        monkeypatch.setattr(worker_resources, "_cores", lambda: 32)

    return set_up


@pytest.mark.parametrize(
    ("rows", "visible", "workers"),
    [
        (THREE, None, 32),
        (THREE, "1", 4),
        (THREE, "GPU-bb", 4),
        (THREE, "1,-1,0", 4),
        (THREE, "2", 1),
        (THREE, "", 32),
        (MIG, None, 3),
        (MIG, "MIG-dd44", 3),
        ([], None, 32),
    ],
)
def test_workers_fit_the_memory_of_the_visible_gpus(machine, rows, visible, workers):
    machine(rows, visible)
    assert affordable_workers() == workers


@pytest.mark.parametrize(
    ("rows", "visible", "number", "given"),
    [
        (THREE, None, 1, "1,2,0"),
        (THREE, None, 2, "0,1,2"),  # GPU 2 is full.
        (THREE, None, 9, "0,1,2"),  # GPU 1 has its four workers.
        (THREE, "0,1,-1,2", 1, "1,0"),
        (THREE, "GPU-cc,GPU-bb", 0, "GPU-bb,GPU-cc"),
        (MIXED, None, 0, "GPU-bb22,GPU-aa11"),
        (MIG, "MIG-dd44", 1, "MIG-dd44"),
    ],
)
def test_a_worker_starts_on_a_visible_gpu_with_room(machine, rows, visible, number, given):
    machine(rows, visible)
    take_share(number, 16)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]) == (given, "2")


@pytest.mark.parametrize(("visible", "gpu"), [(None, "H100, T400"), ("GPU-bb", "H100"), ("", None)])
def test_the_report_names_only_visible_gpus(machine, visible, gpu):
    machine(MIXED, visible)
    assert describe_environment(seed=0).gpu == gpu


@pytest.mark.gpu
@pytest.mark.usefixtures("real_gpu")
def test_the_real_nvidia_smi_is_understood():
    assert describe_environment(seed=0).gpu
