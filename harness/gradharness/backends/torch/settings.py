"""torch's process-wide settings and random state: fixed for an evaluation, and then restored."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from gradharness.backends.torch import _private
from gradharness.hooking.cpython import Interception
from gradharness.hooking.import_time_settings import ImportedSettings
from gradharness.hooking.patching import SharedPatch


class _Setting(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class _AnomalyMode:
    """The user's anomaly mode, as (enabled, check_nan), kept apart from the guards' use of it.

    A guard in any thread turns the mode on without its NaN checks. An evaluation that saved and
    restored the raw state would leave it on if that guard ended meanwhile.
    """

    _TRACING = (True, False)

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: tuple[bool, bool] | None = None  # what `_TRACING` stands for, in a guard

    def get(self) -> tuple[bool, bool]:
        with self._lock:
            state = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            return self._users if self._users and state == self._TRACING else state

    def set(self, state: tuple[bool, bool]) -> None:
        with self._lock:
            if self._users and not all(state):
                self._users, state = state, self._TRACING
            torch.set_anomaly_enabled(*state)

    def keep_tracing(self, on: bool) -> None:
        with self._lock:
            state, self._users = self.get(), self._TRACING if on else None
            self.set(state)


def _switch(name: str, setter: str = "", prefix: str = "") -> _Setting:
    get, put = _private.switch(name, setter, prefix)
    return _Setting(get, lambda value: put(*value) if isinstance(value, tuple) else put(value))


def _legacy(name: str, default: object) -> _Setting:
    """Return an older TF32 switch. It reads as None if a newer one contradicts it."""
    switch = _switch(name)
    return _Setting(
        _or_else(None, switch.get), lambda value: switch.set(default if value is None else value)
    )


def _or_else(default: object, get: Callable[[], Any]) -> Callable[[], Any]:
    def run() -> Any:
        try:
            return get()
        except RuntimeError:
            return default

    return run


def _precision(*key: str) -> _Setting:
    accessors = _private.get_precision, _private.set_precision
    return _Setting(*(functools.partial(accessor, *key) for accessor in accessors))


# `fp32_precision` is a tree, listed here parents first. A node that stores "none" inherits.
_ON_HOST = [_precision("mkldnn", name) for name in ("all", "matmul", "conv", "rnn")]
_ON_GPU = [_precision("cuda", name) for name in ("all", "matmul", "conv", "rnn")]
_MATMUL, _CUDNN = _legacy("float32_matmul_precision", "highest"), _legacy("cudnn_allow_tf32", True)
# In recent releases cuDNN's two nodes start in a state that cannot be set again: TF32 unless a
# parent says otherwise. So they are written only if they must be.
_CUDNN_NODES = _ON_GPU[2:]
_ALL_INHERITING = dict.fromkeys([_precision("generic", "all"), *_ON_HOST, *_ON_GPU[:2]], "none")


def _stored_precisions() -> dict[_Setting, Any]:
    """Return what each node stores. A getter resolves inheritance, so clear the parents first."""
    cleared = {}
    for node in _ALL_INHERITING:
        if (value := node.get()) != "none":
            cleared[node] = value
            node.set("none")
    stored = {setting: setting.get() for setting in (_MATMUL, _CUDNN, *_CUDNN_NODES)}
    for node, value in cleared.items():
        node.set(value)
    return stored | _ALL_INHERITING | cleared


def _store_precisions(saved: dict[_Setting, Any]) -> None:
    # The older cuDNN switch writes both its nodes. Restoring those first may make that needless.
    for setting in (*_CUDNN_NODES, *saved):
        if _stored_precisions()[setting] != saved[setting]:
            setting.set(saved[setting])


def _default_device() -> Any:
    context = getattr(_private.default_device_state, "device_context", None)  # Unset at first.
    return context and context.device


def _accessors(module: Any, name: str) -> _Setting:
    return _Setting(getattr(module, f"get_{name}"), getattr(module, f"set_{name}"))


_SWITCHES = [
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "miopen_immediate"),
    *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "qengine", "warnAlways"),
    *("blas_preferred_backend", "linalg_preferred_backend", "cublas_allow_fp16_accumulation"),
    *(f"{on}_reduced_precision_reduction" for on in ("cublas_allow_fp16", "cublas_allow_bf16")),
    *("cpu_allow_fp16_reduced_precision_reduction", "math_sdp_allow_fp16_bf16_reduction"),
    *("sdp_priority_order", "deterministic_fill_uninitialized_memory"),
    *(["cudnn_depthwise_kernel"] if torch.__version__ >= "2.13" else []),
    *(["cublaslt_prefer_grouped_gemm"] if torch.__version__ >= "2.16" else []),
]
_CUDA_SWITCHES = ["cudnn_benchmark_limit", "sync_debug_mode"] if torch.version.cuda else []
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
_SPARSE_CHECKS = torch.sparse.check_sparse_tensor_invariants
_DTYPE = _accessors(torch, "default_dtype")
anomaly_mode = _AnomalyMode()
_SETTINGS = [
    _DTYPE,
    _Setting(_default_device, torch.set_default_device),
    _Setting(anomaly_mode.get, anomaly_mode.set),
    _Setting(
        torch.get_deterministic_debug_mode,
        lambda mode: _private.set_deterministic(mode > 0, warn_only=mode == 1),
    ),
    # torch has no getter for this, but the mode is the processor's, and holds for Python too.
    _Setting(lambda: not sys.float_info.min / 2, torch.set_flush_denormal),
    _Setting(_private.compiler_stance, _private.set_compiler_stance),
    _Setting(
        _SPARSE_CHECKS.is_enabled,
        lambda on: _SPARSE_CHECKS.enable() if on else _SPARSE_CHECKS.disable(),
    ),
    # The first torch.compile in a process turns this off, and with it the reads that it makes.
    _Setting(
        _private.distributions_validate, torch.distributions.Distribution.set_default_validate_args
    ),
    _accessors(torch, "num_threads"),
    _accessors(torch.backends.mha, "fastpath_enabled"),
    _accessors(torch.__future__, "swap_module_params_on_conversion"),
    _accessors(torch.__future__, "overwrite_module_params_on_conversion"),
    *map(_switch, _SWITCHES),
    *(_switch(name, prefix="_cuda") for name in _CUDA_SWITCHES),
    *(_switch(f"{name}_sdp_enabled", f"sdp_use_{name}") for name in _ATTENTION_KERNELS),
    _Setting(_stored_precisions, _store_precisions),
    *_CUDNN_NODES,  # If f has overwritten their initial state, at least their values come back.
]
_IMPORTED = ImportedSettings(torch, "set_default_dtype", lambda dtype: {_DTYPE: dtype})

# torch refuses to read the older cuDNN switch when only a parent node has turned TF32 off.
_CUDNN_READS_FALSE = SharedPatch(
    lambda: [
        Interception(_private.switch("cudnn_allow_tf32")[0], functools.partial(_or_else, False))
    ]
)


@contextmanager
def controlled(seed: int, *, on_gpu: bool) -> Iterator[None]:
    """Seed torch, turn gradients on, and turn TF32 and anomaly mode off inside the block."""
    if on_gpu:
        torch.cuda.init()  # which makes its generators
    saved, rewind = {setting: setting.get() for setting in _SETTINGS}, saved_random_state()
    try:
        for generator in _generators():  # `torch.manual_seed` would import the compiler.
            generator.manual_seed(seed % 2**64)
        anomaly_mode.set((False, True))  # It would raise for a NaN that the checks should judge.
        _use_full_precision(on_gpu)
        with (
            _IMPORTED.written_into(saved),
            _CUDNN_READS_FALSE if _CUDNN.get() is None else nullcontext(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    finally:
        rewind()
        for setting, value in saved.items():
            if setting.get() != value:
                setting.set(value)


def _use_full_precision(on_gpu: bool) -> None:
    # The older switches must agree with the newer ones, or code that reads them would raise.
    if _MATMUL.get() != "highest":
        _MATMUL.set("highest")
    if on_gpu:
        _ON_GPU[0].set("ieee")
        if _CUDNN.get():  # Its nodes store "tf32" themselves, which can be restored.
            _CUDNN.set(False)
    for node in _ON_HOST + _ON_GPU if on_gpu else _ON_HOST:
        if node.get() not in ("none", "ieee"):
            node.set("ieee")


def saved_random_state() -> Callable[[], object]:
    """Return a function that restores the default generators to their present state."""
    states = [(generator, generator.get_state()) for generator in _generators()]
    return lambda: [generator.set_state(state) for generator, state in states]


def _generators() -> list[Any]:
    return [torch.default_generator, *torch.cuda.default_generators]  # `lazy` uses the CPU's.
