"""Planes that stand in for a curved rule near a point, and the curvature that they leave out."""

import itertools

import numpy as np
from scipy import linalg, sparse

from fatso_pm.constraints.curved import Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet

# Eigenvalues below this share of a typical coefficient are left to planes, not to curvature.
SMALL_EIGENVALUE = 1e-4
# An eigenvalue this far below zero, relative to the largest, is more than rounding.
NEGATIVE_EIGENVALUE = 1e-13
# Planes at less than this angle cannot share a load without multipliers that are mostly rounding.
PARALLEL = 1e-6


def _rows(A: np.ndarray, b: np.ndarray, equal: np.ndarray, label: str) -> ConstraintSet:
    A = np.where(np.abs(A) > 1e-14 * np.abs(A).max(1, keepdims=True, initial=0), A, 0.0)
    return ConstraintSet(sparse.csr_array(A), b, equal, [label] * len(b), [label] * len(b))


def _last_of_each_direction(A: np.ndarray) -> np.ndarray:
    """Mark the rows that no later row is nearly parallel to."""
    unit = A / np.maximum(np.linalg.norm(A, axis=1, keepdims=True), 1e-300)
    return ~np.triu(unit @ unit.T > 1 - PARALLEL**2 / 2, 1).any(axis=1)


def _bend(
    slices: np.ndarray, null: np.ndarray, rest: np.ndarray, values: np.ndarray, dual: np.ndarray
) -> np.ndarray:
    """Return the curvature that ``dual`` meets on a cone, where ``rest`` has these eigenvalues."""
    mixed = null.T @ slices @ rest / np.sqrt(np.maximum(values, 1e-100))
    return 2 * np.einsum("pak,ab,qbk->pq", mixed, dual, mixed, optimize=True)


class ConeTangent:
    """A semidefinite rule near a point where ``nullity`` eigenvalues vanish.

    That block of the matrix is held at zero. Where zeros of the penalty do the same, its
    multipliers are not unique, so they are found as corrections to ``dual``, which is valid.
    """

    keep = False

    def __init__(self, rule: Semidefinite, nullity: int, dual: np.ndarray) -> None:
        self.rule, self.nullity, self.dual, self.slices = rule, nullity, dual, rule.slices()

    def linearise(self, x: np.ndarray) -> tuple[ConstraintSet, np.ndarray, np.ndarray]:
        """Return the tangent rows, the curvature, and the force of the known multipliers."""
        values, vectors = np.linalg.eigh(self.rule.matrix(x))
        r = self.nullity
        null, rest = vectors[:, :r], vectors[:, r:]
        # Of all bases, the one nearest the axes keeps a zero row of the matrix exact.
        self.null = null = linalg.qr(null @ null.T, pivoting=True)[0][:, :r]
        i, j = np.triu_indices(r)
        block = null.T @ self.slices @ null
        dual = null.T @ self.dual @ null
        bend = _bend(self.slices, null, rest, values[r:], dual)
        self.known = dual * (r > 1)
        b = (null.T @ self.rule.constant @ null)[i, j]
        rows = _rows(-block[:, i, j].T, b, np.full(len(b), r > 1), self.rule.label)
        return rows, bend, -(block * self.known).sum((1, 2))

    def learn(self, duals: np.ndarray) -> float:
        """Take the rows' multipliers, and return the force of their wrong-signed part."""
        upper = np.zeros((self.nullity,) * 2)
        upper[np.triu_indices(self.nullity)] = duals
        values, vectors = np.linalg.eigh(self.known + (upper + upper.T) / 2)
        vectors = self.null @ vectors
        self.dual = vectors * np.maximum(values, 0) @ vectors.T
        return float(np.abs(self.slices * (vectors * np.minimum(values, 0) @ vectors.T)).max())


class ConeCuts:
    """A semidefinite rule as planes ``v' matrix v >= 0``, each of which holds on the whole cone.

    Their multipliers always add up to a valid one for the cone. So this works where the rank is
    unclear, or where other rows share the load, at the price of more steps.
    """

    keep = True

    def __init__(self, rule: Semidefinite, dual: np.ndarray, length: float) -> None:
        self.rule, self.dual, self.length, self.slices = rule, dual, length, rule.slices()
        self.kept = self.vectors = np.zeros((0, len(dual)))

    def linearise(self, x: np.ndarray) -> tuple[ConstraintSet, np.ndarray, np.ndarray]:
        values, vectors = np.linalg.eigh(self.rule.matrix(x))
        small = values < SMALL_EIGENVALUE * self.length
        null, broken = vectors[:, small], values < -NEGATIVE_EIGENVALUE * np.abs(values).max()
        dual = null.T @ self.dual @ null
        # The multiplier's axes and their diagonals can express any multiplier close to it.
        axes = (null @ np.linalg.eigh(dual)[1]).T
        diagonals = [a + sign * b for a, b in itertools.combinations(axes, 2) for sign in (1, -1)]
        V = np.vstack([self.kept, vectors[:, broken].T, axes, *diagonals])
        A = -np.einsum("ai,qij,aj->aq", V, self.slices, V)
        distinct = _last_of_each_direction(A)
        # Dropping a plane that cut off a step would let the steps go round in circles.
        self.always = np.flatnonzero(distinct) < len(self.kept) + broken.sum()
        self.vectors, V, A = V[distinct], V[distinct], A[distinct]
        b = np.einsum("ai,ij,aj->a", V, self.rule.constant, V)
        bend = _bend(self.slices, null, vectors[:, ~small], values[~small], dual)
        return _rows(A, b, np.zeros(len(b), bool), self.rule.label), bend, 0 * x

    def learn(self, duals: np.ndarray) -> float:
        self.dual = self.vectors.T * np.maximum(duals, 0) @ self.vectors
        self.kept = self.vectors[self.always | (duals > 0)]
        return 0.0


class FunctionTangent:
    """A general rule near a point. With ``keep``, old planes stay, which also handles corners."""

    def __init__(self, rule: Nonlinear, step: float, keep: bool) -> None:
        self.rule, self.step, self.keep = rule, step, keep
        self.duals = np.zeros(0)
        self.planes: list[ConstraintSet] = []

    def linearise(self, x: np.ndarray) -> tuple[ConstraintSet, np.ndarray, np.ndarray]:
        rule, bend = self.rule, np.zeros((len(x),) * 2)
        A = rule.jacobian(x)
        if self.duals.any() and not self.keep:
            for j in rule.columns:
                nudge = self.step * np.eye(1, len(x), j)[0]
                change = rule.jacobian(x + nudge) - rule.jacobian(x - nudge)
                bend[j] = self.duals @ change / (2 * self.step)
        b = np.minimum(A @ x - rule.values(x), 1e100)
        plane = _rows(A, b, np.full(len(A), rule.equality), rule.label)
        self.planes = [*self.planes, plane] if self.keep else [plane]
        return ConstraintSet.intersection(self.planes), (bend + bend.T) / 2, 0 * x

    def learn(self, duals: np.ndarray) -> float:
        self.duals = duals
        return 0.0


Tangent = ConeTangent | ConeCuts | FunctionTangent
