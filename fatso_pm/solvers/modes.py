"""The mode of a regression problem at a given strength, in the user's units."""

from collections.abc import Sequence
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
from fatso_pm.solvers.freedom import degrees_of_freedom
from fatso_pm.solvers.given import GivenPriors
from fatso_pm.solvers.losses import LEAST_GAP, Loss, SquaredLoss, loss_of
from fatso_pm.solvers.polyhedral import Program, Solution
from fatso_pm.solvers.saturation import finish


@dataclass(frozen=True, eq=False)
class Mode:
    """A solution with its problem; ``k`` is 0 where the prior has no penalty term."""

    finder: "ModeFinder"
    k: float
    solution: Solution

    @property
    def problem(self) -> Problem:
        return self.finder.problem

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The user's coefficients. Bounds and ties are copied again, since unscaling rounds."""
        problem, solution = self.problem, self.solution
        b = problem.to_user(solution.x) + 0.0
        if not len(problem.rules.b) and problem.differences is None:
            return b
        program, m = self.finder.user_program, problem.size + len(problem.rules.b)
        tight = np.r_[solution.tight[:m], solution.tight[solution.program.fused]]
        tight[: problem.size] = b == 0
        rows = program.exact_rows
        build_face(rows, np.where(tight & (np.diff(rows.indptr) <= 2), TIGHT, BELOW), b)
        return b

    @property
    def binding(self) -> list[str]:
        """The labels of the user's rules that hold with equality."""
        rules, q = self.problem.rules, self.problem.size
        tight = self.solution.tight[q : q + len(rules.b)]
        curved = self.problem.standardised(replace(rules.subset([]), curved=rules.curved))
        curved = replace(curved, curved=tuple(map(self.finder.solver.reduced, curved.curved)))
        near = curved.relative_margins(self.solution.x, 1e-3 * self.finder.length) < 1e-8
        marks = np.r_[tight, near]
        return list(dict.fromkeys(np.array(rules.all_labels, dtype=object)[marks]))

    @cached_property
    def df(self) -> float:
        penalty = self.problem.penalty.times(self.k if self.k < np.inf else 0.0)
        loss, x = self.finder.loss, self.solution.x
        stiffness = GivenPriors(loss).stiffness(x) if self.problem.costs else None
        return degrees_of_freedom(self.solution, penalty, loss.expansion(x), loss.hinges, stiffness)

    @cached_property
    def loss(self) -> float:
        return self.finder.loss.value(self.solution.x)

    @property
    def penalty(self) -> float:
        return self.problem.penalty.value(self.solution.x)

    def checked(self) -> "Mode":
        """Return the mode if it is the only one."""
        check_modes([self])
        return self


def check_modes(modes: Sequence[Mode]) -> None:
    """Raise `NoModeError` unless each of these modes of the same data is the only one."""
    triples = [(mode.finder.solver, mode.solution, mode.k) for mode in modes]
    require_single_modes(modes[0].finder.loss, triples)


class ModeFinder:
    """Solves one problem at many strengths, sharing its rows and Gram matrix."""

    def __init__(self, problem: Problem, loss: Loss | None = None) -> None:
        self.problem = with_weights(problem)
        self.loss = loss or loss_of(self.problem)

    def under(self, prior: Prior) -> "ModeFinder":
        """Return a finder for another selectivity or bound; a new ``k`` alone needs none."""
        old = self.problem.prior
        same = getattr(prior, "bound", None) == getattr(old, "bound", None)
        if same and prior.weights_for(self.problem.p) == old.weights_for(self.problem.p):
            return self
        return ModeFinder(replace(self.problem, prior=prior), self.loss)

    @property
    def length(self) -> float:
        """A typical size for a standardised coefficient."""
        return self.loss.sizes[0] / self.loss.sizes[1]

    @cached_property
    def solver(self) -> Solver:
        rules = self.problem.standardised(self.problem.all_rules)
        return Solver(rules, self.problem.penalty, self.loss.hinges)

    @cached_property
    def user_program(self) -> Program:
        problem = self.problem
        differences = None if problem.penalty.differences is None else problem.differences
        penalty = replace(Penalty.none(problem.size), differences=differences)
        return Program(replace(problem.rules, curved=()), penalty, None)

    def _start(self, rules: ConstraintSet, known: bool) -> np.ndarray:
        """Return a point of ``rules`` with a finite loss; ``known`` if the problem's own serves."""
        problem, x = self.problem, np.zeros(self.problem.size)
        if len(rules) and not (rules.margins(x) >= 0).all():
            if known and not rules.is_box:
                x = problem.from_user(problem.point) * rules.involved
            else:
                x = require_point(rules)
        if (self.loss.gaps(x) < LEAST_GAP).any():
            x = deepest_point(rules)[0]
            if (self.loss.gaps(x) < LEAST_GAP).any():
                raise NoModeError("The rules give probability 0 to events that were observed.")
        return x

    @cached_property
    def start(self) -> np.ndarray:
        return self._start(self.solver.rules, self.problem.all_rules is self.problem.rules)

    @cached_property
    def _empty_rules(self) -> ConstraintSet:
        zeros = ball("the empty model (k=inf)", 1.0 * self.problem.penalised, 0.0)
        return self.problem.standardised(self.problem.rules) & zeros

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

    def solve(self, k: float, previous: Mode | None = None) -> Mode:
        """Return the mode at ``k``, starting from ``previous`` if that is feasible here."""
        if k == np.inf:
            q, rules = self.problem.size, self._empty_rules
            # The corners keep the zeros out of the working set; their weight is immaterial.
            corners = self.problem.penalised * self.loss.sizes[0]
            penalty = replace(self.problem.penalty, l1=corners, l2=np.zeros(q), fatso=np.zeros(q))
            solver = Solver(rules, penalty, self.loss.hinges)
            return Mode(self, k, self._minimise(solver, 1.0, self._start(rules, False)))
        start: np.ndarray | Solution = self.start
        if previous is not None:
            if previous.finder is self or self.solver.rules.contains(previous.solution.x):
                start = previous.solution
        try:
            return Mode(self, k, self._minimise(self.solver, k, start))
        except ConvergenceError:
            if start is self.start:
                raise
            return self.solve(k)

    def at(self, prior: Prior, previous: Mode | None = None) -> Mode:
        """Return the mode under a prior that has ``k``, a bound, or no penalty."""
        return self.under(prior).solve(prior.k or 0.0, previous)


def unrestricted(problem: Problem, prior: Prior) -> Problem:
    """Return the problem under another prior, without the user's rules."""
    own = [i for i, source in enumerate(problem.rules.sources) if source == repr(problem.family)]
    return replace(
        problem,
        prior=prior,
        rules=problem.rules.subset(own),
        weights=np.ones(problem.size),
        differences=None,
        costs=None,
    )


def _require_small_enough(problem: Problem) -> None:
    if problem.size > MAX_CURVED and any(not isinstance(r, Ball) for r in problem.rules.curved):
        raise ValueError(
            f"Semidefinite and nonlinear rules are limited to models of {MAX_CURVED} "
            f"coefficients; this one has {problem.size:,}."
        )


def with_weights(problem: Problem) -> Problem:
    """Fill in the adaptive lasso's weights from a first fit."""
    _require_small_enough(problem)
    if problem.weights is not None:
        return problem
    first = None
    if problem.response.count >= 2 * problem.p or problem.rows is None:
        try:
            first = ModeFinder(unrestricted(problem, flat())).solve(0.0).checked()
        except NoModeError:
            pass
    if first is None:
        # On unit-variance columns, this ridge expects as much signal as noise.
        finder = ModeFinder(replace(unrestricted(problem, ridge()), unit_length=1.0))
        first = finder.solve(problem.p * finder.loss.sizes[1] / problem.n)
    size = np.abs(first.solution.x * problem.prior_scale)
    floor = 1e-8 * (size[problem.penalised].max() or 1.0)
    return replace(problem, weights=np.where(problem.penalised, 1 / np.maximum(size, floor), 1.0))
