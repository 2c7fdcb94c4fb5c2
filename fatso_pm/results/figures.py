"""Draw tables of numbers with matplotlib. The results and `fatso_pm.plots` say which."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from fatso_pm.errors import count

BLUE, ORANGE, GREEN, GREY = "#1f6fb2", "#d95f02", "#1b9e77", "#b5b5b5"
NAMED_LINES = 10


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return the given axes, or those of a new figure."""
    return ax or plt.subplots(figsize=(6.8, height), layout="constrained")[1]


def text(label: Any) -> str:
    """Keep matplotlib from reading a label as mathematics."""
    return str(label).replace("$", r"\$")


def _value_axis(ax: Axes, name: str) -> None:
    ax.set_xscale("linear" if name == "bound" else "log")
    ax.set_xlabel({"k": "strength k", "bound": "bound"}.get(name, f"selectivity {name}"))


def _coefficient_label(per_sd: bool) -> str:
    return "coefficient per sd of its column" if per_sd else "coefficient"


def _row_axes(ax: Axes | None, names: list[str], total: int) -> Axes:
    """Return axes with a row for each name, out of ``total`` predictors."""
    ax = axes(ax, 1.5 + 0.28 * len(names))
    ax.set_yticks(range(len(names)), [text(name) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    if len(names) < total:
        ax.set_ylabel(f"the leading {len(names)} of {total} predictors")
    return ax


def draw_path(ax: Axes | None, table: pd.DataFrame, exact: bool, per_sd: bool) -> Axes:
    """Draw each column against the index; an ``exact`` path is linear between its rows."""
    ax, name = axes(ax), str(table.index.name)
    table = table.sort_index()
    x, coef = table.index.to_numpy(), table.to_numpy()
    if exact and len(x) > 1:
        # Straight pieces are curves on a log axis.
        fine = np.union1d(np.geomspace(x[1] / 3, 1.5 * x[-1], 300), x[1:])
        x, coef = fine, np.column_stack([np.interp(fine, x, column) for column in coef.T])
    size = np.abs(coef).max(0)
    ranked = np.argsort(-size, kind="stable")[: max(1, np.count_nonzero(size))]
    named, others = ranked[:NAMED_LINES], ranked[NAMED_LINES:]
    shown = np.isfinite(x) & ((x > 0) | (name == "bound"))
    ax.axhline(0, color="black", linewidth=0.6)
    ax.plot(x[shown], coef[shown][:, others], color=GREY, linewidth=0.6)
    lines = ax.plot(x[shown], coef[shown][:, named])
    labels = [text(label) for label in table.columns[named]]
    ax.legend(lines, labels, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    _value_axis(ax, name)
    ax.set_ylabel(_coefficient_label(per_sd))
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


def draw_intervals(
    ax: Axes | None, draws: np.ndarray, mode: pd.Series, prob: float, total: int, per_sd: bool
) -> Axes:
    """Draw an interval and a mean for each column of draws, beside its entry of the mode."""
    ax = _row_axes(ax, list(mode.index), total)
    rows, tail = np.arange(len(mode)), (1 - prob) / 2
    lower, upper = np.quantile(draws, [tail, 1 - tail], axis=0)
    ax.axvline(0, color="black", linewidth=0.6)
    ax.hlines(rows, lower, upper, BLUE, linewidth=1.5, label=f"{prob:.0%} interval")
    ax.plot(draws.mean(0), rows, "o", color=BLUE, markersize=5, label="posterior mean")
    values = mode.to_numpy()
    for which, face, label in (
        (values != 0, ORANGE, "mode"),
        (values == 0, "white", "mode, exactly 0"),
    ):
        if which.any():
            style = {"color": ORANGE, "markerfacecolor": face, "markersize": 5}
            ax.plot(values[which], rows[which] + 0.25, "D", label=label, **style)
    ax.set_xlabel(_coefficient_label(per_sd))
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False, fontsize="small")
    return ax


def draw_frequencies(ax: Axes | None, frequency: pd.Series, selected: list[str], most: int) -> Axes:
    """Draw a bar for each of the ``most`` largest frequencies, and colour the selected ones."""
    shown = frequency.sort_values(ascending=False, kind="stable").iloc[: count("most", most, 1)]
    ax = _row_axes(ax, list(shown.index), len(frequency))
    ax.barh(range(len(shown)), shown, color=np.where(shown.index.isin(selected), BLUE, GREY))
    ax.set(xlim=(0, 1), xlabel="share of resamples in which it is selected")
    keys = [
        Patch(color=BLUE, label="selected on the original data"),
        Patch(color=GREY, label="dropped"),
    ]
    ax.legend(handles=keys, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax
