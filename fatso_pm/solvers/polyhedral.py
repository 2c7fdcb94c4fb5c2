"""Minimise a quadratic plus a penalty under linear rules and L1 balls, and verify the answer.

The steps are in docs/mathematics.md, "Modes".
The form of the problem is in docs/mathematics.md, "Rows and faces".
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from fatso_pm.compiling import kernel
from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.linalg import TINY
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.active_set import STATIONARY, SmoothPart, pivot
from fatso_pm.solvers.descent import coordinate_terms, descend_gram
from fatso_pm.solvers.faces import ABSENT, POINT_ROUNDING, TIGHT, Rows, build_face, locate
from fatso_pm.solvers.line_search import initial_slacks
from fatso_pm.solvers.quadratic import MAX_GRAM, DataQuadratic, Quadratic
from fatso_pm.solvers.wide import box_residual, solve_wide

# Optimality residuals, as shares of a typical gradient: the aim, and the most that is returned.
TARGET = 1e-11
ACCEPTED = 1e-8
ACCEPTED_STEP = 1e-4  # for one step of a method with planes, which verifies its own last one
# Terms of a gradient that cancel leave rounding behind. With this share of the largest in the scale
# of the residuals, `ACCEPTED` allows 1e-14 of that term, which is some 50 roundings.
CANCELLATION = 1e-6
# In the verification, a row is on its corner within this share of the sum of its terms' sizes.
# That is a hundred times the solver's own allowance, so that the two agree.
ON_CORNER = 1e-11
# That sum includes this share of the point's size, for rows whose terms are all near zero.
LEAST_ROW_SIZE = 1e-2
# A point's size includes a typical coefficient divided by this, so the origin has a size too.
TYPICAL_DIVISOR = 10

MAX_ROUNDS = 300
# The most rounds in a row that may miss `TARGET` with no coordinate left to add.
MAX_IDLE_ROUNDS = 3
# From a cold start, this many rounds may skip the active-set method while coordinates still enter.
ROUGH_ROUNDS = 20
# Along a path a Gram matrix this many times as wide pays for its memory.
PATH_GRAM_FACTOR = 2

# Up to this many coordinates, the whole Gram matrix costs less than choosing among them.
SMALL_PROBLEM = 256
# A round may double the coordinates in use, and may always add this many.
LEAST_ADDED = 50
# Zeros whose gradient exceeds this share of their threshold tend to be wanted next.
NEAR_MISS = 0.8

# Coordinate descent only has to find the face. It aims at this share of the current residual, or
# of the ceiling if that is less.
DESCENT_SHARE = 1e-3
DESCENT_CEILING = 1e-2
# Each of its rounds may factor a matrix, so their number times its size cubed is limited.
MAX_DESCENT_ROUNDS = 20
DESCENT_BUDGET = 10**11
# It has finished by itself if so many more rounds bring the residual down to some 500 roundings.
FINISHING_ROUNDS, FINISHED = 4, 1e-13
MOST_FINISHED = 500  # coordinates; with more, those rounds' factorisations cost more than pivoting

# The share of the largest gradient in the pivoting's tolerances, on the first and later attempts.
COARSENESS = (1.0, 3e-2, 1e-3)
# The operations of one call of `pivot`: so many a row, but no more than about a second's worth.
BUDGET_PER_ROW = 1e5
MAX_BUDGET = 1e9
# The calls in one round: this many, and one more for each so many rows.
LEAST_CALLS = 20
ROWS_PER_CALL = 10
# Under a stiff quadratic, pivoting allows for more cancellation, is looked at more often, and is
# ended at this residual.
STIFF_CANCELLATION, STIFF_BUDGET_SHARE, CIRCLING = 1e-3, 0.125, ACCEPTED / 10


class Hinges(NamedTuple):
    """A piecewise-linear loss: the sum of ``max(low * r, high * r)``, ``r = matrix @ x - h``."""

    matrix: sparse.csr_array
    h: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class Solution:
    """A verified minimum, with the rows of the program that found it.

    Attributes
    ----------
    x : ndarray
        The minimum.
    optimality : float
        The largest residual of the optimality conditions, or violation of a rule; both relative.
    program : Program
        The rows to which ``state``, ``tight`` and ``duals`` refer.
    state : ndarray
        Each row's state. Those that are `TIGHT` form the working set, which is independent.
    tight : ndarray of bool
        Marks all rows that are on their corners, in the working set or not.
    duals : ndarray
        The multipliers of the rows, before these were scaled to unit length.
    lagrangian_gradient : ndarray
        The Lagrangian's gradient, without the L1, ridge and FATSO terms and the balls. If the
        program is separable, the bounds are left out too.
    threshold : ndarray
        The size that this gradient must exceed for a coordinate to leave zero.
    rule_curvature : ndarray or None
        The curvature that curved rules add to the Lagrangian's Hessian.
    """

    x: np.ndarray
    optimality: float
    program: "Program"
    state: np.ndarray
    tight: np.ndarray
    duals: np.ndarray
    lagrangian_gradient: np.ndarray
    threshold: np.ndarray
    rule_curvature: np.ndarray | None = None


def unverified(optimality: float) -> ConvergenceError:
    """Return the error for a point that is not known to be the minimum."""
    return ConvergenceError(
        f"The solver stopped with an optimality residual of {optimality:.1e}. Columns that are "
        "nearly collinear, or rules that are nearly parallel, can cause this."
    )


@kernel()
def _row_terms(
    rows: Rows, x: np.ndarray, duals: np.ndarray, x_size: float
) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Return what the rows beyond the coordinates add to the optimality conditions.

    That is a gradient, the balls' L1 weights, the worst relative violation and the largest
    multiplier. Each multiplier is first clipped to the range that its row's position allows.
    """
    q = len(x)
    gradient, l1 = np.zeros(q), np.zeros(q)
    violation = largest_dual = 0.0
    for r in range(q, len(duals)):
        value = -rows.h[r]
        size = abs(rows.h[r]) + LEAST_ROW_SIZE * x_size
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            term = rows.data[e] * x[rows.indices[e]]
            value += abs(term) if rows.ball[r] else term
            size += abs(term)
        dual = min(max(duals[r], rows.low[r]), rows.high[r])
        if abs(value) > ON_CORNER * size:
            dual = rows.high[r] if value > 0 else rows.low[r]
            if abs(dual) == np.inf:
                dual = 0.0
                violation = max(violation, abs(value) / size)
        largest_dual = max(largest_dual, abs(dual))
        target = l1 if rows.ball[r] else gradient
        for e in range(rows.indptr[r], rows.indptr[r + 1]):
            target[rows.indices[e]] += dual * rows.data[e]
    return gradient, l1, violation, largest_dual


def _unit_rows(l1: np.ndarray, parts: list[Hinges], balls: range) -> tuple[Rows, Rows, np.ndarray]:
    """Stack a row for each coordinate, with the slopes ``±l1``, on top of ``parts``.

    Return the rows at unit length, the same with ``data`` and ``h`` as given, and the lengths.
    """
    q = len(l1)
    widths = np.concatenate([np.ones(q, int), *(np.diff(part.matrix.indptr) for part in parts)])
    data = np.concatenate([np.ones(q), *(part.matrix.data for part in parts)])
    h = np.concatenate([np.zeros(q), *(part.h for part in parts)])
    row_of_entry = np.repeat(np.arange(len(widths)), widths)
    lengths = np.sqrt(np.bincount(row_of_entry, data**2, len(widths)))
    lengths = np.where(lengths > 0, lengths, 1.0)
    is_ball = np.zeros(len(widths), bool)
    is_ball[balls.start : balls.stop] = True
    rows = Rows(
        indptr=np.concatenate([[0], np.cumsum(widths)]),
        indices=np.concatenate([np.arange(q), *(part.matrix.indices for part in parts)]),
        data=data / lengths[row_of_entry],
        h=h / lengths,
        low=np.concatenate([-l1, *(part.low for part in parts)]) * lengths,
        high=np.concatenate([l1, *(part.high for part in parts)]) * lengths,
        ball=is_ball,
    )
    return rows, rows._replace(data=data, h=h), lengths


class Program:
    """The rows of one problem, laid out once and solved for any quadratic and strength.

    Attributes
    ----------
    rows : Rows
        At unit length, in the order: coordinates, linear rules, balls, fused differences, hinges,
        and any further ``planes``.
    exact_rows, lengths : Rows, ndarray
        The rows with their entries and corners unscaled, and so unrounded; and their lengths.
    fused : slice
        The rows of the fused differences.
    in_ball : ndarray of bool
        Marks the coordinates that some ball restricts.
    separable : bool
        Whether every row is on a single coordinate, so that coordinate descent is valid.
    """

    def __init__(
        self, rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None, *planes: Hinges
    ) -> None:
        self.rules = rules
        self.penalty = penalty
        self.hinges = hinges
        q, m = rules.size, len(rules.b)
        balls = [rule for rule in rules.curved if isinstance(rule, Ball)]
        parts = [Hinges(rules.A, rules.b, np.where(rules.equal, -np.inf, 0), np.full(m, np.inf))]
        for ball in balls:
            row = sparse.csr_array(ball.weights[None])
            parts.append(Hinges(row, np.array([ball.radius]), np.zeros(1), np.array([np.inf])))
        ball_rows = range(q + m, q + m + len(balls))
        n_fused = 0
        if penalty.differences is not None:
            n_fused = penalty.differences.shape[0]
            ones = np.ones(n_fused)
            parts.append(Hinges(penalty.differences, np.zeros(n_fused), -ones, ones))
        if hinges is not None:
            parts.append(hinges)
        parts += planes
        self.has_planes = bool(planes)

        self.rows, self.exact_rows, self.lengths = _unit_rows(penalty.l1, parts, ball_rows)
        self.fused = slice(ball_rows.stop, ball_rows.stop + n_fused)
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
    """One solve: grow the Gram matrix, pivot, verify, and repeat until nothing is left."""

    def __init__(
        self, program: Program, quadratic: Quadratic, k: float, start: np.ndarray | Solution
    ) -> None:
        self.program = program
        self.quadratic = quadratic
        self.penalty = program.penalty.times(k)
        self.rows = program.at_strength(k)
        if isinstance(start, Solution):
            self.x = np.array(start.x, dtype=float)
            self.rough_rounds = 0
            self.gram_limit = min(MAX_GRAM, PATH_GRAM_FACTOR * quadratic.gram_limit)
        else:
            self.x = np.array(start, dtype=float)
            self.rough_rounds = ROUGH_ROUNDS
            self.gram_limit = min(MAX_GRAM, quadratic.gram_limit)
        self.start_size = np.abs(self.x).max()
        # The factor by which a steep penalty or loss is taken to shrink the coefficients.
        self.shrinkage = quadratic.stiffness
        self.kinked = self.penalty.kinked | program.in_ball
        self.duals = np.zeros(len(self.rows.h))
        self.gradient = quadratic.gradient(self.x)

        absent = np.diff(self.rows.indptr) == 0
        absent[: len(self.x)] = ~self.kinked
        if k == 0:
            absent[program.fused] = True
        self.state = np.where(absent, ABSENT, TIGHT)
        if isinstance(start, Solution) and start.program is program:
            known = ~absent & (start.state != ABSENT)
            self.state[known] = start.state[known]

    @property
    def x_size(self) -> float:
        """The size against which a coordinate is mere rounding."""
        typical = self.quadratic.scale / self.quadratic.curvature
        return float(np.abs(self.x).max() + typical / TYPICAL_DIVISOR) / self.shrinkage

    @property
    def scale(self) -> float:
        """The size against which a gradient is mere rounding."""
        return self.quadratic.scale + np.abs(self.gradient).max() + CANCELLATION * self.largest_term

    def residuals(self) -> tuple[np.ndarray, float]:
        """Recompute the optimality conditions: each coordinate's residual, and the violation."""
        x = self.x
        self.threshold, l2 = self.penalty.net(x)
        # A point that has run off along a flat direction must not excuse its own rounding.
        self.largest_term = self.quadratic.largest_term(np.minimum(np.abs(x), self.start_size))
        if self.program.separable:
            lower, upper = self.program.rules.box
            violation = largest_dual = 0.0
            self.lagrangian_gradient = self.gradient
        else:
            lower, upper = np.array(-np.inf), np.array(np.inf)
            gradient, l1, violation, largest_dual = _row_terms(
                self.rows, x, self.duals, self.x_size
            )
            self.lagrangian_gradient = self.gradient + gradient
            self.threshold = self.threshold + l1
        residuals = box_residual(self.lagrangian_gradient + l2 * x, x, self.threshold, lower, upper)
        penalty_slope = np.where(x != 0, self.threshold, 0.0) + l2 * np.abs(x)
        return residuals / (self.scale + penalty_slope + CANCELLATION * largest_dual), violation

    def refresh(self) -> tuple[np.ndarray, float]:
        """Recompute the gradient from the data, and return `residuals`."""
        self.gradient = self.quadratic.gradient(self.x)
        return self.residuals()

    def any_waiting(self, residuals: np.ndarray) -> bool:
        """Say whether a coordinate outside the Gram matrix breaks its optimality condition."""
        return bool((residuals[self.quadratic.slot < 0] > TARGET).any())

    def wanted(self, residuals: np.ndarray) -> np.ndarray:
        """Choose the coordinates for the Gram matrix: those in use and the worst of the rest."""
        q = len(self.x)
        if q <= SMALL_PROBLEM:
            return np.arange(q)
        needed = (self.x != 0) | ~self.kinked
        outside = ~needed & (self.quadratic.slot < 0)
        if not (residuals[outside] > TARGET).any():
            return np.flatnonzero(needed)
        share_of_threshold = np.abs(self.lagrangian_gradient) / (self.threshold + TINY)
        urgency = np.where(outside, share_of_threshold, -1.0)
        # These pass their thresholds, but a bound holds them at zero.
        urgency[(residuals <= TARGET) & (urgency > 1)] = -1.0
        half_the_room = (self.gram_limit - needed.sum()) // 2
        most = min(q - 1, max(LEAST_ADDED, min(needed.sum(), half_the_room)))
        best = np.argpartition(-urgency, most)[:most]
        needed[best[urgency[best] > NEAR_MISS]] = True
        return np.flatnonzero(needed)

    def descend(self, aim: float, rounds: int) -> None:
        """Approach a residual by coordinate descent, and keep the working gradient current."""
        cached = self.quadratic.cached
        lower, upper = self.program.rules.box
        x, gradient = self.x[cached], self.gradient[cached]
        descend_gram(
            gram=self.quadratic.gram,
            gradient=gradient,
            x=x,
            terms=coordinate_terms(self.penalty, lower, upper)[cached],
            ratio=self.penalty.ratio,
            sums=np.array(self.penalty.sums(self.x)),
            tolerance=aim * self.scale,
            rounds=min(rounds, 1 + DESCENT_BUDGET // len(x) ** 3),
        )
        self.x[cached] = x
        self.gradient[cached] = gradient

    def finish_by_descent(self) -> bool:
        """Say whether descent alone reaches the minimum on the Gram matrix, as exactly as pivoting.

        It is tried without rules, and where the penalty curves, so that the minimum has no ties.
        """
        penalty, cached = self.penalty, self.quadratic.cached
        curves = (penalty.l2 + penalty.fatso)[self.kinked].all()
        if len(self.rows.h) > len(self.x) or not curves or not 0 < len(cached) <= MOST_FINISHED:
            return False
        # Descent judges a step by the loss's curvature, which a strong penalty's can dwarf.
        steepness = 1 + (penalty.l2 + penalty.fatso**2).max() / self.quadratic.curvature
        self.descend(STATIONARY / steepness, FINISHING_ROUNDS)
        locate(self.rows, self.state, self.x, tighten=True, x_size=self.x_size)
        residuals, _ = self.refresh()
        return bool(residuals[cached].max() <= FINISHED and not self.x[self.state == TIGHT].any())

    def solve_ridge(self) -> bool:
        """Say whether one linear solve reaches the minimum, as it should for a small plain ridge.

        A posterior's set-up needs no other solves, and so need not wait for any to be compiled.
        """
        quadratic, l2, q = self.quadratic, self.penalty.l2, len(self.x)
        if len(self.rows.h) > q or self.kinked.any() or not l2.all() or q > SMALL_PROBLEM:
            return False
        quadratic.cache(np.arange(q))
        hessian = quadratic.gram[np.ix_(quadratic.slot, quadratic.slot)] + np.diag(l2)
        _, step, singular = lapack.dposv(hessian, self.gradient + l2 * self.x)
        start, self.x = self.x, self.x - step
        if not singular and self.refresh()[0].max() <= FINISHED:
            return True
        self.x = start
        self.refresh()
        return False

    def descend_without_gram(self) -> None:
        """Solve a separable problem by products with the data alone."""
        quadratic = self.quadratic
        assert isinstance(quadratic, DataQuadratic)
        lower, upper = self.program.rules.box
        self.x = solve_wide(quadratic, self.penalty, lower, upper, self.x, TARGET * quadratic.scale)
        locate(self.rows, self.state, self.x, tighten=True, x_size=self.x_size)

    def pivot(self, coarseness: float) -> bool:
        """Finish on the Gram matrix by the active-set method; say whether that came to an end."""
        quadratic, penalty, x = self.quadratic, self.penalty, self.x
        n_rows = len(self.rows.h)
        locate(self.rows, self.state, x, tighten=self.program.separable, x_size=self.x_size)
        self.state[: len(x)][quadratic.slot < 0] = TIGHT
        slacks = initial_slacks(n_rows)
        stops_at_zero = (penalty.fatso > 0) | self.program.in_ball
        smooth = SmoothPart(
            gram=quadratic.gram,
            slot=quadratic.slot,
            l2=penalty.l2,
            fatso=penalty.fatso,
            ratio=penalty.ratio,
        )
        # Stiff directions magnify rounding, on which the method can circle the answer for ever.
        is_stiff, budget = quadratic.stiffness > 1, min(MAX_BUDGET, BUDGET_PER_ROW * n_rows)
        for _ in range(LEAST_CALLS + n_rows // ROWS_PER_CALL):
            done = pivot(
                smooth=smooth,
                loss_gradient=self.gradient,
                rows=self.rows,
                stops_at_zero=stops_at_zero,
                x=x,
                state=self.state,
                slacks=slacks,
                duals=self.duals,
                scale=self.scale + is_stiff * coarseness * STIFF_CANCELLATION * self.largest_term,
                curvature=quadratic.curvature,
                budget=STIFF_BUDGET_SHARE * budget if is_stiff else budget,
                coarseness=coarseness,
            )
            if done:
                return True
            self.gradient = quadratic.gradient(x)
            if is_stiff:
                residuals, violation = self.residuals()
                if max(residuals.max(), violation) <= CIRCLING:
                    break
        return False

    def snap_to_corners(self) -> np.ndarray:
        """Put ``x`` exactly on every corner that it is on to rounding, and mark those rows."""
        state = self.state.copy()
        locate(self.rows, state, self.x, tighten=True, x_size=self.x_size)
        tight = state == TIGHT
        if self.program.has_planes:
            # They can be all but parallel to rules, so whoever added them finishes the point.
            self.x[tight[: len(self.x)]] = 0.0
        elif (tight & (self.state != TIGHT)).any():
            build_face(self.rows, state, self.x)
        if self.program.separable:
            lower, upper = self.program.rules.box
            np.clip(self.x, lower, upper, out=self.x)
        else:
            rounding = np.abs(self.x) < POINT_ROUNDING * self.x_size
            self.x[self.program.rules.involved & rounding] = 0.0
        return tight

    def solve(self) -> Solution:
        """Return the verified minimum, or raise `ConvergenceError`."""
        quadratic, separable = self.quadratic, self.program.separable
        if self.solve_ridge():
            return self.solution(float(self.residuals()[0].max()), self.state == TIGHT)
        residuals, violation = self.residuals()
        idle_rounds = misses = 0
        for round_number in range(MAX_ROUNDS):
            wanted = self.wanted(residuals)
            n_new = int((quadratic.slot[wanted] < 0).sum())
            idle_rounds = 0 if n_new else idle_rounds + 1
            crowded = separable and len(quadratic.cached) + n_new > self.gram_limit
            if crowded:
                quadratic.forget()
            if crowded and len(wanted) > self.gram_limit and _has_columns(quadratic):
                self.descend_without_gram()
                last_round = True
            else:
                quadratic.cache(wanted)
                if separable and len(quadratic.cached):
                    aim = DESCENT_SHARE * min(residuals.max(), DESCENT_CEILING)
                    self.descend(aim, MAX_DESCENT_ROUNDS)
                if separable and n_new and round_number < self.rough_rounds:
                    # Polishing is wasted while the Gram matrix still grows.
                    residuals, violation = self.refresh()
                    if self.any_waiting(residuals):
                        continue
                # Where a penalty's gradient dwarfs the loss's, a coarse pass can miss the latter.
                coarseness = COARSENESS[min(misses, len(COARSENESS) - 1)]
                # Pivoting that never ends may have circled the answer, on rounding alone.
                is_finished = not misses and self.finish_by_descent()
                last_round = not is_finished and not self.pivot(coarseness)

            tight = self.snap_to_corners()
            residuals, violation = self.refresh()
            optimality = float(max(residuals.max(), violation))
            if optimality <= TARGET or last_round:
                break
            if self.any_waiting(residuals):
                continue
            if idle_rounds > MAX_IDLE_ROUNDS:
                break
            misses += 1
            if optimality > ACCEPTED:
                # Under a steep penalty, what was rounded to a corner may have been the answer.
                ridge = self.penalty.l2 + self.penalty.fatso**2
                self.shrinkage = quadratic.stiffness + float(ridge.max()) / quadratic.curvature
        if not optimality <= (ACCEPTED_STEP if self.program.has_planes else ACCEPTED):
            raise unverified(optimality)
        return self.solution(optimality, tight)

    def solution(self, optimality: float, tight: np.ndarray) -> Solution:
        """Return the current point, whose `residuals` were the last to be computed."""
        return Solution(
            x=self.x,
            optimality=optimality,
            program=self.program,
            state=self.state,
            tight=tight,
            duals=self.duals / self.program.lengths,
            lagrangian_gradient=self.lagrangian_gradient,
            threshold=self.threshold,
        )


def _has_columns(quadratic: Quadratic) -> bool:
    """Say whether the Hessian is ``X' W X`` with a diagonal W, as `solve_wide` needs."""
    return isinstance(quadratic, DataQuadratic) and not callable(quadratic.weights)
