"""The mode of a regression, as users read it."""

from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fatso_pm.geometry.parameters import selectivity
from fatso_pm.priors import Fatso, Prior
from fatso_pm.problem import Problem
from fatso_pm.solvers.modes import Mode, ModeFinder, unrestricted
from fatso_pm.solvers.unpenalised import covariance


class Band(NamedTuple):
    """What FATSO's selectivity promises about the signals ``abs(X'y)``.

    ``holds`` says whether this fit keeps both promises, which only ``condition`` guarantees.
    """

    drop_below: float
    keep_above: float
    holds: bool
    condition: str = (
        "With no rules, a signal above keep_above is kept if the columns are orthogonal or the "
        "shrinkage is strong; one below drop_below is dropped if the shrinkage is strong."
    )


def signals(problem: Problem) -> pd.Series:
    """Return ``abs(x'y)`` for each penalised column, on the prior's scale.

    In general this is the loss's gradient where the penalised coefficients are all zero.
    """
    pull = ModeFinder(unrestricted(problem, problem.prior)).solve(np.inf)
    gradient = pull.finder.loss.expansion(pull.solution.x).gradient(pull.solution.x)
    if (hinges := pull.finder.loss.hinges) is not None:
        gradient = pull.solution.duals[-len(hinges.h) :] @ hinges.matrix
    values = pd.Series(np.abs(gradient) / problem.prior_scale, problem.labels, name="signal")
    return values[problem.penalised]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A verified posterior mode, in the user's units.

    Attributes
    ----------
    prior
        The prior, with the strength that was used. ``k=inf`` is the empty model.
    chosen_by
        How the strength was chosen, or None if it was given.
    tuning
        The score of each value that was tried, or None.
    approximate
        Whether the loss was replaced by its least squares approximation.
    """

    mode: Mode
    prior: Prior
    chosen_by: str | None = None
    tuning: pd.DataFrame | None = None
    approximate: bool = False

    @property
    def coef(self) -> pd.Series:
        """The coefficients, without the intercept. Zeros, bounds and ties are exact."""
        problem = self.mode.problem
        return pd.Series(self.mode.coefficients[: problem.p].copy(), problem.names, name="coef")

    @property
    def intercept(self) -> float:
        """The intercept, or 0.0 if the model has none."""
        return float(self.mode.coefficients[self.mode.problem.p :].sum())

    @property
    def selected(self) -> list[str]:
        """The predictors whose coefficients are not zero."""
        names = self.mode.problem.names
        return [names[j] for j in np.flatnonzero(self.mode.coefficients[: len(names)])]

    @property
    def binding(self) -> list[str]:
        """The rules that hold with equality."""
        return self.mode.binding

    @property
    def df(self) -> float:
        """The degrees of freedom: the divergence of the fitted values, intercept included."""
        return self.mode.df

    @property
    def k(self) -> float:
        """The strength as ``k``, however it was given; 0 for a flat prior or a bound."""
        return self.mode.k

    @property
    def optimality(self) -> float:
        """The relative residual of the optimality conditions."""
        return self.mode.solution.optimality

    @property
    def violation(self) -> float:
        """The largest relative violation of a rule."""
        problem = self.mode.problem
        floor = 1e-3 * self.mode.finder.length * problem.prior_scale / problem.prior_factor
        margins = problem.rules.relative_margins(self.mode.coefficients, floor)
        return float(0.0 - margins.min(initial=0.0))

    @property
    def local(self) -> bool:
        """Whether the set is not convex, so that this is only the best of several local modes."""
        return not self.mode.problem.rules.convex

    @property
    def event(self) -> Any:
        """The label that counts as an event, for a binary response or Cox's ``event``."""
        return self.mode.problem.response.event

    @cached_property
    def sigma(self) -> float | None:
        """The noise's standard deviation, or None outside the Gaussian family.

        It is the given one; or the joint mode, with ``lam``, ``scale`` or a coefficient's prior in
        ``other_priors``; or else
        ``sqrt(RSS / (n - df))``.
        """
        problem = self.mode.problem
        if problem.sigma is not None or not problem.family.has_sigma:
            return problem.sigma
        joint = problem.costs or self.prior.fixed_lam(problem.p) is not None
        rest = problem.n - (0 if joint else self.df)
        return float(np.sqrt(2 * self.mode.loss / rest)) if rest > 1e-8 else np.nan

    def predict(self, data: Any = None, *, offset: Any = None) -> np.ndarray:
        """Return the mean response at new rows, or at the training rows.

        Columns are matched by name. The mean is a probability for the binomial family, the
        quantile for quantile regression, and for Cox the risk relative to the training means.
        """
        return self.mode.problem.mean(self.mode.coefficients, data, offset)

    def covariance(self) -> pd.DataFrame:
        """Return the covariance of an unpenalised, unrestricted estimate, intercept included.

        It is the inverse Hessian, or for quantiles Hendricks and Koenker's sandwich.
        """
        problem = self.mode.problem
        ruled = len(problem.all_rules) > problem.rules.sources.count(repr(problem.family))
        if self.k or ruled or problem.costs:
            raise ValueError(
                "A covariance formula needs priors.flat() and no rules. Use bootstrap() or "
                "sample() for a penalised or restricted fit."
            )
        if self.binding:
            raise ValueError(
                "The estimate has a probability on the edge of its range, where the covariance "
                "formula fails. Use bootstrap() or sample()."
            )
        if self.sigma is not None and np.isnan(self.sigma):
            raise ValueError("The fit leaves no residuals to estimate sigma by: pass `sigma`.")
        return pd.DataFrame(covariance(self.mode, self.sigma), problem.labels, problem.labels)

    @property
    def threshold(self) -> float:
        """The size that ``abs(x'residual)`` must exceed for a column to be selected.

        It is on the prior's scale, and for a lasso with weights, per unit of weight.
        """
        problem = self.mode.problem
        if self.k == np.inf:
            return np.inf
        per_weight = self.mode.solution.threshold / problem.prior_scale / problem.penalty_weights
        return float(per_weight[problem.penalised].max(initial=0.0))

    def summary(self) -> pd.DataFrame:
        """Return each coefficient, raw and standardised, and how near it is to being selected.

        ``nearness`` is ``abs(x'residual) / threshold`` for a dropped variable, which enters at 1.
        It includes the pull of rules that tie coefficients together, and exceeds 1 where only a
        bound holds the variable at zero.
        """
        problem, solution = self.mode.problem, self.mode.solution
        b = self.mode.coefficients
        dropped = problem.penalised & (b == 0) & (solution.threshold > 0) & (self.k < np.inf)
        nearness = np.abs(solution.pull) / np.where(dropped, solution.threshold, np.nan)
        columns = {
            "coef": b,
            "standardized": np.r_[b[: problem.p] * problem.matrix.spread, np.nan][: len(b)],
            "selected": b != 0,
            "nearness": nearness,
        }
        return pd.DataFrame(columns, problem.labels)

    def band(self) -> Band:
        """Return the band of signals within which FATSO's selectivity leaves the choice open."""
        if not isinstance(self.prior, Fatso):
            raise ValueError(f"Only FATSO has a selectivity band; the prior is {self.prior}.")
        size = signals(self.mode.problem)
        spelled = selectivity(len(size), ratio=self.prior.ratio_for(len(size)))
        low = size.max() / spelled.ratio
        high = size.max() / spelled.rho
        kept = self.coef[size.index] != 0
        return Band(
            float(low), float(high), bool(kept[size > high].all() and not kept[size < low].any())
        )

    def plot(self, ax: Any = None) -> Any:
        """Draw the tuning curve; see `fatso_pm.plots.plot_tuning`."""
        from fatso_pm.plots import plot_tuning

        return plot_tuning(self, ax)

    def _facts(self) -> list[str]:
        problem = self.mode.problem
        kind = "Approximate mode" if self.approximate else "Local mode" if self.local else "Mode"
        lines = [
            f"{kind} of {problem.response_name}, {problem.family}",
            f"Prior: {self.prior}" + (f", chosen by {self.chosen_by}" if self.chosen_by else ""),
            f"Selected {len(self.selected)} of {problem.p}; df {self.df:.3g}"
            + (f"; sigma {self.sigma:.4g}" if self.sigma is not None else "")
            + f"; optimality {self.optimality:.0e}",
        ]
        if self.event is not None:
            lines.append(f"Event: {self.event}")
        if binding := self.binding:
            more = f"; and {len(binding) - 10} more" * (len(binding) > 10)
            lines.append(f"Binding: {'; '.join(binding[:10])}{more}")
        return lines

    def _table(self) -> pd.DataFrame:
        table = self.summary()
        return (table if len(table) <= 30 else table[table["selected"]]).drop(columns="selected")

    def __repr__(self) -> str:
        table = self._table().to_string(max_rows=40, float_format="{:.4g}".format, na_rep="")
        return "\n".join([*self._facts(), table])

    def _repr_html_(self) -> str:
        table = self._table().to_html(max_rows=40, float_format="{:.4g}".format, na_rep="")
        return f"<div><p>{'<br>'.join(map(escape, self._facts()))}</p>{table}</div>"
