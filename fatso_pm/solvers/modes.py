"""The mode of a regression problem at a given strength. See docs/mathematics.md, "Modes"."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fatso_pm.constraints.curved import Ball
from fatso_pm.constraints.feasibility import deepest_point, find_point, require_point
from fatso_pm.constraints.rules import ball
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.penalty import Penalty
from fatso_pm.priors import Prior, flat, ridge
from fatso_pm.problem import Problem
from fatso_pm.solvers.core import MAX_CURVED, Solver
from fatso_pm.solvers.existence import require_no_escape, require_single_modes
from fatso_pm.solvers.faces import BELOW, TIGHT, build_face
from fatso_pm.solvers.freedom import FacePoint, degrees_of_freedom, interpolated_rows
from fatso_pm.solvers.given import GivenPriors
from fatso_pm.solvers.losses import LEAST_GAP, Loss, SquaredLoss, loss_of
from fatso_pm.solvers.polyhedral import Program, Solution
from fatso_pm.solvers.profile import local_optima
from fatso_pm.solvers.saturation import finish

# A rule's margin is judged against its terms, with each coefficient at least this share of a
# typical one. A curved rule binds if that relative margin is within the solver's tolerance.
LEAST_SIZE, BINDING = 1e-3, 1e-8
# A wide fit nears interpolation at these shares of `reference_strength`, under FATSO and under
# other corners. Weaker modes are reached in steps of this factor, until the face no longer changes.
FATSO_NEARS, CORNER_NEARS, APPROACH_FACTOR, APPROACH_STEPS = 1e-3, 3e-2, 3.0, 10


@dataclass(frozen=True, eq=False)
class Mode:
    """A solution with the solver that found it, which later solves can start from.

    ``k`` is 0 where the prior has no penalty term. If the family has an unknown parameter, the
    finder's problem has it at its estimate. Users get a record of a mode: see `fatso_pm.results`.
    """

    finder: "ModeFinder"
    k: float
    solution: Solution

    @property
    def problem(self) -> Problem:
        """The problem that was solved."""
        return self.finder.problem

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The user's coefficients. Bounds and ties are copied again, since unscaling rounds."""
        problem, solution = self.problem, self.solution
        b = problem.scaling.to_user(solution.x) + 0.0  # the sum turns -0.0 into 0.0
        if not len(problem.rules.b) and problem.differences is None:
            return b
        linear_rules = slice(problem.size, problem.size + len(problem.rules.b))
        tight = np.r_[b == 0, solution.tight[linear_rules], solution.tight[solution.program.fused]]
        rows = self.finder.user_program.exact_rows
        bound_or_tie = np.diff(rows.indptr) <= 2
        build_face(rows, np.where(tight & bound_or_tie, TIGHT, BELOW), b)
        return b

    @property
    def binding(self) -> list[str]:
        """The labels of the user's rules that hold with equality."""
        rules, size = self.problem.rules, self.problem.size
        marks = self.solution.tight[size : size + len(rules.b)]
        if rules.curved:
            curved = ConstraintSet.everything(size, *rules.curved)
            curved = self.problem.scaling.rules_from_user(curved)
            curved = replace(curved, curved=tuple(map(self.finder.solver.reduced, curved.curved)))
            margins = curved.relative_margins(self.solution.x, LEAST_SIZE * self.finder.length)
            marks = np.r_[marks, margins < BINDING]
        return list(dict.fromkeys(np.array(rules.all_labels, dtype=object)[marks]))

    @property
    def violation(self) -> float:
        """The largest relative violation of a rule."""
        rules = self.problem.rules
        if not len(rules):
            return 0.0
        floor = self.problem.scaling.sizes_to_user(LEAST_SIZE * self.finder.length)
        return float(0.0 - rules.relative_margins(self.coefficients, floor).min(initial=0.0))

    @cached_property
    def df(self) -> float:
        """The degrees of freedom."""
        solution = self.solution
        point = FacePoint(solution.program, solution.x, solution.tight, solution.rule_curvature)
        return self.finder.df_at(self.k, point)

    @property
    def eta(self) -> np.ndarray:
        """The linear predictor of the training rows."""
        return self.problem.eta(self.solution.x)

    @cached_property
    def loss(self) -> float:
        """The family's loss."""
        return self.finder.loss.value(self.solution.x)

    @property
    def penalty(self) -> float:
        """The penalty at a strength of 1."""
        return self.problem.penalty.value(self.solution.x)

    @property
    def objective(self) -> float:
        """Minus the log posterior, up to a constant, for a family without sigma."""
        k = self.k if self.k < np.inf else 0.0
        if self.problem.costs:
            return GivenPriors(self.finder.loss).objective(self.finder.solver, k, self.solution.x)
        return self.loss + k * self.penalty

    def checked(self) -> "Mode":
        """Return the mode if it is the only one."""
        check_modes([self])
        return self


def check_modes(modes: Sequence[Mode]) -> None:
    """Raise `NoModeError` unless each of these modes of the same data is the only one."""
    triples = [(mode.finder.solver, mode.solution, mode.k) for mode in modes]
    require_single_modes(modes[0].finder.loss, triples)


class ModeFinder:
    """Solves one problem at many strengths, sharing its rows and Gram matrix.

    Its work arrays change as it solves, so threads must not share one.
    """

    def __init__(self, problem: Problem, loss: Loss | None = None) -> None:
        self.problem = with_weights(problem)
        self.loss = loss or loss_of(self.problem)

    def under(self, prior: Prior) -> "ModeFinder":
        """Return a finder for another selectivity or bound; a new ``k`` alone needs none."""
        old, p = self.problem.prior, self.problem.n_sizes or 1
        if prior.radius == old.radius and prior.penalty_weights(p) == old.penalty_weights(p):
            return self
        return ModeFinder(replace(self.problem, prior=prior), self.loss)

    def at_parameter(self, value: float) -> "ModeFinder":
        """Return a finder with the family's parameter fixed, which shares this one's rules."""
        fixed = copy(self)
        fixed.problem = self.problem.at_parameter(value)
        fixed.loss = loss_of(fixed.problem)
        fixed.solver, fixed.start = self.solver, self.start
        return fixed

    @property
    def length(self) -> float:
        """A typical size for a standardised coefficient."""
        return self.loss.sizes.gradient / self.loss.sizes.curvature

    @cached_property
    def solver(self) -> Solver:
        """The rules and the penalty, on the standardised coefficients."""
        rules = self.problem.scaling.rules_from_user(self.problem.all_rules)
        return Solver(rules, self.problem.penalty, self.loss.hinges)

    @cached_property
    def user_program(self) -> Program:
        """The rows of the linear rules and of the fused differences, in the user's units."""
        problem = self.problem
        differences = None if problem.penalty.differences is None else problem.differences
        penalty = replace(Penalty.none(problem.size), differences=differences)
        return Program(replace(problem.rules, curved=()), penalty, None)

    def _start(self, rules: ConstraintSet, known: bool) -> np.ndarray:
        """Return a point of ``rules`` with a finite loss; ``known`` if the problem's own serves."""
        problem, x = self.problem, np.zeros(self.problem.size)
        if len(rules) and not (rules.margins(x) >= 0).all():
            if known and not rules.is_box:
                x = problem.scaling.from_user(problem.point) * rules.involved
            else:
                x = require_point(rules)
        if (self.loss.gaps(x) < LEAST_GAP).any():
            x = deepest_point(rules)[0]
            if (self.loss.gaps(x) < LEAST_GAP).any():
                raise NoModeError("The rules give probability 0 to events that were observed.")
        return x

    @cached_property
    def start(self) -> np.ndarray:
        """A point that obeys the rules and has a finite loss."""
        return self._start(self.solver.rules, self.problem.all_rules is self.problem.rules)

    @cached_property
    def _empty_rules(self) -> ConstraintSet:
        problem, label = self.problem, "the empty model (k=inf)"
        rules, zero = problem.scaling.rules_from_user(problem.rules), problem.penalised
        if problem.groups is not None:
            # An unpenalised interaction still brings its main effects.
            brought = np.flatnonzero(zero & problem.groups.moving(~zero))
            rows = problem.groups.root[brought]
            rules &= ConstraintSet.between(rows, 0.0, 0.0, [label] * len(brought), label)
            zero = zero & ~problem.groups.moving(~zero)
        return rules & ball(label, zero.astype(float), 0.0)

    @cached_property
    def can_be_empty(self) -> bool:
        """Whether the rules allow every penalised coefficient to be zero."""
        return not len(self.problem.rules) or find_point(self._empty_rules) is not None

    def _minimise(self, solver: Solver, k: float, start: np.ndarray | Solution) -> Solution:
        try:
            if self.problem.costs:
                return GivenPriors(self.loss).minimise(solver, k, start)
            solution = self.loss.minimise(solver, k, start)
        except ConvergenceError:
            if isinstance(start, np.ndarray):
                # The likeliest reason for finding no minimum is that there is none.
                require_no_escape(self.problem, solver, k, start)
            raise
        if isinstance(self.loss, SquaredLoss) or not len(solver.rules):
            return solution
        return finish(self.loss, solver, k, solution)

    def _empty_mode(self) -> Mode:
        zeros = np.zeros(self.problem.size)
        # The corners keep the zeros out of the working set; their weight is immaterial.
        corners = self.problem.penalised * self.loss.sizes.gradient
        if self.problem.groups is not None:
            corners[self.problem.groups.moving(~self.problem.penalised)] = 0.0
        penalty = replace(self.problem.penalty, l1=corners, l2=zeros, fatso=zeros, groups=None)
        solver = Solver(self._empty_rules, penalty, self.loss.hinges)
        return Mode(self, np.inf, self._minimise(solver, 1.0, self._start(solver.rules, False)))

    def _joint_mode(self, k: float, previous: Mode | None) -> Mode:
        """Minimise over the family's unknown parameter too, and take the best local minimum."""
        family, response = self.problem.family, self.problem.response
        latest = previous

        def mode_at(value: float) -> Mode:
            nonlocal latest
            latest = self.at_parameter(value).solve(k, latest)
            return latest

        def update(value: float) -> float:
            return family.estimate(mode_at(value).eta, response)

        unknown, first = family.unknown_parameter, self.loss.problem.family.parameter
        assert unknown and first and first.value
        modes = {value: mode_at(value) for value in local_optima(update, unknown, first.value)}
        best = min(modes, key=lambda value: modes[value].objective)
        if unknown.highest <= best < np.inf:
            raise NoModeError(
                f"The model can fit the data exactly (as when p >= n), so {unknown.name} grows "
                f"without limit. Give {unknown.name} to the family, or leave the strength out."
            )
        if best <= unknown.lowest:
            raise NoModeError(
                f"{unknown.name} falls to 0: the response never varies, or the rules or the offset "
                f"keep the fit far from it. Check those, or give {unknown.name} to the family."
            )
        return modes[best]

    def _approach(self, k: float) -> np.ndarray | Solution:
        """Return a start for ``k``. For a wide fit near interpolation, it is a stronger mode.

        From zero, far more columns would enter than there are rows, and then leave one by one.
        """
        start: np.ndarray | Solution = self.start
        problem, penalty = self.problem, self.problem.penalty
        is_plain = self.solver.rules.is_box and not problem.costs
        if not (k and is_plain and problem.is_wide and penalty.kinked.any()):
            return start
        first = reference_strength(self) * (CORNER_NEARS if penalty.l1.any() else FATSO_NEARS)
        steps = first / APPROACH_FACTOR ** np.arange(APPROACH_STEPS)
        with suppress(ConvergenceError):
            for stronger in steps[steps > APPROACH_FACTOR**0.5 * k]:
                start = self.loss.minimise(self.solver, stronger, start)
        return start

    def solve(self, k: float, previous: Mode | None = None) -> Mode:
        """Return the mode at ``k``, starting from ``previous`` if that is feasible here."""
        if self.problem.family.unknown_parameter:
            return self._joint_mode(k, previous)
        if k == np.inf:
            return self._empty_mode()
        if previous is not None and (
            previous.finder.solver is self.solver or self.solver.rules.contains(previous.solution.x)
        ):
            start: np.ndarray | Solution = previous.solution
        else:
            start = self._approach(k)
        if start is not self.start:
            with suppress(ConvergenceError):
                return Mode(self, k, self._minimise(self.solver, k, start))
        return Mode(self, k, self._minimise(self.solver, k, self.start))

    def at(self, prior: Prior, previous: Mode | None = None) -> Mode:
        """Return the mode under a prior that has ``k``, a bound, or no penalty."""
        return self.under(prior).solve(prior.k or 0.0, previous)

    def df_at(self, k: float, point: FacePoint) -> float:
        """Return the degrees of freedom of a mode at ``k``."""
        if self.loss.hinges is not None:
            return interpolated_rows(point, self.loss.hinges)
        penalty = self.problem.penalty.times(k if k < np.inf else 0.0)
        hessian_root = GivenPriors(self.loss).hessian_root(point.x) if self.problem.costs else None
        return degrees_of_freedom(point, penalty, self.loss.expansion(point.x), hessian_root)


def reference_strength(finder: ModeFinder) -> float:
    """Return a ``k`` at which the penalty's gradient is about as large as the loss's."""
    penalty, penalised = finder.problem.penalty, finder.problem.penalised
    gradient, curvature = finder.loss.sizes
    corner = penalty.l1.copy()
    if penalty.differences is not None and not corner.any():
        corner = abs(penalty.differences).sum(axis=0)
    if corner.any():
        return float(gradient / corner[corner > 0].min())
    return float(curvature / (penalty.l2 + penalty.fatso**2)[penalised].min())


def unpenalised_estimate(problem: Problem) -> Mode:
    """Return the mode without the prior and the user's rules, if there is exactly one."""
    return ModeFinder(problem.unrestricted(flat())).solve(0.0).checked()


def _require_small_enough(problem: Problem) -> None:
    if problem.size > MAX_CURVED and any(not isinstance(r, Ball) for r in problem.rules.curved):
        raise ValueError(
            f"Semidefinite and nonlinear rules are limited to models of {MAX_CURVED} "
            f"coefficients; this one has {problem.size:,}."
        )


def _first_fit(problem: Problem) -> Mode:
    """Return the unpenalised estimate if the data are ample and give one, and else a ridge."""
    if problem.response.count >= 2 * problem.p or problem.rows is None:
        try:
            return unpenalised_estimate(problem)
        except NoModeError:
            pass
    # On unit-variance columns, this ridge expects as much signal as noise.
    finder = ModeFinder(replace(problem.unrestricted(ridge()), unit_length=1.0))
    return finder.solve(problem.p * finder.loss.sizes.curvature / problem.n)


def with_weights(problem: Problem) -> Problem:
    """Fill in an adaptive prior's weights from a first fit."""
    _require_small_enough(problem)
    if problem.weights is not None:
        return problem
    first = _first_fit(problem).solution.x
    if (groups := problem.groups) is not None:
        first = groups.lengths(groups.root @ first)[groups.of_coefficient]
    first = first * problem.to_prior
    weights = np.ones(problem.size)
    weights[problem.penalised] = problem.prior.adaptive_weights(first[problem.penalised])
    return replace(problem, weights=weights)
