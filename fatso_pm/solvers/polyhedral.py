"""Minimise a quadratic plus a penalty under linear rules and L1 balls, and verify the answer."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.active_set import pivot
from fatso_pm.solvers.descent import descend_gram
from fatso_pm.solvers.faces import ABSENT, TIGHT, Rows, build_face, locate
from fatso_pm.solvers.quadratic import MAX_GRAM, DataQuadratic, Quadratic
from fatso_pm.solvers.wide import box_residual, solve_wide

TARGET = 1e-11
ACCEPTED = 1e-8
MAX_ROUNDS = 300
# Forces that cancel leave rounding behind. With this share of the largest in the scale of the
# residuals, `ACCEPTED` allows 1e-14 of that force, which is some 50 roundings.
CANCELLATION = 1e-6
# The share of the largest force in the pivoting's tolerances, on the first and later attempts.
COARSENESS = (1.0, 3e-2, 1e-3)


class Hinges(NamedTuple):
    """A piecewise-linear loss: the sum of ``max(low * r, high * r)``, ``r = matrix @ x - h``."""

    matrix: sparse.csr_array
    h: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Solution:
    """A verified minimum, with the rows of the program that found it.

    ``tight`` marks the rows on their corners, and ``state`` the working set among them.
    ``pull`` is the loss's gradient plus the rules' forces. Curved rules add ``bend`` to the
    Hessian on the face.
    """

    x: np.ndarray
    optimality: float
    program: "Program"
    state: np.ndarray
    tight: np.ndarray
    duals: np.ndarray
    pull: np.ndarray
    threshold: np.ndarray
    bend: np.ndarray | None = None


@kernel()
def _forces(rows: Rows, x: np.ndarray, duals: np.ndarray, reach: float) -> tuple:
    """Return the rules' forces, the balls' L1 weights, the worst violation and the largest force.

    Each multiplier is first forced into the range that its row's position allows.
    """
    q = len(x)
    force, l1, violation, strongest = np.zeros(q), np.zeros(q), 0.0, 0.0
    for r in range(q, len(duals)):
        value, size = -rows.h[r], abs(rows.h[r]) + 1e-2 * reach
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            term = rows.data[e] * x[rows.indices[e]]
            value += abs(term) if rows.ball[r] else term
            size += abs(term)
        dual = min(max(duals[r], rows.low[r]), rows.high[r])
        if abs(value) > 1e-11 * size:
            dual = rows.high[r] if value > 0 else rows.low[r]
            if abs(dual) == np.inf:
                dual, violation = 0.0, max(violation, abs(value) / size)
        strongest = max(strongest, abs(dual))
        target = l1 if rows.ball[r] else force
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            target[rows.indices[e]] += dual * rows.data[e]
    return force, l1, violation, strongest


class Program:
    """The rows of one problem, laid out once and solved for any quadratic and strength.

    They come in the order: coordinates, linear rules, balls, fused differences, hinges.
    """

    def __init__(self, rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None) -> None:
        self.rules, self.penalty, self.hinges = rules, penalty, hinges
        q, m = rules.size, len(rules.b)
        balls = [rule for rule in rules.curved if isinstance(rule, Ball)]
        parts = [Hinges(rules.A, rules.b, np.where(rules.equal, -np.inf, 0), np.full(m, np.inf))]
        for ball in balls:
            row = sparse.csr_array(ball.weights[None])
            parts.append(Hinges(row, np.array([ball.radius]), np.zeros(1), np.array([np.inf])))
        first = q + m + len(balls)
        if penalty.differences is not None:
            ones = np.ones(penalty.differences.shape[0])
            parts.append(Hinges(penalty.differences, 0 * ones, -ones, ones))
        self.fused = slice(first, q + sum(len(part.h) for part in parts))
        if hinges is not None:
            parts.append(hinges)

        widths = np.concatenate([np.ones(q, int), *(np.diff(p.matrix.indptr) for p in parts)])
        data = np.concatenate([np.ones(q), *(p.matrix.data for p in parts)])
        owner = np.repeat(np.arange(len(widths)), widths)
        lengths = np.sqrt(np.bincount(owner, data**2, len(widths)))
        self.lengths = lengths = np.where(lengths > 0, lengths, 1.0)
        h = np.concatenate([np.zeros(q), *(p.h for p in parts)])
        self.rows = Rows(
            np.concatenate([[0], np.cumsum(widths)]),
            np.concatenate([np.arange(q), *(p.matrix.indices for p in parts)]),
            data / lengths[owner],
            h / lengths,
            np.concatenate([-penalty.l1, *(p.low for p in parts)]) * lengths,
            np.concatenate([penalty.l1, *(p.high for p in parts)]) * lengths,
            np.isin(np.arange(len(widths)), np.arange(q + m, first)),
        )
        self.exact_rows = self.rows._replace(data=data, h=h)
        self.in_ball = sum((ball.weights for ball in balls), np.zeros(q)) > 0
        self.separable = rules.is_box and len(parts) == 1

    def matrix(self, x: np.ndarray) -> sparse.csr_array:
        """Return all rows, with the balls linearised at ``x``."""
        rows = self.rows
        signs = np.where(np.repeat(rows.ball, np.diff(rows.indptr)), np.sign(x)[rows.indices], 1.0)
        return sparse.csr_array(
            (rows.data * signs, rows.indices, rows.indptr), (len(rows.h), len(x))
        )

    def at_strength(self, k: float) -> Rows:
        """Return the rows with the penalty multiplied by ``k``."""
        factor = np.ones(len(self.rows.h))
        factor[: self.rules.size] = factor[self.fused] = k
        return self.rows._replace(low=self.rows.low * factor, high=self.rows.high * factor)

    def solve(self, quadratic: Quadratic, k: float, start: "np.ndarray | Solution") -> Solution:
        """Minimise ``quadratic + k * penalty``, from a feasible point or an earlier solution."""
        return _Run(self, quadratic, k, start).solve()


class _Run:
    """One solve: grow the working set, pivot, verify, and repeat until nothing is left."""

    def __init__(
        self, program: Program, quadratic: Quadratic, k: float, start: np.ndarray | Solution
    ) -> None:
        self.program, self.quadratic = program, quadratic
        self.penalty, self.rows = program.penalty.times(k), program.at_strength(k)
        self.x = np.array(start.x if isinstance(start, Solution) else start, dtype=float)
        q, m = len(self.x), len(self.rows.h)
        self.first_size, self.stiffness = np.abs(self.x).max(), 1.0
        self.kinked = self.penalty.kinked | program.in_ball
        self.duals = np.zeros(m)
        absent = np.diff(self.rows.indptr) == 0
        absent[:q], absent[program.fused] = ~self.kinked, absent[program.fused] | (k == 0)
        self.state = np.where(absent, ABSENT, TIGHT)
        if isinstance(start, Solution) and start.program is program:
            known = ~absent & (start.state != ABSENT)
            self.state[known] = start.state[known]
        self.gradient = quadratic.gradient(self.x)
        self.rough_rounds = 0 if isinstance(start, Solution) else 20
        # Along a path a larger Gram matrix pays for its memory.
        self.limit = min(MAX_GRAM, quadratic.gram_limit * (1 + isinstance(start, Solution)))

    @property
    def reach(self) -> float:
        """The size against which a coordinate is mere rounding."""
        typical = self.quadratic.scale / self.quadratic.curvature
        return float(np.abs(self.x).max() + typical / 10) / self.stiffness

    @property
    def scale(self) -> float:
        """The size against which a force is mere rounding."""
        return self.quadratic.scale + np.abs(self.gradient).max() + CANCELLATION * self.term

    def residuals(self) -> tuple[np.ndarray, float]:
        """Recompute the optimality conditions: each coordinate's residual, and the violation."""
        self.threshold, l2 = self.penalty.net(self.x)
        # A point that has run off along a flat direction must not excuse its own rounding.
        self.term = self.quadratic.largest_term(np.minimum(np.abs(self.x), self.first_size))
        if self.program.separable:
            (lower, upper), violation, self.pull = self.program.rules.box, 0.0, self.gradient
            strongest = 0.0
        else:
            force, l1, violation, strongest = _forces(self.rows, self.x, self.duals, self.reach)
            self.pull, self.threshold = self.gradient + force, self.threshold + l1
            lower, upper = np.array(-np.inf), np.array(np.inf)
        residuals = box_residual(self.pull + l2 * self.x, self.x, self.threshold, lower, upper)
        held = self.threshold * (self.x != 0) + l2 * np.abs(self.x)
        return residuals / (self.scale + held + CANCELLATION * strongest), violation

    def wanted(self, residuals: np.ndarray) -> np.ndarray:
        """Choose the coordinates for the Gram matrix: those in use and the worst of the rest."""
        q = len(self.x)
        if q <= 256:
            return np.arange(q)
        needed = (self.x != 0) | ~self.kinked
        outside = ~needed & (self.quadratic.slot < 0)
        if not (residuals[outside] > TARGET).any():
            return np.flatnonzero(needed)
        # Near misses come along, since they tend to be wanted next.
        urgency = np.where(outside, np.abs(self.pull) / (self.threshold + 1e-300), -1.0)
        urgency[(residuals <= TARGET) & (urgency > 1)] = -1.0
        most = min(q - 1, max(50, min(needed.sum(), (self.limit - needed.sum()) // 2)))
        best = np.argpartition(-urgency, most)[:most]
        needed[best[urgency[best] > 0.8]] = True
        return np.flatnonzero(needed)

    def terms(self) -> np.ndarray:
        penalty = self.penalty
        return np.column_stack([penalty.l1, penalty.l2, penalty.fatso, *self.program.rules.box])

    def descend(self, tolerance: float) -> None:
        """Approach the answer by coordinate descent, and keep the working gradient current."""
        quadratic, cached = self.quadratic, self.quadratic.cached
        x, gradient = self.x[cached], self.gradient[cached]
        sums, rounds = np.array(self.penalty.sums(self.x)), min(20, 1 + 10**11 // len(x) ** 3)
        terms, ratio = self.terms()[cached], self.penalty.ratio
        descend_gram(quadratic.gram, gradient, x, terms, ratio, sums, tolerance, rounds)
        self.x[cached], self.gradient[cached] = x, gradient

    def pivot(self, coarseness: float) -> bool:
        """Finish on the working set by the active-set method; say whether that came to an end."""
        quadratic, penalty, rows, x = self.quadratic, self.penalty, self.rows, self.x
        locate(rows, self.state, x, self.program.separable, self.reach)
        self.state[: len(x)][quadratic.slot < 0] = TIGHT
        slacks = 1 + np.arange(len(rows.h)) ** 2 * 0.6180339887 % 1
        walls = (penalty.fatso > 0) | self.program.in_ball
        budget = min(1e9, 1e5 * len(rows.h))
        for _ in range(20 + len(rows.h) // 10):
            done = pivot(
                *(quadratic.gram, quadratic.slot, self.gradient, rows),
                *(penalty.l2, penalty.fatso, penalty.ratio, walls),
                *(x, self.state, slacks, self.duals, self.scale, quadratic.curvature, budget),
                coarseness,
            )
            if done:
                return True
            self.gradient = quadratic.gradient(x)
        return False

    def settle(self) -> np.ndarray:
        """Put ``x`` exactly on every corner that it is on to rounding, and mark those rows."""
        tight = self.state.copy()
        locate(self.rows, tight, self.x, True, self.reach)
        marks = tight == TIGHT
        if (marks & (self.state != TIGHT)).any():
            build_face(self.rows, tight, self.x)
        if self.program.separable:
            np.clip(self.x, *self.program.rules.box, out=self.x)
        else:
            self.x[self.program.rules.involved & (np.abs(self.x) < 1e-14 * self.reach)] = 0.0
        return marks

    def solve(self) -> Solution:
        quadratic, separable = self.quadratic, self.program.separable
        residuals, violation = self.residuals()
        idle = misses = 0
        for done in range(MAX_ROUNDS):
            wanted = self.wanted(residuals)
            new = int((quadratic.slot[wanted] < 0).sum())
            idle = 0 if new else idle + 1
            crowded = separable and len(quadratic.cached) + new > self.limit
            if crowded:
                quadratic.forget()
            if crowded and len(wanted) > self.limit and _has_columns(quadratic):
                assert isinstance(quadratic, DataQuadratic)
                tolerance = TARGET * quadratic.scale
                self.x = solve_wide(quadratic, self.penalty, self.terms(), self.x, tolerance)
                locate(self.rows, self.state, self.x, True, self.reach)
                idle = MAX_ROUNDS
            else:
                quadratic.cache(wanted)
                if separable and len(quadratic.cached):
                    self.descend(1e-3 * min(residuals.max(), 1e-2) * self.scale)
                if separable and new and done < self.rough_rounds:
                    # Polishing is wasted while the working set still grows.
                    self.gradient = quadratic.gradient(self.x)
                    residuals, violation = self.residuals()
                    if (residuals[quadratic.slot < 0] > TARGET).any():
                        continue
                # Where a penalty's forces dwarf the loss's, a coarse pass can miss the latter.
                if not self.pivot(COARSENESS[min(misses, len(COARSENESS) - 1)]):
                    idle = MAX_ROUNDS  # it may have circled the answer, on rounding alone
            tight = self.settle()
            self.gradient = quadratic.gradient(self.x)
            residuals, violation = self.residuals()
            optimality = float(max(residuals.max(), violation))
            waiting = (residuals[quadratic.slot < 0] > TARGET).any()
            if optimality <= TARGET or idle > (MAX_ROUNDS - 1 if waiting else 3):
                break
            if not waiting:
                misses += 1
            if not waiting and optimality > ACCEPTED:
                # Under a stiff penalty, what was rounded to a corner may have been the answer.
                ridge = self.penalty.l2 + self.penalty.fatso**2
                self.stiffness = 1 + float(ridge.max()) / quadratic.curvature
        if not optimality <= ACCEPTED:
            raise ConvergenceError(
                f"The solver stopped with an optimality residual of {optimality:.1e}. Columns "
                "that are nearly collinear, or rules that are nearly parallel, can cause this."
            )
        return Solution(
            *(self.x, optimality, self.program, self.state, tight),
            *(self.duals / self.program.lengths, self.pull, self.threshold),
        )


def _has_columns(quadratic: Quadratic) -> bool:
    return isinstance(quadratic, DataQuadratic) and not callable(quadratic.weights)
