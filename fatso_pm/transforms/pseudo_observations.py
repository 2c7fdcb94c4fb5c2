"""Made-up data that change a Gaussian's mean and covariance as restricting it to a set would.

See docs/mathematics.md, "Whitening".
"""

from typing import NamedTuple

import numpy as np

from fatso_pm.transforms.hull import Block
from fatso_pm.transforms.moments import ensemble_moments, expectation_propagation

# Keeps the reciprocal of a variance finite, and changes no variance that means anything.
LEAST_VARIANCE = 1e-300
# A convex set never widens a Gaussian, but an estimate may say so. Each axis gains at least this
# share of the Gaussian's precision: enough to divide by, and too little to narrow it.
LEAST_ADDED_PRECISION = 1e-6
# A row with no more weight than this is a wall that is never felt. Its target would be 0 / 0.
NEGLIGIBLE_WEIGHT = 1e-100


class PseudoObservations(NamedTuple):
    """The likelihood ``exp(-|rows @ y - targets|**2 / 2)``."""

    rows: np.ndarray
    targets: np.ndarray


def imitate_linear(
    G: np.ndarray, lower: np.ndarray, upper: np.ndarray, mean: np.ndarray, whitened: np.ndarray
) -> PseudoObservations:
    """Imitate ``lower <= G @ y <= upper``, with one pseudo-observation for each row.

    ``G @ (y - mean)`` is distributed as ``whitened @ z``, with z standard normal. Expectation
    propagation gives each such value a factor ``exp(shift * v - precision * v**2 / 2)``, which is
    an observation of it at ``shift / precision``, with that precision.
    """
    at_mean = G @ mean
    precision, shift = expectation_propagation(whitened, lower - at_mean, upper - at_mean)
    weight = np.sqrt(precision)
    targets = shift / np.where(weight > NEGLIGIBLE_WEIGHT, weight, np.inf) + weight * at_mean
    return PseudoObservations(G * weight[:, None], targets)


def imitate_curved(
    block: Block, mean: np.ndarray, root: np.ndarray
) -> tuple[PseudoObservations, np.ndarray]:
    """Imitate a curved block's effect on ``y = mean + root @ z``, and return the new mean too.

    Along a principal axis of the restricted z, with mean m and variance v, a standard normal needs
    an observation with the weight ``w = sqrt(1 / v - 1)`` and the target ``(w + 1 / w) m``.
    """
    assert block.interior is not None
    inverse = np.linalg.inv(root)
    centre, covariance = ensemble_moments(
        lambda z: block.contains(mean + z @ root.T), inverse @ (block.interior - mean)
    )
    variances, axes = np.linalg.eigh(covariance)
    added_precision = 1 / np.maximum(variances, LEAST_VARIANCE) - 1
    weight = np.sqrt(np.maximum(added_precision, LEAST_ADDED_PRECISION))
    rows = (axes * weight).T @ inverse
    targets = (weight + 1 / weight) * (centre @ axes) + rows @ mean
    return PseudoObservations(rows, targets), mean + root @ centre
