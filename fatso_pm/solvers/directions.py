"""Search for a direction that the rules leave open and along which the loss does not rise.

That is a direction of recession, found by cutting planes: a linear program proposes a direction,
and each `SeparationOracle` answers with rows that it breaks.

See docs/mathematics.md, "Separated data".
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg, sparse

from fatso_pm.constraints.curved import Ball, Curved, Nonlinear, Semidefinite
from fatso_pm.constraints.feasibility import linear_program, unit_rows
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.linalg import TINY
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.faces import ABOVE, TIGHT
from fatso_pm.solvers.freedom import state_basis
from fatso_pm.solvers.margins import Margins
from fatso_pm.solvers.polyhedral import Program

# A Gram matrix's eigenvalues are rounding below this share of the largest. The largest counts as
# at least so much, as standardised columns have eigenvalues near 1 and all may be rounding.
NULL_EIGENVALUE = 1e-14
LEAST_TOP_EIGENVALUE = 10.0
# The slope that a unit row may have against a unit direction; ten times the linear program's.
SLACK = 1e-9
# Entries of a computed null vector below this are rounding.
NULL_ROUNDING = 1e-10
# Rounds of cutting planes, beyond one for each dimension.
MAX_ROUNDS = 500
# A few broken rows at a time keep the linear program small.
ROWS_PER_ROUND = 100
# The program's solution is the origin or has an entry of size 1, so halfway tells them apart.
OFF_ORIGIN = 0.5
# A general function is followed this far, in standardised coefficients.
DISTANCES = 10.0 ** np.arange(7)

# Given a direction, return rows ``a`` for which it breaks ``a @ direction <= 0``.
SeparationOracle = Callable[[np.ndarray], np.ndarray]


def free_basis(moving: np.ndarray, equalities: list[sparse.csr_array]) -> sparse.csr_array:
    """Span the directions that change only ``moving`` coordinates and none of the given rows."""
    q = len(moving)
    columns = np.flatnonzero(moving)
    equalities = [rows for rows in equalities if moving[rows.indices].any()]
    if not equalities:
        return sparse.csr_array(
            (np.ones(len(columns)), np.arange(len(columns)), np.r_[0, np.cumsum(moving)]),
            shape=(q, len(columns)),
        )
    A = sparse.vstack(equalities, format="csr")
    rules = ConstraintSet.between(A, 0.0, 0.0, [""] * A.shape[0], "")
    state = np.r_[np.where(moving, ABOVE, TIGHT), np.full(A.shape[0], TIGHT)]
    return state_basis(Program(rules, Penalty.none(q), None).rows, state, np.zeros(q))


def split_null(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis of a Gram matrix's null space, and columns that whiten the rest."""
    values, axes = np.linalg.eigh(gram)
    null = values < NULL_EIGENVALUE * values.max(initial=LEAST_TOP_EIGENVALUE)
    return axes[:, null], axes[:, ~null] / np.sqrt(values[~null])


def null_space(
    margins: Margins, basis: sparse.csr_array, counted: np.ndarray | bool = True
) -> np.ndarray:
    """Span the part of a basis's space along which no ``counted`` margin changes."""
    if not basis.shape[1] or not np.any(counted):
        return basis.toarray()
    null, _ = split_null(margins.gram(basis, counted))
    return basis @ null


def within(space: np.ndarray, x: np.ndarray) -> ConstraintSet:
    """Return the equalities that keep a point at ``x`` plus a combination of the columns."""
    moves = np.abs(space).max(axis=1) > NULL_ROUNDING
    eye = sparse.eye_array(len(x), format="csr")
    normals = sparse.csr_array(linalg.null_space(space[moves].T).T)
    A = sparse.vstack([eye[~moves], normals @ eye[moves]])
    return ConstraintSet.between(A, A @ x, A @ x, [""] * A.shape[0], "")


def _worst(rates: np.ndarray) -> np.ndarray:
    """Pick the rows that a direction breaks most, given their rates along it."""
    broken = np.flatnonzero(rates > SLACK)
    return broken[np.argsort(-rates[broken])[:ROWS_PER_ROUND]]


def breaks_rows(A: sparse.csr_array) -> SeparationOracle:
    """Object to directions along which some of ``A @ x`` rises."""
    A = unit_rows(A, np.zeros(A.shape[0]))[0]
    return lambda direction: A[_worst(A @ direction)].toarray()


def lowers_margins(margins: Margins) -> SeparationOracle:
    """Object to directions along which a margin falls."""

    def oracle(direction: np.ndarray) -> np.ndarray:
        falls = np.where(margins.pinned, 0.0, -margins.along(direction))
        return -margins.rows(_worst(falls))

    return oracle


def _leaves_cone(rule: Semidefinite, direction: np.ndarray) -> np.ndarray:
    """Return the rows ``-v' dM v <= 0`` for the negative eigenvectors of the matrix's change."""
    values, vectors = np.linalg.eigh(rule.matrix(direction) - rule.constant)
    vectors = vectors[:, values < 0]
    return -np.einsum("ia,qij,ja->aq", vectors, rule.slices(), vectors)


def _leaves_function(rule: Nonlinear, inside: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Follow the ray, and return rows that exclude it if it leaves the rule."""
    allowed = max(-rule.margin(inside), 0.0) + SLACK * rule.magnitude(inside)
    for distance in DISTANCES:
        point = inside + distance * direction
        if -rule.margin(point) <= allowed:
            continue
        # No ray of a convex set crosses a tangent plane outwards. Other sets give no such hint.
        tangents = rule.jacobian(point)[rule.values(point) > allowed]
        if rule.convex and (tangents @ direction > 0).any():
            return tangents
        return sparse.vstack([rule.inputs, -rule.inputs]).toarray()
    return np.zeros((0, len(direction)))


def leaves(rule: Curved, inside: np.ndarray) -> SeparationOracle:
    """Object to directions whose ray from the point ``inside`` leaves a curved rule."""
    assert not isinstance(rule, Ball)
    if isinstance(rule, Semidefinite):
        return partial(_leaves_cone, rule)
    return partial(_leaves_function, rule, inside)


def open_direction(space: np.ndarray, oracles: list[SeparationOracle]) -> np.ndarray | None:
    """Return a direction in the span of ``space`` that every oracle accepts, if there is one.

    Such directions form a cone. Unless that is the origin alone, a generic linear function or its
    negative is least on the surface of the unit cube. Rows join the program as they are broken.
    """
    dimension = space.shape[1]
    if not dimension:
        return None
    generic: np.ndarray = np.random.default_rng(0).standard_normal((dimension,))
    rows = np.zeros((0, dimension))
    for cost in (generic, -generic):
        for _ in range(MAX_ROUNDS + dimension):
            m = len(rows)
            z = linear_program(cost, rows, np.zeros(m), np.zeros(m, bool), bounds=(-1, 1)).x
            if z is None or np.abs(z).max() < OFF_ORIGIN:
                break
            new = np.vstack([oracle(space @ z) for oracle in oracles])
            new = new / np.maximum(np.linalg.norm(new, axis=1, keepdims=True), TINY) @ space
            new = new[new @ z > SLACK]
            if not len(new):
                return space @ z
            rows = np.vstack([rows, new])
        else:
            raise ConvergenceError(
                "Could not decide whether the data and the rules hold the unpenalised "
                "coefficients. Give them a prior, or bound them."
            )
    return None


class Rays:
    """The rays from ``inside`` that never leave the rules and move only ``moving`` coordinates.

    They also leave the rows of each matrix in ``fixed`` unchanged.
    """

    def __init__(
        self,
        rules: ConstraintSet,
        inside: np.ndarray,
        moving: np.ndarray,
        fixed: list[sparse.csr_array],
    ) -> None:
        moving = moving & ~np.isfinite(rules.box).all(axis=0)
        for rule in rules.curved:
            if isinstance(rule, Ball):
                moving[rule.columns] = False
        curved = tuple(rule for rule in rules.curved if not isinstance(rule, Ball))
        self.rules = replace(rules, curved=curved)
        self.inside = inside
        equalities = [rules.A[rules.equal]] if rules.equal.any() else []
        self.basis = free_basis(moving, [*equalities, *fixed])

    def _oracles(self) -> list[SeparationOracle]:
        rules = self.rules
        return [breaks_rows(rules.A), *(leaves(rule, self.inside) for rule in rules.curved)]

    def unseen(self, margins: Margins) -> np.ndarray | None:
        """Return a ray along which the likelihood is constant, if there is one."""
        return open_direction(null_space(margins, self.basis), self._oracles())

    def separating(self, margins: Margins) -> np.ndarray | None:
        """Return a ray along which the likelihood does not fall, if there is one."""
        space = null_space(margins, self.basis, margins.pinned)
        return open_direction(space, [*self._oracles(), lowers_margins(margins)])
