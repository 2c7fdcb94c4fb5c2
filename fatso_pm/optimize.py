"""The exact mode of any PyMC model.

See docs/mathematics.md, "The mode of any model".
"""

import warnings

import numpy as np
import pymc as pm
from scipy import sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.objective import Objective
from fatso_pm.errors import ConvergenceError, NoModeError, listing
from fatso_pm.solvers.general import Result, minimise

MAX_SIZE = 2000  # free values: each Newton step differences and factors a dense Hessian

# Optimality residuals, in posterior sds.
_ROUGH_TOLERANCE = 1e-3  # for the coefficients alone, which only start the full search
_TOLERANCE = 1e-10  # what the full search aims for: near the rounding of a gradient
_ACCEPTED = 1e-6  # what it must reach, where rounding stops it sooner

_JITTER = 1e-3  # of each starting value (of 1 for a zero): enough to leave a saddle
# Of 1 + abs(x). At a mode the last Newton step is far shorter, but not on the way to infinity.
_STILL_MOVING = 1e-4

# These are values of a transformed hyperparameter, usually the log of a scale.
_RUNAWAY = 20  # a move by a factor of 5e8, which is no longer a correction of the start
_FAR, _FARTHER = 40, 60  # so far out that a bounded density has levelled off or is falling
_LEAST_RISE = 1  # nats between those two; a density like 1 / scale rises by 20


def _starting_point(objective: Objective) -> np.ndarray:
    """Return the model's initial point, jittered, since a symmetric one can be a saddle."""
    start = objective.start
    # A value that a rule mentions stays where it is, and so inside the set.
    shares = np.where(objective.rules.involved, 0.0, _JITTER)
    noise = np.random.default_rng(0).normal(size=len(start))
    jittered = start + shares * noise * np.where(start == 0, 1.0, np.abs(start))
    for x in (jittered, start):
        if np.isfinite(objective.value(x)):
            return x
    raise ValueError("The density is not finite at the model's initial point; see model.debug().")


def _fit_with_hyperparameters_held(objective: Objective, x: np.ndarray) -> np.ndarray:
    """Return a rough mode of all other variables, given the hyperparameters in ``x``."""
    held = np.concatenate([objective.positions[rv] for rv in objective.hyperparameters])
    rows = sparse.eye_array(len(x), format="csr")[held]
    fixed = ConstraintSet.between(rows, x[held], x[held], ["held"] * len(held), "find_map")
    return minimise(objective, objective.rules & fixed, x, _ROUGH_TOLERANCE).x


def _collapsing(objective: Objective, x: np.ndarray) -> list[str]:
    """Name the hyperparameters along which the density is unbounded once coefficients are zero."""
    empty = x.copy()
    for rv in objective.coefficients:
        empty[objective.positions[rv]] = 0.0
    if not objective.rules.contains(empty):
        return []
    names = []
    for rv in objective.hyperparameters:
        if objective.transforms[rv] is None:
            continue
        for sign in (-1, 1):
            far, farther = empty.copy(), empty.copy()
            far[objective.positions[rv]] = sign * _FAR
            farther[objective.positions[rv]] = sign * _FARTHER
            if objective.value(farther) < objective.value(far) - _LEAST_RISE:
                names.append(rv.name)
    return names


def _ran_away(objective: Objective, start: np.ndarray, end: np.ndarray) -> bool:
    """Say whether the search took a hyperparameter towards an end of its range."""
    moves = np.abs(end - start)
    return any(moves[objective.positions[rv]].max() > _RUNAWAY for rv in objective.hyperparameters)


def _growing(objective: Objective, result: Result) -> list[str]:
    """Name the variables without a transform that were still moving when the search stopped."""
    moving = np.abs(result.step) > _STILL_MOVING * (1 + np.abs(result.x))
    return [
        rv.name
        for rv, positions in objective.positions.items()
        if objective.transforms[rv] is None and moving[positions].any()
    ]


def _verify(objective: Objective, start: np.ndarray, result: Result, collapsing: list[str]) -> None:
    """Raise an error that says why, unless the search from ``start`` ended at a mode."""
    unverified = result.optimality > _ACCEPTED
    if collapsing and (unverified or _ran_away(objective, start, result.x)):
        raise NoModeError(
            f"The joint mode collapses to zero: under the hyperprior on {listing(collapsing)}, the "
            "density grows without limit as the scale and the coefficients shrink together. Fix "
            "the scale, give it a prior that vanishes at 0 such as a LogNormal, or sample."
        )
    if unverified:
        raise ConvergenceError(
            f"No mode could be verified: the optimality residual is {result.optimality:.1e}. The "
            "density may be unbounded, or have a jump or a wall that is not a Constrained rule."
        )
    if growing := _growing(objective, result):
        raise NoModeError(
            f"The density keeps rising as {listing(growing)} grows, as it does for separated "
            "data under a flat prior. Give it a proper prior."
        )


def find_map(model: pm.Model | None = None) -> dict[str, np.ndarray]:
    """Return the mode of a PyMC model, with exact zeros and exactly binding rules.

    The model may have any continuous variables, with several `FATSO` or `Constrained` ones among
    them. Laplace priors keep their zeros too. The optimality conditions are verified; where the
    density is not log-concave, the mode is the local one reached from the model's initial point.

    Parameters
    ----------
    model : pymc.Model, optional
        By default, the model of the enclosing ``with`` block.

    Returns
    -------
    dict
        The value of each free and deterministic variable, by name.

    Raises
    ------
    ConvergenceError
        If no optimum can be verified.
    ValueError
        If the mode is at infinity, or collapses to zero under a hyperprior on the scale. Also if
        the model has discrete variables, no free values or more than 2,000, or a density that is
        not finite at its initial point.

    Warns
    -----
    UserWarning
        If the mode is local, and the density grows without limit as a random scale shrinks.

    Examples
    --------
    >>> from fatso_pm import Constrained
    >>> with pm.Model():
    ...     b = Constrained("b", pm.Laplace.dist(0, 1), "x2 <= 1", shape=3)
    ...     y = pm.Normal("y", b, 1, observed=[3.0, 0.5, 4.0])
    ...     mode = find_map()
    >>> mode["b"].round(9).tolist()
    [2.0, 0.0, 1.0]
    """
    objective = Objective(pm.modelcontext(model))
    if (size := len(objective.start)) > MAX_SIZE:
        raise ValueError(
            f"find_map is limited to {MAX_SIZE:,} free values; the model has {size:,}. "
            "Regression.find_map handles larger regressions."
        )
    start = _starting_point(objective)
    if objective.hyperparameters:
        # Fit the coefficients first, or the scale would shrink to suit their starting values.
        start = _fit_with_hyperparameters_held(objective, start)
    result = minimise(objective, objective.rules, start, _TOLERANCE)

    collapsing = _collapsing(objective, result.x)
    _verify(objective, start, result, collapsing)
    if collapsing:
        warnings.warn(
            f"This is a local mode. Under the hyperprior on {listing(collapsing)}, the joint "
            "density grows without limit as the scale and the coefficients collapse to zero.",
            stacklevel=2,
        )
    return objective.named(result.x)
