"""Approximate minima under curved rules: Clarabel for cones, SLSQP for general functions.

See docs/mathematics.md, "Curved rules".
"""

from typing import Any

import clarabel
import numpy as np
from scipy import optimize, sparse

from fatso_pm.constraints.curved import Nonlinear, Semidefinite
from fatso_pm.constraints.feasibility import cone_program, cone_rows, padded
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.linalg import TINY
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.polyhedral import Program
from fatso_pm.solvers.quadratic import DenseQuadratic

# SLSQP runs until an objective near 1 changes by rounding alone.
SLSQP_TOLERANCE = 1e-15
MAX_SLSQP_STEPS = 500
# A function that is infinite outside its domain shows SLSQP this violation instead.
WORST_VIOLATION = 1e30
# A rule is scaled by its Jacobian this far from the start, in typical coefficients, since at the
# start itself (often the origin) that may vanish.
JACOBIAN_OFFSET = 0.1
# SLSQP sees a group's corner rounded within this share of a typical coefficient.
ROUNDED_CORNER = 1e-6

# Below this share of a typical curvature, an eigenvalue's direction is not estimable.
FLAT_EIGENVALUE = 1e-10
# The draws of all the Gaussians together, and the most numbers in those of any one (8 MB).
MONTE_CARLO_DRAWS = 100_000
MAX_DRAWN_NUMBERS = 10**6
# Besides its best draw, each Gaussian gives this many arbitrary ones.
ARBITRARY_STARTS = 2
# The Gaussians' spreads, from that at which a draw moves by a typical coefficient: the narrowest
# divides it by the first number, and the others lie the second number apart, around it.
NARROWEST_DIVISOR = 10
SPREAD_FACTOR = 3


def _groups(penalty: Penalty) -> tuple[sparse.csr_array, list[np.ndarray]]:
    """Return the map to the penalty's coordinates, and those of each group that has a cone."""
    if (groups := penalty.groups) is None:
        return sparse.eye_array(len(penalty.l1), format="csr"), []
    in_cone = penalty.kinked & ~groups.is_plain
    members = np.split(groups.members, groups.starts[1:-1])
    return groups.root, [own for own in members if in_cone[own[0]]]


class Lifted:
    """A program in epigraph form: a smooth one over ``v = (x, t)``, with linear rules.

    Each row with two finite slopes gets a variable ``t >= abs(r)`` for its residual ``r``, since
    ``max(low * r, high * r) = (high + low) / 2 * r + (high - low) / 2 * abs(r)``. After those,
    each group of the penalty gets one above its length, which is a cone and no linear rule.

    Attributes
    ----------
    length, unit : float
        ``v`` is divided by ``length`` and the objective by ``unit``, to bring both near 1.
    q, width : int
        The sizes of ``x`` and of ``v``.
    soft, soft_h : sparse array, ndarray
        The residuals ``r`` are ``soft @ x - soft_h``. Those of single coordinates come first.
    A, b, equal : sparse array, ndarray, ndarray of bool
        The rules are ``A @ v <= b``, with equality where ``equal``.
    hessian, cost : ndarray
        The objective is ``x' hessian x / 2 + cost' v``, plus half of FATSO's squared norm.
    fatso, ratio, fatso_sizes : sparse array, float, ndarray
        Its sum of squares is that of ``fatso @ x``, and its sum of sizes is ``fatso_sizes @ v``.
    groups : list of sparse arrays
        For each group, the rows on ``v`` of its variable and then of its coordinates.
    """

    def __init__(self, program: Program, quadratic: DenseQuadratic, k: float) -> None:
        rows = program.at_strength(k)
        penalty = program.penalty.times(k)
        self.q = q = quadratic.size
        self.length = quadratic.scale / quadratic.curvature
        self.unit = quadratic.scale * self.length
        matrix = program.matrix(np.ones(q))
        h = rows.h / self.length
        hard = np.isinf(rows.high) & ~rows.ball
        soft = np.isfinite(rows.high) & (rows.high > rows.low)
        root, members = _groups(penalty)
        alone = np.ones(q, bool) if penalty.groups is None else penalty.groups.is_plain
        soft[:q] = (penalty.kinked & alone) | program.in_ball
        n_soft = int(soft.sum())
        self.width = q + n_soft + len(members)
        variables = sparse.eye_array(self.width, format="csr")
        self.groups = [
            sparse.vstack([variables[[place]], padded(root[own], self.width)], format="csr")
            for place, own in enumerate(members, q + n_soft)
        ]
        first = [own[0] for own in members]
        self.soft, self.soft_h = matrix[soft], h[soft]

        # These rows pick from v the absolute values of the kinked coordinates.
        kinked = np.flatnonzero(soft[:q])
        sizes = variables[q : q + len(kinked)]
        eye = sparse.eye_array(n_soft, self.width - q)
        self.A = sparse.vstack(
            [
                padded(matrix[hard], self.width),
                matrix[rows.ball][:, kinked] @ sizes,
                sparse.hstack([self.soft, -eye]),
                sparse.hstack([-self.soft, -eye]),
            ],
            format="csr",
        )
        self.b = np.concatenate([h[hard], h[rows.ball], h[soft], -h[soft]])
        self.equal = np.zeros(len(self.b), bool)
        self.equal[: hard.sum()] = np.isinf(rows.low[hard])

        mean_slope = (rows.high[soft] + rows.low[soft]) / 2
        half_jump = (rows.high - rows.low)[soft] / 2
        half_jump[: len(kinked)] *= alone[kinked]
        linear = quadratic.linear + mean_slope @ self.soft
        self.cost = np.r_[linear, half_jump, penalty.l1[first]] / quadratic.scale
        self.hessian = (quadratic.hessian + np.diag(penalty.l2)) / quadratic.curvature
        weights = penalty.fatso / quadratic.curvature**0.5
        self.fatso = sparse.diags_array(weights) @ root
        self.ratio = penalty.ratio
        self.fatso_sizes = (weights * alone)[kinked] @ sizes
        self.fatso_sizes[q + n_soft :] = weights[first]

    def value_and_gradient(self, v: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective and its gradient, which has the form of `net_weights`."""
        x = v[: self.q]
        s1 = self.fatso_sizes @ v
        weighted = self.fatso @ x
        s2 = weighted @ weighted
        root = np.sqrt(s1**2 + (self.ratio**2 - 1) * s2 + TINY)
        norm = (s1 + root) / (self.ratio + 1)
        gradient = self.cost.copy()
        gradient[: self.q] += self.hessian @ x
        gradient += norm**2 / root * self.fatso_sizes
        gradient[: self.q] += (self.ratio - 1) * norm / root * (weighted @ self.fatso)
        return x @ self.hessian @ x / 2 + self.cost @ v + norm**2 / 2, gradient


def _fatso_cone(lifted: Lifted) -> tuple[Any, np.ndarray, Any]:
    """Return Clarabel's block that holds FATSO's norm below one more variable ``t``, after ``v``.

    The norm is at most t when ``(M - 1) S2 <= t s``, where ``s = (M + 1) t - 2 S1``. That is the
    second-order cone ``(t - s)**2 + 4 (M - 1) S2 <= (t + s)**2``.
    """
    n = lifted.width
    t = np.eye(1, n + 1, n)[0]
    s = (lifted.ratio + 1) * t - 2 * np.append(lifted.fatso_sizes, 0.0)
    squares = padded(2 * (lifted.ratio - 1) ** 0.5 * lifted.fatso, n + 1)
    rows = -sparse.vstack([sparse.csr_array([t + s, t - s]), squares])
    return rows, np.zeros(lifted.q + 2), clarabel.SecondOrderConeT(lifted.q + 2)


def _dual_matrices(packed: np.ndarray, cones: list[Semidefinite]) -> list[np.ndarray]:
    """Unpack Clarabel's leading multipliers: lower triangles, times √2 off the diagonal."""
    duals = []
    for cone in cones:
        i, j = np.tril_indices(len(cone.constant))
        dual = np.zeros(cone.constant.shape)
        dual[i, j] = dual[j, i] = packed[: len(i)] / np.where(i == j, 1.0, np.sqrt(2))
        duals.append(dual)
        packed = packed[len(i) :]
    return duals


def solve_cones(lifted: Lifted, cones: list[Semidefinite]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return Clarabel's solution, and its multiplier matrix for each cone."""
    A, b, equal = lifted.A, lifted.b, lifted.equal
    blocks: list[tuple[Any, np.ndarray, Any]] = []
    for cone in cones:
        rows, constant, _ = cone_rows(cone)
        blocks.append(
            (rows, constant / lifted.length, clarabel.PSDTriangleConeT(len(cone.constant)))
        )
    blocks.append((A[equal], b[equal], clarabel.ZeroConeT(int(equal.sum()))))
    blocks.append((A[~equal], b[~equal], clarabel.NonnegativeConeT(int((~equal).sum()))))
    for rows in lifted.groups:
        blocks.append((-rows, np.zeros(rows.shape[0]), clarabel.SecondOrderConeT(rows.shape[0])))
    hessian = sparse.csr_array(lifted.hessian)
    cost = lifted.cost
    if lifted.fatso_sizes.any():
        blocks.append(_fatso_cone(lifted))
        # Of the variables after x, only the norm's bound is squared in the objective.
        squared = np.append(np.zeros(lifted.width - lifted.q), 1.0)
        hessian = sparse.block_diag([hessian, sparse.diags_array(squared)])
        cost = np.append(cost, 0.0)
    result = cone_program(hessian, cost, blocks)
    duals = _dual_matrices(np.array(result.z) * lifted.unit / lifted.length, cones)
    return lifted.length * np.array(result.x[: lifted.q]), duals


def _linear_condition(kind: str, A: np.ndarray, b: np.ndarray) -> dict:
    """Write ``A @ v == b`` or ``A @ v <= b`` for SciPy."""
    return {"type": kind, "fun": lambda v: b - A @ v, "jac": lambda v: -A}


def _group_condition(rows: np.ndarray) -> dict:
    """Write for SciPy that the first of ``rows @ v`` exceeds the smoothed length of the rest."""

    def length(v: np.ndarray) -> float:
        return float(np.hypot(np.linalg.norm(rows[1:] @ v), ROUNDED_CORNER))

    return {
        "type": "ineq",
        "fun": lambda v: rows[0] @ v - length(v),
        "jac": lambda v: rows[0] - (rows[1:] @ v) @ rows[1:] / length(v),
    }


def _curved_condition(rule: Semidefinite | Nonlinear, lifted: Lifted, start: np.ndarray) -> dict:
    """Write a curved rule for SciPy, scaled to a Jacobian near 1; a cone by its eigenvalues."""
    q, length = lifted.q, lifted.length

    def values(v: np.ndarray) -> np.ndarray:
        if isinstance(rule, Nonlinear):
            return np.maximum(-rule.values(length * v[:q]), -WORST_VIOLATION)
        return np.linalg.eigvalsh(rule.matrix(length * v[:q]))

    def jacobian(v: np.ndarray) -> np.ndarray:
        if isinstance(rule, Nonlinear):
            rows = -rule.jacobian(length * v[:q])
        else:
            vectors = np.linalg.eigh(rule.matrix(length * v[:q])).eigenvectors
            rows = np.einsum("ia,qij,ja->aq", vectors, rule.slices(), vectors)
        return np.pad(length * rows, [(0, 0), (0, lifted.width - q)])

    size = np.abs(jacobian(start + JACOBIAN_OFFSET)).max() or 1.0
    return {
        "type": "eq" if getattr(rule, "equality", False) else "ineq",
        "fun": lambda v: values(v) / size,
        "jac": lambda v: jacobian(v) / size,
    }


def solve_general(
    lifted: Lifted, curved: list[Semidefinite | Nonlinear], start: np.ndarray
) -> np.ndarray:
    """Return SLSQP's solution from ``start``."""
    length = lifted.length
    v = np.r_[start / length, np.abs(lifted.soft @ start / length - lifted.soft_h)]
    v = np.r_[v, [np.linalg.norm(rows[1:, : lifted.q] @ start) / length for rows in lifted.groups]]
    A = lifted.A.toarray()
    conditions = [
        _linear_condition(kind, A[which], lifted.b[which])
        for kind, which in (("eq", lifted.equal), ("ineq", ~lifted.equal))
        if which.any()
    ]
    conditions += [_group_condition(rows.toarray()) for rows in lifted.groups]
    conditions += [_curved_condition(rule, lifted, v) for rule in curved]
    result = optimize.minimize(
        lifted.value_and_gradient,
        v,
        jac=True,
        method="SLSQP",
        constraints=conditions,
        options={"ftol": SLSQP_TOLERANCE, "maxiter": MAX_SLSQP_STEPS},
    )
    return length * result.x[: lifted.q]


def _inequalities(rules: ConstraintSet) -> ConstraintSet:
    """Return the rules without their equalities."""
    is_equality = [*rules.equal, *(getattr(rule, "equality", False) for rule in rules.curved)]
    return rules.subset([i for i, equality in enumerate(is_equality) if not equality])


def initial_estimators(rules: ConstraintSet, quadratic: DenseQuadratic) -> list[np.ndarray]:
    """Return the least squares estimate, then the best feasible draws from Gaussians about it.

    These are the initial estimators of the constrained lasso paper's Remark 2. Wider Gaussians
    follow the paper's, so that distant parts of a set are tried too. Each has the covariance
    ``spread**2 * inv(hessian)``.
    """
    q = quadratic.size
    rng = np.random.default_rng(0)
    values, vectors = np.linalg.eigh(quadratic.hessian)
    values = np.where(values > FLAT_EIGENVALUE * quadratic.curvature, values, quadratic.curvature)
    estimate = -vectors @ (quadratic.linear @ vectors / values)
    # Draws never meet an equality; the local solver restores those.
    inequalities = _inequalities(rules)
    typical = quadratic.scale / quadratic.curvature**0.5
    spreads = (
        min(1.0, typical / NARROWEST_DIVISOR),
        typical / SPREAD_FACTOR,
        typical,
        SPREAD_FACTOR * typical,
    )
    n_draws = min(MONTE_CARLO_DRAWS // len(spreads), MAX_DRAWN_NUMBERS // q)
    starts = [estimate]
    for spread in spreads:
        noise = rng.normal(size=(n_draws, q))
        draws = estimate + spread * (noise / np.sqrt(values)) @ vectors.T
        feasible = draws[inequalities.contains(draws)]
        if len(feasible):
            starts.append(feasible[quadratic.value(feasible).argmin()])
            starts.extend(feasible[:ARBITRARY_STARTS])
        else:
            starts.extend(draws[:ARBITRARY_STARTS])
    return starts
