"""Ask whether the data plainly contradict a rule, by likelihood ratios without the prior.

See docs/mathematics.md, "Contradicted rules".
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import MAX_CURVED
from fatso_pm.solvers.estimate import WEAK_RIDGE, closest_fit
from fatso_pm.solvers.modes import Mode, ModeFinder

LEVEL = 0.002  # of false alarms, for the rules one by one, and again for them all together
MOST_COEFFICIENTS = MAX_CURVED
MOST_WORK = 2 * 10**9  # rows times coefficients squared; beyond it, a share of the rows is tested
# The chi-squared law needs this many observations for each coefficient, unless the model is linear.
AMPLE_ROWS = 5
# Least squares cannot run off, and may have coefficients of thousands of standard errors.
FAINT_RIDGE = 1e-8
PATIENCE = 3  # rules are tried from the most broken, until this many have passed


def _tail(statistic: float, dimensions: int, residual_df: float) -> float:
    """Return the upper tail of a chi-squared, whose scale may have been estimated."""
    if not dimensions:
        return 0.0
    if residual_df == math.inf:
        return float(special.chdtrc(dimensions, statistic))
    return float(special.fdtrc(dimensions, residual_df, statistic / dimensions))


class _Tests:
    """Compares the fit under some rules with the ``free`` one, which has none."""

    def __init__(self, problem: Problem) -> None:
        self.free = closest_fit(problem, FAINT_RIDGE if problem.family.has_sigma else WEAK_RIDGE)
        self.problem = self.free.problem
        self.point = problem.point
        self.residual_df = math.inf
        if problem.rows is not None and problem.sigma is None:
            self.residual_df = min(problem.n, problem.response.count) - problem.size

    @cached_property
    def _root(self) -> np.ndarray:
        """The Cholesky factor of the columns' Gram matrix, with the weak ridge."""
        problem, every = self.problem, np.arange(self.problem.size)
        gram = problem.matrix.gram(every, every, problem.response.mass)
        return linalg.cholesky(gram + WEAK_RIDGE * np.eye(len(gram)), lower=True)

    def breaches(self, rules: ConstraintSet) -> np.ndarray:
        """Return how far the free fit breaks each rule, in about proportion to standard errors."""
        breach = -rules.margins(self.free.coefficients)
        rows = self.problem.scaling.rows_from_user(rules.A).toarray()
        errors = np.linalg.norm(linalg.solve_triangular(self._root, rows.T, lower=True), axis=0)
        breach[: len(errors)] /= np.where(errors > 0, errors, 1.0)
        breach[len(errors) :] = np.where(breach[len(errors) :] > 0, np.inf, 0.0)
        return breach

    def _statistic(self, fit: Mode) -> float:
        """Return twice the log likelihood ratio, or its sandwich form where that is smaller."""
        problem, response, free = self.problem, self.problem.response, self.free
        # The weak ridge may be to blame for this much, where the data have no noise.
        rise = 2 * (fit.loss - free.loss - free.k * fit.penalty)
        if rise <= 0:
            return 0.0
        slopes, _ = problem.family.derivatives(free.eta, response)
        change = fit.eta - free.eta
        if not problem.family.has_intercept:
            change -= np.average(change, weights=response.mass)
        copies = response.weights if response.weights_are_counts else 1.0
        variance = ((slopes * change) ** 2 / copies).sum() * (1 + problem.size / self.residual_df)
        if problem.family.kink_slopes is not None:
            # No likelihood stands behind this loss, and half the rise is at most the score.
            return (rise / 2) ** 2 / variance
        scale = (problem.sigma or 1.0) ** 2
        if problem.has_unknown_sigma:
            scale = 2 * free.loss / self.residual_df
        return rise / max(scale, variance / rise)

    def p_value(self, rules: ConstraintSet) -> float:
        """Return a bound on the p-value that holds for every truth in the set (Perlman's)."""
        within = replace(self.problem, rules=rules & self.problem.rules, point=self.point)
        statistic = self._statistic(ModeFinder(within).solve(self.free.k))
        if not statistic:
            return 1.0
        columns = int(rules.involved.sum())
        dimensions = columns if rules.curved else min(len(rules), columns)
        fewer = dimensions if rules.equal.all() and not rules.curved else dimensions - 1
        return sum(_tail(statistic, k, self.residual_df) for k in (dimensions, fewer)) / 2

    def rejects(self, rules: ConstraintSet, level: float) -> bool:
        """Test the rules whole, and by their most broken row, which many others would drown."""
        if len(rules) == 1:
            return self.p_value(rules) < level
        worst = rules.subset([int(self.breaches(rules).argmax())])
        return self.p_value(worst) < level / 2 / len(rules) or self.p_value(rules) < level / 2


def _testable(problem: Problem) -> Problem | None:
    """Return the problem on as many rows as are affordable, or None if there are too few."""
    if problem.size > MOST_COEFFICIENTS:
        return None
    if problem.rows is None:
        return problem
    response = problem.response
    stride = math.ceil(len(response.y) * problem.size**2 / MOST_WORK)
    if stride > 1:
        rows = np.sort(np.random.default_rng(0).permutation(len(response.y))[::stride])
        problem = problem.take(rows, response.take(rows))
    least = problem.size + 1 if problem.family.has_sigma else AMPLE_ROWS * problem.size
    return problem if min(problem.n, problem.response.count) >= least else None


def _rejected(tests: _Tests, rules: dict[str, ConstraintSet]) -> list[str]:
    breaches = {text: tests.breaches(own).max() for text, own in rules.items()}
    broken = sorted((text for text in rules if breaches[text] > 0), key=lambda t: -breaches[t])
    rejected: list[str] = []
    for tried, text in enumerate(broken):
        if tried - len(rejected) == PATIENCE:
            break
        if tests.rejects(rules[text], LEVEL / len(rules)):
            rejected.append(text)
    if rejected or len(broken) < 2:
        return rejected
    together = ConstraintSet.intersection(list(rules.values()))
    return broken if tests.p_value(together) < LEVEL else []


def contradicted(problem: Problem) -> list[str]:
    """Return the texts of the user's convex rules that the data plainly contradict."""
    rules = {text: own for text, own in problem.user_rules.by_source().items() if own.convex}
    if not rules or (testable := _testable(problem)) is None:
        return []
    try:
        rejected = _rejected(_Tests(testable), rules)
    except (ConvergenceError, NoModeError):
        return []  # a fit that cannot be verified shows nothing plainly
    return [text for text in rules if text in rejected]
