"""All the folds of a plain problem, led along the strengths together.

The folds share the standardised columns of the whole data, so one matrix product serves them all.
Their modes only need to be accurate enough to score. See docs/mathematics.md, "Folds in lockstep".
"""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from scipy import sparse

from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.problem import Problem
from fatso_pm.solvers.descent import (
    FATSO,
    L1,
    L2,
    LOWER,
    UPPER,
    coordinate_terms,
    descend_gram,
    measure,
)
from fatso_pm.solvers.modes import ModeFinder
from fatso_pm.solvers.polyhedral import LEAST_ADDED, NEAR_MISS, SMALL_PROBLEM, TARGET
from fatso_pm.solvers.quadratic import Quadratic
from fatso_pm.tuning.folds import Fold

MOST_COORDINATES = 2000  # in a fold's Gram matrix
MOST_FILLED = 10**6  # entries up to which sparse columns are made dense
# A fold is solved when no residual exceeds this share of the penalty's largest slope. For
# least squares, further digits cost next to nothing.
ACCURACY, SQUARES_ACCURACY = 1e-3, 1e-7
MAX_STEPS, DESCENT_ROUNDS = 40, 10
DESCENT_SHARE = 0.3  # of the allowed residual, at which descent stops
ROUGH_SHARE = 0.01  # of the current residual, while the quadratic is only an approximation
# A Gram matrix serves further Newton steps while each leaves at most this share of the residual.
CONTRACTION = 0.2
FEW_USED = 3  # with under one column in so many, picking them out beats a product with all
CONSTANT = 1e-12  # a variance in a fold, as a share of that in all rows, that is only rounding


def is_plain(problem: Problem, folds: Sequence[Fold]) -> bool:
    """Say whether each fold has one mode, which coordinate descent on shared columns can find."""
    family, prior, rules, p = problem.family, problem.prior, problem.all_rules, problem.p
    columns, _ = problem.matrix.stored  # sparse too if most of a dense array is zero
    if (sparse.issparse(columns) and np.prod(columns.shape) > MOST_FILLED) or not problem.centred:
        return False
    if problem.groups or problem.costs or problem.differences is not None or prior.is_adaptive:
        return False
    if family.kink_slopes or not rules.is_box or rules.involved[p:].any():
        return False
    try:
        for fold in folds:
            family.check(fold.train.response, problem.matrix.intercept)
    except NoModeError:
        return False
    return bool(problem.penalised[:p].all())


class _Hessian(Quadratic):
    """``columns.T @ W @ columns``, where ``weights`` is the diagonal of W or multiplies by it."""

    def __init__(self, columns: np.ndarray, weights: Any) -> None:
        super().__init__(columns.shape[1], scale=0.0, curvature=0.0)
        self.columns, self.weights = columns, weights

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        right = self.columns[:, columns]
        if callable(self.weights):
            return self.columns[:, rows].T @ self.weights(right)
        if rows is columns:
            right *= np.sqrt(self.weights)[:, None]
            return right.T @ right
        return self.columns[:, rows].T @ (self.weights[:, None] * right)


class _FoldFit:
    """One fold. Its coefficients ``x`` and its ``gradient`` are on the whole data's scale.

    ``terms`` has the penalty at a strength of 1, as the fold's own standardisation weighs it.
    """

    def __init__(self, problem: Problem, columns: np.ndarray, fold: Fold) -> None:
        self.problem, self.columns, self.fold = problem, columns, fold
        self.rows, self.response = fold.train
        self.mass = np.bincount(self.rows, self.response.mass, len(columns))
        self.offset = self.response.offset + problem.scaling.level
        self.hessian = _Hessian(columns, self.mass)
        self.x = np.zeros(problem.size)
        self.gradient = np.zeros(problem.size)
        self.terms = np.zeros((0, 0))
        self.last_residual = np.inf
        # A partial likelihood is not a sum over rows; take the rise that the test rows cause.
        self.scored = fold.train.join(fold.test) if problem.family.compares_rows else fold.test
        self.scored_columns = columns[self.scored.rows]

    def slopes(self, linear: np.ndarray) -> np.ndarray:
        """Return the loss's gradient in the linear predictor of all rows, and keep its Hessian."""
        eta = linear[self.rows] + self.offset
        slopes, self.curvature = self.problem.family.derivatives(eta, self.response)
        return np.bincount(self.rows, slopes, len(linear))

    def renew_hessian(self) -> None:
        """Take the Hessian at the point of the last `slopes`."""
        rows, curvature, n = self.rows, self.curvature, len(self.columns)
        if not callable(curvature):
            self.hessian = _Hessian(self.columns, np.bincount(rows, curvature, n))
            return
        picks = sparse.csr_array(
            (np.ones(len(rows)), rows, np.arange(len(rows) + 1)), (len(rows), n)
        )
        self.hessian = _Hessian(self.columns, lambda V: picks.T @ curvature(V[rows]))

    def subtract_hessian(self, whole: np.ndarray) -> None:
        """Take the whole data's Gram matrix, less that of the rows which this fold leaves out."""
        left_out = self.problem.response.mass - self.mass
        if (left_out < 0).any():  # folds of the user's that repeat rows
            self.hessian.cache(np.arange(len(whole)))
            return
        part = self.columns[left_out > 0]
        part *= np.sqrt(left_out[left_out > 0, None])
        self.hessian.cached = self.hessian.slot = np.arange(len(whole))
        self.hessian.gram = whole - part.T @ part

    def terms_at(self, k: float) -> np.ndarray:
        """Return the table of `coordinate_terms` at a strength for the whole data."""
        if k == np.inf:
            terms = self.terms.copy()
            terms[self.problem.penalised, LOWER] = terms[self.problem.penalised, UPPER] = 0.0
            return terms
        factors, k = np.ones(self.terms.shape[1]), k * self.mass.sum() / self.problem.n
        factors[[L1, L2, FATSO]] = k, k, k**0.5
        return self.terms * factors

    def step(self, terms: np.ndarray, ratio: float, floor: float) -> bool:
        """Take a proximal Newton step and return True, or return False if none is needed."""
        x, is_exact = self.x, self.problem.family.has_sigma
        urgency, sums = np.empty(len(x)), np.empty(2)
        residual, force = measure(self.gradient, x, terms, ratio, sums, urgency)
        allowed = max((SQUARES_ACCURACY if is_exact else ACCURACY) * force, floor)
        urgency[self.problem.p :] = np.inf  # the intercept
        if residual <= allowed:
            self.last_residual = np.inf
            return False
        if not is_exact and (residual > CONTRACTION * self.last_residual or not x.any()):
            self.renew_hessian()
        self.last_residual = residual
        wanted = np.flatnonzero(urgency > NEAR_MISS)
        most = LEAST_ADDED + 2 * np.count_nonzero(x)
        if len(wanted) > most:
            wanted = wanted[np.argpartition(-urgency[wanted], most)[:most]]
        if not np.isfinite(residual) or len(wanted) > MOST_COORDINATES:
            raise ConvergenceError("A fold is beyond this method.")
        self.hessian.cache(wanted)
        cached, gram = self.hessian.cached, self.hessian.gram
        aim = max(DESCENT_SHARE * allowed, 0.0 if is_exact else ROUGH_SHARE * residual)
        own, gradient = x[cached], self.gradient[cached]
        descend_gram(gram, gradient, own, terms[cached], ratio, sums, aim, DESCENT_ROUNDS)
        x[cached], self.gradient[cached] = own, gradient
        return True

    def scores(self, points: np.ndarray) -> list[float]:
        """Return the mean score of the test rows at each point."""
        family, response = self.problem.family, self.scored.response
        etas = points @ self.scored_columns.T + (response.offset + self.problem.scaling.level)
        totals = [family.score(eta, response) for eta in etas]
        if family.compares_rows:
            fitted = [family.loss(eta[: len(self.rows)], self.response) for eta in etas]
            totals = [total - 2 * loss for total, loss in zip(totals, fitted, strict=True)]
        return [total / self.fold.test.response.mass.sum() for total in totals]


class Lockstep:
    """The folds of a problem that `is_plain`, each at the last strength that was scored."""

    def __init__(self, finder: ModeFinder, folds: Sequence[Fold]) -> None:
        self.problem = problem = finder.problem
        # With every column in its Gram matrix, least squares never needs the data again.
        self.needs_data = not problem.family.has_sigma or problem.size > SMALL_PROBLEM
        columns = problem.matrix.columns()
        self.columns = columns = np.asfortranarray(columns) if self.needs_data else columns
        self.fits = [_FoldFit(problem, columns, fold) for fold in folds]
        if not self.needs_data:
            whole = finder.loss.expansion(np.zeros(problem.size)).dense().hessian
            for fit in self.fits:
                fit.subtract_hessian(whole)
        self.floor = TARGET * finder.loss.sizes.gradient
        lower, upper = finder.solver.rules.box
        terms = coordinate_terms(problem.penalty, lower, upper)
        for fit, spread in zip(self.fits, self._spreads(), strict=True):
            fit.x[:] = np.clip(0.0, lower, upper)
            fit.terms = terms.copy()
            fit.terms[:, [L1, L2, FATSO]] *= np.c_[spread, spread**2, spread]
        self._refresh(self.fits)

    def _spreads(self) -> np.ndarray:
        """Return what the prior's scale of each column is in each fold, beside that in all rows."""
        if self.problem.unit_length is None:
            return np.ones((len(self.fits), self.problem.size))
        shares = np.array([fit.mass / fit.mass.sum() for fit in self.fits])
        if self.needs_data:
            squares = shares @ self.columns**2
        else:
            squares = np.array([fit.hessian.gram.diagonal() / fit.mass.sum() for fit in self.fits])
        variances = squares - (shares @ self.columns) ** 2
        return np.sqrt(np.where(variances > CONSTANT, variances, 1.0))

    def _refresh(self, fits: list[_FoldFit]) -> None:
        """Compute the gradients of these folds from the data."""
        points = np.array([fit.x for fit in fits])
        used: Any = np.flatnonzero(points.any(0))
        used = used if len(used) < self.problem.size / FEW_USED else slice(None)
        linear = points[:, used] @ self.columns[:, used].T
        slopes = np.array([fit.slopes(own) for fit, own in zip(fits, linear, strict=True)])
        for fit, gradient in zip(fits, slopes @ self.columns, strict=True):
            fit.gradient = gradient

    def _solve(self, k: float) -> list[np.ndarray]:
        """Return each fold's mode at ``k``."""
        ratio, unsolved = self.problem.penalty.ratio, {fit: fit.terms_at(k) for fit in self.fits}
        for _ in range(MAX_STEPS):
            unsolved = {fit: t for fit, t in unsolved.items() if fit.step(t, ratio, self.floor)}
            if not unsolved:
                return [fit.x.copy() for fit in self.fits]
            if self.needs_data:
                self._refresh(list(unsolved))
        raise ConvergenceError(f"A fold was not solved in {MAX_STEPS} steps.")

    def scores(self, strengths: Sequence[float]) -> np.ndarray:
        """Return the mean held-out scores, folds by strengths, or raise `ConvergenceError`."""
        with np.errstate(all="ignore"):
            points = np.array([self._solve(k) for k in strengths])
            return np.array([fit.scores(points[:, i]) for i, fit in enumerate(self.fits)])
