"""Draw the loss, the penalty and the rules on a plane through a mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.results.figures import BESIDE, BLUE, GREEN, ORANGE, axes, text
from fatso_pm.results.optimum import Optimum
from fatso_pm.solvers.modes import ModeFinder

POINTS = 121  # along each axis
LEVELS = [0.01, 0.05, 0.12, 0.25, 0.45, 0.7]  # the shares of the plane inside the thin contours
RIDGE = 1e-3  # a share of the typical curvature, which keeps a collinear pair's estimate in view


class _Plane:
    """A square grid on two standardised coefficients, with the others at the mode ``x``.

    It takes in the origin, the mode, and the minimum of the loss. ``axes`` has it in the user's
    units.
    """

    def __init__(self, finder: ModeFinder, x: np.ndarray, pair: np.ndarray) -> None:
        self.x, self.pair = x, pair
        expansion = finder.loss.expansion(x)
        hessian = expansion.block(pair, pair) + RIDGE * expansion.curvature * np.eye(2)
        least_loss = x[pair] - np.linalg.solve(hessian, expansion.gradient(x)[pair])
        marks = np.array([[0, 0], x[pair], least_loss])
        half = 0.9 * max(np.ptp(marks, axis=0).max(), 2 * np.abs(x[pair]).max()) or finder.length
        middle = (marks.min(0) + marks.max(0)) / 3
        sides = [np.linspace(m - half, m + half, POINTS) for m in middle]
        self.grid = np.stack(np.meshgrid(*sides), axis=-1)
        units = finder.problem.scaling.sizes_to_user(1.0)[pair]
        self.axes = (self.grid * units).transpose(2, 0, 1)

    def evaluate(self, function: Callable[[np.ndarray], Any]) -> np.ndarray:
        """Return a function over the grid. It takes coefficient vectors as rows."""
        values = []
        for line in self.grid:
            points = np.tile(self.x, (len(line), 1))
            points[:, self.pair] = line
            values.append(function(points))
        return np.array(values)


def _draw_function(ax: Axes, plane: _Plane, function: Callable, colour: str) -> bool:
    """Draw contours of a function of one vector, and say whether it has any."""
    values = np.ma.masked_invalid(plane.evaluate(partial(np.apply_along_axis, function, 1)))
    if not np.ptp(values):
        return False
    levels = np.unique(np.quantile(values.compressed(), LEVELS))
    style: dict[str, Any] = {"colors": colour, "linestyles": "solid"}
    ax.contour(*plane.axes, values, levels, linewidths=0.6, alpha=0.6, **style)
    ax.contour(*plane.axes, values, [function(plane.x)], linewidths=2, **style)
    return True


def _residual(rules: ConstraintSet, i: int, points: np.ndarray) -> np.ndarray:
    """Return by how much each point misses equality ``i``, with its sign."""
    if i < len(rules.b):
        return (rules.A[[i]] @ points.T)[0] - rules.b[i]
    function: Any = rules.curved[i - len(rules.b)]
    return function.values(points)[:, 0]


def _draw_rules(ax: Axes, plane: _Plane, rules: ConstraintSet) -> None:
    """Shade where the inequalities hold, and draw each equality as a line."""
    of_linear = abs(rules.A[:, plane.pair]).sum(axis=1) > 0
    of_curved = [np.isin(plane.pair, rule.columns).any() for rule in rules.curved]
    touching = np.r_[of_linear, of_curved].astype(bool)
    equal = np.r_[rules.equal, [getattr(r, "equality", False) for r in rules.curved]].astype(bool)
    inequalities = rules.subset(np.flatnonzero(touching & ~equal))
    if len(inequalities):
        margin = plane.evaluate(lambda points: inequalities.margins(points).min(-1))
        ax.contourf(*plane.axes, margin, [0, np.inf], colors=GREEN, alpha=0.15)
        ax.contour(*plane.axes, margin, [0], colors=GREEN, linewidths=1)
    for i in np.flatnonzero(touching & equal).tolist():
        residual = plane.evaluate(partial(_residual, rules, i))
        ax.contour(*plane.axes, residual, [0], colors=GREEN, linewidths=2)


def draw_contours(ax: Axes | None, optimum: Optimum, pair: np.ndarray) -> Axes:
    """Draw the picture of `fatso_pm.plots.plot_contours` for the coefficients at two positions."""
    finder, ax = ModeFinder(optimum.solved), axes(ax, 5.0)
    plane = _Plane(finder, optimum.x, pair)
    keys: list[Any] = [Line2D([], [], color="black", marker="o", linestyle="", label="mode")]
    if _draw_function(ax, plane, finder.loss.value, BLUE):
        keys.append(Line2D([], [], color=BLUE, label="likelihood"))
    if _draw_function(ax, plane, finder.problem.penalty.value, ORANGE):
        keys.append(Line2D([], [], color=ORANGE, label="prior"))
    if finder.solver.rules.involved[pair].any():
        _draw_rules(ax, plane, finder.solver.rules)
        keys.append(Patch(color=GREEN, alpha=0.3, label="allowed by the rules"))
    ax.axhline(0, color="black", linewidth=0.5)
    ax.axvline(0, color="black", linewidth=0.5)
    ax.plot(*optimum.coefficients[pair], "o", color="black", zorder=5)
    x_name, y_name = (text(optimum.problem.names[j]) for j in pair)
    ax.set(xlabel=x_name, ylabel=y_name, box_aspect=1)
    ax.legend(handles=keys, **BESIDE)
    return ax
