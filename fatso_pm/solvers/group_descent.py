"""Block coordinate descent for whole terms, finished by Newton's method on the face.

The loss's Gram matrix stays in ``x``, and steps are taken in the groups' coordinates ``theta``. See
docs/mathematics.md, "Modes of whole terms".
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from fatso_pm.compiling import kernel
from fatso_pm.linalg import TINY, add_multiple, cholesky
from fatso_pm.solvers.descent import (
    FATSO,
    S1,
    S2,
    VALUE_ROUNDING,
    coordinate_terms,
    step_within,
    update_coordinate,
)
from fatso_pm.solvers.faces import ABSENT, TIGHT, locate
from fatso_pm.solvers.polyhedral import (
    ACCEPTED,
    CANCELLATION,
    DESCENT_SHARE,
    LEAST_ADDED,
    MAX_IDLE_ROUNDS,
    MAX_ROUNDS,
    NEAR_MISS,
    SMALL_PROBLEM,
    TARGET,
    Program,
    Solution,
    unverified,
)
from fatso_pm.solvers.quadratic import MAX_GRAM, Quadratic
from fatso_pm.solvers.wide import CG_TOLERANCE, MAX_CG_STEPS, box_residual

# A block's step is taken again if it met this many times the curvature that it assumed.
OVERSHOOT = 1.1
# Descent stops at this share of the aim, since its last steps understate what is left.
MARGIN = 0.05
# The sweeps between Newton steps make about so many multiplications, which is what one step costs
# in Python, within these limits.
SWEEP_WORK, LEAST_SWEEPS, MOST_SWEEPS = 10**6, 8, 200
NEWTON_STEPS = 15  # before the gradient is computed from the data again
STEP_LENGTHS = 0.25 ** np.arange(10)
# With a larger group, rewriting the Gram matrix in theta costs more than conjugate gradients.
LARGE_GROUP = 300


class Blocks(NamedTuple):
    """`Groups` for compiled code: their ``members`` from ``starts``, and the inverse by columns."""

    starts: np.ndarray
    members: np.ndarray
    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


@kernel(nogil=True, error_model="numpy")
def _sweep_blocks(
    blocks: Blocks,
    active: np.ndarray,
    gram: np.ndarray,
    slot: np.ndarray,
    gradient: np.ndarray,
    theta: np.ndarray,
    lengths: np.ndarray,
    curvatures: np.ndarray,
    terms: np.ndarray,
    ratio: float,
    sums: np.ndarray,
    tolerance: float,
    sweeps: int,
) -> bool:
    """Minimise over each ``active`` group in turn; say whether the steps fell below ``tolerance``.

    Within a group the loss is taken to curve alike in all directions, as it does for least squares.
    The best direction is then that of the signal, and the best length is that of one coordinate.
    ``curvatures`` holds each group's latest. ``gradient`` is indexed by slot, and kept current.
    """
    starts, members, indptr, indices, data = blocks
    k = len(gram)
    pull, step = np.empty(len(theta)), np.empty(len(theta))
    move, is_moved, moved = np.zeros(k), np.zeros(k, np.bool_), np.empty(k, np.int64)
    for _ in range(sweeps):
        largest_change = 0.0
        for g in active:
            own = members[starts[g] : starts[g + 1]]
            for j in own:
                total = 0.0
                for e in range(indptr[j], indptr[j + 1]):
                    total -= data[e] * gradient[slot[indices[e]]]
                pull[j] = total
            old_length, old_s1, old_s2 = lengths[g], sums[S1], sums[S2]
            while True:
                curvature = curvatures[g]
                if len(own) == 1:  # its length has a sign, and may have bounds
                    step[own[0]] = update_coordinate(
                        g, -pull[own[0]], curvature, lengths, terms, ratio, sums
                    )
                else:
                    signal = 0.0
                    for j in own:
                        signal += (curvature * theta[j] + pull[j]) ** 2
                    signal = math.sqrt(signal)
                    slope = curvature * old_length - signal
                    update_coordinate(g, slope, curvature, lengths, terms, ratio, sums)
                    share = lengths[g] / max(signal, TINY)
                    for j in own:
                        step[j] = share * (curvature * theta[j] + pull[j]) - theta[j]

                # Take the step into x, and find the curvature that it really meets.
                count, square, met = 0, 0.0, 0.0
                for j in own:
                    if step[j] != 0.0:
                        square += float(step[j]) ** 2
                        for e in range(indptr[j], indptr[j + 1]):
                            i = slot[indices[e]]
                            if not is_moved[i]:
                                is_moved[i], move[i], moved[count] = True, 0.0, i
                                count += 1
                            move[i] += data[e] * step[j]
                for a in range(count):
                    is_moved[moved[a]] = False
                    row, total = gram[moved[a]], 0.0
                    for b in range(count):
                        total += row[moved[b]] * move[moved[b]]
                    met += total * move[moved[a]]
                if square > 0.0:
                    curvatures[g] = max(met / square, curvature / 2)
                if not curvatures[g] > OVERSHOOT * curvature:
                    break
                lengths[g], sums[S1], sums[S2] = old_length, old_s1, old_s2
            for j in own:
                theta[j] = lengths[g] if len(own) == 1 else theta[j] + step[j]
            for a in range(count):
                add_multiple(gradient, move[moved[a]], gram[moved[a]], k)
            stiffness = curvature + terms[g, FATSO] ** 2
            largest_change = max(largest_change, stiffness * math.sqrt(square))
        if largest_change <= tolerance:
            return True
    return False


class BlockDescent:
    """One solve of a separable `GroupProgram`."""

    def __init__(
        self, program: Program, quadratic: Quadratic, k: float, start: np.ndarray | Solution
    ) -> None:
        assert program.penalty.groups is not None
        self.program = program
        self.quadratic = quadratic
        self.penalty = program.penalty.times(k)
        self.of_lengths = self.penalty.of_lengths()
        self.groups = groups = program.penalty.groups
        self.is_single = groups.dimensions == 1
        self.lower, self.upper = (end[groups.first] for end in program.rules.box)
        self.curvatures = np.full(len(groups.first), quadratic.curvature)
        self.x = np.array(start.x if isinstance(start, Solution) else start, dtype=float)
        self.start_size = np.abs(self.x).max()
        self.theta = groups.coordinates(self.x)

    def lengths(self, theta: np.ndarray) -> np.ndarray:
        """Return each group's length; that of one coordinate keeps its sign."""
        return np.where(self.is_single, theta[self.groups.first], self.groups.lengths(theta))

    def objective_gradient(self, loss_gradient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient in ``theta`` on the face, and each group's threshold."""
        groups, sizes = self.groups, self.groups.lengths(self.theta)
        l1, l2 = self.of_lengths.net(sizes)
        ridge = l2 + l1 / np.where(sizes > 0, sizes, np.inf)
        return groups.pull(loss_gradient) + ridge[groups.of_coefficient] * self.theta, l1

    def residuals(self) -> np.ndarray:
        """Recompute the gradient from the data, and return each group's optimality residual."""
        groups, quadratic = self.groups, self.quadratic
        self.gradient = quadratic.gradient(self.x)
        gradient, self.thresholds = self.objective_gradient(self.gradient)
        self.signals, lengths = groups.lengths(gradient), self.lengths(self.theta)
        corners = np.where(lengths == 0, self.thresholds, 0.0)
        alone = box_residual(gradient[groups.first], lengths, corners, self.lower, self.upper)
        together = np.maximum(self.signals - corners, 0)
        unbalanced = np.where(self.is_single, alone, together) / (self.signals + TINY)
        # A point that has run off along a flat direction must not excuse its own rounding.
        largest_term = quadratic.largest_term(np.minimum(np.abs(self.x), self.start_size))
        self.scale = quadratic.scale + np.abs(self.gradient).max() + CANCELLATION * largest_term
        penalty_slopes = (self.thresholds - corners)[groups.of_coefficient]
        sizes = self.scale * groups.magnification + penalty_slopes
        return unbalanced * groups.lengths(gradient / sizes)

    def wanted(self, residuals: np.ndarray) -> np.ndarray:
        """Mark the groups to work on: those in use, and the worst of the rest."""
        if len(self.x) <= SMALL_PROBLEM:
            return np.ones(len(residuals), bool)
        wanted = (self.lengths(self.theta) != 0) | ~self.of_lengths.kinked
        urgency = np.where(wanted, 0.0, self.signals / (self.thresholds + TINY))
        urgency[(residuals <= TARGET) & (urgency > 1)] = 0.0  # a bound holds these at zero
        near = np.flatnonzero(urgency > NEAR_MISS)
        wanted[near[np.argsort(-urgency[near])[: max(LEAST_ADDED, wanted.sum())]]] = True
        return wanted

    def sweep(self, active: np.ndarray, tolerance: float) -> bool:
        """Run block descent, and say whether it came to rest."""
        groups, quadratic, inverse = self.groups, self.quadratic, self.groups.inverse
        gradient, lengths = self.gradient[quadratic.cached], self.lengths(self.theta)
        at_rest = _sweep_blocks(
            Blocks(groups.starts, groups.members, inverse.indptr, inverse.indices, inverse.data),
            active=active,
            gram=quadratic.gram,
            slot=quadratic.slot,
            gradient=gradient,
            theta=self.theta,
            lengths=lengths,
            curvatures=self.curvatures,
            terms=coordinate_terms(self.of_lengths, self.lower, self.upper),
            ratio=self.penalty.ratio,
            sums=np.array(self.of_lengths.sums(lengths)),
            tolerance=tolerance,
            sweeps=min(max(SWEEP_WORK // (1 + len(gradient)) ** 2, LEAST_SWEEPS), MOST_SWEEPS),
        )
        self.gradient[quadratic.cached] = gradient
        return at_rest

    def _gram_times(self, step: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a step of ``theta`` as one of ``x``, and its change in the working gradient."""
        cached, move = self.quadratic.cached, self.groups.inverse @ step
        change = np.zeros(len(move))
        change[cached] = self.quadratic.gram @ move[cached]
        return move, change

    def _newton_direction(
        self, free: np.ndarray, lowest: np.ndarray, highest: np.ndarray
    ) -> np.ndarray:
        """Return Newton's step in the ``free`` coordinates, within these limits."""
        groups, quadratic = self.groups, self.quadratic
        downhill = -self.objective_gradient(self.gradient)[0][free]
        if groups.dimensions[groups.of_coefficient[free]].max() <= LARGE_GROUP:
            basis = groups.directions(free, quadratic.cached)
            hessian = np.ascontiguousarray(basis.T @ quadratic.gram @ basis)
            hessian += self.penalty.group_hessian(self.theta, free).toarray()
            cholesky(hessian, quadratic.curvature)
            return step_within(hessian, downhill, lowest, highest)
        of_penalty = self.penalty.group_hessian(self.theta, free)

        def times(step: np.ndarray) -> np.ndarray:
            _, change = self._gram_times(np.bincount(free, step, len(self.x)))
            return groups.pull(change)[free] + of_penalty.times(step)

        operator = LinearOperator((len(free), len(free)), times, dtype=float)
        step, _ = cg(operator, downhill, rtol=CG_TOLERANCE, maxiter=MAX_CG_STEPS)
        return np.clip(step, lowest, highest)

    def newton_step(self) -> None:
        """Take a Newton step on the face, if some share of it lowers the objective."""
        groups, of, lengths = self.groups, self.groups.of_coefficient, self.lengths(self.theta)
        kinked = self.of_lengths.kinked
        low = np.where(kinked & (lengths >= 0), np.maximum(self.lower, 0), self.lower)
        high = np.where(kinked & (lengths <= 0), np.minimum(self.upper, 0), self.upper)
        free = np.flatnonzero(((low < lengths) & (lengths < high))[of])
        if not len(free):
            return
        low, high = np.where(self.is_single, low, -np.inf)[of], high[of]
        direction = self._newton_direction(
            free, (low - self.theta)[free], (high - self.theta)[free]
        )
        direction = np.bincount(free, direction, len(of))
        old_penalty = self.of_lengths.value(lengths)
        for share in STEP_LENGTHS:
            theta = np.clip(self.theta + share * direction, low, high)
            # A group that the step carries past its corner stops there.
            theta[((np.bincount(of, theta * self.theta) < 0) & kinked)[of]] = 0.0
            move, change = self._gram_times(theta - self.theta)
            gain = old_penalty - self.of_lengths.value(groups.lengths(theta))
            if move @ (self.gradient + change / 2) - gain <= VALUE_ROUNDING * old_penalty:
                self.theta, self.gradient = theta, self.gradient + change
                return

    def solve(self) -> Solution:
        """Return the verified minimum, or raise `ConvergenceError`."""
        groups, quadratic = self.groups, self.quadratic
        residuals, idle_rounds = self.residuals(), 0
        for _ in range(MAX_ROUNDS):
            wanted = self.wanted(residuals)
            needed = np.flatnonzero(groups.moving(wanted[groups.of_coefficient]))
            n_new = int((quadratic.slot[needed] < 0).sum())
            if len(quadratic.cached) + n_new > MAX_GRAM:
                quadratic.forget()
            quadratic.cache(needed)
            # While groups still enter, a rough answer shows which are next.
            entering = ((self.lengths(self.theta) == 0) & (residuals > TARGET)).any()
            is_rough = entering and not wanted.all()
            aim = DESCENT_SHARE * residuals.max() if is_rough else MARGIN * TARGET
            for _ in range(NEWTON_STEPS):
                if self.sweep(np.flatnonzero(wanted), aim * self.scale):
                    break
                self.newton_step()
            self.x = groups.inverse @ self.theta
            residuals = self.residuals()
            idle_rounds += not is_rough
            if residuals.max() <= TARGET or idle_rounds > MAX_IDLE_ROUNDS:
                break
        if not residuals.max() <= ACCEPTED:
            raise unverified(residuals.max())
        return self._solution(float(residuals.max()))

    def _solution(self, optimality: float) -> Solution:
        program, x = self.program, self.x
        state = np.full(len(program.rows.h), TIGHT)
        locate(program.rows, state, x, tighten=True, x_size=0.0)
        in_use = self.groups.spread(x != 0) & ~self.groups.is_plain
        state[: len(x)][in_use | ~self.penalty.kinked] = ABSENT
        return Solution(
            x=x,
            optimality=optimality,
            program=program,
            state=state,
            tight=state == TIGHT,
            duals=np.zeros(len(state)),
            lagrangian_gradient=self.gradient,
            threshold=self.thresholds[self.groups.of_coefficient],
        )
