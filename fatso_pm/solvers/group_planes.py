"""Modes of whole terms under any linear rules, balls or hinges: a sequence of polyhedral problems.

Each group's length becomes a coordinate ``u``, under the cone ``norm(theta) <= u``. A step replaces
the cone by a plane with the normal ``w`` and by its curvature, solves that exactly, and turns ``w``
to the force that the group then bears. See docs/mathematics.md, "Modes of whole terms".
"""

from dataclasses import replace
from typing import override

import numpy as np
from scipy import sparse

from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.linalg import TINY
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.faces import POINT_ROUNDING, TIGHT, build_face, locate
from fatso_pm.solvers.polyhedral import (
    ACCEPTED,
    CANCELLATION,
    TARGET,
    Hinges,
    Program,
    Solution,
    unverified,
)
from fatso_pm.solvers.quadratic import Quadratic

# At its corner a cone curves without limit. This many times the problem's own curvature stands in
# for that, so each step finds four more digits of the force, and rounding costs no more than four.
STIFF = 1e4
# Where rules tie stiff groups together, steps gain less. After the first ones, each that fails to
# cut the residual by this factor makes the corners stiffer, up to a limit.
FIRST_STEPS, SLOW, STIFFENING, STIFFEST = 5, 4.0, 10.0, 1e8
# A corner this many times a typical gradient holds a group at zero, until its force is too large.
HOLDING = 1e3
MAX_STEPS = 150
# After so many steps, a group's curvature may only grow by this factor in each, which ends cycles.
BOLD_STEPS, CAUTIOUS_GROWTH = 12, 1.5
MAX_STALLS = 3  # steps that gain nothing on an answer that could be accepted


def _widened(matrix: sparse.csr_array, width: int) -> sparse.csr_array:
    return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], width))


class _Lifted(Quadratic):
    """A quadratic in the first coordinates, plus ``|rows @ v[used]|**2 / 2``."""

    def __init__(self, inner: Quadratic, size: int, used: np.ndarray, rows: np.ndarray) -> None:
        super().__init__(size, inner.scale, inner.curvature)
        self.inner, self.used, self.rows = inner, used, rows
        self.extra = np.pad(rows.T @ rows, (0, 1))  # the last row and column serve all others
        self.stiffness = 1 + self.extra.max() / inner.curvature
        self.place = np.full(size, -1)
        self.place[used] = np.arange(len(used))

    @override
    def gradient(self, x: np.ndarray) -> np.ndarray:
        gradient = np.zeros(self.size)
        gradient[: self.inner.size] = self.inner.gradient(x[: self.inner.size])
        gradient[self.used] += (self.rows @ x[self.used]) @ self.rows
        return gradient

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        inner, block = self.inner, self.extra[np.ix_(self.place[rows], self.place[columns])]
        in_rows, in_columns = rows < inner.size, columns < inner.size
        inner.cache(np.union1d(rows[in_rows], columns[in_columns]))
        slots = np.ix_(inner.slot[rows[in_rows]], inner.slot[columns[in_columns]])
        block[np.ix_(in_rows, in_columns)] += inner.gram[slots]
        return block


class _Cones:
    """A program with one more coordinate, after its own, for each group that is not held at zero.

    Attributes
    ----------
    coordinates, numbers, of_coordinate
        The coordinates of those groups, the groups' numbers, and each coordinate's place in these.
    root, used
        ``theta[coordinates]`` is ``root @ v[used]``, for the lifted point ``v``.
    """

    def __init__(self, run: "TurningPlanes") -> None:
        groups, penalty, rules = run.groups, run.penalty, run.program.rules
        self.coordinates = np.flatnonzero(run.in_cone & ~run.held)
        self.numbers, self.of_coordinate = np.unique(
            groups.of_coefficient[self.coordinates], return_inverse=True
        )
        q, count = rules.size, len(self.numbers)
        self.size = q + count
        root = groups.root[self.coordinates]
        support = np.unique(root.indices)
        self.used = np.r_[support, q + np.arange(count)]
        self.root = np.pad(root[:, support].toarray(), [(0, 0), (0, count)])
        self.reach = groups.reach[self.coordinates]
        self.members = (self.of_coordinate == np.arange(count)[:, None]).astype(float)

        balls = [rule for rule in rules.curved if isinstance(rule, Ball)]
        curved = tuple(replace(ball, weights=np.pad(ball.weights, (0, count))) for ball in balls)
        self.rules: ConstraintSet = replace(rules, A=_widened(rules.A, self.size), curved=curved)
        first = groups.first[self.numbers]
        l1, fatso = (np.r_[own * ~run.in_cone, own[first]] for own in (penalty.l1, penalty.fatso))
        l1[:q][run.held] = HOLDING * run.quadratic.scale
        self.penalty = Penalty(l1, np.zeros(self.size), fatso, penalty.ratio)

    def solve(
        self, run: "TurningPlanes", w: np.ndarray, curvatures: np.ndarray
    ) -> tuple[Solution, np.ndarray]:
        """Return the lifted minimum, and the force that each cone puts on its coordinates.

        The plane is ``w @ theta <= u (1 + w @ w) / 2``, and the cone's curvature adds
        ``curvature * |theta - w u|**2 / 2``.
        """
        count, of = len(self.numbers), self.of_coordinate
        lengths = slice(len(self.used) - count, None)
        off_ray = self.root.copy()
        # Each length is measured in a unit that moves the fit about as far as a coefficient does.
        self.units = 1 / np.sqrt(np.maximum(self.members @ (w * self.reach) ** 2, 1))
        off_ray[:, lengths] = -w[:, None] * self.members.T * self.units
        planes = (self.members * w) @ self.root
        slopes = self.units * (1 + self.members @ w**2) / 2
        start = np.pad(run.x, (0, count))
        start[len(run.x) :] = np.maximum(planes @ start[self.used] / slopes, 0)
        planes[:, lengths] = -np.diag(slopes)

        i, j = np.nonzero(planes)
        entries = planes[i, j], self.used[j], np.searchsorted(i, np.arange(count + 1))
        zeros = np.zeros(count)
        rows = Hinges(sparse.csr_array(entries, (count, self.size)), zeros, zeros, zeros + np.inf)
        units = np.r_[np.ones(len(run.x)), self.units]
        penalty = replace(
            self.penalty, l1=self.penalty.l1 * units, fatso=self.penalty.fatso * units
        )
        program = Program(self.rules, penalty, run.program.hinges, rows)
        stiffened = np.sqrt(curvatures[:, None]) * off_ray
        solution = program.solve(
            _Lifted(run.quadratic, self.size, self.used, stiffened), 1.0, start
        )
        pressures = np.maximum(solution.duals[len(solution.duals) - count :], 0)
        return solution, pressures[of] * w + curvatures * (off_ray @ solution.x[self.used])


class TurningPlanes:
    """One solve of a `GroupProgram`.

    Attributes
    ----------
    in_cone, held
        Mark the coordinates whose corner is a group's, and those of them that are held at zero.
    at_corner
        Marks the groups whose length the last step put at zero.
    force
        The subgradient of the penalty that the last step found, in those coordinates.
    """

    def __init__(
        self, program: Program, quadratic: Quadratic, k: float, start: np.ndarray | Solution
    ) -> None:
        assert program.penalty.groups is not None
        self.program = program
        self.quadratic = quadratic
        self.penalty = program.penalty.times(k)
        self.of_lengths = self.penalty.of_lengths()
        self.groups = groups = program.penalty.groups
        self.in_cone = self.penalty.kinked & ~groups.is_plain
        self.own_curvature = quadratic.curvature * groups.reach**2 + self.penalty.fatso**2
        self.x = np.array(start.x if isinstance(start, Solution) else start, dtype=float)
        self.start_size = np.abs(self.x).max()
        self.held = self.in_cone.copy()
        self.force = np.zeros(len(self.x))
        if isinstance(start, Solution):
            self.force = -groups.pull(start.lagrangian_gradient)
            self.release(start.state[: len(self.x)] != TIGHT)
        elif len(program.rules) and not program.rules.contains(self.x):
            self.release(program.rules.involved)
        self.release(self.x != 0)
        self.measure()
        theta = groups.coordinates(self.x)
        self.at_corner = groups.lengths(theta) == 0
        # Off its corner only the direction of a group's force is used, which is the group's own.
        self.force = np.where(self.at_corner[groups.of_coefficient], self.force, theta)

    def release(self, coordinates: np.ndarray) -> None:
        """Stop holding these groups, and the main effects that they can move."""
        self.held &= ~self.groups.spread(coordinates)
        while (moved := self.held & self.groups.moved_by(~self.held)).any():
            self.held &= ~moved

    def measure(self) -> None:
        """Find the groups' coordinates and lengths at ``x``, and the penalty's slope in each."""
        self.theta = self.groups.root @ self.x
        self.lengths = self.groups.lengths(self.theta)
        self.thresholds, ridge = self.of_lengths.net(self.lengths)
        self.slopes = self.thresholds + ridge * self.lengths

    def as_gradient(self, move: np.ndarray) -> np.ndarray:
        """Return about how much a move of each group's coordinates changes a gradient."""
        of_fit = self.quadratic.curvature * self.groups.lengths(self.groups.reach * move)
        return of_fit + self.of_lengths.fatso**2 * self.groups.lengths(move)

    def residuals(self, lifted: Solution, cones: _Cones) -> np.ndarray:
        """Return how far each group's force is from being a subgradient of the penalty.

        Either the force or the point may be what is off. Near a corner, where a direction is mostly
        rounding, a tiny move of the point can make a force exact that is far from it.
        """
        groups, of, quadratic = self.groups, self.groups.of_coefficient, self.quadratic
        forces = groups.lengths(self.force)
        along_force = self.force * (self.lengths * ~self.at_corner / (forces + TINY))[of]
        excess = np.where(self.at_corner, np.maximum(forces - self.slopes, 0), forces - self.slopes)
        of_point = self.as_gradient(self.theta - along_force) + np.abs(excess)
        along_point = self.theta / (self.lengths + TINY)[of] * self.slopes[of]
        of_force = np.where(self.at_corner, np.inf, groups.lengths(self.force - along_point))
        residuals = np.minimum(of_point, of_force) * self.in_cone[groups.first]
        # FATSO's slope in one coefficient depends on the lengths that the step assumed for all.
        assumed = np.abs(lifted.x[groups.first]) * ~self.in_cone[groups.first]
        assumed[cones.numbers] = lifted.x[len(self.x) :] * cones.units
        residuals += np.abs(self.of_lengths.net(assumed)[0] - self.thresholds)
        largest_term = quadratic.largest_term(np.minimum(np.abs(self.x), self.start_size))
        self.scale = quadratic.scale + np.abs(self.gradient).max() + CANCELLATION * largest_term
        return residuals / (self.scale + self.slopes)

    def step(self, cones: _Cones, curvatures: np.ndarray) -> tuple[Solution, np.ndarray]:
        """Solve one polyhedral problem; return its solution and the `residuals`."""
        groups, q = self.groups, len(self.x)
        strongest = np.maximum(groups.lengths(self.force), self.slopes * self.at_corner)
        w = self.force / np.where(strongest > 0, strongest, 1.0)[groups.of_coefficient]
        lifted, forces = cones.solve(self, w[cones.coordinates], curvatures[cones.coordinates])
        self.x = lifted.x[:q]
        self.gradient = lifted.lagrangian_gradient.copy()
        self.gradient[cones.used] -= forces @ cones.root
        self.gradient = self.gradient[:q]
        self.force = -groups.pull(lifted.lagrangian_gradient[:q] * self.held) * self.held
        self.force[cones.coordinates] = forces
        self.at_corner = np.ones(len(self.lengths), bool)
        self.at_corner[cones.numbers] = lifted.tight[q : cones.size]
        self.measure()
        return lifted, self.residuals(lifted, cones)

    def solve(self) -> Solution:
        """Return the verified minimum, or raise `ConvergenceError`."""
        of, cones = self.groups.of_coefficient, _Cones(self)
        previous = optimality = np.inf
        stiffest = curvatures = STIFF * self.own_curvature
        best, lowest, stalls = None, np.inf, 0
        for number in range(MAX_STEPS):
            if number > FIRST_STEPS and optimality > previous / SLOW:
                stiffest = np.minimum(STIFFENING * stiffest, STIFFEST * self.own_curvature)
            ceiling = stiffest if number < BOLD_STEPS else CAUTIOUS_GROWTH * curvatures
            curvatures = np.minimum(ceiling, stiffest)
            turning = ~self.at_corner[of] & (curvatures * self.lengths[of] > self.slopes[of])
            curvatures[turning] = self.slopes[of[turning]] / self.lengths[of[turning]]
            lifted, residuals = self.step(cones, curvatures)
            overloaded = (residuals > TARGET) & (self.groups.lengths(self.force) > self.slopes)
            if (leaving := self.held & (overloaded[of] | (self.x != 0))).any():
                self.release(leaving)
                cones = _Cones(self)
                continue
            previous, optimality = optimality, max(float(residuals.max()), lifted.optimality)
            stalls += lowest <= ACCEPTED and optimality > lowest / 2
            if optimality < lowest:
                lowest = optimality
                if lowest <= ACCEPTED:
                    best = self._solution(lifted, len(cones.numbers), optimality)
            if (best and residuals.max() <= TARGET) or stalls > MAX_STALLS:
                break
        if best is None:
            raise unverified(lowest)
        return best

    def _solution(self, lifted: Solution, count: int, optimality: float) -> Solution:
        """Drop the lengths and the planes, and put the groups that are at their corners on zero."""
        groups, q, program = self.groups, len(self.x), self.program
        negligible = self.as_gradient(self.theta) <= TARGET * self.scale
        zero = self.in_cone & (self.at_corner | negligible)[groups.of_coefficient]
        x = self.x - groups.inverse @ (zero * self.theta)
        own_rows = np.r_[:q, q + count : len(lifted.state) - count]
        state, tight = lifted.state[own_rows], lifted.tight[own_rows]
        tight[:q] |= ~groups.moving(~zero)
        on_face = np.where(tight, TIGHT, state)
        build_face(program.rows, on_face, x)
        curvature = self.quadratic.curvature + self.penalty.fatso.max() ** 2
        x_size = np.abs(x).max() + self.scale / curvature
        locate(program.rows, on_face, x, tighten=True, x_size=x_size)
        tight |= on_face == TIGHT
        build_face(program.rows, on_face, x)
        x[program.rules.involved & (np.abs(x) < POINT_ROUNDING * x_size)] = 0.0
        alone = ~self.in_cone
        return Solution(
            x=x,
            optimality=optimality,
            program=program,
            state=state,
            tight=tight,
            duals=lifted.duals[own_rows],
            lagrangian_gradient=self.gradient,
            threshold=np.where(alone, lifted.threshold[:q], self.thresholds[groups.of_coefficient]),
        )
