"""Working around a race between cuFFT and XLA that sometimes ends in an illegal address.

A new cuFFT plan sends a pointer to the GPU with `cuMemcpyHtoD`, which returns before the bytes
arrive. That copy is on the default stream, for which XLA's streams do not wait, so the plan's
kernel can overtake it and read a null pointer. torch and CuPy launch on the default stream itself.
"""

import ctypes

_SUCCESS = 0
_SYNC_MEMOPS = 0x80  # CU_CTX_SYNC_MEMOPS


def await_blocking_copies(ordinal: int) -> None:
    """Make every later blocking copy to this GPU return only once it has arrived.

    Nothing changes if the driver cannot do this.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    device, context, flags = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_uint()
    if (
        not hasattr(driver, "cuCtxSetFlags")  # before CUDA 12.1
        or driver.cuDeviceGet(ctypes.byref(device), ordinal) != _SUCCESS
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) != _SUCCESS
    ):
        return
    if driver.cuCtxPushCurrent_v2(context) == _SUCCESS:
        if driver.cuCtxGetFlags(ctypes.byref(flags)) == _SUCCESS:
            driver.cuCtxSetFlags(flags.value | _SYNC_MEMOPS)
        driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    driver.cuDevicePrimaryCtxRelease_v2(device)
