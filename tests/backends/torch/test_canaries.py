"""A hook that a release of torch has disarmed must stop the run."""

import contextlib
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch.autograd.function import BackwardCFunction

from gradharness import guard
from gradharness.backends import get_backend
from gradharness.backends.torch import _private, sim
from gradharness.backends.torch.hooks import kernels, transfers
from gradharness.core.errors import GuardDisarmed
from gradharness.hooking import patching
from gradharness.hooking.cpython import Interception
from gradharness.hooking.recorder import Recorder, listening
from gradharness.run.arming import armed, trip_canaries

# Patches whose having no effect no canary notices. A missing target still raises.
UNNOTICED = {
    "torch.set_default_dtype": "it detects nothing: it lets a library's choice of dtype last",
    "torch.autograd.profiler._prepare_profiler": "starting a profiler would take CUPTI for good",
}
# Nor is there a canary for:
# - each operator in `transfers.RULES`: running them all would load cuSOLVER and much else. They
#   share one mechanism, which is tripped, and each must exist. The conformance suite runs them.
# - the excuse for anomaly mode's NaN check: the mode is process-wide. Its loss is a false alarm.
# - the nodes of C++ Functions: making one takes a compiler. See test_extensions.py.


@pytest.fixture(params=["accelerator", "cpu"])
def backend(request, device):
    backend = get_backend("torch", "cpu" if request.param == "cpu" else device)
    arm(backend)
    return backend


def arm(backend):
    with armed(backend), backend.evaluating(0, wide=False):
        trip_canaries(backend)


def label(owner, name):
    return f"{getattr(owner, '__name__', owner)}.{name}"


def replacing_patched(replacement):
    """Send each call of `patched`, under whatever name, to `replacement(patched, *arguments)`."""
    return Interception(patching.patched, lambda real: lambda *args: replacement(real, *args))


def patches_of(backend):
    found = {}

    def note(patched, owner, name, wrap):
        found[id(owner), name] = owner, name
        return patched(owner, name, wrap)

    with replacing_patched(note):
        arm(backend)
    assert len(found) > (4 if backend.device == "cpu" else 50)
    return list(found.values())


def is_green(backend):
    try:
        arm(backend)
    except GuardDisarmed:
        return False
    return True


def green_with(backend, target, instead):
    def replace(patched, owner, name, wrap):
        chosen = owner is target[0] and name == target[1]
        return instead(patched, owner, name, wrap) if chosen else patched(owner, name, wrap)

    with replacing_patched(replace):
        return is_green(backend)


@pytest.mark.gpu
def test_each_patch_that_has_no_effect_is_noticed(backend):
    patches = patches_of(backend)
    green = {
        label(*p) for p in patches if green_with(backend, p, lambda *_: contextlib.nullcontext())
    }
    # On a GPU the simulated device's hooks are installed too, but the device may not exist.
    unused = {"Kernel.hooks"} if backend.accelerator.type == "cuda" else set()
    if sim.is_cuda():  # It keeps every backward pass on its thread already.
        unused.add("torch.autograd._engine_run_backward")
    assert green - unused == UNNOTICED.keys() & {label(*patch) for patch in patches}
    assert is_green(backend)


@pytest.mark.gpu
def test_each_patch_whose_target_is_missing_is_noticed(backend):
    def renamed(patched, owner, name, wrap):
        return patched(owner, f"{name}_renamed", wrap)

    assert [label(*p) for p in patches_of(backend) if green_with(backend, p, renamed)] == []


def test_no_site_skips_a_target_that_is_really_gone(backend, monkeypatch):
    green = []
    for owner, name in patches_of(backend):
        if name in vars(owner):  # What `Tensor` inherits from C++ cannot be deleted.
            with monkeypatch.context() as patch, contextlib.suppress(AttributeError):
                patch.delitem(vars(owner), name) if name == "_op" else patch.delattr(owner, name)
                inherited = name == "synchronize" and hasattr(owner, name)  # and hooked there
                # The simulated device defines this one itself, and that is then hooked.
                supplied = name == "_cuda_synchronize" and sim.is_cuda()
                if not inherited and not supplied and is_green(backend):
                    green.append(label(owner, name))
    assert green == []


@pytest.mark.parametrize("fault", ["no effect", "missing"])
def test_each_intercepted_function_is_noticed(fault, monkeypatch):
    backend, enter, entered = get_backend("torch", "sim"), Interception.__enter__, []
    with monkeypatch.context() as patch:
        patch.setattr(Interception, "__enter__", lambda self: (entered.append(self), enter(self)))
        arm(backend)
    assert len(entered) >= 9
    for target in entered:
        with monkeypatch.context() as patch:
            if fault == "missing":
                name = target.function.__name__
                patch.delattr(torch if name in vars(torch) else backend.xp, name)
            else:
                patch.setattr(Interception, "__enter__", lambda i, t=target: i is t or enter(i))
            assert not is_green(backend), target.function


@pytest.mark.gpu
def test_kernels_that_are_not_overridden_are_noticed(real_gpu, monkeypatch):
    monkeypatch.setattr(kernels, "overriding", lambda key: contextlib.nullcontext())
    assert not is_green(get_backend("torch", "cuda"))


@pytest.mark.parametrize("name", transfers.RULES)
def test_a_renamed_operator_is_noticed(name, monkeypatch):
    monkeypatch.setitem(transfers.RULES, f"{name}_renamed", transfers.RULES[name])
    kernels._kernel_hooks.cache_clear()
    with pytest.raises(GuardDisarmed, match="_renamed, which gradharness relies on"):
        arm(get_backend("torch", "sim"))


@pytest.mark.parametrize("lookup", ["registered_backward", "unwrap_function"])
def test_a_wrapper_that_hides_the_users_rule_is_noticed(lookup, backend, monkeypatch):
    blind = {"registered_backward": lambda function: None, "unwrap_function": lambda f: f}
    monkeypatch.setattr(_private, lookup, blind[lookup])
    assert not is_green(backend)


def test_the_engine_calling_rules_by_another_name_is_noticed(backend, monkeypatch):
    monkeypatch.setattr("gradharness.backends.torch.hooks.rules.BackwardCFunction", Unused)
    with pytest.raises(GuardDisarmed, match="hand-written rules"):
        arm(backend)


class Unused:
    apply = apply_boxed = BackwardCFunction.apply


def test_a_missing_private_name_stops_the_first_check(project):
    finished = project.python(
        "-c",
        "import torch, gradharness\n"
        "del torch._C._current_autograd_node\n"
        "gradharness.check(torch.sin, torch.ones(2), device='cpu')",
    )
    assert re.search(r"GuardDisarmed: torch._C._current_autograd_node, which", finished.output)


@contextlib.contextmanager
def deterministic():
    torch._C._set_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def under(context):
    def run(trip):
        with context():
            trip()

    return run


def in_backward(trip):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: trip())
    x.sin().backward()


def in_transform(transform):
    return lambda trip: transform(lambda x: (trip(), x.sum())[1])(torch.ones(2))


MODES = {
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
    "autocast": under(lambda: torch.autocast("cpu")),
    "anomaly mode": under(lambda: torch.autograd.set_detect_anomaly(True)),
    "deterministic": under(deterministic),
    "default device": under(lambda: torch.device("meta")),
    "warnings as errors": under(lambda: warnings.catch_warnings(action="error")),
    "backward": in_backward,
    "grad": in_transform(torch.func.grad),
    "jacfwd": in_transform(torch.func.jacfwd),
    "vmap": in_transform(torch.vmap),
}


def first_guard_under(mode, device):
    """Return what a process's first guard saw, and whether the canaries left anything behind."""
    state, events = torch.get_rng_state(), []

    def trip():
        with guard("torch", device=device) as seen:
            torch.empty(1, device=get_backend("torch", device).accelerator).zero_()
        events.append(seen.events + seen.result.remarks)

    MODES[mode](trip)
    registered = torch._C._dispatch_has_kernel("gradharness_canaries::first")
    return events, registered or not torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_canaries_work_in_any_mode_and_reach_no_other_recorder(backend):
    with listening(recorder := Recorder()):
        for run in MODES.values():
            with armed(backend):
                run(lambda: trip_canaries(backend))
    assert recorder.events == recorder.rule_reports == []


def test_the_first_guard_works_in_any_mode_and_leaves_no_trace(project):
    script = f"""
import multiprocessing, sys, torch._dynamo
sys.path.insert(0, {str(Path(__file__).parents[3])!r})
from tests.backends.torch.test_canaries import MODES, first_guard_under
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    for mode in MODES:
        for device in ("cpu", "sim"):
            assert pool.apply(first_guard_under, (mode, device)) == ([[]], False), (mode, device)
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output


def test_a_library_may_have_wrapped_an_operation(project):
    """PyG replaces `torch.select` on import, with a function that looks at its arguments."""
    script = """
import torch
from gradharness import check

select = torch.select

def checked_select(x, dim, index):
    assert -x.dim() <= dim < x.dim() == len(x.shape)
    return select(x, dim, index)

torch.select = checked_select
check(torch.sin, torch.ones(2), device="sim")
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output
