"""Fourier transforms. The adjoint of each is its inverse with the opposite normalisation."""

from typing import Any

from gradharness.backends.tape.libraries import Function
from gradharness.backends.tape.namespace import xp
from gradharness.backends.tape.primitives import composite, differentiable
from gradharness.backends.tape.rules.elementwise import conj
from gradharness.backends.tape.rules.shapes import resized

_OPPOSITE = {None: "forward", "backward": "forward", "ortho": "ortho", "forward": "backward"}


def _adjoint_rule(inverse: Function) -> Function:
    def rule(g: Any, y: Any, x: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
        size = x.shape[axis]
        return resized(inverse(g, n or size, axis, _OPPOSITE[norm]), size, axis)

    return rule


def _irfft(g: Any, y: Any, x: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    spectrum = xp.moveaxis(xp.fft.rfft(g, None, axis, _OPPOSITE[norm]), axis, -1)
    # Each frequency but zero and Nyquist also stands for its negative, so it counts twice.
    k = xp.arange(spectrum.shape[-1], device=g.device)
    spectrum = xp.where((k == 0) | (2 * k == g.shape[axis]), spectrum, 2 * spectrum)
    return resized(xp.moveaxis(spectrum, -1, axis), x.shape[axis], axis)


differentiable("fft.fft fft.rfft", _adjoint_rule(xp.fft.ifft))
differentiable("fft.ifft", _adjoint_rule(xp.fft.fft))
differentiable("fft.irfft", _irfft)
differentiable("fft.fftshift", lambda g, y, x, axes=None: xp.fft.ifftshift(g, axes))
differentiable("fft.ifftshift", lambda g, y, x, axes=None: xp.fft.fftshift(g, axes))
composite("fft.hfft")(
    lambda x, n=None, axis=-1, norm=None: xp.fft.irfft(conj(x), n, axis, _OPPOSITE[norm])
)
composite("fft.ihfft")(
    lambda x, n=None, axis=-1, norm=None: conj(xp.fft.rfft(x, n, axis, _OPPOSITE[norm]))
)


def _axis_by_axis(last: Function, others: Function, default_axes: Any) -> Function:
    def transform(x: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else s
        steps = [
            (last if i == len(axes) - 1 else others, x.shape[axis] if n == -1 else n, axis)
            for i, (n, axis) in enumerate(zip(sizes, axes, strict=True))
        ]
        # The real transform runs first in rfftn, and last in irfftn.
        for function, n, axis in steps if last is xp.fft.irfft else reversed(steps):
            x = function(x, n, axis, norm)
        return x

    return transform


for _name, _others in {"fft": "fft", "ifft": "ifft", "rfft": "fft", "irfft": "ifft"}.items():
    _pair = getattr(xp.fft, _name), getattr(xp.fft, _others)
    composite(f"fft.{_name}n")(_axis_by_axis(_pair[0], _pair[1], None))
    composite(f"fft.{_name}2")(_axis_by_axis(_pair[0], _pair[1], (-2, -1)))
