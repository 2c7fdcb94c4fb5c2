"""Plots, drawn with matplotlib. Each takes an optional ``ax`` and returns it."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fatso_pm.errors import count, number, unknown
from fatso_pm.posterior.naming import coefficient_draws
from fatso_pm.results import Fit

if TYPE_CHECKING:
    from fatso_pm.tuning.bootstrap import Bootstrap
    from fatso_pm.tuning.path import Path

__all__ = ["plot_contours", "plot_frequencies", "plot_intervals", "plot_path", "plot_tuning"]

BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d95f02", "#1b9e77", "#b5b5b5"


def _axes(ax: Axes | None, height: float = 4.0) -> Axes:
    return ax or plt.subplots(figsize=(6.8, height), layout="constrained")[1]


def _text(label: Any) -> str:
    """Keep matplotlib from reading a label as mathematics."""
    return str(label).replace("$", r"\$")


def _value_axis(ax: Axes, name: str) -> None:
    ax.set_xscale("linear" if name == "bound" else "log")
    ax.set_xlabel({"k": "strength k", "bound": "bound"}.get(name, f"selectivity {name}"))


def _label_rows(ax: Axes, names: list[str], total: int) -> None:
    ax.set_yticks(range(len(names)), [_text(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    if len(names) < total:
        ax.set_ylabel(f"the leading {len(names)} of {total} predictors")


def plot_path(path: "Path", ax: Axes | None = None, *, standardized: bool = True) -> Axes:
    """Draw each coefficient along a path, and name the ten largest.

    With ``standardized``, coefficients are per standard deviation of their columns.
    """
    ax, problem, name = _axes(ax), path.modes[0].problem, str(path.values.name)
    order = np.argsort(path.values.to_numpy())
    x, coef = path.values.to_numpy()[order], path.coef.to_numpy()[order]
    coef = coef * (problem.matrix.spread if standardized and problem.rows is not None else 1)
    if path.exact and len(x) > 1:
        # Straight pieces are curves on a log axis.
        fine = np.union1d(np.geomspace(x[1] / 3, 1.5 * x[-1], 300), x[1:])
        x, coef = fine, np.column_stack([np.interp(fine, x, column) for column in coef.T])
    shown = np.isfinite(x) & ((x > 0) | (name == "bound"))
    size = np.abs(coef).max(0)
    ranked = np.argsort(-size, kind="stable")[: max(1, np.count_nonzero(size))]
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(x[shown], coef[shown][:, ranked[10:]], color=GREY, linewidth=0.6)
    lines = ax.plot(x[shown], coef[shown][:, ranked[:10]])
    labels = [_text(problem.names[j]) for j in ranked[:10]]
    ax.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    _value_axis(ax, name)
    ax.set_ylabel(
        "coefficient" + " per sd of its column" * (standardized and problem.rows is not None)
    )
    return ax


def plot_tuning(fit: Fit, ax: Axes | None = None) -> Axes:
    """Draw the score of each value, with a standard error where there is one, and the choice."""
    if fit.tuning is None:
        raise ValueError("This fit was not tuned: use the result of Regression.tune().")
    ax, table, name = _axes(ax), fit.tuning.sort_index(), str(fit.tuning.index.name)
    curve = table[np.isfinite(table.index) & np.isfinite(table["score"])]
    ax.plot(curve.index, curve["score"], ".-", color=BLUE, label="score")
    if "se" in curve:
        low, high = curve["score"] - curve["se"], curve["score"] + curve["se"]
        ax.fill_between(
            curve.index, low, high, color=BLUE, alpha=0.15, linewidth=0, label="± 1 standard error"
        )
    chosen = getattr(fit.prior, name)
    if np.inf in table.index:
        label = "empty model" + " (chosen)" * (chosen == np.inf)
        ax.axhline(table["score"].iloc[-1], color="black", linestyle=":", label=label)
    if chosen < np.inf:
        ax.axvline(chosen, color=ORANGE, linestyle="--", label=f"chosen: {chosen:.3g}")
    _value_axis(ax, name)
    ax.set_ylabel(f"score by {str(fit.chosen_by).split(' with')[0]}")
    ax.legend(loc="center left")
    return ax


def plot_intervals(
    fit: Fit,
    idata: Any,
    ax: Axes | None = None,
    *,
    prob: float = 0.89,
    standardized: bool = True,
    most: int = 30,
) -> Axes:
    """Draw posterior intervals beside the mode of the same regression, as a forest plot.

    Intervals are equal-tailed. Beyond ``most`` predictors, those with the largest means are shown.
    """
    problem, tail = fit.mode.problem, (1 - number("prob", prob, 0, 1)) / 2
    standardized = standardized and problem.rows is not None
    draws = coefficient_draws(problem, idata)[..., : problem.p].reshape(-1, problem.p)
    importance = np.abs(draws.mean(0)) * problem.matrix.spread
    shown = np.sort(np.argsort(-importance)[: count("most", most, 1)])
    scale = problem.matrix.spread[shown] if standardized else 1
    draws = draws[:, shown] * scale
    mode = fit.coef.to_numpy()[shown] * scale
    rows = np.arange(len(shown))
    ax = _axes(ax, 1.5 + 0.28 * len(shown))
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(
        rows,
        *np.quantile(draws, [tail, 1 - tail], axis=0),
        BLUE,
        linewidth=1.5,
        label=f"{prob:.0%} interval",
    )
    ax.plot(draws.mean(0), rows, "o", color=BLUE, markersize=5, label="posterior mean")
    for kept, face, label in ((mode != 0, ORANGE, "mode"), (mode == 0, "white", "mode, exactly 0")):
        if kept.any():
            ax.plot(
                mode[kept],
                rows[kept] + 0.25,
                "D",
                color=ORANGE,
                markerfacecolor=face,
                markersize=5,
                label=label,
            )
    _label_rows(ax, [problem.names[j] for j in shown], problem.p)
    ax.set_xlabel("coefficient" + " per sd of its column" * standardized)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    return ax


def plot_frequencies(bootstrap: "Bootstrap", ax: Axes | None = None, *, most: int = 30) -> Axes:
    """Draw how often each predictor is selected, and mark those that the original fit selects."""
    frequency = bootstrap.frequency.sort_values(ascending=False, kind="stable")
    shown = frequency.iloc[: count("most", most, 1)]
    ax = _axes(ax, 1.5 + 0.28 * len(shown))
    selected = shown.index.isin(bootstrap.fit.selected)
    ax.barh(range(len(shown)), shown, color=np.where(selected, BLUE, GREY))
    _label_rows(ax, list(shown.index), len(frequency))
    ax.set(xlim=(0, 1), xlabel="share of resamples in which it is selected")
    keys = [
        Patch(color=BLUE, label="selected on the original data"),
        Patch(color=GREY, label="dropped"),
    ]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax


def plot_contours(
    fit: Fit, x: str | None = None, y: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the contours of prior and likelihood, and the constraint set, for two coefficients.

    ``x`` and ``y`` default to the first two. All others stay at the mode, and the intercept keeps
    the fit at the columns' means. The heavy contours are those through the mode.
    """
    problem, finder, centre = fit.mode.problem, fit.mode.finder, fit.mode.solution.x
    names = [x or problem.names[0], y or problem.names[min(1, problem.p - 1)]]
    for name in set(names) - set(problem.names):
        raise unknown("predictor", name, problem.names)
    if names[0] == names[1]:
        raise ValueError("The picture needs two different predictors.")
    pair = np.array([problem.names.index(name) for name in names])
    expansion, spread = finder.loss.expansion(centre), problem.matrix.spread[pair]
    bend = expansion.block(pair, pair) + 1e-3 * expansion.curvature * np.eye(2)
    marks = np.array(
        [
            [0, 0],
            centre[pair],
            centre[pair] - np.linalg.solve(bend, expansion.gradient(centre)[pair]),
        ]
    )
    half = 0.9 * max(np.ptp(marks, axis=0).max(), np.abs(centre[pair]).max() * 2) or finder.length
    middle = (marks.min(0) + marks.max(0)) / 3
    grid = np.stack(np.meshgrid(*(np.linspace(m - half, m + half, 121) for m in middle)), axis=-1)

    def over_grid(function: Any) -> np.ndarray:
        def row(points: np.ndarray) -> np.ndarray:
            full = np.tile(centre, (len(points), 1))
            full[:, pair] = points
            return function(full)

        return np.array([row(points) for points in grid])

    ax, user = _axes(ax, 5.0), (grid / spread).transpose(2, 0, 1)
    keys: list[Any] = [Line2D([], [], color="black", marker="o", linestyle="", label="mode")]
    for label, colour, function in (
        ("likelihood", BLUE, finder.loss.value),
        ("prior", ORANGE, problem.penalty.value),
    ):
        values = np.ma.masked_invalid(over_grid(lambda rows, f=function: [f(row) for row in rows]))
        if np.ptp(values):
            levels = np.unique(
                np.quantile(values.compressed(), [0.01, 0.05, 0.12, 0.25, 0.45, 0.7])
            )
            ax.contour(
                *user, values, levels, colors=colour, linewidths=0.6, linestyles="solid", alpha=0.6
            )
            ax.contour(
                *user, values, [function(centre)], colors=colour, linewidths=2, linestyles="solid"
            )
            keys.append(Line2D([], [], color=colour, label=label))
    rules = finder.solver.rules
    if rules.involved[pair].any():
        _shade_rules(ax, user, rules, pair, over_grid)
        keys.append(Patch(color=GREEN, alpha=0.3, label="allowed by the rules"))
    ax.axhline(0, color="black", linewidth=0.5)
    ax.axvline(0, color="black", linewidth=0.5)
    ax.plot(*(centre[pair] / spread), "o", color="black", zorder=5)
    ax.set(xlabel=_text(names[0]), ylabel=_text(names[1]), box_aspect=1)
    ax.legend(handles=keys, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return ax


def _shade_rules(ax: Axes, user: np.ndarray, rules: Any, pair: np.ndarray, over_grid: Any) -> None:
    """Shade where the inequalities hold, and draw each equality as a line."""
    m = len(rules.b)
    touching = np.r_[
        abs(rules.A[:, pair]).sum(axis=1) > 0,
        [np.isin(pair, r.columns).any() for r in rules.curved],
    ]
    equal = np.r_[rules.equal, [getattr(rule, "equality", False) for rule in rules.curved]] > 0
    walls = rules.subset(np.flatnonzero((touching > 0) & ~equal))
    if len(walls):
        margin = over_grid(lambda rows: walls.margins(rows).min(-1))
        ax.contourf(*user, margin, [0, np.inf], colors=GREEN, alpha=0.15)
        ax.contour(*user, margin, [0], colors=GREEN, linewidths=1)
    for i in np.flatnonzero((touching > 0) & equal):
        line = (
            (lambda rows, i=i: (rules.A[[i]] @ rows.T)[0] - rules.b[i])
            if i < m
            else (lambda rows, i=i: rules.curved[i - m].values(rows)[:, 0])
        )
        ax.contour(*user, over_grid(line), [0], colors=GREEN, linewidths=2)
