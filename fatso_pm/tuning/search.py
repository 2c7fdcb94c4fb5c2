"""Choose a strength or a selectivity by cross-validation or an information criterion."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from fatso_pm.errors import ConvergenceError, NoModeError, count, one_of
from fatso_pm.observations import Observations
from fatso_pm.priors import Prior
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.tuning.choice import DEFAULT_FOLDS, METHODS, Choice, Settings, default_settings
from fatso_pm.tuning.folds import Fold, leave_one_out, read_folds
from fatso_pm.tuning.grids import grid, grid_finder, require_tunable, simplest_first, with_strength
from fatso_pm.tuning.parallel import with_bar
from fatso_pm.tuning.scores import TIED, CrossValidation, criterion, eligible_scores, out_of_fold
from fatso_pm.tuning.small import count_terms, search_small
from fatso_pm.tuning.stopping import RISING, EarlyStop
from fatso_pm.tuning.strength import (
    MOST_DECADES,
    STRIDE,
    beyond,
    bounds_at,
    is_scale_free,
    mode_for,
    strength_grid,
    usual_grid,
)
from fatso_pm.tuning.tables import observations_of

# On the default grid, scores tie within a thousandth of one observation's deviance, or a score that
# falls towards k = 0 would draw the grid out for ever.
NEGLIGIBLE = 1e-3
# A joint mode has jumped if it changes the data's weight against the prior by this factor.
JUMP = 1.5


def _default_folds(observations: Observations) -> int:
    return max(2, min(DEFAULT_FOLDS, observations.size))


def trace(
    finder: ModeFinder, priors: Sequence[Prior], learn: Callable[[ModeFinder], Choice] | None = None
) -> list[Mode]:
    """Return the mode under each prior in turn; ``learn`` finds a strength that is left out."""
    modes: list[Mode] = []
    for prior in priors:
        if prior.learned:
            modes.append((learn or find_mode)(finder.under(prior)).mode)
        else:
            modes.append(mode_for(finder, prior, modes[-1] if modes else None))
    return modes


class _Search:
    """The values tried so far, in the order tried, with their priors, modes and scores."""

    def __init__(
        self,
        finder: ModeFinder,
        settings: Settings,
        observations: Observations | None,
        folds: Sequence[Fold] | None,
    ) -> None:
        self.finder = finder
        self.settings = settings
        self.observations = observations
        self.folds = folds
        self.over_strength = settings.over in finder.problem.prior.strengths
        self.size = 1 if observations is None else observations.size
        self.values = np.zeros(0)
        self.priors: list[Prior] = []
        self.modes: list[Mode | None] = []
        self.validation: CrossValidation | None = None

    def _learn(self, finder: ModeFinder) -> Choice:
        inner = self.settings._replace(over="k", values=None, rule="min")
        return search(finder, inner, self.observations, self.folds)

    def solve(self, places: Sequence[int] | np.ndarray) -> None:
        """Find the modes of all the data at these places, where they can be verified."""
        previous = None
        for i in places:
            if self.modes[i] is None:
                with suppress(ConvergenceError, NoModeError):
                    mode = self.finder.at(self.priors[i], previous)
                    self.modes[i] = mode if mode.k else mode.checked()
            previous = self.modes[i] or previous

    def add(self, values: np.ndarray) -> None:
        """Score more values, which come with the simplest first."""
        settings, problem, old = self.settings, self.finder.problem, len(self.priors)
        priors = [problem.prior.at(settings.over, value) for value in values]
        modes: Sequence[Mode | None] = [None] * len(priors)
        if not self.over_strength:
            modes = traced = trace(self.finder, priors, self._learn)
            priors = [with_strength(prior, m.k) for prior, m in zip(priors, traced, strict=True)]
        self.values = np.r_[self.values, values]
        self.priors += priors
        self.modes += modes
        if self.folds is None:
            self.solve(range(old, len(self.priors)))
            if not any(self.modes):
                self.finder.at(priors[0]).checked()  # raises the cause
            self.table = criterion(settings.method, self.modes, self.observations)
        else:
            self.table = self._validation(priors[0]).add(priors)

    def _validation(self, strongest: Prior) -> CrossValidation:
        assert self.folds is not None
        self.validation = self.validation or CrossValidation(
            self.finder.problem,
            self.folds,
            strongest,
            self.settings.n_jobs,
            self.settings.progressbar,
        )
        return self.validation

    def descend(self, finder: ModeFinder, empty: bool) -> np.ndarray:
        """Score the default values of ``k``, on folds only until past the best; return them all."""
        grid = usual_grid(finder)
        left = np.r_[np.inf, grid.usual] if empty else grid.usual
        prior = finder.problem.prior.at("k", left[0])
        if self.folds is not None and self._validation(prior).follow_strengths(self.finder):
            validation, stop = self._validation(prior), EarlyStop(self.finder, grid.weakest)
            starts = range(0, len(left), RISING)
            for start in with_bar(starts, len(starts), validation.title):
                self.add(left[start : start + RISING])
                errors = self.table["se"].to_numpy()
                if stop.is_due(self.values, self.scores, errors, validation.scores):
                    self.modes = [stop.modes.get(k) for k in self.values]
                    return grid.usual
            left = left[:0]
        further = grid.further(finder)
        if len(left := np.r_[left, further]):
            self.add(left)
        return np.r_[grid.usual, further]

    @property
    def scores(self) -> np.ndarray:
        """The scores, and infinity for the values that may not be chosen."""
        return eligible_scores(self.table)

    def _one_observation(self, best: float) -> float:
        """Return how much one observation's deviance adds to a score."""
        problem = self.finder.problem
        if self.settings.method in ("aic", "bic"):
            return 1.0
        # Separated data have scores that fall towards 0, which is no yardstick.
        least = 0.0 if is_scale_free(problem) else (problem.sigma or 1.0) ** 2
        return max(abs(best), least) / self.size

    def within(self, allowance: float = 0.0) -> np.ndarray:
        """Return the places whose score ties with the best, or exceeds it by ``allowance``."""
        settings, best = self.settings, self.scores.min()
        tie = TIED * abs(best)
        if settings.values is None and self.over_strength:
            tie = NEGLIGIBLE * self._one_observation(best)
        order = simplest_first(settings.over, self.values)
        limit = best + tie + allowance if np.isfinite(best) else best
        return order[self.scores[order] <= limit]

    def grow(self) -> None:
        """Score the default strengths, and go on past either end while the best score is there."""
        over, plain = self.settings.over, grid_finder(self.finder, self.observations)
        empty = over == "k" and self.finder.can_be_empty
        if over == "bound":
            strengths = strength_grid(plain)
            self.add(bounds_at(plain, strengths))
        else:
            strengths = self.descend(plain, empty)
        for _ in range(MOST_DECADES // STRIDE):
            order, tied = simplest_first(over, self.values), self.within()
            if tied[0] == order[-1]:
                more = beyond(strengths)
                strengths = np.r_[strengths, more]
            elif tied[-1] == order[0] and over == "k" and not empty:
                more = beyond(strengths[::-1])[::-1]
                strengths = np.r_[more, strengths]
            else:
                break
            if over == "bound":
                more = bounds_at(plain, more)
                more = more[more > self.values.max()]
            if not len(more):
                break
            self.add(more)

    def choose(self) -> int:
        """Return the place of the best value, or of the sparsest fit within a standard error.

        A value at which all the data have no verified mode gives way to the next best.
        """
        while (self.scores < np.inf).any():
            close = self.within()[:1]
            if self.settings.rule == "1se":
                close = self.within(np.nan_to_num(self.table["se"].iloc[self.scores.argmin()]))
            self.solve(close)
            p = self.finder.problem.p
            selected = {
                i: np.count_nonzero(m.coefficients[:p]) for i in close if (m := self.modes[i])
            }
            if selected:
                return int(min(selected, key=selected.__getitem__))
            self.table.loc[close, "score"] = np.nan
        return 0


def _information(mode: Mode) -> float:
    return float(mode.problem.family.curvatures(mode.eta, mode.problem.response).sum())


def _search_holding_parameter(
    finder: ModeFinder,
    settings: Settings,
    observations: Observations | None,
    folds: Sequence[Fold] | None,
) -> Choice:
    """Search with the family's unknown parameter held at its estimate from held-out rows.

    Modes that are joint in it can jump from nearly empty to nearly exact as ``k`` falls, past all
    the fits worth having. See docs/mathematics.md, "A family's own parameter".
    """
    problem, parameter = finder.problem, finder.problem.family.unknown_parameter
    assert parameter is not None
    own_folds = folds
    if own_folds is None or settings.method == "loo":  # a few folds are enough for this estimate
        assert observations is not None
        own_folds = read_folds(
            problem, observations, _default_folds(observations), settings.random_seed
        )
    # The finder's own loss has the parameter at its estimate without predictors.
    rough = ModeFinder(replace(problem, family=finder.loss.problem.family))
    first = Settings(n_jobs=settings.n_jobs, progressbar=settings.progressbar)
    prior = search(rough, first, observations, own_folds).prior
    estimate = problem.family.estimate(*out_of_fold(rough.problem, prior, own_folds))
    held = min(estimate, parameter.highest)
    choice = search(ModeFinder(problem.at_parameter(held)), settings, observations, folds)
    with suppress(ConvergenceError, NoModeError):
        joint = finder.at(choice.prior)
        has_jumped = not 1 / JUMP < _information(joint) / _information(choice.mode) < JUMP
        limit = settings.max_selected
        if not has_jumped and (limit is None or count_terms(joint) <= limit):
            return choice._replace(mode=joint)
    return choice._replace(held=held)


def search(
    finder: ModeFinder,
    settings: Settings,
    observations: Observations | None,
    folds: Sequence[Fold] | None,
) -> Choice:
    """Return the best mode on these folds, or without any by the criterion of the settings."""
    if finder.problem.family.unknown_parameter:
        return _search_holding_parameter(finder, settings, observations, folds)
    if settings.max_selected is not None:
        return search_small(finder, settings, observations, folds)
    over, prior = settings.over, finder.problem.prior
    if over == "k":
        finder = finder.under(prior.at("k", 1.0))
    found = _Search(finder, settings, observations, folds)
    if settings.values is None and found.over_strength:
        values = None
        found.grow()
        shown = simplest_first(over, found.values)
    else:
        values = grid(finder, over, settings.values)
        found.add(values[simplest_first(over, values)])
        shown = np.argsort(simplest_first(over, values))
    best, table = found.choose(), found.table
    if not found.over_strength:
        table["k"] = [tried.k for tried in found.priors]
    return Choice(
        mode=found.modes[best] or finder.at(found.priors[best]),
        prior=found.priors[best],
        table=table.set_index(pd.Index(found.values, name=over)).iloc[shown],
        search=settings.record(prior, values),
    )


def tune(finder: ModeFinder, settings: Settings) -> Choice:
    """Check the settings, read the folds once, and return the best mode with its scores."""
    problem, method = finder.problem, one_of("method", settings.method, METHODS)
    if one_of("rule", settings.rule, ["min", "1se"]) == "1se" and method not in ("cv", "loo"):
        raise ValueError("rule='1se' needs the standard errors of method='cv' or 'loo'.")
    require_tunable(problem.prior, settings.over)
    if settings.max_selected is not None:
        limit = count("max_selected", settings.max_selected, 0)
        settings = settings._replace(max_selected=limit)
    if problem.rows is None:
        if method in ("gcv", "bic"):
            raise ValueError("An estimate does not say how many rows it had: use method='aic'.")
        if method != "aic":
            raise ValueError("An estimate has no rows to hold out: tune it with method='aic'.")
        return search(finder, settings, None, None)
    observations = observations_of(problem)
    folds: Sequence[Fold] | None = None
    if method == "loo" and observations.size > 1:
        folds = leave_one_out(observations, settings.random_seed)
    elif method in ("cv", "loo"):
        if settings.folds is None:
            settings = settings._replace(folds=_default_folds(observations))
        folds = read_folds(problem, observations, settings.folds, settings.random_seed)
    return search(finder, settings, observations, folds)


def find_mode(finder: ModeFinder, progressbar: bool = True) -> Choice:
    """Return the mode, with the strength as given or else learned."""
    problem = finder.problem
    if problem.prior.learned:
        return tune(finder, default_settings(problem)._replace(progressbar=progressbar))
    return Choice(mode_for(finder, problem.prior), problem.prior)
