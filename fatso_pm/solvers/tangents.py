"""Planes that stand in for a curved rule near a point, and the curvature that they leave out.

Each kind of tangent has ``linearise(x)``, which gives a `Linearisation`; ``learn(duals)``, which
takes the multipliers that a solve found for its planes; and ``cutting``, which says whether its
planes hold on the whole set and so may be kept from step to step.

See docs/mathematics.md, "Curved rules".
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from fatso_pm.constraints.curved import Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.linalg import TINY

# Eigenvalues below this share of a typical coefficient are left to planes, not to curvature.
SMALL_EIGENVALUE = 1e-4
# An eigenvalue this far below zero, relative to the largest, is more than rounding.
NEGATIVE_EIGENVALUE = 1e-13
# Planes at less than this angle cannot share a load without multipliers that are mostly rounding.
PARALLEL = 1e-6
# An entry of a plane below this share of its largest, some 50 roundings, is zero.
ENTRY_ROUNDING = 1e-14
# An eigenvalue counts as at least this, which keeps the curvature, its reciprocal, finite.
LEAST_EIGENVALUE = 1e-100
# The offset that stands for a plane at infinity. Its square is still finite.
FARTHEST_PLANE = 1e100


class Linearisation(NamedTuple):
    """A curved rule near a point.

    Attributes
    ----------
    planes : ConstraintSet
        The linear rules that replace it.
    curvature : ndarray
        What it adds to the Lagrangian's Hessian, at the latest multipliers.
    gradient : ndarray
        What it adds to the Lagrangian's gradient through multipliers that are taken as known.
    """

    planes: ConstraintSet
    curvature: np.ndarray
    gradient: np.ndarray


def _planes(A: np.ndarray, b: np.ndarray, equal: np.ndarray, label: str) -> ConstraintSet:
    A = np.where(np.abs(A) > ENTRY_ROUNDING * np.abs(A).max(1, keepdims=True, initial=0), A, 0.0)
    return ConstraintSet(sparse.csr_array(A), b, equal, [label] * len(b), [label] * len(b))


def _last_of_each_direction(A: np.ndarray) -> np.ndarray:
    """Mark the rows that no later row is nearly parallel to."""
    unit = A / np.maximum(np.linalg.norm(A, axis=1, keepdims=True), TINY)
    return ~np.triu(unit @ unit.T > 1 - PARALLEL**2 / 2, 1).any(axis=1)


def _cone_curvature(
    slices: np.ndarray, null: np.ndarray, rest: np.ndarray, values: np.ndarray, dual: np.ndarray
) -> np.ndarray:
    """Return the Hessian ``2 tr(dual B_p diag(1 / values) B_q')``, with ``B_p = null' M_p rest``.

    ``slices`` are the matrix's derivatives ``M_p``. The eigenvectors ``null`` have vanishing
    eigenvalues and the multiplier ``dual``; the ``rest`` have the eigenvalues ``values``.
    """
    mixed = null.T @ slices @ rest / np.sqrt(np.maximum(values, LEAST_EIGENVALUE))
    return 2 * np.einsum("pak,ab,qbk->pq", mixed, dual, mixed, optimize=True)


class ConeTangent:
    """A semidefinite rule near a point where ``nullity`` eigenvalues vanish.

    That block of the matrix is held at zero. Where zeros of the penalty do the same, its
    multipliers are not unique, so they are found as corrections to ``dual``, which is valid.
    """

    cutting = False

    def __init__(self, rule: Semidefinite, nullity: int, dual: np.ndarray) -> None:
        self.rule = rule
        self.nullity = nullity
        self.dual = dual
        self.slices = rule.slices()

    def linearise(self, x: np.ndarray) -> Linearisation:
        """Hold the block on the smallest eigenvectors at ``x`` at zero."""
        values, vectors = np.linalg.eigh(self.rule.matrix(x))
        r = self.nullity
        null, rest = vectors[:, :r], vectors[:, r:]
        # Of all bases, the one nearest the axes keeps a zero row of the matrix exact.
        self.null = null = linalg.qr(null @ null.T, pivoting=True)[0][:, :r]
        i, j = np.triu_indices(r)
        block = null.T @ self.slices @ null
        dual = null.T @ self.dual @ null
        # A single eigenvalue needs only an inequality, whose multiplier is found afresh.
        equal = r > 1
        self.known_dual = dual if equal else np.zeros_like(dual)
        b = (null.T @ self.rule.constant @ null)[i, j]
        return Linearisation(
            planes=_planes(-block[:, i, j].T, b, np.full(len(b), equal), self.rule.label),
            curvature=_cone_curvature(self.slices, null, rest, values[r:], dual),
            gradient=-(block * self.known_dual).sum((1, 2)),
        )

    def learn(self, duals: np.ndarray) -> float:
        """Take the planes' multipliers; return the size of their wrong-signed part's gradient."""
        upper = np.zeros((self.nullity, self.nullity))
        upper[np.triu_indices(self.nullity)] = duals
        values, vectors = np.linalg.eigh(self.known_dual + (upper + upper.T) / 2)
        vectors = self.null @ vectors
        self.dual = vectors * np.maximum(values, 0) @ vectors.T
        negative_part = vectors * np.minimum(values, 0) @ vectors.T
        return float(np.abs(self.slices * negative_part).max())


class ConeCuts:
    """A semidefinite rule as planes ``v' matrix v >= 0``, each of which holds on the whole cone.

    Their multipliers always add up to a valid one for the cone. So this works where the rank is
    unclear, or where other rows share the load, at the price of more steps. ``length`` is a
    typical coefficient.
    """

    cutting = True

    def __init__(self, rule: Semidefinite, dual: np.ndarray, length: float) -> None:
        self.rule = rule
        self.dual = dual
        self.length = length
        self.slices = rule.slices()
        self.kept = self.vectors = np.zeros((0, len(dual)))

    def linearise(self, x: np.ndarray) -> Linearisation:
        """Add to the kept planes those of the eigenvalues that are negative or small at ``x``."""
        values, vectors = np.linalg.eigh(self.rule.matrix(x))
        small = values < SMALL_EIGENVALUE * self.length
        broken = values < -NEGATIVE_EIGENVALUE * np.abs(values).max()
        null = vectors[:, small]
        dual = null.T @ self.dual @ null
        # The multiplier's axes and their diagonals can express any multiplier close to it.
        axes = (null @ np.linalg.eigh(dual).eigenvectors).T
        diagonals = [a + sign * b for a, b in itertools.combinations(axes, 2) for sign in (1, -1)]
        V = np.vstack([self.kept, vectors[:, broken].T, axes, *diagonals])
        A = -np.einsum("ai,qij,aj->aq", V, self.slices, V)
        distinct = _last_of_each_direction(A)
        # Dropping a plane that cut off a step would let the steps go round in circles.
        self.permanent = np.flatnonzero(distinct) < len(self.kept) + broken.sum()
        self.vectors = V[distinct]
        b = np.einsum("ai,ij,aj->a", self.vectors, self.rule.constant, self.vectors)
        return Linearisation(
            planes=_planes(A[distinct], b, np.zeros(len(b), bool), self.rule.label),
            curvature=_cone_curvature(self.slices, null, vectors[:, ~small], values[~small], dual),
            gradient=np.zeros_like(x),
        )

    def learn(self, duals: np.ndarray) -> float:
        """Sum the planes' multipliers into the cone's; return 0, as none has the wrong sign."""
        self.dual = self.vectors.T * np.maximum(duals, 0) @ self.vectors
        self.kept = self.vectors[self.permanent | (duals > 0)]
        return 0.0


class FunctionTangent:
    """A general rule near a point, whose curvature comes from differences over ``step``.

    If ``cutting``, old planes stay in place of that curvature, which also handles corners.
    """

    def __init__(self, rule: Nonlinear, step: float, cutting: bool) -> None:
        self.rule = rule
        self.step = step
        self.cutting = cutting
        self.duals = np.zeros(0)
        self.planes: list[ConstraintSet] = []

    def linearise(self, x: np.ndarray) -> Linearisation:
        """Replace each of the rule's functions by its first-order expansion at ``x``."""
        rule = self.rule
        A = rule.jacobian(x)
        curvature = np.zeros((len(x), len(x)))
        if self.duals.any() and not self.cutting:
            for j in rule.columns:
                nudge = self.step * np.eye(1, len(x), j)[0]
                change = rule.jacobian(x + nudge) - rule.jacobian(x - nudge)
                curvature[j] = self.duals @ change / (2 * self.step)
        b = np.minimum(A @ x - rule.values(x), FARTHEST_PLANE)
        newest = _planes(A, b, np.full(len(A), rule.equality), rule.label)
        self.planes = [*self.planes, newest] if self.cutting else [newest]
        return Linearisation(
            planes=ConstraintSet.intersection(self.planes),
            curvature=(curvature + curvature.T) / 2,
            gradient=np.zeros_like(x),
        )

    def learn(self, duals: np.ndarray) -> float:
        """Keep the planes' multipliers for the curvature; return 0, as none has the wrong sign."""
        self.duals = duals
        return 0.0


Tangent = ConeTangent | ConeCuts | FunctionTangent
