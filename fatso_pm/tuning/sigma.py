"""The mode that is joint in sigma. See docs/mathematics.md, "A family's own parameter"."""

import numpy as np
from scipy.optimize import brentq

from fatso_pm.errors import NoModeError
from fatso_pm.solvers.given import GivenPriors
from fatso_pm.solvers.modes import Mode, ModeFinder

# Multiples of a reference strength: one that leaves nothing to fit, and ever weaker ones.
STRONGEST, WEAKER = 1e8, (1e-2, 1e-4, 1e-6, 1e-8)
# The fit is exact if the last of those still cut the variance to this share, with as many
# coefficients as rows, or if what is left is rounding.
STILL_FALLING, ROUNDING = 0.01, 1e-14
# The scan reaches this factor past the variances found, with a margin in their log.
BEYOND, MARGIN = 1e3, 0.1
POINTS = 40
TOLERANCE = 1e-13  # in the log variance


def joint_mode(finder: ModeFinder, lam: float, reference: float) -> Mode:
    """Minimise over sigma too. Its local optima solve ``k = lam * RSS(k) / n``; take the best."""
    problem, n = finder.problem, finder.problem.n
    latest = finder.solve(reference)

    def variance(k: float) -> float:
        nonlocal latest
        latest = finder.solve(k, latest)
        return 2 * latest.loss / n

    largest = variance(STRONGEST * reference)
    *_, before, least = [variance(share * reference) for share in WEAKER]
    saturated = len(problem.response.y) <= problem.size and least < STILL_FALLING * before
    if saturated or not least > ROUNDING * largest:
        raise NoModeError(
            "The model can fit the data exactly (as when p >= n), so the mode that is joint in "
            "sigma collapses to sigma = 0. Pass `sigma` to Regression, or give the strength as `k`."
        )

    def excess(log_variance: float) -> float:
        return float(np.log(variance(lam * np.exp(log_variance))) - log_variance)

    low = np.log(min(least, variance(lam * least / BEYOND))) - MARGIN
    high = np.log(max(largest, variance(BEYOND * lam * largest))) + MARGIN
    grid = np.linspace(high, low, POINTS)
    rising = np.array([excess(point) for point in grid]) > 0
    best, lowest = latest, np.inf
    for i in np.flatnonzero(rising[1:] & ~rising[:-1]):
        log_variance = brentq(excess, grid[i + 1], grid[i], xtol=TOLERANCE)
        mode = finder.solve(lam * np.exp(log_variance), latest)
        objective = n * log_variance / 2 + lam * mode.penalty
        if problem.costs:
            objective += GivenPriors(finder.loss).value(mode.solution.x)
        if objective < lowest:
            best, lowest = mode, objective
    return best
