"""The one random Op behind every FATSO draw: a direction of norm 1.

See docs/mathematics.md, "The normaliser and exact draws".
"""

from typing import Any, override

import numpy as np
from pytensor.tensor.random.op import RandomVariable

from fatso_pm.compiling import KERNEL_VERSION
from fatso_pm.distributions.pytensor_private import numba_njit, register_numba_sampler
from fatso_pm.geometry.draws import draw_direction, draw_directions


class DirectionRV(RandomVariable):
    """Takes the ratio, and a vector whose only purpose is its length."""

    name = "fatso_direction"
    signature = "(),(p)->(p)"
    dtype = "floatX"

    @classmethod
    @override
    def rng_fn(cls, rng: np.random.Generator, ratio: Any, template: Any, size: Any) -> np.ndarray:
        batch = np.shape(ratio) if size is None else size
        ratios = np.array(np.broadcast_to(ratio, batch), float)
        p = template.shape[-1]
        return draw_directions(rng, p, ratios.ravel()).reshape(*ratios.shape, p)


@register_numba_sampler(DirectionRV)
def _numba_direction(op: DirectionRV, node: Any) -> tuple[Any, int]:
    @numba_njit
    def direction(rng: Any, ratio: Any, template: Any) -> np.ndarray:
        return draw_direction(rng, len(template), ratio.item())

    return direction, KERNEL_VERSION


direction = DirectionRV()
