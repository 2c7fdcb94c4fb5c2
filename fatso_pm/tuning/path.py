"""Trace modes along a range of strengths or selectivities."""

from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.problem import Problem
from fatso_pm.results.optimum import Optimum
from fatso_pm.results.path import Path
from fatso_pm.solvers.homotopy import exact_path
from fatso_pm.solvers.modes import ModeFinder, check_modes, reference_strength
from fatso_pm.tuning.grids import grid, simplest_first
from fatso_pm.tuning.search import trace

EXACT_BY_DEFAULT = 500


def _is_piecewise_linear(problem: Problem) -> bool:
    """Say whether the loss is quadratic, and the penalty and the rules have only flat faces."""
    curved_penalty = problem.penalty.l2.any() or problem.penalty.fatso.any() or problem.costs
    has_cones = problem.rules.curved or problem.groups is not None
    return problem.family.has_sigma and not curved_penalty and not has_cones


def _exact_path(finder: ModeFinder) -> Path:
    problem, guess = finder.problem, reference_strength(finder)
    modes = exact_path(finder, guess)
    # The end at k = 0 is the limit of the modes before it, and is unique if they are.
    check_modes(modes[:-1] or [finder.solve(guess)])
    optima = [Optimum.of(problem, problem.prior.at("k", mode.k), mode) for mode in modes]
    return Path(optima, pd.Index([mode.k for mode in modes], name="k"), exact=True)


def find_path(finder: ModeFinder, over: str, values: Any, exact: bool | None) -> Path:
    """Trace the path, exactly where that is possible and wanted."""
    problem = finder.problem
    possible = over == "k" and values is None and "k" in problem.prior.tunable
    if possible:
        finder = finder.under(problem.prior.at("k", 1.0))
        possible = _is_piecewise_linear(problem)
    if exact and not possible:
        raise ValueError(
            "An exact path needs over='k' with no values, the Gaussian family, the lasso or the "
            "fused lasso without groups, linear rules, and no coefficient in other_priors."
        )
    if exact or (exact is None and possible and problem.p <= EXACT_BY_DEFAULT):
        return _exact_path(finder)
    values = grid(finder, over, values)
    order = simplest_first(over, values)
    priors = [problem.prior.at(over, value) for value in values[order]]
    modes = trace(finder, priors)
    check_modes(modes)
    optima = [Optimum.of(problem, priors[i], modes[i]) for i in np.argsort(order)]
    return Path(optima, pd.Index(values, name=over), exact=False)
