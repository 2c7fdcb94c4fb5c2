"""Estimate how the spread of residuals varies over the rows.

The errors share one shape, and their log spread is an additive function of the predictors, which
forward selection chooses. See docs/mathematics.md, "The working scale of a quantile".
"""

import numpy as np
from scipy import sparse, special

from fatso_pm.design.matrix import Matrix
from fatso_pm.families.response import Response

MOST_COLUMNS = 50  # those most related to the size of the residuals are looked at
KNOTS = (-1.0, 0.0, 1.0)  # the normal scores at which a column's effect may change its slope
ROWS_PER_FEATURE = 20
CAP = 3.0  # a residual counts as at most this many spreads, so that outliers do not set them
SETTLED = 1e-6  # a change in the log spread, or a share of a feature, that no longer matters
MOST_STEPS = 100
DIGITS = 9  # rounding must not part the values of a computed column that are meant to be equal


def weighted_quantile(values: np.ndarray, q: object, weights: np.ndarray) -> np.ndarray:
    """Return the quantiles of values that count as often as their weights say."""
    return np.quantile(values, np.asarray(q), weights=weights, method="inverted_cdf")


def _features(column: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return functions of a column's normal scores, on which a far value has little leverage."""
    rounded = (column / (np.ptp(column) or 1.0)).round(DIGITS)
    values, place = np.unique(rounded, return_inverse=True)
    mass = np.bincount(place, weights)
    score = special.ndtri((np.cumsum(mass) - mass / 2) / mass.sum())[place]
    if len(values) <= 2:
        return [score]
    rising = [np.maximum(score - knot, 0) for knot in KNOTS]
    falling = [np.maximum(knot - score, 0) for knot in KNOTS]
    return [score, np.abs(score), *rising, *falling]


def _candidates(
    matrix: Matrix, weights: np.ndarray, eta: np.ndarray, size: np.ndarray
) -> np.ndarray:
    """Return the features of the fit, and of the columns most related to the residuals' size."""
    capped = np.minimum(size, CAP * weighted_quantile(size, 0.5, weights))
    centred = capped - np.average(capped, weights=weights)
    related = np.abs(matrix.transpose_times(weights * centred))
    block = matrix.values[:, np.argsort(-related[: matrix.p])[:MOST_COLUMNS]]
    columns = [*(block.toarray() if sparse.issparse(block) else block).T, eta]
    return np.column_stack(
        [feature for column in columns for feature in _features(column, weights)]
    )


def residual_spreads(
    matrix: Matrix, response: Response, eta: np.ndarray, counted: np.ndarray
) -> np.ndarray:
    """Return each row's spread, fitted to the absolute residuals of the ``counted`` rows.

    A feature enters if its score statistic exceeds what the best of so many useless ones reaches.
    """
    size = np.abs(response.y - eta)
    total = response.weights[counted].sum()
    n = total if response.weights_are_counts else counted.sum()
    weights = response.weights * counted * n / total
    candidates = _candidates(matrix, response.weights, eta, size)
    candidates -= weights @ candidates / n
    threshold = 2 * np.log(candidates.shape[1])
    negligible = SETTLED * (weights @ candidates**2)
    chosen = np.full((len(eta), 1), n**-0.5)  # orthonormal under the weights
    log_spread = np.full(len(eta), np.log(weighted_quantile(size[counted], 0.5, weights[counted])))
    while True:
        for _ in range(MOST_STEPS):
            excess = np.minimum(size / np.exp(log_spread), CAP) - 1
            step = chosen @ (weights * excess @ chosen)
            log_spread += step
            if np.abs(step).max() < SETTLED:
                break
        squares = weights @ candidates**2
        usable = squares > negligible
        statistics = (weights * excess @ candidates) ** 2 / np.where(usable, squares, np.inf)
        best = statistics.argmax()
        full = chosen.shape[1] > n / ROWS_PER_FEATURE
        if full or statistics[best] <= threshold * (weights @ excess**2) / n:
            return np.exp(log_spread)
        feature = candidates[:, best] / squares[best] ** 0.5
        chosen = np.c_[chosen, feature]
        candidates -= np.outer(feature, weights * feature @ candidates)
