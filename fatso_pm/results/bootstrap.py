"""The modes of resampled data, as users read them."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from fatso_pm.results.fit import SHOWN_ROWS, Fit
from fatso_pm.results.reporting import as_ratios, interval_ends, percent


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

    def interval(self, prob: float | None = None) -> pd.DataFrame:
        """Return percentile intervals.

        Parameters
        ----------
        prob : float, optional
            The share of resamples inside each. The default is ArviZ's, 0.89.

        Returns
        -------
        DataFrame
            The columns ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If ``prob`` is not between 0 and 1.
        """
        return self.draws.quantile(interval_ends(prob)).T.set_axis(["lower", "upper"], axis=1)

    def summary(self, prob: float | None = None, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return the estimate, standard error, interval and selection frequency of each.

        Parameters
        ----------
        prob : float, optional
            The share of resamples inside each interval. The default is ArviZ's, 0.89.
        exponentiate : bool
            Whether to give odds, rate or hazard ratios.

        Returns
        -------
        DataFrame
            The columns ``coef``, ``se``, ``lower``, ``upper`` and ``frequency``.

        Raises
        ------
        ValueError
            If ``prob`` is not between 0 and 1, or the coefficients are not the logs of ratios.
        """
        estimate, shown = self.fit.summary(exponentiate=exponentiate)["coef"], self
        if exponentiate:
            ratios = as_ratios(self.fit.problem, self.draws.to_numpy())
            shown = replace(self, draws=pd.DataFrame(ratios, columns=self.draws.columns))
        return pd.concat([estimate, shown.se, shown.interval(prob), self.frequency], axis=1)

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
        title = f"Bootstrap of {len(self.draws)} resamples{failed}, with {percent(None)} intervals"
        return f"{title}\n{table}"
