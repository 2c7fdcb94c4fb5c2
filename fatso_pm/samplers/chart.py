"""From the chart's coordinates to the coefficients. See docs/mathematics.md, "The chart"."""

from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple
from fatso_pm.samplers.records import (
    Floats,
    Integers,
    LinearMap,
    add_transposed,
    floats,
    integers,
    times,
)


class ChartMap(NamedTuple):
    """The fields of `transforms.chart.Chart`. A chain is a long order, held as its gaps."""

    origin: Floats
    basis: LinearMap
    chain_starts: Integers
    chain_stops: Integers


@kernel()
def coefficients(chart: Any, y: np.ndarray) -> np.ndarray:
    """Return ``b = origin + basis @ y``, after a running sum in place over each chain."""
    starts, stops = integers(chart.chain_starts), integers(chart.chain_stops)
    for chain in range(len(starts)):
        for j in range(starts[chain] + 1, stops[chain]):
            y[j] += y[j - 1]
    b = times(chart.basis, y)
    add_multiple(b, 1.0, floats(chart.origin), len(b))
    return b


@kernel()
def coefficients_gradient(chart: Any, d_b: np.ndarray) -> np.ndarray:
    """Return the gradient in ``y``: ``basis.T @ d_b``, then a running sum backwards."""
    d_y = np.zeros(chart.basis.columns)
    add_transposed(d_y, 1.0, chart.basis, d_b)
    starts, stops = integers(chart.chain_starts), integers(chart.chain_stops)
    for chain in range(len(starts)):
        for j in range(stops[chain] - 1, starts[chain], -1):
            d_y[j - 1] += d_y[j]
    return d_y
