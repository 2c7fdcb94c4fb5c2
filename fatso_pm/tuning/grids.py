"""The values that a path or a search tries, and their order."""

from typing import Any

import numpy as np

from fatso_pm.errors import floats, one_of
from fatso_pm.observations import Observations
from fatso_pm.priors import Prior
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.tuning.strength import bounds_at, strength_grid

SELECTIVITIES = np.array([1.05, 1.1, 1.2, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0, 100.0])


def grid(finder: ModeFinder, over: str, values: Any) -> np.ndarray:
    """Return the user's values, checked, or the default ones."""
    prior = finder.problem.prior
    require_tunable(prior, over)
    if values is not None:
        values = np.atleast_1d(floats(values))
        if values.ndim != 1 or not len(values):
            raise ValueError("values must be a list of at least one number.")
        return values
    if over in prior.selectivities:
        return SELECTIVITIES
    finder = finder.under(prior.at("k", 1.0))
    strengths = strength_grid(finder)
    return strengths if over == "k" else bounds_at(finder, strengths)


def require_tunable(prior: Prior, over: str) -> None:
    """Refuse to vary what the prior lacks."""
    if not prior.tunable:
        raise ValueError(f"priors.{prior} has nothing to vary.")
    one_of(f"`over` for {prior.name}:", over, prior.tunable)


def simplest_first(over: str, values: np.ndarray) -> np.ndarray:
    """Order values from the sparsest model to the fullest, which suits warm starts."""
    return np.argsort(-values if over == "k" else values, kind="stable")


def with_strength(prior: Prior, k: float) -> Prior:
    """Spell the strength as ``k``, unless it is a bound or there is none."""
    return prior if prior.is_flat or prior.radius is not None else prior.at("k", k)


def grid_finder(finder: ModeFinder, observations: Observations | None) -> ModeFinder:
    """Return the finder of the default strengths, which a table and its long form share."""
    problem = finder.problem
    if observations is not None:
        rows, response = observations.whole
        if len(rows) != len(problem.response.y) or (response.mass != 1).any():
            finder = ModeFinder(problem.take(rows, response))
    return finder.under(problem.prior.at("k", 1.0))
