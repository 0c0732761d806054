import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gradharness import CheckFailed, check, guard
from gradharness.backends.torch import settings

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:nothing ran on the device")]

PROPERTIES = {
    "cudnn": ["enabled", "benchmark", "deterministic", "allow_tf32"],
    "mkldnn": ["enabled", "deterministic"],
    "cuda.matmul": [
        "allow_tf32",
        "allow_fp16_accumulation",
        "allow_fp16_reduced_precision_reduction",
        "allow_bf16_reduced_precision_reduction",
    ],
}
PRECISIONS = [
    f"backends.{node}fp32_precision"
    for node in ("", "cudnn.", "cudnn.conv.", "cudnn.rnn.", "cuda.matmul.", "mkldnn.matmul.")
]
# Each way to change a setting, and an expression that reads it.
CHANGES = {
    **{
        f"backends.{owner}.{name} ^= True": f"backends.{owner}.{name}"
        for owner, names in PROPERTIES.items()
        for name in names
    },
    **{f"{node} = 'tf32'": node for node in PRECISIONS[:2]},
    "backends.cudnn.conv.fp32_precision = 'ieee'": "backends.cudnn.conv.fp32_precision",
    "backends.cuda.matmul.fp32_precision = 'tf32'": "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'": "backends.mkldnn.matmul.fp32_precision",
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": (
        "backends.cuda.fp16_bf16_reduction_math_sdp_allowed()"
    ),
    "backends.cuda.enable_flash_sdp(False)": "backends.cuda.flash_sdp_enabled()",
    "backends.mha.set_fastpath_enabled(False)": "backends.mha.get_fastpath_enabled()",
    "backends.nnpack.set_flags(False)": "torch._C._get_nnpack_enabled()",
    "torch.set_default_dtype(torch.float64)": "torch.get_default_dtype()",
    "torch.set_default_device('meta')": "torch.get_default_device()",
    "torch.set_grad_enabled(False)": "torch.is_grad_enabled()",
    "torch.autograd.set_detect_anomaly(True)": "torch.is_anomaly_enabled()",
    "torch._C._set_deterministic_algorithms(True)": "torch.get_deterministic_debug_mode()",
    "torch.set_float32_matmul_precision('medium')": "torch.get_float32_matmul_precision()",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_setting_is_put_back(backend, change):
    names = {"torch": torch, "backends": torch.backends}

    def read(source):
        return eval(source, names)

    def state():
        return {source: read(source) for source in (*CHANGES.values(), *PRECISIONS)}

    before = state()
    with backend.evaluating(0, wide=False):
        source = CHANGES[change]
        inside = read(source)
        exec(change, names)
        assert {read(source)} != {before[source], inside}
    assert state() == before


def test_every_switch_of_torch_is_restored_or_is_listed_here():
    """A new release's switches show up here, to be added to one list or the other."""
    not_restored = {
        *("cublas_allow_tf32", "cudnn_allow_tf32", "float32_matmul_precision"),  # as precisions
        "deterministic_algorithms",  # with its `warn_only`
        *("onednn_allow_tf32", "rocm_fa_preferred_backend"),  # for other makers' GPUs
        *("backcompat_broadcast_warn", "backcompat_keepdim_warn", "autograd_fallback_mode"),
        *("sm_carveout_experimental", "native_aot_enabled", "native_aot_unconditional_masked"),
        # These belong to one thread or to one object.
        *("dispatch_mode", "torch_function_state", "tracing_state", "value_trace", "thread_name"),
        *("graph_exec_group", "graph_executor_optimize", "dtensor_allow_implicit_replication"),
        *("tensor_metadata", "real_tensor"),
    }
    getters = {name[5:] for name in dir(torch._C) if name.startswith("_get_")}
    switches = {name for name in getters if hasattr(torch._C, f"_set_{name}")}
    left = switches - not_restored - set(settings._SWITCHES)
    assert {name for name in left if not name.startswith("fake_")} == set()


@pytest.mark.parametrize("inside", ["cpu", "cuda"])
def test_precisions_inherit_afterwards_as_they_would_have(project, inside):
    """Each history runs in two forks of one process, since torch's first state cannot be set."""
    histories = [
        "pass",
        "backends.fp32_precision = 'tf32'",
        "backends.cudnn.fp32_precision = 'tf32'",
        "backends.cudnn.allow_tf32 = True",
        "backends.cudnn.rnn.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high'); backends.mkldnn.fp32_precision = 'bf16'",
        "backends.cuda.matmul.allow_tf32 = True; backends.mkldnn.matmul.fp32_precision = 'bf16'",
    ]
    script = f"""
import multiprocessing, torch
from torch import backends
from gradharness.backends.torch import settings
torch.cuda.init = lambda: None

def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"

def state(history, evaluate):
    exec(history)
    if evaluate:
        with settings.controlled(0, on_gpu={inside == "cuda"}):
            full = {PRECISIONS[2:] if inside == "cuda" else PRECISIONS[-1:]}
            assert set(map(read, full)) <= {{"ieee", "none"}}, history
            assert "raises" not in map(read, older), history
    seen = []
    for later in ("pass", "backends.fp32_precision = 'ieee'", "backends.fp32_precision = 'none'"):
        exec(later)
        seen.append([read(expression) for expression in {PRECISIONS} + older])
    return seen

older = ["backends.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"]
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    for history in {histories}:
        assert pool.apply(state, (history, True)) == pool.apply(state, (history, False)), history
"""
    finished = project.python("-c", script)
    assert finished.code == 0, finished.output


def anomaly_mode():
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def test_anomaly_mode_changes_no_verdict(device):
    def masked_nan(x):
        return torch.where(x > 0, torch.where(x > 0, x, 0 * x.detach() - 1).sqrt(), 0)

    def verdict(f):
        result = check(f, torch.tensor([-1.0, 2.0]), device=device)
        return result.outcome, result.checks

    plain = [verdict(f) for f in (torch.sin, masked_nan)]
    with torch.autograd.set_detect_anomaly(True):
        assert [verdict(f) for f in (torch.sin, masked_nan)] == plain
        assert anomaly_mode() == (True, True)


def test_anomaly_mode_in_a_guard_is_no_read_and_still_finds_nans(dev, device):
    x = torch.ones(2, device=dev, requires_grad=True)
    with torch.autograd.set_detect_anomaly(True), guard("torch", device=device) as seen:
        x.sin().sum().backward()
        with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="returned nan"):  # noqa: PT030
            (-x).sqrt().sum().backward()
    assert seen.events == []
    with guard("torch", device=device) as seen, torch.autograd.set_detect_anomaly(True):
        x.sin().sum().backward()
    assert seen.events == []


def test_anomaly_mode_hides_no_read(dev, device):
    x = torch.ones(2, device=dev, requires_grad=True)
    with (
        pytest.raises(CheckFailed, match="ProdBackward"),
        torch.autograd.set_detect_anomaly(True),
        guard("torch", device=device),
    ):
        x.prod().backward()


@pytest.mark.parametrize("users", [(False, True), (False, False), (True, False), (True, True)])
def test_overlapping_guards_and_an_evaluation_restore_anomaly_mode(users, backend, device):
    """Three threads enter and leave in every order."""
    make = [lambda: guard("torch", device=device)] * 2 + [lambda: backend.evaluating(0, wide=False)]
    with (
        torch.autograd.set_detect_anomaly(*users),
        ThreadPoolExecutor(1) as a,
        ThreadPoolExecutor(1) as b,
        ThreadPoolExecutor(1) as c,
    ):
        for order in sorted(set(itertools.permutations([0, 0, 1, 1, 2, 2]))):
            entered = {}
            for i in order:
                if i in entered:
                    (a, b, c)[i].submit(entered.pop(i).__exit__, None, None, None).result()
                else:
                    (a, b, c)[i].submit(entered.setdefault(i, make[i]()).__enter__).result()
                assert torch.is_anomaly_enabled() or not entered.keys() & {0, 1}, order
            assert anomaly_mode() == users, order


def test_each_evaluation_draws_alike_and_leaves_the_stream_alone(backend, dev):
    def draw():
        return torch.rand(2).tolist() + torch.rand(2, device=dev).tolist()

    def evaluate(seed):
        with backend.evaluating(seed, wide=False):
            return draw()

    with backend.evaluating(7, wide=False):
        assert evaluate(1) == evaluate(1) != evaluate(2)
        assert draw() == evaluate(7)


def test_float32_is_float32_and_gradients_are_on_whatever_the_caller_chose(backend, dev):
    image = torch.randn(8, 64, 16, 16, device=dev)
    with backend.evaluating(0, wide=False):  # to undo the next line
        torch.set_float32_matmul_precision("medium")
        with torch.inference_mode(), backend.evaluating(0, wide=False):
            assert torch.is_grad_enabled()
            for f in (lambda a: torch.conv2d(a, a[..., :3, :3]), lambda a: a @ a):
                assert (f(image) - f(image.double())).abs().max() < 1e-3
        assert torch.get_float32_matmul_precision() == "medium"


def test_compiling_does_not_leave_distributions_unvalidated(project):
    finished = project.python(
        "-c",
        "import torch, gradharness\n"
        "f = lambda x: torch.compile(lambda y: y * y, backend='eager')(x)\n"
        "gradharness.check(f, torch.ones(2), device='cpu')\n"
        "assert torch.distributions.Distribution._validate_args",
    )
    assert finished.code == 0, finished.output


def test_settings_that_would_change_a_later_verdict_are_put_back(backend):
    def state():
        return (
            torch._dynamo.eval_frame._stance.stance,
            (torch.tensor(1e-38) / 8).item() == 0,
            torch.is_warn_always_enabled(),
            torch.sparse.check_sparse_tensor_invariants.is_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
            torch.__future__.get_swap_module_params_on_conversion(),
        )

    before = state()
    with backend.evaluating(0, wide=False):
        torch.compiler.set_stance("force_eager")
        torch.set_flush_denormal(True)
        torch.set_warn_always(not before[2])
        torch.sparse.check_sparse_tensor_invariants.enable()
        torch.utils.deterministic.fill_uninitialized_memory = False
        torch.__future__.set_swap_module_params_on_conversion(True)
        assert all(now != was for now, was in zip(state(), before, strict=True))
    assert state() == before
