"""torch's process-wide state: the same for every evaluation, and put back afterwards."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gradharness.hooking.import_time_settings import ImportedSettings

_C = torch._C
_DISTRIBUTION = torch.distributions.Distribution


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _flag(name: str) -> _Setting:
    return _Setting(getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))


def _legacy(name: str, default: object) -> _Setting:
    """torch refuses to read an older precision switch once a newer one contradicts it."""
    flag = _flag(name)

    def get() -> Any:
        try:
            return flag.get()
        except RuntimeError:
            return None

    return _Setting(get, lambda value: flag.set(default if value is None else value))


def _precision(library: str, operation: str) -> _Setting:
    return _Setting(
        functools.partial(_C._get_fp32_precision_getter, library, operation),
        functools.partial(_C._set_fp32_precision_setter, library, operation),
    )


def _default_device() -> Any:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _flushes_denormals() -> bool:
    """torch cannot be asked, but the mode is the processor's, and holds for Python too."""
    return not sys.float_info.min / 2


def _stance() -> Any:
    """None for the default, which is all there can be until the compiler is imported."""
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    return stance if stance and stance != type(stance)() else None


def _set_stance(stance: Any) -> None:
    frames = torch._dynamo.eval_frame
    frames._set_stance(stance or frames.DynamoStance())


_MATMUL = _legacy("float32_matmul_precision", "highest")
_CUDNN = _legacy("cudnn_allow_tf32", True)
# From the general to the particular, since each overwrites or is inherited by those after it.
_OPERATIONS = ("all", "matmul", "conv", "rnn")
_ON_HOST = [_precision("generic", "all"), *(_precision("mkldnn", name) for name in _OPERATIONS)]
_ON_GPU = [_precision("cuda", name) for name in _OPERATIONS]
_DTYPE = _Setting(torch.get_default_dtype, torch.set_default_dtype)
_SETTINGS = [
    _DTYPE,
    _Setting(_default_device, torch.set_default_device),
    _Setting(torch.get_num_threads, torch.set_num_threads),
    _Setting(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda saved: _C._set_deterministic_algorithms(saved[0], warn_only=saved[1]),
    ),
    _Setting(
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda saved: torch.set_anomaly_enabled(*saved),
    ),
    _Setting(_flushes_denormals, torch.set_flush_denormal),
    _Setting(_stance, _set_stance),
    _Setting(_C._check_sparse_tensor_invariants, _C._set_check_sparse_tensor_invariants),
    # The first torch.compile in a process turns this off, and with it the reads that it makes.
    _Setting(lambda: _DISTRIBUTION._validate_args, _DISTRIBUTION.set_default_validate_args),
    *map(_flag, ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")),
    *map(_flag, ("warnAlways", "deterministic_fill_uninitialized_memory")),
    *(
        _Setting(*(getattr(torch.__future__, f"{verb}_{name}") for verb in ("get", "set")))
        for name in ("swap_module_params_on_conversion", "overwrite_module_params_on_conversion")
    ),
    *(
        _Setting(getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{setter}"))
        for kernel, setter in [
            ("flash", "flash"),
            ("mem_efficient", "mem_efficient"),
            ("math", "math"),
            ("cudnn", "cudnn"),
        ]
    ),
    _MATMUL,
    _CUDNN,
    *_ON_HOST,
    *_ON_GPU,
]
_IMPORTED = ImportedSettings(torch, "set_default_dtype", lambda d: {_DTYPE: d})


@contextmanager
def controlled(seed: int, device: Any) -> Iterator[None]:
    """Seeded, with gradients on and float32 meaning float32, whatever the caller had chosen."""
    with _restored(), _seeded(seed, device), torch.inference_mode(False), torch.enable_grad():
        _use_full_precision(device)
        yield


@contextmanager
def _restored() -> Iterator[None]:
    saved = {setting: setting.get() for setting in _SETTINGS}
    try:
        with _IMPORTED.written_into(saved):
            yield
    finally:
        for setting, value in saved.items():
            if setting.get() != value:
                setting.set(value)


def _use_full_precision(device: Any) -> None:
    # The older switches too, or code that reads them would raise.
    if _MATMUL.get() != "highest":
        _MATMUL.set("highest")
    if device.type == "cuda":
        _CUDNN.set(False)
    for precision in _ON_HOST + _ON_GPU if device.type == "cuda" else _ON_HOST:
        if precision.get() not in ("none", "ieee"):
            precision.set("ieee")


@contextmanager
def _seeded(seed: int, device: Any) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.init()
    rewind = saved_random_state()
    try:
        for generator in _generators():  # Not `torch.manual_seed`, which imports the compiler.
            generator.manual_seed(seed % 2**64)
        yield
    finally:
        rewind()


def saved_random_state() -> Callable[[], None]:
    """A function that puts the generators back as they are now."""
    states = [(generator, generator.get_state()) for generator in _generators()]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)

    return rewind


def _generators() -> list[Any]:
    return [torch.default_generator, *torch.cuda.default_generators]  # `sim` draws on the CPU
