import linecache

import pytest
import torch

from gradharness import CheckFailed, guard
from tests.backends.torch.networks import NETWORKS, training

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("network", NETWORKS)]


def planted_item(hidden):
    return hidden / hidden.abs().max().item()


def planted_arange(hidden):
    return hidden + torch.arange(hidden.shape[1]).to(hidden.device)


class PlantedLoop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden * 2

    @staticmethod
    def backward(ctx, g):
        flat = g.flatten()
        return torch.stack([2 * flat[i] for i in range(len(flat))]).view_as(g)


def test_a_clean_step_has_no_event_and_learns(network, dev, device):
    _, step = training(network, dev)
    with guard("torch", device=device) as seen:
        losses = [step() for _ in range(16)]
    assert [event for event in seen.events if not event.note] == []
    assert losses[-1].item() < 0.7 * losses[0].item()


@pytest.mark.parametrize(
    ("plant", "check", "phase", "text", "count"),
    [
        (planted_item, "host_read", "forward", ".max().item()", 1),
        (planted_arange, "transfer", "forward", "torch.arange(", 1),
        (PlantedLoop.apply, "scalar_index", "backward", "2 * flat[i]", 64),
    ],
    ids=["item", "arange", "loop"],
)
def test_a_planted_bug_is_the_one_finding(network, dev, device, plant, check, phase, text, count):
    _, step = training(network, dev, plant)
    with pytest.raises(CheckFailed) as failure, guard("torch", device=device):
        step()
    (found,) = failure.value.result.findings
    assert (found.check, found.phase, found.count, found.file) == (check, phase, count, __file__)
    assert text in linecache.getline(found.file, found.line)


def test_an_arange_left_on_the_host_is_refused(network, dev, backend):
    _, step = training(network, dev, lambda hidden: hidden + torch.arange(hidden.shape[1]))
    with pytest.raises(RuntimeError) as refusal:
        step()
    assert backend.classify(refusal.value) == "device"
