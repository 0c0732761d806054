"""Every rule against finite differences of the untraced function, to second order."""

from pathlib import Path

import array_api_extra
import numpy as np
import optree
import pytest

from gradharness import to_device, to_host
from gradharness.core.leaves import Leaf
from gradharness.hooking.recorder import Recorder
from gradharness.run.arming import watching

SHAPES = {"x": (2, 3), "y": (2, 3), "v": (3,), "w": (3,), "m": (3, 3), "n": (3, 3), "s": ()}
SHAPES |= {"t": (2, 3, 4), "b": (2, 3, 3), "one": (1, 1), "e": (0, 3), "p": (2, 3), "h": (2, 3)}
NARROW = {"float64": "float32", "complex128": "complex64"}


def _expressions():
    heading, previous = "", ""
    for line in Path(__file__).with_name("expressions.txt").read_text().splitlines():
        if line.startswith("[") and not previous:
            heading = line
        elif line and not line.startswith("#"):
            for dtype in NARROW if "complex" in heading else ["float64"]:
                yield pytest.param(line, dtype, "events" in heading, id=f"{line} in {dtype}")
        previous = line


def _draw(rng, shape, dtype):
    values = rng.normal(size=shape) + 1j * rng.normal(size=shape)
    return np.array(values if np.dtype(dtype).kind == "c" else values.real, dtype)


def _names_in(code):
    inner = (_names_in(const) for const in code.co_consts if hasattr(const, "co_names"))
    return set(code.co_names).union(*inner)


class Subject:
    def __init__(self, backend, source, dtype):
        self.backend, self._code = backend, compile(source, "<expression>", "eval")
        self.rng = np.random.default_rng(5)
        values = {name: _draw(self.rng, shape, dtype) for name, shape in SHAPES.items()}
        values["p"] = (self.rng.uniform(0.2, 0.8, (2, 3)) + values["p"] / 50).astype(dtype)
        values["h"][0, 1:] = values["h"][1, 1] = 0
        self.names = sorted(_names_in(self._code) & set(SHAPES))
        self.point = [values[name] for name in self.names]
        self._fixed = {"xp": backend.xp, "np": np, "at": array_api_extra.at}
        self._fixed |= {"to_host": to_host, "to_device": to_device}
        (self._fixed["i"],) = self.put([np.array([2, 0, 2])])

    def __call__(self, arrays):
        names = self._fixed | dict(zip(self.names, arrays, strict=True))
        return optree.tree_leaves(eval(self._code, names))

    def put(self, values, like=None):
        places = ["host" if a.device == "cpu" else "device" for a in like or []]
        return [
            self.backend.put(Leaf("", np.asarray(v), str(v.dtype), place))
            for v, place in zip(values, places or ["device"] * len(values), strict=True)
        ]

    def fetch(self, arrays):
        return [None if array is None else self.backend.fetch(array) for array in arrays]

    def noise(self, arrays):
        return [_draw(self.rng, array.shape, array.dtype) for array in arrays]


def _dot(first, second):
    pairs = zip(first, second, strict=True)
    return sum(np.vdot(a, b).real for a, b in pairs if a is not None)


def _assert_is_gradient(subject, f):
    """One direction for each argument, so that no error can hide behind another."""
    outputs, pullback = subject.backend.vjp(f, subject.put(subject.point))
    weights = subject.noise(outputs)
    gradients = subject.fetch(pullback(subject.put(weights, outputs)))
    for k, direction in enumerate(subject.noise(subject.point)):

        def loss(step, k=k, direction=direction):
            point = [v + step * direction if j == k else v for j, v in enumerate(subject.point)]
            return _dot(subject.fetch(f(subject.put(point))), weights)

        slope = (8 * (loss(1e-5) - loss(-1e-5)) - loss(2e-5) + loss(-2e-5)) / 12e-5
        assert _dot([gradients[k]], [direction]) == pytest.approx(slope, rel=2e-6, abs=2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "dtype", "eventful"), list(_expressions()))
def test_first_and_second_derivatives(tape, source, dtype, eventful):
    subject = Subject(tape, source, dtype)
    with watching(tape, Recorder()):
        expected = subject(subject.put(subject.point))
        traced, _ = tape.vjp(subject, subject.put(subject.point))
        assert list(map(tape.describe, traced)) == list(map(tape.describe, expected))
        for ours, theirs in zip(subject.fetch(traced), subject.fetch(expected), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, atol=1e-12)
        _assert_is_gradient(subject, subject)

        weights = subject.put(subject.noise(expected), expected)

        def gradient(arrays):
            outputs, pullback = tape.vjp(subject, arrays)
            # Cotangents that depend on the point, so that a linear rule is differentiated too.
            returned = pullback([w * y for w, y in zip(weights, outputs, strict=True)])
            return [g for g in returned if g is not None]

        _assert_is_gradient(subject, gradient)


@pytest.mark.parametrize(("source", "dtype", "eventful"), list(_expressions()))
def test_gradients_stay_in_their_space_and_touch_no_guard(source, dtype, eventful, on_device):
    subject = Subject(on_device, source, NARROW[dtype])
    primals = subject.put(subject.point)
    with watching(on_device, forward := Recorder()):
        outputs, pullback = on_device.vjp(subject, primals)
    weights = subject.put(subject.noise(outputs), outputs)
    with watching(on_device, backward := Recorder()):
        gradients = pullback(weights)
    assert eventful or [event for event in forward.events if not event.note] == []
    crosses = 'device="cpu"' in source or source.startswith("x * xp.sum(to_host")
    assert [event.check for event in backward.events] == ["transfer"] * crosses
    for primal, gradient in zip(primals, gradients, strict=True):
        assert gradient is None or on_device.describe(gradient) == on_device.describe(primal)
    untraced = subject(primals)
    assert [y.dtype for y in outputs] == [y.dtype for y in untraced]
