"""Ask whether the data plainly contradict the family. See docs/mathematics.md, "Overdispersion"."""

import numpy as np

from fatso_pm.errors import ConvergenceError
from fatso_pm.problem import Problem
from fatso_pm.solvers.estimate import closest_fit

MOST_WORK = 10**9  # rows times coefficients squared, which is what one Newton step costs


def misfit(problem: Problem, x: np.ndarray, is_tuned: bool) -> str | None:
    """Return the family's complaint about the residuals at ``x``, if the family is to blame.

    Shrinkage and rules leave large residuals too, so the unpenalised, unrestricted fit decides.
    Where that is out of reach, ``x`` decides if it was tuned freely, and otherwise nothing does.
    """
    family, response = problem.family, problem.response
    complaint = family.misfit(problem.eta(x), response, int(np.count_nonzero(x)))
    if complaint is None:
        return None
    if problem.size >= response.count or len(response.y) * problem.size**2 > MOST_WORK:
        return complaint if is_tuned and not len(problem.rules) else None
    try:
        closest = closest_fit(problem)
    except ConvergenceError:
        return None
    return family.misfit(closest.eta, response, closest.df)
