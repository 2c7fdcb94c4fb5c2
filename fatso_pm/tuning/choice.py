"""What a search is asked for, and what it returns."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.results.fit import Evidence, Fit, Search
from fatso_pm.results.optimum import Optimum
from fatso_pm.solvers.modes import Mode

METHODS = {
    "cv": "cross-validation",
    "loo": "leave-one-out cross-validation",
    "gcv": "generalised cross-validation",
    "aic": "AIC",
    "bic": "BIC",
}
DEFAULT_FOLDS = 5


class Settings(NamedTuple):
    """The arguments of `Regression.tune`."""

    method: str = "cv"
    over: str = "k"
    values: Any = None
    folds: Any = DEFAULT_FOLDS
    rule: str = "min"
    random_seed: Any = 0
    n_jobs: int | None = None
    progressbar: bool = True
    max_selected: int | None = None

    def record(self, prior: Prior, values: np.ndarray | None) -> Search:
        """Return what a fit keeps of the settings, given the checked values."""
        dealt = int(self.folds) if isinstance(self.folds, Integral) else None
        return Search(prior, self.method, self.over, values, dealt, self.rule, self.max_selected)


class Choice(NamedTuple):
    """A mode and its prior, with the scores and the search that chose it, if it was tuned.

    ``held`` is the value of the family's unknown parameter, if the mode is not joint in it.
    """

    mode: Mode
    prior: Prior
    table: pd.DataFrame | None = None
    search: Search | None = None
    held: float | None = None

    def as_fit(self, problem: Problem, approximate: bool = False) -> Fit:
        """Return the record that users get."""
        chosen_by = None
        if self.search is not None:
            chosen_by = METHODS[self.search.method]
            if self.search.rule == "1se":
                chosen_by += " with the one-standard-error rule"
        if self.held is not None:
            problem = problem.at_parameter(self.held)
        optimum = Optimum.of(problem, self.prior, self.mode)
        return Fit(optimum, Evidence.of(self.mode), chosen_by, self.table, approximate, self.search)


def default_settings(problem: Problem) -> Settings:
    """Say how a strength that was left out is learned. An estimate has no rows to hold out."""
    return Settings("aic") if problem.rows is None else Settings(folds=None)
