"""A Gaussian under equalities and at most one inequality: the set's mass, and exact draws.

Both are graphs, so the mean and the covariance may be random. See
docs/mathematics.md, "Random parameters in a restricted prior".
"""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy import linalg

from fatso_pm.constraints.feasibility import unit_rows
from fatso_pm.constraints.sets import TOLERANCE, ConstraintSet
from fatso_pm.distributions.bases import Base
from fatso_pm.distributions.boxes import log_box_mass
from fatso_pm.distributions.draws import truncated_normal
from fatso_pm.distributions.graph import constant, dot, double_precision, given_parameters
from fatso_pm.transforms.hull import CONSTANT_ROW_TOLERANCE, MAX_BLOCK, RANK_TOLERANCE


class Slab(NamedTuple):
    """The first of the independent ``rows`` equal ``values``.

    If there is one row more, it lies in the interval ``ends``.
    """

    rows: np.ndarray
    values: np.ndarray
    ends: tuple[float, float] | None


def as_slab(base: Base, rules: ConstraintSet) -> Slab | None:
    """Recognise a Gaussian base, under inequalities that all bound one linear function."""
    is_gaussian = base.op.name in ("normal", "multivariate_normal")
    if not is_gaussian or rules.curved or not 0 < len(rules) <= MAX_BLOCK:
        return None
    units = rules.units
    A, b = unit_rows(rules.in_units(units).A, rules.b)
    A, equal = A.toarray(), rules.equal
    E = linalg.orth(A[equal].T, RANK_TOLERANCE).T if equal.any() else A[:0]
    origin = np.linalg.lstsq(A[equal], b[equal], RANK_TOLERANCE)[0]
    G, h = A[~equal] - A[~equal] @ E.T @ E, (b - A @ origin)[~equal]
    lengths = np.linalg.norm(G, axis=1)
    moves = lengths > CONSTANT_ROW_TOLERANCE
    if not moves.any():
        return Slab(E / units, E @ origin, None) if len(E) else None
    G, h = G[moves] / lengths[moves, None], h[moves] / lengths[moves]
    sides = np.sign(G @ G[0])
    if np.abs(G - np.outer(sides, G[0])).max() > CONSTANT_ROW_TOLERANCE:
        return None
    lower, upper = -h[sides < 0].min(initial=np.inf), h[sides > 0].min()
    if upper - lower <= TOLERANCE:  # the two hide one more equality
        return Slab(np.r_[E, G[:1]] / units, np.r_[E @ origin, upper], None)
    return Slab(np.r_[E, G[:1]] / units, E @ origin, (lower, upper))


def _solve(triangle: Any, right: Any, size: int, lower: bool = True) -> Any:
    if size == 1:  # PyTensor takes long to compile its linear algebra
        return right / triangle[..., 0]
    return pt.linalg.solve_triangular(triangle, right, lower=lower, b_ndim=1)


class GaussianOnSlab:
    """With R the slab's rows, ``R @ x`` has the ``mean`` and the covariance ``root @ root.T``."""

    @double_precision()
    def __init__(self, base: Base, slab: Slab) -> None:
        self.base = base
        self.slab = slab
        location, spread = (param.astype("float64") for param in base.params)
        rows, k = constant(slab.rows), len(slab.values)
        if base.is_scalar:
            self.cross_covariance = rows * pt.atleast_1d(spread)[..., None, :] ** 2
        else:
            self.cross_covariance = rows @ spread
        covariance = dot(slab.rows, self.cross_covariance)
        self.root = pt.sqrt(covariance) if len(slab.rows) == 1 else pt.linalg.cholesky(covariance)
        self.mean = dot(slab.rows, location + np.zeros(base.p))

        # The last row's law, given the equalities.
        self.last_mean, self.last_sd = self.mean[..., -1:], self.root[..., -1, -1:]
        self.log_density = 0.0
        if k:
            triangle = self.root[..., :k, :k]
            scores = _solve(triangle, slab.values - self.mean[..., :k], k)
            log_sds = pt.log(pt.diagonal(triangle, axis1=-2, axis2=-1))
            self.log_density = -(scores**2 / 2 + log_sds).sum(-1)
            self.last_mean += (self.root[..., -1, :k] * scores).sum(-1, keepdims=True)

    @double_precision()
    def log_mass(self) -> Any:
        """Return the equalities' log density, plus the interval's log probability given them."""
        if self.slab.ends is None:
            return self.log_density
        interval = ConstraintSet.between(np.ones((1, 1)), *self.slab.ends, ["row"], "the slab")
        inside = np.clip(np.zeros(1), *self.slab.ends)
        return self.log_density + given_parameters(
            lambda held: log_box_mass(held, interval, ConstraintSet.everything(1), inside),
            pm.Normal.dist(self.last_mean, self.last_sd),
        )

    @double_precision()
    def draws(self, batch: tuple) -> Any:
        """Draw the rows' values, and move a draw of the base to them by its regression on them."""
        slab, size = self.slab, len(self.slab.rows)
        targets = constant(slab.values) + pt.zeros((*batch, 1))
        if slab.ends is not None:
            last = truncated_normal(self.last_mean, self.last_sd, *slab.ends, (*batch, 1))
            targets = pt.concatenate([targets, last], axis=-1) if len(slab.values) else last
        x = self.base.sized(batch).astype("float64")
        scores = _solve(self.root, targets - dot(slab.rows, x), size)
        weights = _solve(self.root.mT, scores, size, lower=False)
        return x + (weights[..., None] * self.cross_covariance).sum(-2)
