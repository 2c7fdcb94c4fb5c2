"""Standard errors, intervals and selection frequencies by resampling."""

import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.errors import NoModeError, count, number
from fatso_pm.observations import Observations, Sample
from fatso_pm.problem import Problem
from fatso_pm.results import Fit
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.tuning.folds import dealt_folds
from fatso_pm.tuning.parallel import run_all
from fatso_pm.tuning.scores import UNVERIFIED, rescaled
from fatso_pm.tuning.search import DEFAULT_FOLDS, default_settings, search, tune, with_strength
from fatso_pm.tuning.tables import observations_of

BATCH = 20


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Modes of resampled data.

    Attributes
    ----------
    fit
        The fit to the original data.
    draws
        One row for each resample, in the user's units, with the intercept last.
    failed
        How many resamples had no mode (separated data, say) and are left out.
    """

    fit: Fit
    draws: pd.DataFrame
    failed: int

    @property
    def se(self) -> pd.Series:
        """The standard errors."""
        return self.draws.std().rename("se")

    @property
    def frequency(self) -> pd.Series:
        """The share of resamples in which each predictor is selected."""
        return (self.draws[self.fit.coef.index] != 0).mean().rename("frequency")

    def interval(self, prob: float = 0.95) -> pd.DataFrame:
        """Return percentile intervals, as the columns ``lower`` and ``upper``."""
        tail = (1 - number("prob", prob, 0, 1)) / 2
        return self.draws.quantile([tail, 1 - tail]).T.set_axis(["lower", "upper"], axis=1)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return the estimate, standard error, interval and selection frequency of each."""
        estimate = pd.Series(self.fit.mode.coefficients, self.draws.columns, name="coef")
        return pd.concat([estimate, self.se, self.interval(prob), self.frequency], axis=1)

    def plot(self, ax: Any = None) -> Any:
        """Draw the selection frequencies; see `fatso_pm.plots.plot_frequencies`."""
        from fatso_pm.plots import plot_frequencies

        return plot_frequencies(self, ax)

    def __repr__(self) -> str:
        failed = f" ({self.failed} more had no mode)" * (self.failed > 0)
        table = self.summary().to_string(max_rows=40, float_format="{:.4g}".format)
        return f"Bootstrap of {len(self.draws)} resamples{failed}, with 95% intervals\n{table}"


def _resample(
    problem: Problem, observations: Observations | None, retune: bool, rng: np.random.Generator
) -> Mode:
    """Return the mode of one resample."""
    settings = default_settings(problem)._replace(progressbar=False)
    if observations is None:
        y = problem.response.y + rng.normal(size=problem.size)
        finder = ModeFinder(problem.with_response(replace(problem.response, y=y)))
        return tune(finder, settings).mode if retune else finder.at(problem.prior)
    # The folds are dealt first, so that retuning cannot put copies of one observation in two.
    folds = min(DEFAULT_FOLDS, observations.size)
    deal = observations.deal(folds, rng) if retune else observations.counts[None]
    deal = observations.resample(deal, rng)
    whole = observations.sample(deal.sum(0), 1.0)
    finder = ModeFinder(problem.take(*whole))
    if not retune:
        return finder.at(rescaled(problem.prior, finder.problem.n / problem.n))
    # The same observations, numbered as the rows of the resample.
    numbered = Sample(np.arange(deal.shape[1]), observations.distinct.response)
    drawn = replace(observations, distinct=numbered).sample(deal.sum(0), 1.0).rows
    numbered = numbered._replace(rows=np.searchsorted(drawn, numbered.rows))
    renumbered = replace(observations, distinct=numbered)
    return search(finder, settings, None, dealt_folds(renumbered, deal)).mode


def _refit(
    problem: Problem, observations: Observations | None, retune: bool, rngs: list
) -> list[np.ndarray]:
    results = []
    for rng in rngs:
        with suppress(*UNVERIFIED):
            results.append(_resample(problem, observations, retune, rng).checked().coefficients)
    return results


def bootstrap(
    fit: Fit, draws: int, retune: bool, random_seed: Any, n_jobs: int | None, progressbar: bool
) -> Bootstrap:
    """Refit ``draws`` resamples, at the fit's own strength or at one tuned on each."""
    problem = replace(fit.mode.problem, prior=with_strength(fit.prior, fit.mode))
    observations = None if problem.rows is None else observations_of(problem)
    rngs = np.random.default_rng(random_seed).spawn(count("draws", draws, 2))
    batches = [rngs[i : i + BATCH] for i in range(0, draws, BATCH)]
    title = "Bootstrapping" if progressbar else None
    results = run_all(partial(_refit, problem, observations, retune), batches, n_jobs, title)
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
