"""ArviZ's table for a regression's posterior."""

import warnings
from collections.abc import Callable
from typing import Any

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from fatso_pm.errors import ConvergenceError, NoModeError
from fatso_pm.posterior.hyperpriors import unknown_parameters
from fatso_pm.problem import Problem
from fatso_pm.results import Fit
from fatso_pm.results.naming import coefficient_draws, observed_name

MOST_RULES = 50
DRAWS_TO_RANK = 100  # in each chain, which is enough to say which rules are tightest
TINY = 1e-300


def _tightest_rules(problem: Problem, draws: np.ndarray) -> list[int]:
    """Choose the inequalities whose slack is fewest standard deviations from zero."""
    rules = problem.rules
    inequalities = ~rules.equal & (np.diff(rules.A.indptr) > 0)
    wanted = np.flatnonzero(np.r_[inequalities, np.ones(len(rules.curved), bool)])
    if len(wanted) > MOST_RULES:
        slack = rules.subset(wanted).margins(draws[:, :: 1 + draws.shape[1] // DRAWS_TO_RANK])
        distances = slack.mean((0, 1)) / (slack.std((0, 1)) + TINY)
        wanted = wanted[np.argsort(distances)[:MOST_RULES]]
    return sorted({rules.all_labels[i]: int(i) for i in wanted}.values())


def summarise(
    problem: Problem, idata: Any, find_map: Callable[[], Fit], **options: Any
) -> pd.DataFrame:
    """Summarise the coefficients, the parameters and the slack of each inequality."""
    draws = coefficient_draws(problem, idata)
    if "observed_data" in idata and (name := observed_name(problem)) in idata["observed_data"]:
        own = problem.family.observed(problem.response)
        if not np.array_equal(idata["observed_data"][name], own):
            raise ValueError("idata is the posterior of other data than this regression's.")
    known = dict.fromkeys(["sigma", *unknown_parameters(problem), "strength"])
    scalars = [name for name in known if name in idata["posterior"]]
    rules = problem.rules.subset(_tightest_rules(problem, draws))
    columns = [
        draws,
        *(idata["posterior"][name].to_numpy()[..., None] for name in scalars),
        rules.margins(draws),
    ]
    values = xr.Dataset({"value": (("chain", "draw", "row"), np.concatenate(columns, axis=-1))})
    with np.errstate(divide="ignore", invalid="ignore"):  # what the rules fix has no R-hat
        table = pd.DataFrame(arviz_stats.summary(values, **{"round_to": "none"} | options))
    table.index = [
        *problem.labels,
        *(f"{name} (parameter)" if name in problem.names else name for name in scalars),
        *(f"slack: {label}" for label in rules.all_labels),
    ]
    try:
        fit = find_map()
    except (NoModeError, ConvergenceError) as error:
        warnings.warn(f"The table has no column for the mode. {error}", stacklevel=3)
        return table
    b, binding = fit.optimum.coefficients, np.isin(rules.all_labels, fit.binding)
    others = [fit.parameters.get(name, np.nan) for name in scalars]
    label = {None: "mode", "AIC": "mode_aic", "BIC": "mode_bic"}.get(fit.chosen_by, "mode_cv")
    table.insert(0, label, np.r_[b, others, np.where(binding, 0.0, rules.margins(b))])
    return table
