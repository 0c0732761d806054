import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from gradharness.api.check import pose
from gradharness.api.ranks import read_ranks
from gradharness.checks.sharding import log_of
from gradharness.run.distributed import distributed
from gradharness.run.problem import Policy
from gradharness.run.trial import Trial
from tests.checks.sharding.torch_layers import LAYERS, column, cross_entropy, example, sequence

FAULTY = [(column, {"dx": 0}), (sequence, {"dx": 2, "dscale": 0}), (cross_entropy, {"total": 0})]


def test_each_ranks_gradients_are_those_of_a_real_process(tmp_path):
    jobs, logs = [], []
    for layer, calls in [*((layer, {}) for layer in LAYERS), *FAULTY]:
        f, args, placements = example(layer, **calls)
        call, problem = pose(f, args, {}, Policy(), "sim")
        trial = Trial(distributed(problem, read_ranks(2, placements, "auto", call.backend)))
        cotangent = torch.tensor(trial.observation.cotangents["output"].value)
        jobs.append((layer.__name__, calls, call.arrays.paths, cotangent))
        logs.append(log_of(trial))
    torch.save(jobs, tmp_path / "jobs.pt")

    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, Path(__file__).with_name("on_gloo.py"), tmp_path]
    with ExitStack() as stack:
        ranks = [subprocess.Popen([*command, rank], env=os.environ | loopback) for rank in "01"]
        for process in ranks:
            stack.callback(process.kill)
        assert [process.wait(120) for process in ranks] == [0, 0]

    for rank in (0, 1):
        for log, (output, gradients) in zip(logs, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            assert gradients.keys() == log.gradients.keys()
            ours = [
                parts.values[rank] for parts in (log.outputs["output"], *log.gradients.values())
            ]
            for found, real in zip(ours, [output, *gradients.values()], strict=True):
                np.testing.assert_allclose(found, real, rtol=1e-6, atol=1e-7, strict=True)
