"""The unpenalised estimate: its covariance, and the least squares approximation about it."""

from dataclasses import replace

import numpy as np

from fatso_pm.errors import NoModeError
from fatso_pm.families.base import Family, Sandwich
from fatso_pm.priors import ridge
from fatso_pm.problem import Problem
from fatso_pm.solvers.losses import ApproximateLoss, loss_of
from fatso_pm.solvers.modes import Mode, ModeFinder, unpenalised_estimate

# The step of central differences in a parameter's log. It leaves about seven digits.
LOG_STEP = 1e-3
# A ridge this weak gives a mode to cells without events, and leaves the others as they are.
WEAK_RIDGE = 1e-3


def closest_fit(problem: Problem, k: float = WEAK_RIDGE) -> Mode:
    """Return nearly the unpenalised, unrestricted estimate, in a form that always exists."""
    every_slope = np.arange(problem.size) < problem.p
    plain = replace(problem.unrestricted(ridge()), unit_length=1.0, penalised=every_slope)
    return ModeFinder(plain).solve(k)


def _sandwich(problem: Problem) -> Sandwich | None:
    def refit(family: Family) -> np.ndarray:
        return ModeFinder(replace(problem, family=family)).solve(0.0).eta

    return problem.family.sandwich(problem.matrix, problem.response, refit)


def approximate_finder(problem: Problem) -> ModeFinder:
    """Replace the loss by its second-order expansion at the unpenalised, unrestricted estimate.

    An unknown parameter of the family stays at its value there.
    """
    try:
        plain = unpenalised_estimate(problem)
    except NoModeError as error:
        raise NoModeError(
            f"The least squares approximation starts from the unpenalised estimate. {error} "
            "Or pass approximate=False."
        ) from None
    sandwich = _sandwich(plain.problem)
    weights = None if sandwich is None else sandwich.curvature
    problem = replace(problem, family=plain.problem.family)
    return ModeFinder(problem, ApproximateLoss(loss_of(problem), plain.solution.x, weights))


def _lost_to_parameter(problem: Problem, x: np.ndarray, value: float) -> np.ndarray:
    """Return what estimating the family's parameter takes from the coefficients' information.

    That is ``c c' / h``, where ``c`` and ``h`` are the loss's mixed and pure second derivatives in
    the parameter's log.
    """
    eta, response = problem.eta(x), problem.response
    below, at, above = (problem.family.at(value * np.exp(s)) for s in (-LOG_STEP, 0, LOG_STEP))
    change = above.derivatives(eta, response)[0] - below.derivatives(eta, response)[0]
    mixed = problem.matrix.transpose_times(change / (2 * LOG_STEP))
    pure = below.loss(eta, response) - 2 * at.loss(eta, response) + above.loss(eta, response)
    if not pure > 0:  # at the end of its range, the parameter does not move with the data
        return np.zeros((len(x), len(x)))
    return np.outer(mixed, mixed) * LOG_STEP**2 / pure


def covariance(
    problem: Problem, x: np.ndarray, sigma: float | None, estimated: float | None
) -> np.ndarray:
    """Return the covariance of an unpenalised estimate, in the user's units.

    ``estimated`` is the value of the family's parameter, if that was unknown.
    """
    every, matrix = np.arange(problem.size), problem.matrix
    if sandwich := _sandwich(problem):
        bread = np.linalg.inv(matrix.gram(every, every, sandwich.curvature))
        meat = matrix.gram(every, every, sandwich.variance)
        return problem.scaling.covariance_to_user(bread @ meat @ bread)
    fitted = problem if estimated is None else problem.at_parameter(estimated)
    information = loss_of(fitted).expansion(x).block(every, every)
    if estimated is not None:
        information = information - _lost_to_parameter(problem, x, estimated)
    variance = 1.0 if sigma is None else sigma**2
    return problem.scaling.covariance_to_user(variance * np.linalg.inv(information))


def signals(problem: Problem) -> np.ndarray:
    """Return ``abs(x'y)`` for each penalised column or whole term, on the prior's scale.

    In general this is the loss's gradient where the penalised coefficients are all zero.
    """
    empty = ModeFinder(problem.unrestricted(problem.prior)).solve(np.inf)
    loss, solution = empty.finder.loss, empty.solution
    if loss.hinges is None:
        gradient = loss.expansion(solution.x).gradient(solution.x)
    else:
        gradient = solution.duals[-len(loss.hinges.h) :] @ loss.hinges.matrix
    return (problem.penalty.signals(gradient) / problem.to_prior)[problem.leading]
