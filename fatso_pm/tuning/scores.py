"""Score priors by cross-validation, or their modes by an information criterion."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.errors import ConvergenceError, InfeasibleError, NoModeError
from fatso_pm.families.response import Response
from fatso_pm.observations import Observations
from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.tuning.folds import Fold
from fatso_pm.tuning.lockstep import Lockstep, is_plain
from fatso_pm.tuning.parallel import one_thread, run_all

UNVERIFIED = (ConvergenceError, InfeasibleError, NoModeError)
# A held-out row may pass the ceiling of a link that has one. It is scored this far inside.
INSIDE_CEILING = 1e-9
# Singular values below this share of the largest are 0, and leverages tie to as many digits.
RANK_TOLERANCE, LEVERAGE_DIGITS = 1e-10, 10
# Folds stay in memory along the default strengths up to this many, and this many values in all.
MOST_KEPT_FOLDS, MOST_KEPT = 20, 10**8
TIED = 1e-12  # scores that differ by this share differ by rounding


def rescaled(prior: Prior, share: float) -> Prior:
    """Keep ``k`` per unit of weight the same on a share of the data."""
    return prior if prior.k is None else replace(prior, k=prior.k * share)


def _most_needed_first(problem: Problem, fold: Fold) -> np.ndarray:
    """Order the test rows by their leverage on the unpenalised columns.

    Events are compared with events and the rest with the rest, since a level needs some of each.
    """
    rows, response = fold.train.join(fold.test)
    unpenalised = problem.matrix.columns(np.flatnonzero(~problem.penalised))
    columns = np.c_[unpenalised, np.ones(len(unpenalised))]
    is_event = problem.family.events(response)
    leverage = np.zeros(len(rows))
    for stratum in (is_event, ~is_event):
        block = columns[rows[stratum]] * np.sqrt(response.mass[stratum, None])
        leverage[stratum] = (block * np.linalg.pinv(block, RANK_TOLERANCE).T).sum(1)
    return np.argsort(-leverage[len(fold.train.rows) :].round(LEVERAGE_DIGITS), kind="stable")


def _with_a_mode(problem: Problem, prior: Prior, fold: Fold) -> tuple[Fold, ModeFinder] | None:
    """Return a fold whose training part has a mode, with its finder; None if there is no such.

    A fold can take away the only event of an unpenalised level, or the whole level. The
    observations that such a coefficient cannot do without then stay in training, unscored.
    """
    tried, order, moved = fold, None, 1
    while len(tried.test.rows):
        try:
            finder = ModeFinder(problem.take(*tried.train))
            finder.at(rescaled(prior, finder.problem.n / problem.n)).checked()
        except NoModeError:
            order = _most_needed_first(problem, fold) if order is None else order
            train = fold.train.join(fold.test.take(order[:moved]))
            tried = Fold(train, fold.test.take(order[moved:]), fold.repeats)
            moved *= 2
            continue
        except (ConvergenceError, InfeasibleError):
            pass  # this prior's own trouble; the others may have modes
        return tried, finder
    return None


def _linear_predictor(mode: Mode, X: Any, response: Response) -> np.ndarray:
    """Return a fold's fit at other rows, from the user's columns ``X``."""
    problem = mode.problem
    b = problem.scaling.to_user(mode.solution.x)
    eta = X @ b[: problem.p] + b[problem.p :].sum() + response.offset
    ceiling = problem.family.ceiling
    return eta if ceiling is None else np.minimum(eta, ceiling - INSIDE_CEILING)


def out_of_fold(
    problem: Problem, prior: Prior, folds: Sequence[Fold]
) -> tuple[np.ndarray, Response]:
    """Return each held-out observation's linear predictor under one prior, and its response."""
    etas, responses = [], []
    for fold in folds:
        if (found := _with_a_mode(problem, prior, fold)) is None:
            continue
        (_, (rows, response), repeats), finder = found
        with suppress(*UNVERIFIED):
            mode = finder.at(rescaled(prior, finder.problem.n / problem.n))
            etas.append(_linear_predictor(mode, problem.matrix.raw(rows), response))
            responses.append(replace(response, weights=repeats * response.weights))
    if not etas:
        raise ConvergenceError(f"No fold has a verified mode under {prior}.")
    return np.concatenate(etas), reduce(Response.join, responses)


class _FoldScorer:
    """Scores one fold by its exact modes. It is set up at first use, perhaps by a worker."""

    def __init__(self, problem: Problem, strongest: Prior, fold: Fold) -> None:
        self.problem, self.strongest, self.fold = problem, strongest, fold
        self.mode: Mode | None = None

    @cached_property
    def _found(self) -> tuple[Fold, ModeFinder] | None:
        return _with_a_mode(self.problem, self.strongest, self.fold)

    def scores(self, priors: Sequence[Prior]) -> tuple[np.ndarray, float]:
        """Return the mean score under each prior, NaN without a verified mode, and the size."""
        problem, family, scores = self.problem, self.problem.family, np.full(len(priors), np.nan)
        if self._found is None:
            return scores, 0.0
        (train, test, _), finder = self._found
        # A partial likelihood is not a sum over rows; take the rise that the test rows cause.
        rows, response = train.join(test) if family.compares_rows else test
        X = problem.matrix.raw(rows)
        for i, prior in enumerate(priors):
            try:
                self.mode = finder.at(rescaled(prior, finder.problem.n / problem.n), self.mode)
                if prior.k == 0:
                    self.mode.checked()
            except UNVERIFIED:
                continue
            scores[i] = family.score(_linear_predictor(self.mode, X, response), response)
            if family.compares_rows:
                scores[i] -= 2 * self.mode.loss
        mass = float(test.response.mass.sum())
        return scores / mass, mass


def _score_afresh(
    problem: Problem, strongest: Prior, priors: Sequence[Prior], fold: Fold
) -> tuple[np.ndarray, float]:
    return _FoldScorer(problem, strongest, fold).scores(priors)


def _score_further(priors: Sequence[Prior], scorer: _FoldScorer) -> tuple:
    """Return a fold's scores and size, and the scorer, which a worker has changed a copy of."""
    return *scorer.scores(priors), scorer


def _filled(scores: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Give a fold with no mode at some value the change that the other folds show there.

    Changes are from the value that most folds solved. A value that fewer than half of them
    solved stays NaN, as does a fold that did not solve the reference.
    """
    reference = scores[:, [np.isfinite(scores).sum(0).argmax()]]
    with np.errstate(invalid="ignore"):
        changes = scores - reference
        known = ~np.isnan(changes)
        typical = mass @ np.where(known, changes, 0.0) / (mass @ known)
    typical[2 * known.sum(0) < np.isfinite(reference).sum()] = np.nan
    return np.where(known, scores, reference + typical)


class CrossValidation:
    """Scores on fixed folds, for more and more priors. ``strongest`` checks each fold's mode."""

    def __init__(
        self,
        problem: Problem,
        folds: Sequence[Fold],
        strongest: Prior,
        n_jobs: int | None,
        bar: bool,
    ) -> None:
        self.problem = problem
        self.folds = folds
        self.strongest = strongest
        self.n_jobs = n_jobs
        self.title = "Cross-validating" if bar else None
        self.scores = np.zeros((len(folds), 0))
        self.scorers: Sequence[_FoldScorer] | None = None
        self.lockstep: Lockstep | None = None
        self.scored: list[Prior] = []

    def follow_strengths(self, finder: ModeFinder) -> bool:
        """Keep the folds between calls that vary only ``k``, if they are few; say if they are."""
        problem, folds = self.problem, self.folds
        if len(folds) > MOST_KEPT_FOLDS or len(folds) * problem.matrix.values.size > MOST_KEPT:
            return False
        self.scorers = [_FoldScorer(problem, self.strongest, fold) for fold in folds]
        if is_plain(problem, folds):
            with one_thread:
                self.lockstep = Lockstep(finder, folds)
        return True

    def _score(self, priors: Sequence[Prior]) -> tuple[Any, Any]:
        """Return the scores of each fold, and its size."""
        if self.lockstep is not None:
            with suppress(ConvergenceError), one_thread:
                sizes = [fold.test.response.mass.sum() for fold in self.folds]
                return self.lockstep.scores([prior.k or 0.0 for prior in priors]), sizes
            self.lockstep = None
            self._score(self.scored)  # the exact folds catch up, since a cold start can be slow
        if self.scorers is None:
            task = partial(_score_afresh, self.problem, self.strongest, priors)
            scores, mass = zip(*run_all(task, self.folds, self.n_jobs, self.title), strict=True)
        else:
            results = run_all(partial(_score_further, priors), self.scorers, self.n_jobs, None)
            scores, mass, self.scorers = zip(*results, strict=True)
        return scores, mass

    def add(self, priors: Sequence[Prior]) -> pd.DataFrame:
        """Score more priors, and return the mean and its standard error for all so far."""
        new, mass = self._score(priors)
        self.scored += priors
        self.scores = np.c_[self.scores, np.array(new)]
        repeats = np.array([fold.repeats for fold in self.folds])
        weights = repeats * np.array(mass)
        scores = _filled(self.scores, weights)
        used = ~np.isnan(scores).all(1)
        if not used.any():
            raise NoModeError(
                "No fold has a mode to score. Give the strength as `k`, or use other folds."
            )
        with np.errstate(invalid="ignore", over="ignore"):
            score = np.average(scores[used], axis=0, weights=weights[used])
            variance = np.average((scores[used] - score) ** 2, axis=0, weights=weights[used])
        error = np.sqrt(variance / max(repeats[used].sum() - 1, 1))
        return pd.DataFrame({"score": score, "se": error})


def _generalised_cross_validation(
    modes: Sequence[Mode], df: np.ndarray, observations: Observations, n: float
) -> np.ndarray:
    """Return ``mean deviance / (1 - df / n)**2``."""
    family = modes[0].problem.family
    rows, single = observations.whole
    deviances = np.array([family.deviance(mode.eta[rows], single) for mode in modes])
    mean = (deviances + observations.hidden_deviance) / n
    return np.where(df < n, mean / (1 - df / n) ** 2, np.inf)


def criterion(
    method: str, modes: Sequence[Mode | None], observations: Observations | None
) -> pd.DataFrame:
    """Return GCV, AIC or BIC for each mode, and NaN where there is none."""
    solved = [mode for mode in modes if mode is not None]
    problem = solved[0].problem
    family, n = problem.family, problem.n
    if observations is not None and observations.hidden_deviance:
        n = observations.size
    df = np.array([mode.df for mode in solved])
    with np.errstate(divide="ignore", invalid="ignore"):
        if method == "gcv":
            assert observations is not None
            score = _generalised_cross_validation(solved, df, observations, n)
        else:
            misfit = family.criterion_fit(np.array([m.loss for m in solved]), n, problem.sigma)
            price = 2 if method == "aic" else np.log(family.bic_size(problem.response, n))
            score = misfit + price * df
    # Near interpolation these criteria fall without limit, whatever the fit is worth.
    can_interpolate = problem.size >= n and (problem.sigma is None or method == "gcv")
    most_df = max(n / 2, df.min()) if can_interpolate else np.inf
    places = np.flatnonzero([mode is not None for mode in modes])
    table = pd.DataFrame({"score": score, "df": df}, places).reindex(range(len(modes)))
    return table.assign(eligible=table.index.isin(places[df <= most_df]))


def eligible_scores(table: pd.DataFrame) -> np.ndarray:
    """Return a table's scores, and infinity for the values that may not be chosen."""
    scores = table["score"].to_numpy()
    return np.where(~np.isnan(scores) & np.asarray(table.get("eligible", True)), scores, np.inf)
