"""ArviZ's table for a regression's posterior."""

import re
import warnings
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError, NoModeError, listing, one_of, unknown
from fatso_pm.posterior.hyperpriors import unknown_parameters
from fatso_pm.problem import Problem
from fatso_pm.results import Fit
from fatso_pm.results.naming import (
    coefficient_draws,
    has_own_likelihood,
    is_without_intercept,
    posterior_of,
    require_same_data,
)
from fatso_pm.results.reporting import as_ratios, interval_probability

MOST_RULES = 50
DRAWS_TO_RANK = 100  # in each chain, which is enough to say which rules are tightest
TINY = 1e-300


class _Row(NamedTuple):
    """A row of the table, the names of the variable and the term that it is in, and its draws."""

    label: str
    belongs_to: tuple[str, ...]
    draws: np.ndarray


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


def _other_variables(problem: Problem, posterior: xr.Dataset, asked: list[str]) -> list[_Row]:
    """Return the parameters and a user's own variables. Those of each row must be asked for."""
    first = dict.fromkeys(["sigma", *unknown_parameters(problem), "strength"])
    names = [name for name in {**first, **posterior.data_vars} if name in posterior]
    rows = []
    for name in map(str, names):
        variable = posterior[name].transpose("chain", "draw", ...)
        if name in ("beta", "coefficients", INTERCEPT) or (
            "obs" in variable.dims and name not in asked
        ):
            continue
        values = variable.to_numpy().reshape(*variable.shape[:2], -1)
        cells = product(*(variable[dim].values for dim in variable.dims[2:]))
        for i, cell in enumerate(cells):
            label = f"{name}[{', '.join(map(str, cell))}]" if cell else name
            shown = f"{label} (parameter)" if label in problem.names else label
            rows.append(_Row(shown, (name,), values[..., i]))
    return rows


def _chosen(rows: list[_Row], var_names: list[str], filter_vars: str | None) -> list[int]:
    """Return the rows that these names pick, in their order. As in ArviZ, "~name" leaves out."""
    if filter_vars is not None:
        one_of("filter_vars", filter_vars, ["like", "regex"])

    def picked(name: str) -> list[int]:
        # A term's name may be spaced in another way than the user's formula.
        exact = " *".join(map(re.escape, name.replace(" ", "")))
        pattern = {None: f"^{exact}$", "like": re.escape(name)}.get(filter_vars, name)
        search = re.compile(pattern).search
        found = [i for i, row in enumerate(rows) if any(map(search, (row.label, *row.belongs_to)))]
        if not found and name == "slack":
            raise ValueError("var_names has 'slack', but the regression has no inequalities.")
        if not found:
            valid = dict.fromkeys(n for row in rows for n in (*row.belongs_to, row.label))
            raise unknown("name in var_names:", name, valid)
        return found

    wanted = [i for name in var_names if not name.startswith("~") for i in picked(name)]
    left_out = {i for name in var_names if name.startswith("~") for i in picked(name[1:])}
    chosen = [i for i in dict.fromkeys(wanted or range(len(rows))) if i not in left_out]
    if not chosen:
        raise ValueError(f"var_names leaves no rows: {listing(var_names)}.")
    return chosen


def _mode_column(fit: Fit, rules: ConstraintSet, rows: list[_Row], exponentiate: bool) -> pd.Series:
    b, binding = fit.optimum.coefficients, np.isin(rules.all_labels, fit.binding)
    others = [fit.parameters.get(row.belongs_to[0], np.nan) for row in rows]
    slack = np.where(binding, 0.0, rules.margins(b))
    label = {None: "mode", "AIC": "mode_aic", "BIC": "mode_bic"}.get(fit.chosen_by, "mode_cv")
    coefficients = as_ratios(fit.problem, b) if exponentiate else b
    return pd.Series(np.r_[coefficients, others, slack], name=label)


def summarise(
    problem: Problem,
    idata: Any,
    fit: Fit | None,
    find_map: Callable[[], Fit],
    *,
    var_names: Any,
    exponentiate: bool,
    prob: float | None,
    filter_vars: str | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Summarise the coefficients, the parameters and the slack of each inequality."""
    draws, is_own = coefficient_draws(problem, idata), has_own_likelihood(problem, idata)
    require_same_data(problem, idata)
    asked = [var_names] if isinstance(var_names, str) else [str(n) for n in var_names or ()]
    # The regression's family says nothing about the link of a user's own likelihood.
    values = (np.exp(draws) if is_own else as_ratios(problem, draws)) if exponentiate else draws
    terms = [(problem.grouping.names[term], "beta") for term in problem.grouping.of_column]
    rows = [
        _Row(label, terms[j] if j < problem.p else (), values[..., j])
        for j, label in enumerate(problem.labels)
    ]
    others = _other_variables(problem, posterior_of(problem, idata), asked)
    rules = problem.rules.subset(_tightest_rules(problem, draws))
    slack = np.moveaxis(rules.margins(draws), -1, 0)
    rows += others
    rows += [
        _Row(f"slack: {label}", ("slack",), slack[i]) for i, label in enumerate(rules.all_labels)
    ]
    chosen = _chosen(rows, asked, filter_vars)
    if is_without_intercept(problem, idata):
        chosen = [i for i in chosen if i != problem.p]

    columns = np.stack([rows[i].draws for i in chosen], axis=-1, dtype=float)
    dataset = xr.Dataset({"value": (("chain", "draw", "row"), columns)})
    options = {"round_to": "none", "ci_prob": interval_probability(prob)} | options
    with np.errstate(all="ignore"):  # what the rules fix has no R-hat
        table = pd.DataFrame(arviz_stats.summary(dataset, **options))
    table.index = [rows[i].label for i in chosen]
    if fit is None and is_own:
        return table  # the regression's mode is that of another likelihood
    try:
        mode = _mode_column(fit or find_map(), rules, others, exponentiate)
    except (NoModeError, ConvergenceError) as error:
        warnings.warn(f"The table has no column for the mode. {error}", stacklevel=3)
        return table
    table.insert(0, mode.name, mode.to_numpy()[chosen])
    return table
