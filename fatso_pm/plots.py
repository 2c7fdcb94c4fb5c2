"""Plots, drawn with matplotlib. Each takes an optional ``ax`` and returns it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fatso_pm.errors import count, one_of
from fatso_pm.problem import Problem
from fatso_pm.regression import Regression
from fatso_pm.results import Bootstrap, Fit, Path
from fatso_pm.results.contours import draw_contours
from fatso_pm.results.effects import effect
from fatso_pm.results.figures import coefficient_axis, draw_effect, draw_intervals, draw_survival
from fatso_pm.results.naming import coefficient_draws, has_own_likelihood
from fatso_pm.results.predictive import survival_draws
from fatso_pm.results.reporting import interval_probability, percent
from fatso_pm.results.survival import Curves

__all__ = [
    "plot_contours",
    "plot_effect",
    "plot_frequencies",
    "plot_intervals",
    "plot_path",
    "plot_survival",
    "plot_tuning",
]

MOST_CURVES = 10
STEPS = np.linspace(0, 1, 500)  # the quantiles of the observed times at which a curve is drawn


def _problem_of(reg: Any) -> Problem:
    if not isinstance(reg, Regression):
        raise TypeError(f"reg must be the Regression itself; got {type(reg).__name__}.")
    return reg._problem


def plot_path(path: Path, ax: Axes | None = None, *, standardized: bool = True) -> Axes:
    """Draw each coefficient along a path, and name the first ten terms to enter.

    Parameters
    ----------
    path : Path
        A result of `Regression.path`.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.
    standardized : bool
        Whether to show coefficients per standard deviation of their columns. Factors and splines
        stay in the user's units.

    Returns
    -------
    matplotlib Axes
    """
    return path.plot(ax, standardized=standardized)


def plot_tuning(fit: Fit, ax: Axes | None = None) -> Axes:
    """Draw the score of each value, with a standard error where there is one, and the choice.

    Parameters
    ----------
    fit : Fit
        A result of `Regression.tune`, or of `find_map` with a learned strength.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        If the fit was not tuned.
    """
    return fit.plot(ax)


def plot_intervals(
    fit: Fit,
    idata: Any,
    ax: Axes | None = None,
    *,
    prob: float | None = None,
    standardized: bool = True,
    most: int = 30,
) -> Axes:
    """Draw posterior intervals beside the mode of the same regression, as a forest plot.

    Parameters
    ----------
    fit : Fit
        The mode.
    idata : DataTree
        A result of `Regression.sample`.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.
    prob : float, optional
        The probability of each equal-tailed interval. The default is ArviZ's, 0.89.
    standardized : bool
        Whether to show coefficients per standard deviation of their columns. Factors and splines
        stay in the user's units.
    most : int
        How many predictors to show; those with the largest standardised means are kept.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        If ``idata`` has other predictors than the fit, or a number is out of range.
    """
    problem, prob = fit.problem, interval_probability(prob)
    draws = coefficient_draws(problem, idata)[..., : problem.p].reshape(-1, problem.p)
    importance = np.abs(problem.scaling.per_sd(draws.mean(0)))
    shown = np.sort(np.argsort(-importance)[: count("most", most, 1)])
    factors, label = coefficient_axis(problem, standardized)
    draws, mode = draws * factors, fit.coef * factors
    return draw_intervals(ax, draws[:, shown], mode.iloc[shown], prob, problem.p, label)


def plot_effect(
    reg: Regression,
    idata: Any,
    column: str,
    by: str | None = None,
    values: Any = None,
    *,
    ax: Axes | None = None,
    prob: float | None = None,
    data: Any = None,
) -> Axes:
    """Draw `Regression.effect`: a curve with its band, or for a factor points with intervals.

    Parameters
    ----------
    reg : Regression
        The regression.
    idata, column, by, values, prob, data
        As in `Regression.effect`.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    TypeError
        If ``reg`` is no `Regression`.
    ValueError
        As `Regression.effect` does.
    """
    problem = _problem_of(reg)
    found = effect(problem, idata, column, by, values, prob, data)
    label = problem.family.mean_label(problem.response_name, problem.response)
    if has_own_likelihood(problem, idata):
        label = f"the formula's part of {label}"
    return draw_effect(ax, *found, f"{label}\nwith {percent(prob)} intervals")


def plot_survival(
    reg: Regression,
    idata: Any,
    data: Any,
    *,
    ax: Axes | None = None,
    start: float | None = None,
    prob: float | None = None,
    offset: Any = None,
    strata: Any = None,
    random_seed: Any = 0,
) -> Axes:
    """Draw the mean of `Regression.survival` with its band, for each of a few rows.

    Parameters
    ----------
    reg : Regression
        A Cox model.
    idata, data, start, offset, strata, random_seed
        As in `Regression.survival`. The index of ``data`` names the curves.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.
    prob : float, optional
        The probability of each time's equal-tailed interval. The default is ArviZ's, 0.89.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        Beyond ten rows, and as `Regression.survival` does.
    """
    problem, prob = _problem_of(reg), interval_probability(prob)
    b = survival_draws(problem, idata).reshape(-1, problem.size)
    curves = Curves(problem, data, None, start, offset, strata)
    if len(curves.index) > MOST_CURVES:
        raise ValueError(f"A plot has room for {MOST_CURVES} rows; data has {len(curves.index)}.")
    if len(curves.times) > len(STEPS):
        curves.times = np.quantile(curves.times, STEPS, method="lower")
    draws = curves.survival(b, np.random.default_rng(random_seed))
    return draw_survival(ax, draws, curves.times, curves.index, prob, problem.response_name)


def plot_frequencies(bootstrap: Bootstrap, ax: Axes | None = None, *, most: int = 30) -> Axes:
    """Draw how often each predictor is selected, and mark those that the original fit selects.

    Parameters
    ----------
    bootstrap : Bootstrap
        A result of `Regression.bootstrap`.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.
    most : int
        How many predictors to show, from the most often selected.

    Returns
    -------
    matplotlib Axes
    """
    return bootstrap.plot(ax, most=most)


def plot_contours(
    fit: Fit, x: str | None = None, y: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the contours of prior and likelihood, and the constraint set, for two coefficients.

    All others stay at the mode, and the intercept keeps the fit at the columns' means. The heavy
    contours are those through the mode.

    Parameters
    ----------
    fit : Fit
        The mode.
    x, y : str, optional
        The two predictors; by default the first two.
    ax : matplotlib Axes, optional
        Where to draw; by default a new figure.

    Returns
    -------
    matplotlib Axes

    Raises
    ------
    ValueError
        If a name is unknown, or the two are the same.
    """
    names = fit.problem.names
    x, y = x or names[0], y or names[min(1, len(names) - 1)]
    for name in (x, y):
        one_of("predictor", name, names)
    if x == y:
        raise ValueError("The picture needs two different predictors.")
    return draw_contours(ax, fit.optimum, np.array([names.index(x), names.index(y)]))
