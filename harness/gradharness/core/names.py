"""The names used in case files, options and results. This must not import NumPy."""

from typing import Literal, TypeAlias, get_args

BackendName: TypeAlias = Literal["numpy", "cupy", "torch", "jax"]
Device: TypeAlias = Literal["sim", "cuda", "cpu"]
DeviceChoice: TypeAlias = Literal["auto", Device]
Place: TypeAlias = Literal["device", "host"]
Phase: TypeAlias = Literal["forward", "backward"]
Layout: TypeAlias = Literal["contiguous", "transposed", "strided", "broadcast", "channels_last"]
Domain: TypeAlias = Literal["symmetric", "spd", "lower", "upper"]
DType: TypeAlias = Literal[
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int32", "int64", "bool"
]

GuardName: TypeAlias = Literal["scalar_index", "host_read", "transfer"]
AllowName: TypeAlias = Literal[GuardName, "stop_gradient"]
OptInName: TypeAlias = Literal[
    "forward_mode",
    "second_order",
    "compiled",
    "batched",
    "autocast",
    "second_device",
    "sync",
    "overflow",
]
CheckName: TypeAlias = Literal[
    "error",
    "device",
    "shape",
    "dtype",
    "structure",
    GuardName,
    "scaling",
    "value",
    "finite",
    "gradient",
    "linearity",
    "mutation",
    "memory",
    "layout",
    "repeatable",
    "training",
    "sharding",
    OptInName,
]

BACKENDS: tuple[BackendName, ...] = get_args(BackendName)
DEVICE_CHOICES: tuple[DeviceChoice, ...] = get_args(DeviceChoice)
GUARDS: tuple[GuardName, ...] = get_args(GuardName)
OPT_IN: tuple[OptInName, ...] = get_args(OptInName)
CHECK_NAMES: tuple[CheckName, ...] = get_args(CheckName)

ACCEPTED_FILE = "gradharness-accepted.yaml"  # beside pytest's configuration


def lies_in(path: str, container: str) -> bool:
    return path == container or path.startswith((f"{container}.", f"{container}["))
