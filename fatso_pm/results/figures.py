"""Draw tables of numbers with matplotlib. The results and `fatso_pm.plots` say which."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fatso_pm.design.grouping import Grouping
from fatso_pm.errors import count
from fatso_pm.problem import Problem
from fatso_pm.results.reporting import interval_ends, percent

BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d95f02", "#1b9e77", "#b5b5b5"
BESIDE: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}
BAND = 0.18  # the opacity of an interval around a curve
NAMED_TERMS = 10
DODGE = 0.5  # the share of a level's width over which its groups are spread
TICK_CHARACTERS = 55  # as many as fit side by side under a plot


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return the given axes, or those of a new figure."""
    return ax or plt.subplots(figsize=(6.8, height), layout="compressed")[1]


def text(label: Any) -> str:
    """Keep matplotlib from reading a label as mathematics."""
    return str(label).replace("$", r"\$")


def _value_axis(ax: Axes, name: str) -> None:
    ax.set_xscale("linear" if name == "bound" else "log")
    ax.set_xlabel({"k": "strength k", "bound": "bound"}.get(name, f"selectivity {name}"))


def coefficient_axis(problem: Problem, standardized: bool) -> tuple[np.ndarray, str]:
    """Return the factor by which each coefficient is shown, and the label of that axis."""
    # The levels of a factor and the control points of a spline stay in the user's units. Their
    # columns differ in spread, so per sd a rising curve could seem to fall.
    is_coded = problem.grouping.is_coded
    if not standardized or problem.rows is None or is_coded.all():
        return np.ones(problem.p), "coefficient"
    label = "coefficient per sd of its column"
    if is_coded.any():
        label += "\n(factors and splines as they are)"
    return np.where(is_coded, 1.0, problem.scaling.per_sd(np.ones(problem.p))), label


def _row_axes(ax: Axes | None, names: list[str], total: int) -> Axes:
    """Return axes with a row for each name, out of ``total`` predictors."""
    ax = axes(ax, 1.5 + 0.28 * len(names))
    ax.set_yticks(range(len(names)), [text(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    if len(names) < total:
        ax.set_ylabel(f"the leading {len(names)} of {total} predictors")
    return ax


def _order_of_entry(table: pd.DataFrame, grouping: Grouping) -> np.ndarray:
    """Return the terms that are ever selected, earliest first, and larger first where they tie."""
    simplest_first = table.sort_index(ascending=table.index.name != "k")
    sizes = simplest_first.abs().T.groupby(grouping.of_column).max()
    sizes = sizes[sizes.any(axis=1)]
    values = sizes.to_numpy()
    entry = (values > 0).argmax(1)
    size_at_entry = values[np.arange(len(values)), entry]
    return sizes.index.to_numpy()[np.lexsort([-size_at_entry, entry])]


def draw_path(
    ax: Axes | None, table: pd.DataFrame, grouping: Grouping, exact: bool, label: str
) -> Axes:
    """Draw each column against the index; an ``exact`` path is linear between its rows."""
    ax, name = axes(ax), str(table.index.name)
    entering = _order_of_entry(table, grouping)
    table = table.sort_index()
    x, coef = table.index.to_numpy(), table.to_numpy()
    if exact and len(x) > 1:
        # Straight pieces are curves on a log axis.
        fine = np.union1d(np.geomspace(x[1] / 3, 1.5 * x[-1], 300), x[1:])
        x, coef = fine, np.column_stack([np.interp(fine, x, column) for column in coef.T])
    shown = np.isfinite(x) & ((x > 0) | (name == "bound"))
    x, coef = x[shown], coef[shown]
    named, others = entering[:NAMED_TERMS], entering[NAMED_TERMS:]
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(x, coef[:, np.isin(grouping.of_column, others)], color=GREY, linewidth=0.6)
    lines = [
        ax.plot(x, coef[:, grouping.of_column == term], color=f"C{i}")[0]
        for i, term in enumerate(named)
    ]
    labels = [text(grouping.names[term]) for term in named]
    ax.legend(lines, labels, title="in order of entry", **BESIDE)
    _value_axis(ax, name)
    ax.set_ylabel(label)
    return ax


def draw_tuning(ax: Axes | None, table: pd.DataFrame, chosen: float, method: str) -> Axes:
    """Draw the column ``score`` against the index, with ``se`` if there is one."""
    ax, table = axes(ax), table.sort_index()
    curve = table[np.isfinite(table.index) & np.isfinite(table["score"])]
    ax.plot(curve.index, curve["score"], ".-", color=BLUE, label="score")
    if "se" in curve:
        low, high = curve["score"] - curve["se"], curve["score"] + curve["se"]
        ax.fill_between(
            curve.index, low, high, color=BLUE, alpha=0.15, linewidth=0, label="± 1 standard error"
        )
    if np.inf in table.index:
        label = "empty model (chosen)" if chosen == np.inf else "empty model"
        ax.axhline(table["score"].iloc[-1], color="black", linestyle=":", label=label)
    if chosen < np.inf:
        ax.axvline(chosen, color=ORANGE, linestyle="--", label=f"chosen: {chosen:.3g}")
    _value_axis(ax, str(table.index.name))
    ax.set_ylabel(f"score by {method}")
    ax.legend(loc="center left")
    return ax


def draw_sizes(ax: Axes | None, table: pd.DataFrame, chosen: int, method: str) -> Axes:
    """Draw the best ``score`` with at most so many ``terms``, and its ``se`` if there is one."""
    ax = axes(ax)
    usable = table[np.isfinite(table["score"]) & table.get("eligible", True)]
    best = usable.sort_values("score").drop_duplicates("terms").sort_values("terms")
    best = best[best["score"] == best["score"].cummin()]
    label = "best score ± 1 standard error" if "se" in best else "best score"
    ax.errorbar(best["terms"], best["score"], best.get("se"), fmt="o-", color=BLUE, label=label)
    ax.axvline(chosen, color=ORANGE, linestyle="--", label=f"chosen: {chosen}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="most terms allowed", ylabel=f"score by {method}")
    ax.legend(loc="upper center")
    return ax


def draw_intervals(
    ax: Axes | None, draws: np.ndarray, mode: pd.Series, prob: float, total: int, axis_label: str
) -> Axes:
    """Draw an interval and a mean for each column of draws, beside its entry of the mode."""
    ax = _row_axes(ax, list(mode.index), total)
    rows = np.arange(len(mode))
    lower, upper = np.quantile(draws, interval_ends(prob), axis=0)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(rows, lower, upper, BLUE, linewidth=1.5, label=f"{percent(prob)} interval")
    ax.plot(draws.mean(0), rows, "o", color=BLUE, markersize=5, label="posterior mean")
    values = mode.to_numpy()
    for which, face, label in (
        (values != 0, ORANGE, "mode"),
        (values == 0, "white", "mode, exactly 0"),
    ):
        if which.any():
            style = {"color": ORANGE, "markerfacecolor": face, "markersize": 5}
            ax.plot(values[which], rows[which] + 0.25, "D", label=label, **style)
    ax.set_xlabel(axis_label)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    return ax


def _colours(number: int) -> list[str]:
    return [BLUE, ORANGE, GREEN] if number <= 3 else [f"C{i}" for i in range(number)]


def _spelled(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() else f"{value:.5g}"
    return text(value)


def draw_effect(ax: Axes | None, table: pd.DataFrame, is_curve: bool, label: str) -> Axes:
    """Draw the table of `Regression.effect`: curves with bands, or points with intervals."""
    ax, (*by, column) = axes(ax), table.columns[:-3]
    groups = list(table.groupby(by[0], sort=False)) if by else [(None, table)]
    levels = table[column].drop_duplicates().tolist()
    colours, handles = _colours(len(groups)), []
    for i, (_, own) in enumerate(groups):
        if is_curve and len(levels) > 1:
            own = own.sort_values(column)
            x = own[column]
            ax.fill_between(
                x, own["lower"], own["upper"], color=colours[i], alpha=BAND, linewidth=0
            )
            handles += ax.plot(x, own["mean"], color=colours[i])
        else:
            aside = DODGE * (i - (len(groups) - 1) / 2) / len(groups)
            x = pd.Index(levels).get_indexer(own[column]) + aside
            ax.vlines(x, own["lower"], own["upper"], colours[i], linewidth=1.5)
            handles += ax.plot(x, own["mean"], "o", color=colours[i])
    if not is_curve or len(levels) == 1:
        ticks = [_spelled(level) for level in levels]
        is_crowded = len(ticks) * max(map(len, ticks)) > TICK_CHARACTERS
        slanted = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        ax.set_xticks(range(len(ticks)), ticks, **slanted)
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    if by:
        ax.legend(handles, [_spelled(group) for group, _ in groups], title=text(by[0]), **BESIDE)
    ax.set(xlabel=text(column), ylabel=text(label))
    return ax


def draw_survival(
    ax: Axes | None, curves: np.ndarray, times: np.ndarray, index: pd.Index, prob: float, name: str
) -> Axes:
    """Draw steps with bands, from curves with the axes (draw, row, time)."""
    ax, handles = axes(ax), []
    for own, colour in zip(np.moveaxis(curves, 1, 0), _colours(len(index)), strict=False):
        followed = ~np.isnan(own[0])
        x, own = times[followed], own[:, followed]
        lower, upper = np.quantile(own, interval_ends(prob), axis=0)
        ax.fill_between(x, lower, upper, step="post", color=colour, alpha=BAND, linewidth=0)
        handles += ax.step(x, own.mean(0), where="post", color=colour)
    title = "row" if index.name is None else text(index.name)
    ax.legend(handles, [_spelled(label) for label in index], title=title, **BESIDE)
    ax.set(xlabel=text(name), ylabel=f"survival\nwith {percent(prob)} intervals", ylim=(0, 1.02))
    return ax


def _draw_shares(
    ax: Axes | None, shares: pd.Series, colours: pd.Series, keys: dict[str, str], most: int
) -> Axes:
    """Draw a bar for each of the ``most`` largest shares. ``keys`` says what each colour means."""
    shown = shares.sort_values(ascending=False, kind="stable").iloc[: count("most", most, 1)]
    ax = _row_axes(ax, list(shown.index), len(shares))
    ax.barh(range(len(shown)), shown, color=colours[shown.index])
    ax.set_xlim(0, 1)
    handles = [Patch(color=colour, label=label) for colour, label in keys.items()]
    ax.legend(handles=handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax


def draw_frequencies(ax: Axes | None, frequency: pd.Series, selected: list[str], most: int) -> Axes:
    """Draw how often each predictor is selected, and colour those that the original fit selects."""
    colours = pd.Series(np.where(frequency.index.isin(selected), BLUE, GREY), frequency.index)
    keys = {BLUE: "selected on the original data", GREY: "dropped"}
    ax = _draw_shares(ax, frequency, colours, keys, most)
    ax.set_xlabel("share of resamples in which it is selected")
    return ax


def draw_inclusion(
    ax: Axes | None,
    inclusion: pd.Series,
    selected: list[str],
    kept: list[str],
    rate: float,
    most: int,
) -> Axes:
    """Draw the inclusion probabilities, and colour the terms that are selected or always in."""
    colours = pd.Series(GREY, inclusion.index)
    colours[selected], colours[kept] = BLUE, GREEN
    keys = {BLUE: f"selected at the rate {rate:g}", GREY: "not selected"}
    ax = _draw_shares(ax, inclusion, colours, keys | ({GREEN: "always in"} if kept else {}), most)
    ax.set(xlabel="inclusion probability", ylabel=ax.get_ylabel().replace("predictors", "terms"))
    return ax
