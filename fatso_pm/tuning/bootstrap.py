"""Refit resampled data, for standard errors, intervals and selection frequencies."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.errors import NoModeError, count
from fatso_pm.observations import Observations, Sample
from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.results import Bootstrap, Fit
from fatso_pm.solvers.estimate import approximate_finder
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.tuning.choice import DEFAULT_FOLDS, Settings, default_settings
from fatso_pm.tuning.folds import dealt_folds
from fatso_pm.tuning.grids import with_strength
from fatso_pm.tuning.parallel import run_all
from fatso_pm.tuning.scores import UNVERIFIED, rescaled
from fatso_pm.tuning.search import search
from fatso_pm.tuning.tables import observations_of

BATCH = 20  # resamples in one task for a worker


def _renumbered(observations: Observations, counts: np.ndarray) -> Observations:
    """Return the same observations, numbered as the rows of a resample with these counts."""
    numbered = Sample(np.arange(len(observations.distinct.rows)), observations.distinct.response)
    drawn = replace(observations, distinct=numbered).sample(counts, 1.0).rows
    numbered = numbered._replace(rows=np.searchsorted(drawn, numbered.rows))
    return replace(observations, distinct=numbered)


@dataclass(frozen=True)
class _Resampler:
    """Refits resamples at the strength of the problem's prior, or tuned by ``settings``.

    An estimate has no ``observations``, and is redrawn from its Gaussian.
    """

    problem: Problem
    observations: Observations | None
    settings: Settings | None
    approximate: bool

    def _at(self, resample: Problem, prior: Prior) -> Mode:
        finder = approximate_finder(resample) if self.approximate else ModeFinder(resample)
        return finder.at(prior)

    def _tuned(self, resample: Problem, *observations_and_folds: Any) -> Mode:
        assert self.settings is not None
        choice = search(ModeFinder(resample), self.settings, *observations_and_folds)
        return self._at(resample, choice.prior) if self.approximate else choice.mode

    def mode(self, rng: np.random.Generator) -> Mode:
        """Return the mode of one resample."""
        problem, observations, settings = self.problem, self.observations, self.settings
        if observations is None:
            y = problem.response.y + rng.normal(size=problem.size)
            resample = problem.with_response(replace(problem.response, y=y))
            if settings is None:
                return self._at(resample, problem.prior)
            return self._tuned(resample, None, None)

        # The folds are dealt first, so that retuning cannot put copies of one observation in two.
        deal = observations.counts[None]
        if settings is not None and settings.method == "cv":
            deal = observations.deal(settings.folds or min(DEFAULT_FOLDS, observations.size), rng)
        deal = observations.resample(deal, rng)
        resample = problem.take(*observations.sample(deal.sum(0), 1.0))
        if settings is None:
            return self._at(resample, rescaled(problem.prior, resample.n / problem.n))
        if settings.method != "cv":
            return self._tuned(resample, observations_of(resample), None)
        folds = dealt_folds(_renumbered(observations, deal.sum(0)), deal)
        return self._tuned(resample, None, folds)

    def coefficients(self, rngs: list[np.random.Generator]) -> list[np.ndarray]:
        """Return the coefficients of those resamples that have a single mode."""
        found = []
        for rng in rngs:
            with suppress(*UNVERIFIED):
                found.append(self.mode(rng).checked().coefficients)
        return found


def _retuning(fit: Fit) -> Settings:
    """Return the settings that chose the fit, or the default ones if its strength was given."""
    how = fit.search
    if how is None:
        return default_settings(fit.problem)._replace(progressbar=False)
    if how.method == "loo" or (how.method == "cv" and how.folds is None):
        raise ValueError(
            "retune=True deals new folds in each resample, so it cannot repeat leave-one-out or "
            "folds of your own. Tune with a number of folds, or keep the fit's strength."
        )
    settings = Settings(how.method, how.over, how.values, how.folds, how.rule)
    return settings._replace(progressbar=False, max_selected=how.max_selected)


def bootstrap(
    fit: Fit, draws: int, retune: bool, random_seed: Any, n_jobs: int | None, progressbar: bool
) -> Bootstrap:
    """Refit ``draws`` resamples, at the fit's own strength or at one tuned on each."""
    rngs = np.random.default_rng(random_seed).spawn(count("draws", draws, 2))
    prior = with_strength(fit.prior, fit.k)
    if retune and fit.search is not None:
        prior = fit.search.prior
    problem = replace(fit.problem, prior=prior)
    resampler = _Resampler(
        problem,
        observations=None if problem.rows is None else observations_of(problem),
        settings=_retuning(fit) if retune else None,
        approximate=fit.approximate,
    )
    batches = [rngs[i : i + BATCH] for i in range(0, draws, BATCH)]
    title = "Bootstrapping" if progressbar else None
    results = run_all(resampler.coefficients, batches, n_jobs, title)
    rows = [row for batch in results for row in batch]
    if len(rows) < max(2, draws / 2):
        raise NoModeError(
            f"Only {len(rows)} of {draws} resamples have a mode: in the rest, unpenalised "
            "columns are collinear or separate the data. Give those columns a prior."
        )
    if failed := draws - len(rows):
        message = f"{failed} of {draws} resamples have no single mode, and are left out."
        warnings.warn(message, stacklevel=3)
    return Bootstrap(fit, pd.DataFrame(rows, columns=problem.labels), failed)
