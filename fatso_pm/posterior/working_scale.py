"""The scale of a quantile model's working likelihood, for each row.

With the scale ``q (1 - q) / f`` for a row whose error has the density ``f`` at the quantile, the
asymmetric Laplace posterior has the spread of its own estimate's sampling distribution. Here the
errors share one shape, and their log spread is an additive function of the predictors.
"""

import numpy as np
from scipy import sparse, special

from fatso_pm.families.quantiles import Quantile, weighted_quantile
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.tuning.search import find_fit

MOST_COLUMNS = 50  # those most related to the size of the residuals are looked at
BENDS = (-1.0, 0.0, 1.0)  # the normal scores at which a column's effect may change its slope
ROWS_PER_FEATURE = 20
CAP = 3.0  # a residual counts as at most this many spreads, so that outliers do not set them
SETTLED, MOST_STEPS = 1e-6, 100


def _features(column: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Return functions of a column's normal scores, on which a far value has little pull."""
    # Rounding must not part the values of a computed column that are meant to be equal.
    values, place = np.unique((column / (np.ptp(column) or 1.0)).round(9), return_inverse=True)
    mass = np.bincount(place, weights)
    score = special.ndtri((np.cumsum(mass) - mass / 2) / mass.sum())[place]
    if len(values) <= 2:
        return [score]
    rises = [np.maximum(score - bend, 0) for bend in BENDS]
    return [score, np.abs(score), *rises, *(np.maximum(bend - score, 0) for bend in BENDS)]


def _candidates(problem: Problem, eta: np.ndarray, size: np.ndarray) -> np.ndarray:
    matrix, weights = problem.matrix, problem.response.weights
    capped = np.minimum(size, CAP * weighted_quantile(size, 0.5, weights))
    related = np.abs(
        matrix.transpose_times(weights * (capped - np.average(capped, weights=weights)))
    )
    block = matrix.values[:, np.argsort(-related[: matrix.p])[:MOST_COLUMNS]]
    columns = [*(block.toarray() if sparse.issparse(block) else block).T, eta]
    return np.column_stack(
        [feature for column in columns for feature in _features(column, weights)]
    )


def _spreads(problem: Problem, eta: np.ndarray, size: np.ndarray, off: np.ndarray) -> np.ndarray:
    """Fit the spreads to the rows that are ``off`` the fit, by forward selection of features.

    A feature enters if its score statistic exceeds what the best of so many useless ones reaches.
    """
    response = problem.response
    count = response.weights[off].sum() if response.weights_are_counts else off.sum()
    weights = response.weights * off * count / response.weights[off].sum()
    candidates = _candidates(problem, eta, size)
    candidates -= weights @ candidates / count
    threshold = 2 * np.log(candidates.shape[1])
    negligible = SETTLED * (weights @ candidates**2)
    chosen = np.full((len(eta), 1), count**-0.5)  # orthonormal under the weights
    log_spread = np.full(len(eta), np.log(weighted_quantile(size[off], 0.5, weights[off])))
    while True:
        for _ in range(MOST_STEPS):
            excess = np.minimum(size / np.exp(log_spread), CAP) - 1
            step = chosen @ (weights * excess @ chosen)
            log_spread += step
            if np.abs(step).max() < SETTLED:
                break
        squares = weights @ candidates**2
        usable = squares > negligible
        gains = (weights * excess @ candidates) ** 2 / np.where(usable, squares, np.inf)
        best = gains.argmax()
        full = chosen.shape[1] > count / ROWS_PER_FEATURE
        if full or gains[best] <= threshold * (weights @ excess**2) / count:
            return np.exp(log_spread)
        feature = candidates[:, best] / squares[best] ** 0.5
        chosen = np.c_[chosen, feature]
        candidates -= np.outer(feature, weights * feature @ candidates)


def temperature(problem: Problem, scales: np.ndarray) -> float:
    """Return the one scale that stands for all rows: their harmonic mean."""
    return float(1 / np.average(1 / scales, weights=problem.response.weights))


def working_scales(problem: Problem) -> np.ndarray:
    """Return what divides each row's loss: 1, or the scale of a quantile's likelihood."""
    family = problem.family
    if not isinstance(family, Quantile):
        return np.ones(len(problem.response.y))
    eta = problem.eta(find_fit(ModeFinder(problem), progressbar=False).mode.solution.x)
    residual, weights = problem.response.y - eta, problem.response.weights
    # The fit passes through some rows by construction, which would inflate the density.
    off = np.abs(residual) > 1e-10 * np.abs(residual).max() + 1e-13 * np.abs(eta).max()
    if off.sum() < 2:
        raise ValueError(
            "The quantile's mode passes through the data, which leaves no residuals to set the "
            "posterior's scale by. Use a stronger prior."
        )
    spreads = _spreads(problem, eta, np.abs(residual), off)
    standard, q, h = residual / spreads, family.q, family.bandwidth(weights.sum())
    low, high = weighted_quantile(standard[off], [q - h, q + h], weights[off])
    if high - low > SETTLED:
        return spreads * q * (1 - q) * (high - low) / (2 * h)
    # Tied residuals have no density. The likelihood's own estimate of its scale stands in.
    return spreads * np.average(standard * (q - (standard < 0)), weights=weights)
