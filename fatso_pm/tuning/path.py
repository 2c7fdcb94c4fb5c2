"""Modes along a range of strengths or selectivities."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.errors import number
from fatso_pm.families.glm import Gaussian
from fatso_pm.solvers.homotopy import exact_path
from fatso_pm.solvers.modes import Mode, ModeFinder, check_modes
from fatso_pm.tuning.search import grid, simplest_first, trace
from fatso_pm.tuning.strength import reference_strength

EXACT_BY_DEFAULT = 500


@dataclass(frozen=True, eq=False, repr=False)
class Path:
    """Modes at several values of ``k``, ``bound`` or the selectivity.

    Attributes
    ----------
    values
        The values, as an index named after what was varied.
    exact
        Whether the values are the knots of a path that is linear between them.
    """

    modes: list[Mode]
    values: pd.Index
    exact: bool

    @cached_property
    def coef(self) -> pd.DataFrame:
        """The coefficients in the user's units, one row for each value."""
        problem = self.modes[0].problem
        rows = np.array([mode.coefficients[: problem.p] for mode in self.modes])
        return pd.DataFrame(rows, self.values, problem.names)

    @cached_property
    def table(self) -> pd.DataFrame:
        """For each value: k, the intercept, the number selected, df, loss, penalty, optimality."""
        p = self.modes[0].problem.p
        rows = [
            {
                "k": mode.k,
                "intercept": mode.coefficients[p:].sum(),
                "selected": np.count_nonzero(mode.coefficients[:p]),
                "df": mode.df,
                "loss": mode.loss,
                "penalty": mode.penalty,
                "optimality": mode.solution.optimality,
            }
            for mode in self.modes
        ]
        return pd.DataFrame(rows, self.values).drop(columns="k" if self._fixes_k else [])

    @property
    def _fixes_k(self) -> bool:
        return self.values.name in ("k", "bound")

    @property
    def knots(self) -> np.ndarray:
        """The values of ``k`` at which an exact path bends, largest first, and then 0."""
        if not self.exact:
            raise AttributeError("Only an exact path has knots; see Regression.path.")
        return self.values.to_numpy()

    def at(self, k: float) -> pd.Series:
        """Return the coefficients of an exact path at any ``k``."""
        k, knots = number("k", k, 0, closed=True), self.knots[::-1]
        return self.coef.iloc[::-1].apply(lambda column: np.interp(k, knots, column)).rename(k)

    def plot(self, ax: Any = None, *, standardized: bool = True) -> Any:
        """Draw the coefficients against the values; see `fatso_pm.plots.plot_path`."""
        from fatso_pm.plots import plot_path

        return plot_path(self, ax, standardized=standardized)

    def __repr__(self) -> str:
        kind = "Exact path" if self.exact else "Path"
        return f"{kind} over {self.values.name}\n{self.table.to_string(max_rows=20)}"


def find_path(finder: ModeFinder, over: str, values: Any, exact: bool | None) -> Path:
    """Trace the path, exactly where that is possible and wanted."""
    problem = finder.problem
    possible = over == "k" and values is None and "k" in problem.prior.tunable
    if possible:
        finder = finder.under(problem.prior.at("k", 1.0))
        smooth = problem.penalty.l2.any() or problem.penalty.fatso.any() or problem.costs
        possible = isinstance(problem.family, Gaussian) and not smooth and not problem.rules.curved
    if exact and not possible:
        raise ValueError(
            "An exact path needs over='k' with no values, the Gaussian family, the lasso or the "
            "fused lasso, linear rules, and no coefficient in other_priors."
        )
    if exact or (exact is None and possible and problem.p <= EXACT_BY_DEFAULT):
        modes = exact_path(finder, reference_strength(finder))
        # The end at k = 0 is the limit of the modes before it, and is unique if they are.
        check_modes(modes[:-1] or [finder.solve(reference_strength(finder))])
        return Path(modes, pd.Index([mode.k for mode in modes], name="k"), True)
    values = grid(finder, over, values)
    order = simplest_first(over, values)
    modes = trace(finder, [problem.prior.at(over, value) for value in values[order]])
    check_modes(modes)
    return Path([modes[i] for i in np.argsort(order)], pd.Index(values, name=over), False)
