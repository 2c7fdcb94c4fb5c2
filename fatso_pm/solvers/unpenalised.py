"""The unpenalised estimate, its covariance, and the least squares approximation about it."""

from dataclasses import replace

import numpy as np
from scipy import linalg

from fatso_pm.errors import NoModeError
from fatso_pm.families.quantiles import Quantile
from fatso_pm.priors import flat
from fatso_pm.problem import Problem
from fatso_pm.solvers.losses import ApproximateLoss
from fatso_pm.solvers.modes import Mode, ModeFinder, unrestricted

TIED = 1e-7  # quantiles closer than this share of the residuals' size coincide
MOST_TIED = 0.5


def _densities(problem: Problem, family: Quantile) -> np.ndarray:
    """Estimate each row's density at its quantile, as Hendricks and Koenker do, times weights."""
    h = family.bandwidth(problem.n)
    fits = [ModeFinder(replace(problem, family=Quantile(family.q + s))).solve(0.0) for s in (h, -h)]
    upper, lower = (fit.problem.eta(fit.solution.x) for fit in fits)
    response, gap = problem.response, upper - lower
    rounding = TIED * np.average(np.abs(response.y - (upper + lower) / 2), weights=response.weights)
    tied = np.average(np.abs(gap) <= rounding, weights=response.weights)
    # R's quantreg subtracts 2**-26 whatever the units; here that shrinks with a small response.
    gap = (gap - 2.0**-26 * min(1.0, 1e3 * np.abs(gap).mean())) * (gap > rounding)
    densities = response.weights * np.where(gap > 0, 2 * h / np.where(gap > 0, gap, 1), 0)
    every = np.arange(problem.size)
    covered = problem.matrix.gram(every, every, response.weights * (gap > 0))
    whole = problem.matrix.gram(every, every, response.weights)
    if tied > MOST_TIED or linalg.eigvalsh(covered, whole)[0] < TIED:
        raise ValueError(
            f"The quantiles {family.q - h:.3g} and {family.q + h:.3g} coincide in too many rows, "
            "as they do when the response has ties or a group has few rows. So there is no density "
            "to base a covariance or an approximation on. Use bootstrap() or the exact mode."
        )
    return densities


def approximate_finder(finder: ModeFinder) -> ModeFinder:
    """Replace the loss by its second-order expansion at the unpenalised, unrestricted estimate."""
    problem, family = finder.problem, finder.problem.family
    try:
        plain = ModeFinder(unrestricted(problem, flat())).solve(0.0).checked()
    except NoModeError as error:
        raise NoModeError(
            f"The least squares approximation starts from the unpenalised estimate. {error} "
            "Or pass approximate=False."
        ) from None
    weights = _densities(plain.problem, family) if isinstance(family, Quantile) else None
    return ModeFinder(problem, ApproximateLoss(finder.loss, plain.solution.x, weights))


def covariance(mode: Mode, sigma: float | None) -> np.ndarray:
    """Return the covariance of an unpenalised estimate, in the user's units."""
    problem, every = mode.problem, np.arange(mode.problem.size)
    family, matrix = problem.family, problem.matrix
    if isinstance(family, Quantile):
        bread = np.linalg.inv(matrix.gram(every, every, _densities(problem, family)))
        inner = matrix.gram(every, every, problem.response.weights)
        standard = family.q * (1 - family.q) * bread @ inner @ bread
    else:
        hessian = mode.finder.loss.expansion(mode.solution.x).block(every, every)
        standard = (1.0 if sigma is None else sigma**2) * np.linalg.inv(hessian)
    return matrix.user_map @ standard @ matrix.user_map.T
