"""The cotangents that gradients are pulled back from."""

from collections.abc import Sequence

import numpy as np

from gradharness.dtypes import is_complex
from gradharness.leaves import Leaf
from gradharness.observe import CotangentMaker, Fetched


def signed(seed: int) -> CotangentMaker:
    """Both signs, below and above 1, never near 0, and the same numbers in every dtype."""

    def make(outputs: Sequence[Fetched]) -> list[Leaf]:
        rng = np.random.default_rng([seed, 1])
        leaves = []
        for output in outputs:
            size = (2, *output.info.shape)
            real, imag = rng.choice([-1, 1], size) * rng.integers(32, 192, size) / 64
            leaves.append(
                output.as_leaf(real + 1j * imag if is_complex(output.info.dtype) else real)
            )
        return leaves

    return make
