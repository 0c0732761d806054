"""What Triton's driver says of the simulated GPU. Libraries ask it as they are imported."""

from typing import Any, NoReturn

import torch

from gradharness.backends.torch.triton._private import GPUTarget
from gradharness.core.errors import Unsupported

TARGET = GPUTarget("cuda", 90, 32)


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        return {
            "max_shared_mem": 232_448,
            "max_num_regs": 65_536,
            "multiprocessor_count": torch.cuda.get_device_properties(device).multi_processor_count,
            "warpSize": TARGET.warp_size,
        }


class SimulatedDriver:
    utils = _Utilities()

    def get_current_target(self) -> Any:
        if not torch.cuda.is_available():  # outside the simulation, where torch has no GPU either
            raise RuntimeError("0 active drivers ([]). There should only be one.")
        return TARGET

    def get_current_device(self) -> int:
        return int(torch.cuda.current_device())

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", self.get_current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return self._refuse_timing

    def _refuse_timing(self, *_: object, **__: object) -> NoReturn:
        raise Unsupported("the simulated device cannot time a kernel")

    get_empty_cache_for_benchmark = _refuse_timing
