"""The modes of resampled data, as users read them."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from fatso_pm.errors import number
from fatso_pm.results.fit import SHOWN_ROWS, Fit


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """Modes of resampled data, from `Regression.bootstrap`.

    Attributes
    ----------
    fit : Fit
        The fit to the original data.
    draws : DataFrame
        One row for each resample, in the user's units, with the intercept last.
    failed : int
        How many resamples had no mode (separated data, say) and are left out.
    """

    fit: Fit
    draws: pd.DataFrame
    failed: int

    @property
    def se(self) -> pd.Series:
        """The standard errors."""
        return self.draws.std().rename("se")

    @property
    def frequency(self) -> pd.Series:
        """The share of resamples in which each predictor is selected."""
        return (self.draws[self.fit.coef.index] != 0).mean().rename("frequency")

    def interval(self, prob: float = 0.95) -> pd.DataFrame:
        """Return percentile intervals.

        Parameters
        ----------
        prob : float
            The share of resamples inside each.

        Returns
        -------
        DataFrame
            The columns ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If ``prob`` is not between 0 and 1.
        """
        tail = (1 - number("prob", prob, 0, 1)) / 2
        return self.draws.quantile([tail, 1 - tail]).T.set_axis(["lower", "upper"], axis=1)

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        """Return the estimate, standard error, interval and selection frequency of each.

        Parameters
        ----------
        prob : float
            The share of resamples inside each interval.

        Returns
        -------
        DataFrame
            The columns ``coef``, ``se``, ``lower``, ``upper`` and ``frequency``.

        Raises
        ------
        ValueError
            If ``prob`` is not between 0 and 1.
        """
        estimate = pd.Series(self.fit.optimum.coefficients, self.draws.columns, name="coef")
        return pd.concat([estimate, self.se, self.interval(prob), self.frequency], axis=1)

    def plot(self, ax: Any = None, *, most: int = 30) -> Any:
        """Draw how often each predictor is selected, and mark those that the original fit selects.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default a new figure.
        most : int
            How many predictors to show, from the most often selected.

        Returns
        -------
        matplotlib Axes
        """
        from fatso_pm.results.figures import draw_frequencies  # matplotlib is slow to import

        return draw_frequencies(ax, self.frequency, self.fit.selected, most)

    def __repr__(self) -> str:
        failed = f" ({self.failed} more had no mode)" if self.failed else ""
        table = self.summary().to_string(max_rows=SHOWN_ROWS, float_format="{:.4g}".format)
        return f"Bootstrap of {len(self.draws)} resamples{failed}, with 95% intervals\n{table}"
