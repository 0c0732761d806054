import pytest
import torch

from gradharness.backends.torch.checkpointing import checkpointed


def what_f_sees(**how):
    seen = []

    def f(arrays):
        seen.append(("starts", torch.is_grad_enabled(), torch.rand(()).item()))
        try:
            y = arrays[0].sin().exp()
        except Exception:
            seen.append("is interrupted")
            raise
        seen.append("ends")
        return [y + 1]

    torch.manual_seed(0)
    x = torch.ones(2, requires_grad=True)
    checkpointed(f, **how)([x])[0].sum().backward()
    return seen, x.grad.tolist(), torch.rand(()).item()


@pytest.mark.parametrize("reentrant", [False, True])
def test_f_cannot_tell_the_imitation_from_torchs_own(reentrant):
    ours, torchs = (what_f_sees(reentrant=reentrant, imitated=on) for on in (True, False))
    assert ours == torchs
    assert ("is interrupted" in ours[0]) != reentrant


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_buffer_may_be_updated_under_torchs_own(reentrant):
    x, count = torch.ones(2, requires_grad=True), torch.zeros(())
    f = checkpointed(lambda a: [a[0].exp() + 0 * a[1].add_(1)], reentrant=reentrant, imitated=False)
    f([x, count])[0].sum().backward()
    assert torch.equal(x.grad, x.exp())
