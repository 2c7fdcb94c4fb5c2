"""The record of one mode, which a `Fit` has one of and a `Path` many."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.solvers.freedom import FacePoint
from fatso_pm.solvers.losses import ApproximateLoss
from fatso_pm.solvers.modes import Mode, ModeFinder


@dataclass(frozen=True, eq=False)
class Optimum:
    """A verified mode of a problem.

    Attributes
    ----------
    problem
        The data, the family and the rules. Its own prior is replaced by ``prior``.
    prior, k
        The prior with its strength, and that strength as ``k``.
    coefficients, x
        The mode in the user's units, and on the standardised scale.
    estimated
        The estimate of the family's parameter, if that was unknown.
    df, tight
        The degrees of freedom, or else the marks of the face that they follow from: coefficients
        at a corner, then linear rules, balls and fused differences. On a large face they cost more
        than the mode, so they wait until they are asked for.
    """

    problem: Problem
    prior: Prior
    k: float
    coefficients: np.ndarray
    x: np.ndarray
    optimality: float
    estimated: float | None
    df: float | None
    tight: np.ndarray | None

    @classmethod
    def of(cls, problem: Problem, prior: Prior, mode: Mode) -> "Optimum":
        """Return the record of a mode that was found for this problem."""
        finder, solution = mode.finder, mode.solution
        # Tangent planes, hinges and approximations belong to one solve, and are not kept.
        can_wait = (
            mode.k < np.inf
            and solution.program is finder.solver.program
            and finder.loss.hinges is None
            and not isinstance(finder.loss, ApproximateLoss)
        )
        fitted = mode.problem.family.parameter
        return cls(
            problem=problem,
            prior=prior,
            k=float(mode.k),
            coefficients=mode.coefficients,
            x=solution.x,
            optimality=float(solution.optimality),
            estimated=fitted.value if fitted and problem.family.unknown_parameter else None,
            df=None if can_wait else mode.df,
            tight=solution.tight if can_wait else None,
        )

    @cached_property
    def solved(self) -> Problem:
        """The problem with this prior, and with the family's parameter at its estimate."""
        problem = replace(self.problem, prior=self.prior)
        return problem if self.estimated is None else problem.at_parameter(self.estimated)

    @cached_property
    def loss(self) -> float:
        """The family's loss."""
        return self.solved.family.loss(self.problem.eta(self.x), self.problem.response)

    @property
    def penalty(self) -> float:
        """The penalty at a strength of 1."""
        return self.solved.penalty.value(self.x)


def degrees_of_freedom(optima: Sequence[Optimum]) -> list[float]:
    """Return the degrees of freedom of modes of one problem."""
    found, shared = [], None
    for optimum in optima:
        if optimum.df is not None:
            found.append(optimum.df)
            continue
        assert optimum.tight is not None
        shared = (shared or ModeFinder(optimum.problem)).under(optimum.prior)
        finder = shared if optimum.estimated is None else shared.at_parameter(optimum.estimated)
        point = FacePoint(finder.solver.program, optimum.x, optimum.tight)
        found.append(finder.df_at(optimum.k, point))
    return found
