"""Find the best fit with at most so many terms. See docs/choosing.md, "A small model"."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from fatso_pm.constraints.feasibility import find_point
from fatso_pm.constraints.rules import ball
from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.observations import Observations
from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.results.fit import Fit
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.tuning.choice import Choice, Settings
from fatso_pm.tuning.folds import Fold
from fatso_pm.tuning.grids import grid, grid_finder, simplest_first, with_strength
from fatso_pm.tuning.scores import TIED, CrossValidation, criterion, eligible_scores
from fatso_pm.tuning.strength import bounds_at, mode_for, strength_grid

# However strong, FATSO keeps every signal near the largest. Only ratios near 1 keep very few.
RATIOS = np.array([1.001, 1.01, 1.03, 1.1, 1.2, 1.5, 2.0, 3.0, 5.0, 10.0])
TIE_BREAKER = 1 + 1e-6  # a ratio for when the leading signals are closer than any of those
BISECTIONS = 6  # of the grid's step in which the number of terms passes the limit
# Without rules, a path that has passed twice the limit by this many terms does not come back.
NO_RETURN = 10


class Candidate(NamedTuple):
    """A prior with its strength, and the mode of all the data under it."""

    prior: Prior
    mode: Mode


def count_terms(mode: Mode) -> int:
    """Return the number of terms that a mode selects."""
    return len(mode.problem.grouping.selected(mode.coefficients))


def _along(
    finder: ModeFinder, prior: Prior, over: str, values: np.ndarray, limit: int
) -> list[Candidate]:
    """Return the verified modes at these strengths, which come with the simplest first."""
    found: list[Candidate] = []
    for value in values:
        with suppress(ConvergenceError, NoModeError):
            at_value = prior.at(over, value)
            mode = finder.at(at_value, found[-1].mode if found else None)
            found.append(Candidate(at_value, mode if mode.k else mode.checked()))
            if count_terms(mode) > 2 * limit + NO_RETURN and not len(finder.problem.rules):
                break
    return found


def _at_limit(
    finder: ModeFinder, over: str, small: Candidate, large: Candidate, limit: int
) -> Candidate:
    """Return about the last fit within the limit, on the way from ``small`` to ``large``.

    It is shrunk least, and so is often the best. The grid may also have stepped over its size.
    """
    with suppress(ConvergenceError):
        for _ in range(BISECTIONS):
            middle = (small.prior.arguments[over] + large.prior.arguments[over]) / 2
            prior = small.prior.at(over, middle)
            tried = Candidate(prior, finder.at(prior, small.mode))
            if count_terms(tried.mode) <= limit:
                small = tried
            else:
                large = tried
    return small


def _on_default_grid(
    finder: ModeFinder, prior: Prior, over: str, observations: Observations | None, limit: int
) -> list[Candidate]:
    """Return the modes at the default strengths, and at those where the limit is reached."""
    finder = finder.under(prior.at("k", 1.0))
    plain = grid_finder(finder, observations)
    strengths = strength_grid(plain)
    values = strengths if over == "k" else bounds_at(plain, strengths)
    on_grid = _along(finder, prior, over, values, limit)
    found = on_grid[:1]
    for before, after in pairwise(on_grid):
        if count_terms(before.mode) <= limit < count_terms(after.mode):
            if (last := _at_limit(finder, over, before, after, limit)) is not before:
                found.append(last)
        found.append(after)
    return found if finder.can_be_empty else _without_arbitrary_start(found)


def _could_be_dropped(problem: Problem, term: int) -> bool:
    """Say whether the term is penalised, and the rules allow it to be zero."""
    columns = np.zeros(problem.size)
    columns[: problem.p] = problem.grouping.of_column == term
    without = problem.scaling.rules_from_user(problem.rules) & ball("", columns, 0.0)
    return bool(problem.penalised @ columns) and find_point(without) is not None


def _without_arbitrary_start(run: list[Candidate]) -> list[Candidate]:
    """Drop the fits that a free choice of the penalty makes worse than no predictors at all.

    Under a rule such as a sum of 1, a strong penalty keeps whichever columns are cheapest to it.
    """
    if not run:
        return run
    start = run[0].mode
    without_predictors = start.finder.loss.value(np.zeros(start.problem.size))
    useful = [each for each in run if each.mode.loss <= without_predictors]
    if 0 < len(useful) < len(run):
        terms = start.problem.grouping.selected(start.coefficients)
        if any(_could_be_dropped(start.problem, term) for term in terms):
            return useful
    return run


def _candidates(
    finder: ModeFinder, settings: Settings, observations: Observations | None, limit: int
) -> list[list[Candidate]]:
    """Return a run of fits for each selectivity, from the strongest penalty to the weakest."""
    prior, over = finder.problem.prior, settings.over
    if over in prior.selectivities:
        is_default = over == prior.limits_size and settings.values is None
        values = RATIOS if is_default else grid(finder, over, settings.values)
        shapes = [prior.at(over, value) for value in values]
        if not prior.learned:
            modes = [mode_for(finder, shape) for shape in shapes]
            pairs = zip(shapes, modes, strict=True)
            return [[Candidate(with_strength(shape, mode.k), mode)] for shape, mode in pairs]
        over = "k"
    elif settings.values is not None:
        values = grid(finder, over, settings.values)
        finder = finder.under(prior.at("k", 1.0))
        return [_along(finder, prior, over, values[simplest_first(over, values)], finder.problem.p)]
    elif prior.limits_size:
        shapes = [prior.at(prior.limits_size, ratio) for ratio in RATIOS]
    else:
        shapes = [prior]
    runs = [_on_default_grid(finder, shape, over, observations, limit) for shape in shapes]
    if prior.limits_size and settings.over == "k" and limit:
        if all(count_terms(each.mode) > limit for run in runs for each in run):
            finest = prior.at(prior.limits_size, TIE_BREAKER)
            runs.insert(0, _on_default_grid(finder, finest, over, observations, limit))
    if over == "k" and finder.can_be_empty:
        runs[0] = _along(finder, shapes[0], over, np.array([np.inf]), limit) + runs[0]
    return runs


def _scores(
    run: list[Candidate],
    settings: Settings,
    observations: Observations | None,
    folds: Sequence[Fold] | None,
) -> pd.DataFrame:
    priors, modes = zip(*run, strict=True)
    if folds is None:
        return criterion(settings.method, modes, observations)
    problem = replace(modes[0].problem, prior=priors[0])
    validation = CrossValidation(problem, folds, priors[0], settings.n_jobs, settings.progressbar)
    return validation.add(priors)


def _too_large(runs: list[list[Candidate]], limit: int) -> ValueError:
    fewest = min(count_terms(candidate.mode) for run in runs for candidate in run)
    return ValueError(
        f"No fit that was tried has at most {limit} terms; the smallest has {fewest}. Unpenalised "
        "terms count, and rules, `values` or a given strength can keep others from zero. Raise "
        "max_selected."
    )


def _best(table: pd.DataFrame, rule: str) -> int:
    """Return the place of the best score, or of the fewest terms within a standard error of it."""
    scores = eligible_scores(table)
    allowance = TIED * abs(scores.min())
    if rule == "1se":
        allowance += np.nan_to_num(table["se"].iloc[scores.argmin()])
    close = table[scores <= scores.min() + allowance]
    return int(close.sort_values(["terms", "score"], kind="stable").index[0])


def search_small(
    finder: ModeFinder,
    settings: Settings,
    observations: Observations | None,
    folds: Sequence[Fold] | None,
) -> Choice:
    """Score the priors under which the mode of all the data is small enough, and take the best."""
    prior, over, limit = finder.problem.prior, settings.over, settings.max_selected
    assert limit is not None
    every = _candidates(finder, settings, observations, limit)
    if not any(every):
        raise ConvergenceError("No value has a verified mode.")
    runs = [[each for each in run if count_terms(each.mode) <= limit] for run in every]
    if not any(runs):
        raise _too_large(every, limit)
    scored = [_scores(run, settings, observations, folds) for run in runs if run]
    table = pd.concat(scored, ignore_index=True)
    small = [each for run in runs for each in run]
    table["terms"] = [count_terms(each.mode) for each in small]
    best = small[_best(table, settings.rule)]

    varied = [over]
    if over in prior.selectivities:
        varied = [over, "k"]
    elif prior.limits_size and settings.values is None:
        varied = [over, prior.limits_size]
    for name in varied:
        table[name] = [each.prior.arguments[name] for each in small]
    values = None if settings.values is None else grid(finder, over, settings.values)
    return Choice(best.mode, best.prior, table.set_index(over), settings.record(prior, values))


def warn_if_empty_by_default(fit: Fit, limit: int) -> None:
    """Warn the caller of `Regression.tune` if the empty model had no rival within the limit."""
    assert fit.tuning is not None
    if fit.k == np.inf and fit.tuning["terms"].max() == len(fit.selected_terms) < limit:
        warnings.warn(
            f"The empty model was the only fit that was tried with at most {limit} terms. More "
            "enter at once, as under a ridge or among copies of a column. Raise max_selected, or "
            "use priors.lasso().",
            stacklevel=3,
        )
