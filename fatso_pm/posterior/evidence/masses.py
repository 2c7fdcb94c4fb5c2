"""The probability of a set of rules, and of its complement, under a prior or a posterior."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from fatso_pm.constraints.curved import apply
from fatso_pm.constraints.feasibility import find_point, require_point
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.families import gaussian
from fatso_pm.families.response import Response
from fatso_pm.posterior.evidence.bridge import Estimate, log_mean
from fatso_pm.posterior.evidence.runs import Run, is_compiled
from fatso_pm.posterior.given import supports
from fatso_pm.posterior.hyperpriors import Hyperpriors
from fatso_pm.posterior.plan import Posterior
from fatso_pm.problem import Problem
from fatso_pm.transforms.chart import make_chart

# Counting serves while the error of its log is at most this: for a set, and for its complement.
COUNTING_ERROR, COUNTING_ERROR_OUTSIDE = 0.025, 0.1
# A small complement is measured beyond its likeliest walls: at most so many, within so many nats of
# the first by a normal approximation, and no more than so many sds from the draws.
MOST_WALLS, NATS_BEHIND, FURTHEST_WALL = 4, 5.0, 100.0
NO_WEIGHT = 1e-30  # of a row that is to say nothing
ROUNDING = 1e-9  # of the size of a row's terms: a smaller sd shows that equalities fix the row


class Mass(NamedTuple):
    """The log probabilities inside and outside a set, and the Monte Carlo error of the first."""

    inside: float
    outside: float
    error: float


def _is_scale_free(problem: Problem, rules: ConstraintSet) -> bool:
    """Say whether the prior gives these rules the same mass at every strength."""
    rules = rules & problem.all_rules
    unpenalised = ~problem.penalised
    if problem.groups is not None:
        unpenalised = unpenalised | problem.groups.moving(unpenalised)
    is_cone = rules.is_cone and not rules.involved[unpenalised].any()
    return is_cone and problem.prior.is_homogeneous


def without_data(hyper: Hyperpriors, rules: ConstraintSet) -> Hyperpriors:
    """Return a model whose posterior gives the ``rules`` the masses that this one's prior does.

    It has one Gaussian row without weight, and a fixed strength if any will do.
    """
    problem = hyper.problem
    if _is_scale_free(problem, rules):
        problem = replace(problem, prior=problem.prior.at("k", 1.0), sigma=1.0)
    # Sigma matters to the prior only through k.
    sigma = problem.sigma or (hyper.sigma_scale if problem.family.has_sigma else 1.0)
    is_tied = problem.has_unknown_sigma and bool(problem.prior.k)
    one, zero = np.ones(1), np.zeros(1)
    empty = replace(
        problem,
        family=gaussian(),
        sigma=None if is_tied else sigma,
        matrix=replace(problem.matrix, values=problem.matrix.values[:1]),
        response=Response(hyper.intercept_location * one, NO_WEIGHT * one, zero, one, one),
        rows=np.zeros(1, int),
    )
    return hyper.carried_to(empty, pilot=None)


def dimension_of(rules: ConstraintSet) -> int:
    """Return the dimension of a set that is not empty."""
    return make_chart(rules, rules.units).dimension


def _log_rest(log_probability: float) -> float:
    with np.errstate(divide="ignore"):
        return float(np.log(-np.expm1(min(log_probability, 0.0))))


class Masses:
    """Measures sets under the posterior of ``hyper``, which is the encompassing model.

    ``divergent`` is the largest share of transitions that diverged in any run so far.
    """

    def __init__(self, hyper: Hyperpriors, rng: np.random.Generator) -> None:
        self.hyper = hyper
        self.rng = rng
        self.posterior = Posterior(hyper)
        self.divergent = 0.0
        self._whole: dict[bool, Run] = {}
        self._walls: dict[bytes, tuple[Estimate, np.ndarray]] = {}

    def _run(self, posterior: Posterior, by_pymc: bool) -> Run:
        run = Run(posterior, by_pymc, self.rng)
        self.divergent = max(self.divergent, run.divergent)
        return run

    def _whole_run(self, by_pymc: bool) -> Run:
        if by_pymc not in self._whole:
            self._whole[by_pymc] = self._run(self.posterior, by_pymc)
        return self._whole[by_pymc]

    @cached_property
    def draws(self) -> np.ndarray:
        """The coefficients, with the axes (chain, draw, coefficient)."""
        return self._whole_run(not is_compiled(self.posterior)).coefficients

    def _by_integrals(self, rules: ConstraintSet) -> tuple[Estimate, np.ndarray]:
        """Return a set's mass as the ratio of two integrals, and draws from within it."""
        problem = self.hyper.problem
        both = problem.rules & rules
        within = replace(problem, rules=both, point=require_point(both))
        posterior = Posterior(self.hyper.carried_to(within, self.hyper.pilot))
        by_pymc = not (is_compiled(posterior) and is_compiled(self.posterior))
        run = self._run(posterior, by_pymc)
        part, whole = run.integral, self._whole_run(by_pymc).integral
        return Estimate(part.log - whole.log, np.hypot(part.error, whole.error)), run.coefficients

    def _has_room(self, rules: ConstraintSet) -> bool:
        """Say whether some of the model's support, and not just its edge, obeys these rules."""
        problem = self.hyper.problem
        support = problem.all_rules & supports(problem, self.hyper.coefficients)
        if find_point(support & rules) is None:
            return False
        return dimension_of(support & rules) == dimension_of(support)

    def _beyond_wall(self, row: ConstraintSet, rules: ConstraintSet) -> float:
        """Return the log mass beyond one row, with each point shared among the rows it breaks."""
        beyond = replace(row, A=-row.A, b=-row.b)
        if not self._has_room(beyond):
            return -np.inf
        key = np.r_[row.A.toarray().ravel(), row.b].tobytes()
        if key not in self._walls:
            self._walls[key] = self._by_integrals(beyond)
        mass, draws = self._walls[key]
        broken = np.maximum((rules.margins(draws) < 0).sum(-1), 1)
        return mass.log + float(np.log(np.mean(1 / broken)))

    def _beyond_walls(self, rules: ConstraintSet) -> float:
        """Return the log mass outside a polyhedron that holds nearly all the draws."""
        slack = rules.margins(self.draws)
        mean, sd = slack.mean((0, 1)), slack.std((0, 1))
        sizes = apply(abs(rules.A), np.abs(self.draws).mean((0, 1)))
        near = np.flatnonzero((sd > ROUNDING * sizes) & (mean < FURTHEST_WALL * sd))
        if not len(near):
            return -np.inf
        guesses = special.log_ndtr(-mean[near] / sd[near])
        first = np.argsort(-guesses)[:MOST_WALLS]
        first = first[guesses[first] > guesses.max() - NATS_BEHIND]
        measured = [self._beyond_wall(rules.subset([near[i]]), rules) for i in first]
        log_share = special.logsumexp(guesses[first]) - special.logsumexp(guesses)
        return float(special.logsumexp(measured) - log_share)

    def of(self, rules: ConstraintSet, seek_outside: bool) -> Mass:
        """Measure inequalities. Unless we ``seek_outside``, holding all draws is a mass of 1."""
        holds = rules.contains(self.draws)
        inside, outside = log_mean(1.0 * holds), log_mean(1.0 * ~holds)
        if inside.log < outside.log:
            if inside.error > COUNTING_ERROR:
                by_integrals, _ = self._by_integrals(rules)
                inside = min(inside, by_integrals, key=lambda estimate: estimate.error)
            return Mass(inside.log, _log_rest(inside.log), inside.error)
        rest = outside.log
        is_rough = outside.error > COUNTING_ERROR_OUTSIDE and (seek_outside or not holds.all())
        if is_rough and not rules.curved:
            rest = self._beyond_walls(rules)
        return Mass(_log_rest(rest), rest, inside.error)
