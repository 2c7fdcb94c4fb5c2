"""Modes along a range of strengths or selectivities, as users read them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.errors import number
from fatso_pm.results.optimum import Optimum, degrees_of_freedom


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """Modes at several values of ``k``, ``bound`` or the selectivity, from `Regression.path`.

    Attributes
    ----------
    values : Index
        The values, named after what was varied.
    exact : bool
        Whether the values are the knots of a path that is linear between them.
    optima
        The records that the properties read. They are internal, and may change.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> path = fp.Regression.from_estimate([3, 1], np.eye(2), prior=fp.priors.lasso()).path()
    >>> path.knots.round(9).tolist(), path.at(2.0).round(9).tolist()
    ([3.0, 1.0, 0.0], [1.0, 0.0])
    """

    optima: list[Optimum]
    values: pd.Index
    exact: bool

    @cached_property
    def coef(self) -> pd.DataFrame:
        """The coefficients in the user's units, one row for each value."""
        problem = self.optima[0].problem
        rows = np.array([optimum.coefficients[: problem.p] for optimum in self.optima])
        return pd.DataFrame(rows, self.values, problem.names)

    @cached_property
    def table(self) -> pd.DataFrame:
        """For each value: k, the intercept, the number selected, df, loss, penalty, optimality.

        A family's parameter that was estimated has a column too.
        """
        optima, problem = self.optima, self.optima[0].problem
        columns: dict[str, list] = {
            "k": [optimum.k for optimum in optima],
            "intercept": [optimum.coefficients[problem.p :].sum() for optimum in optima],
            "selected": [np.count_nonzero(optimum.coefficients[: problem.p]) for optimum in optima],
            "df": degrees_of_freedom(optima),
            "loss": [optimum.loss for optimum in optima],
            "penalty": [optimum.penalty for optimum in optima],
            "optimality": [optimum.optimality for optimum in optima],
        }
        if self.values.name in problem.prior.strengths:
            del columns["k"]
        if parameter := problem.family.unknown_parameter:
            columns[parameter.name] = [optimum.estimated for optimum in optima]
        return pd.DataFrame(columns, self.values)

    @property
    def knots(self) -> np.ndarray:
        """The values of ``k`` at which an exact path bends, largest first, and then 0.

        Raises
        ------
        AttributeError
            If the path is not exact.
        """
        if not self.exact:
            raise AttributeError("Only an exact path has knots; see Regression.path.")
        return self.values.to_numpy()

    def at(self, k: float) -> pd.Series:
        """Return the coefficients of an exact path at any strength.

        Parameters
        ----------
        k : float
            The strength, at least 0.

        Returns
        -------
        Series
            The coefficients in the user's units, without the intercept.

        Raises
        ------
        AttributeError
            If the path is not exact.
        ValueError
            If ``k`` is negative.
        """
        k = number("k", k, 0, closed=True)
        knots, coef = self.knots[::-1], self.coef.iloc[::-1]
        return coef.apply(lambda column: np.interp(k, knots, column)).rename(k)

    def plot(self, ax: Any = None, *, standardized: bool = True) -> Any:
        """Draw each coefficient against the values, and name the first ten terms to enter.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default a new figure.
        standardized : bool
            Whether to show coefficients per standard deviation of their columns. Factors and
            splines stay in the user's units.

        Returns
        -------
        matplotlib Axes
        """
        from fatso_pm.results.figures import coefficient_axis, draw_path  # matplotlib is slow

        problem = self.optima[0].problem
        factors, label = coefficient_axis(problem, standardized)
        return draw_path(ax, self.coef * factors, problem.grouping, self.exact, label)

    def __repr__(self) -> str:
        kind = "Exact path" if self.exact else "Path"
        return f"{kind} over {self.values.name}\n{self.table.to_string(max_rows=20)}"
