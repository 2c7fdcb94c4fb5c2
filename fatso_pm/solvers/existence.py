"""Check that what the prior leaves unpenalised has one finite estimate, or a proper posterior.

See docs/mathematics.md, "Whether a mode exists".
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from scipy import sparse

from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError, NoModeError, listing
from fatso_pm.penalty import Penalty
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import Solver
from fatso_pm.solvers.directions import (
    Rays,
    breaks_rows,
    free_basis,
    null_space,
    open_direction,
    split_null,
    within,
)
from fatso_pm.solvers.faces import TIGHT
from fatso_pm.solvers.losses import Loss, SquaredLoss
from fatso_pm.solvers.margins import Margins
from fatso_pm.solvers.polyhedral import ACCEPTED, Solution
from fatso_pm.solvers.quadratic import MAX_GRAM, ZeroQuadratic

# Separation leaves about 1e-13 of the usual curvature. With more than this, no search is needed.
HEALTHY_CURVATURE = 1e-5
# A ball has room to spare if the same fit can be had for this much less than its radius.
SPARE_SHARE = 1e-6
# A message names the coefficients that take at least this share of a direction's largest step.
NAMED_SHARE = 0.02
_WAY_OUT = "Give them a prior, bound them with rules, or leave some out."


def unpenalised(penalty: Penalty, k: float) -> tuple[np.ndarray, list[sparse.csr_array]]:
    """Return the coordinates that move at no cost, and the rows that must then stay."""
    fixed = [] if penalty.anchored is None else [penalty.anchored]
    if k == 0:
        return np.ones(len(penalty.l1), bool), fixed
    moving = ~penalty.kinked & (penalty.l2 == 0)
    if penalty.groups is not None:
        # An unpenalised interaction moves its main effects' coefficients, but not their sizes.
        brought = penalty.groups.moving(moving) & ~moving
        if brought.any():
            return moving | brought, [*fixed, penalty.groups.root[np.flatnonzero(brought)]]
    return moving, fixed if penalty.differences is None else [*fixed, penalty.differences]


def _culprits(problem: Problem, direction: np.ndarray) -> str:
    share = np.abs(direction) / np.abs(direction).max()
    order = np.argsort(-share.round(6), kind="stable")
    return listing(problem.labels[j] for j in order if share[j] > NAMED_SHARE)


def _collinear(problem: Problem, direction: np.ndarray, free: int) -> NoModeError:
    rows, names = len(problem.response.y), _culprits(problem, direction)
    if free > rows:
        return NoModeError(
            f"{free} unpenalised coefficients cannot be estimated from {rows} rows; they include "
            f"{names}. {_WAY_OUT}"
        )
    if (np.abs(direction) > NAMED_SHARE * np.abs(direction).max()).sum() == 1:
        return NoModeError(
            f"The likelihood does not depend on the unpenalised column {names}, so its estimate "
            "is not unique. Give it a prior, fix it with a rule, or leave it out."
        )
    return NoModeError(
        f"The unpenalised columns {names} are collinear, so their estimate is not unique. "
        f"{_WAY_OUT}"
    )


def _too_large(problem: Problem, basis: sparse.csr_array, ruled: np.ndarray) -> bool:
    """Say whether a space is too large to search; counting may still show that it is flat."""
    unruled = (ruled @ abs(basis)) == 0
    if unruled.sum() > len(problem.response.y):
        raise _collinear(problem, abs(basis) @ (1.0 * unruled), basis.shape[1])
    return basis.shape[1] > MAX_GRAM


def _require_no_ray(margins: Margins, rays: Rays) -> None:
    """Raise `NoModeError` if the likelihood does not fall along one of the rays."""
    problem = margins.problem
    if _too_large(problem, rays.basis, rays.rules.involved):
        return
    if (direction := rays.unseen(margins)) is not None:
        raise _collinear(problem, direction, rays.basis.shape[1])
    if not margins.pinned.all() and (direction := rays.separating(margins)) is not None:
        raise NoModeError(
            f"The estimate does not exist: the data are separated along "
            f"{_culprits(problem, direction)}, so the likelihood keeps rising as these "
            f"unpenalised coefficients grow. {_WAY_OUT}"
        )


def require_proper(problem: Problem, raw_intercept: bool = False) -> None:
    """Raise `NoModeError` if the posterior is improper under a prior that is flat somewhere.

    The penalised coefficients have the problem's prior, and the others proper ones. The intercept
    is held only with ``raw_intercept``, a prior that the user gave for its value at zero. A slope
    that nothing but the intercept's default prior stops would have a posterior without meaning.
    """
    no_penalty = 0 in (problem.prior.k, problem.prior.lam)
    moving, fixed = unpenalised(problem.penalty, 0.0 if no_penalty else 1.0)
    moving &= problem.penalised
    moving[problem.p :] = True
    if raw_intercept and problem.matrix.intercept:
        fixed.append(problem.scaling.coefficient_rows([problem.p])[0])
    rules = problem.scaling.rules_from_user(problem.all_rules)
    inside = problem.scaling.from_user(problem.point)
    _require_no_ray(Margins(problem), Rays(rules, inside, moving, fixed))


def require_no_escape(problem: Problem, solver: Solver, k: float, inside: np.ndarray) -> None:
    """Raise `NoModeError` if the objective does not rise along some ray of the solver's set."""
    _require_no_ray(Margins(problem), Rays(solver.rules, inside, *unpenalised(solver.penalty, k)))


def _strictly_active(solution: Solution, scale: float) -> np.ndarray:
    """Mark the program's rows that hold the solution with a force."""
    program = solution.program
    if program.separable:
        forces = -(program.matrix(solution.x) @ solution.lagrangian_gradient) * solution.tight
    else:
        forces = solution.duals * program.lengths * (solution.state == TIGHT)
    return forces > ACCEPTED * scale


def _has_room(ball: Ball, rules: ConstraintSet, x: np.ndarray, space: np.ndarray) -> bool:
    """Say whether a move within ``space`` that obeys the rules gets inside a ball."""
    size, norm = np.abs(x).max(), replace(Penalty.none(len(x)), l1=ball.weights / ball.radius)
    nothing = ZeroQuadratic(len(x), 1 / size, 1 / size**2)
    try:
        least = Solver(rules & within(space, x), norm).solve(nothing, 1.0, x)
    except ConvergenceError:
        return False  # the fit meets a curved rule in a single point
    return norm.value(least.x) < 1 - SPARE_SHARE


def _flat_space(margins: Margins, basis: sparse.csr_array) -> np.ndarray:
    """Span the part of a basis's space along which the loss is constant."""
    problem = margins.problem
    if problem.family.ceiling is None or not basis.shape[1]:
        return null_space(margins, basis)
    # Under a ceiling a row without events adds a linear term, so only their sum counts.
    linear = ~problem.family.events(problem.response)
    slope = problem.matrix.transpose_times(linear * margins.mass / problem.n) @ basis
    return basis @ split_null(margins.gram(basis, ~linear) + np.outer(slope, slope))[0]


def _require_unique(
    loss: Loss, margins: Margins, solver: Solver, solution: Solution, k: float
) -> None:
    """Raise `NoModeError` if the solution can move at no cost without changing the loss."""
    problem, program = loss.problem, solution.program
    rules, q = program.rules, problem.size
    moving, fixed = unpenalised(program.penalty, k)
    active, linear = _strictly_active(solution, loss.sizes.gradient), slice(q, q + len(rules.b))
    # Leaving a rule that presses would raise the objective. Other tight rules can be left.
    held = rules.equal | active[linear]
    tight_rules = rules.A[solution.tight[linear] & ~held]
    fixed.append(rules.A[held])
    if solution.rule_curvature is not None:
        values, axes = np.linalg.eigh(solution.rule_curvature)
        fixed.append(sparse.csr_array(axes[:, np.abs(values) > ACCEPTED * loss.sizes.curvature].T))

    # Ties within a ball that binds are those of a penalised lasso, which are let pass.
    touching = []
    for row, ball in enumerate(rules.curved, linear.stop):
        assert isinstance(ball, Ball)
        if active[row]:
            moving[ball.columns] = False
        elif ball.margin(solution.x) < SPARE_SHARE * ball.radius:
            touching.append(ball)
    ruled = np.isin(np.arange(q), tight_rules.indices)
    if touching:
        ruled |= program.in_ball
    basis = free_basis(moving, fixed)
    if _too_large(problem, basis, ruled):
        return
    space = _flat_space(margins, basis)
    full = [b for b in touching if space.size and not _has_room(b, solver.rules, solution.x, space)]
    if full:
        moving[np.concatenate([ball.columns for ball in full])] = False
        basis = free_basis(moving, fixed)
        space = _flat_space(margins, basis)
    if (direction := open_direction(space, [breaks_rows(tight_rules)])) is not None:
        raise _collinear(problem, direction, basis.shape[1])


class _Unpenalised:
    """The directions that a penalty leaves free, whatever the rules and the solution."""

    def __init__(self, loss: Loss, penalty: Penalty, k: float) -> None:
        self.loss, self.margins = loss, Margins(loss.problem)
        self.basis = free_basis(*unpenalised(penalty, k))
        self.determined, self.whitener = not self.basis.shape[1], None
        if 0 < self.basis.shape[1] <= min(MAX_GRAM, len(self.margins)):
            null, self.whitener = split_null(self.margins.gram(self.basis))
            if loss.problem.family.ceiling is not None:
                null = _flat_space(self.margins, self.basis)
            self.determined = not null.size

    def may_be_separated(self, x: np.ndarray) -> bool:
        """Say whether the loss has lost its curvature along some direction, at a minimum ``x``."""
        if isinstance(self.loss, SquaredLoss) or not self.basis.shape[1]:
            return False
        used = np.flatnonzero(np.diff(self.basis.indptr))
        if self.whitener is None or len(used) > MAX_GRAM:
            return True
        axes = self.basis[used] @ self.whitener
        values = np.linalg.eigvalsh(axes.T @ self.loss.expansion(x).block(used, used) @ axes)
        return values.min(initial=np.inf) < HEALTHY_CURVATURE * self.loss.sizes.curvature


def require_single_modes(loss: Loss, modes: Iterable[tuple[Solver, Solution, float]]) -> None:
    """Raise `NoModeError` unless each solution, with its solver and ``k``, is the only mode.

    Ties that come from the corners of a penalty or of the check loss are not looked for.
    """
    problem = loss.problem
    known: dict[tuple[bytes, int], _Unpenalised] = {}
    for solver, solution, k in modes:
        penalty = solution.program.penalty
        moving, fixed = unpenalised(penalty, k)
        if not moving[: problem.p].any() and isinstance(loss, SquaredLoss):
            continue
        # Which rays are open depends neither on the strength nor on the size of a bound.
        key = moving.tobytes(), len(fixed)
        if key not in known:
            known[key] = free = _Unpenalised(loss, penalty, k)
            if free.may_be_separated(solution.x):
                _require_no_ray(free.margins, Rays(solver.rules, solution.x, moving, fixed))
        free = known[key]
        if not free.determined:
            _require_unique(loss, free.margins, solver, solution, k)
