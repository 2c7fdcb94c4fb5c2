"""The mode of a regression, as users read it."""

from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fatso_pm.priors import Prior
from fatso_pm.problem import Problem
from fatso_pm.results.optimum import Optimum, degrees_of_freedom
from fatso_pm.results.reporting import as_ratios
from fatso_pm.results.survival import Curves
from fatso_pm.solvers.estimate import covariance, signals
from fatso_pm.solvers.modes import Mode

LEAST_RESIDUAL_DF = 1e-8  # fewer are the rounding of an exact fit
SHOWN_RULES, SHOWN_COEFFICIENTS, SHOWN_ROWS = 10, 30, 40


class Band(NamedTuple):
    """What FATSO's selectivity promises about the signals ``abs(X'y)``.

    Attributes
    ----------
    drop_below, keep_above : float
        The two cut-offs.
    holds : bool
        Whether this fit keeps both promises.
    condition : str
        When they are guaranteed.
    """

    drop_below: float
    keep_above: float
    holds: bool
    condition: str = (
        "With no rules, a signal above keep_above is kept if the columns are orthogonal or the "
        "shrinkage is strong; one below drop_below is dropped if the shrinkage is strong."
    )


class Search(NamedTuple):
    """How a fit was tuned, so that the bootstrap can do it again: arguments of `Regression.tune`.

    ``prior`` is the one before tuning. ``folds`` is None unless a number of folds was dealt.
    """

    prior: Prior
    method: str
    over: str
    values: np.ndarray | None
    folds: int | None
    rule: str
    max_selected: int | None = None


class Evidence(NamedTuple):
    """What the solver saw at a mode; see the properties of `Fit` and its `summary`."""

    binding: tuple[str, ...]
    violation: float
    threshold: float
    nearness: np.ndarray

    @classmethod
    def of(cls, mode: Mode) -> "Evidence":
        """Return the evidence of a mode."""
        problem, solution = mode.problem, mode.solution
        threshold, nearness = np.inf, np.full(problem.size, np.nan)
        if mode.k < np.inf:
            on_prior_scale = solution.threshold / problem.to_prior
            per_weight = on_prior_scale / problem.coefficient_weights
            threshold = float(per_weight[problem.penalised].max(initial=0.0))
            dropped = problem.penalised & (mode.coefficients == 0) & (solution.threshold > 0)
            if problem.groups is not None:
                dropped &= problem.at_corner(solution.x)
            signals = problem.penalty.signals(solution.lagrangian_gradient)
            nearness[dropped] = signals[dropped] / solution.threshold[dropped]
        return cls(tuple(mode.binding), mode.violation, threshold, nearness)


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A verified posterior mode, in the user's units, as `Regression.find_map` and `tune` give it.

    Attributes
    ----------
    chosen_by : str or None
        How the strength was chosen, or None if it was given.
    tuning : DataFrame or None
        The score of each value that was tried.
    approximate : bool
        Whether the loss was replaced by its least squares approximation.
    optimum, evidence, search
        The records that the properties read. They are internal, and may change.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> data = {"x": [0, 1, 2, 3], "z": [1, 0, 0, 1], "y": [1, 3, 5, 7]}
    >>> fit = fp.Regression("y ~ .", data, prior=fp.priors.lasso(k=1)).find_map()
    >>> fit.selected, fit.df, fit.predict({"x": [1.5], "z": [0]}).round(9).tolist()
    (['x'], 2.0, [4.0])
    """

    optimum: Optimum
    evidence: Evidence
    chosen_by: str | None = None
    tuning: pd.DataFrame | None = None
    approximate: bool = False
    search: Search | None = None

    @property
    def problem(self) -> Problem:
        """The data, the family and the rules. This is internal, and may change."""
        return self.optimum.problem

    @property
    def prior(self) -> Prior:
        """The prior, with the strength that was used. ``k=inf`` is the empty model."""
        return self.optimum.prior

    @property
    def coef(self) -> pd.Series:
        """The coefficients, without the intercept. Zeros, bounds and ties are exact."""
        slopes = self.optimum.coefficients[: self.problem.p]
        return pd.Series(slopes.copy(), self.problem.names, name="coef")

    @property
    def intercept(self) -> float:
        """The intercept, or 0.0 if the model has none."""
        return float(self.optimum.coefficients[self.problem.p :].sum())

    @property
    def selected(self) -> list[str]:
        """The predictors whose coefficients are not zero."""
        names = self.problem.names
        return [names[j] for j in np.flatnonzero(self.optimum.coefficients[: len(names)])]

    @property
    def selected_terms(self) -> list[str]:
        """The terms with a coefficient that is not zero. A factor or a spline is one term."""
        grouping = self.problem.grouping
        return [grouping.names[g] for g in grouping.selected(self.optimum.coefficients)]

    @property
    def binding(self) -> list[str]:
        """The rules that hold with equality."""
        return list(self.evidence.binding)

    @cached_property
    def df(self) -> float:
        """The degrees of freedom: the divergence of the fitted values, intercept included."""
        return degrees_of_freedom([self.optimum])[0]

    @property
    def k(self) -> float:
        """The strength as ``k``, however it was given; 0 for a flat prior or a bound."""
        return self.optimum.k

    @property
    def optimality(self) -> float:
        """The relative residual of the optimality conditions."""
        return self.optimum.optimality

    @property
    def violation(self) -> float:
        """The largest relative violation of a rule."""
        return self.evidence.violation

    @property
    def threshold(self) -> float:
        """The size that ``abs(x'residual)`` must exceed for a column to be selected.

        It is on the prior's scale, and for a lasso with weights, per unit of weight. A whole term
        of ``d`` orthogonal columns ``Q`` enters when ``norm(Q'residual) / sqrt(d)`` exceeds it.
        """
        return self.evidence.threshold

    @property
    def local(self) -> bool:
        """Whether the set is not convex, so that this is only the best of several local modes."""
        return not self.problem.rules.convex

    @property
    def event(self) -> Any:
        """The label that counts as an event, for a binary response or Cox's ``event``."""
        return self.problem.response.event

    @cached_property
    def sigma(self) -> float | None:
        """The noise's standard deviation, or None outside the Gaussian family.

        It is the given one; or the joint mode, with ``lam``, ``scale`` or a coefficient's prior in
        ``other_priors``; or else ``sqrt(RSS / (n - df))``.
        """
        problem = self.problem
        if not problem.has_unknown_sigma:
            return problem.sigma
        joint = problem.costs or self.prior.fixed_lam(problem.p) is not None
        residual_df = problem.n if joint else problem.n - self.df
        if residual_df <= LEAST_RESIDUAL_DF:
            return np.nan
        return float(np.sqrt(2 * self.optimum.loss / residual_df))

    @property
    def parameters(self) -> dict[str, float]:
        """The family's own parameters by name, given or estimated, such as ``sigma``."""
        if self.sigma is not None:
            return {"sigma": self.sigma}
        parameter = self.optimum.solved.family.parameter
        return {parameter.name: parameter.value} if parameter and parameter.value else {}

    def predict(self, data: Any = None, *, offset: Any = None, kind: str = "mean") -> np.ndarray:
        """Return the mean response at new rows, or at the training rows.

        Parameters
        ----------
        data : frame, mapping or array, optional
            The new rows. Columns are matched by name, and those of an array by position.
        offset : str or array, optional
            Their offsets, if the model has one that is not a column of ``data``.
        kind : {"mean", "link"}
            The second gives the linear predictor, such as the log odds, with the offset.

        Returns
        -------
        ndarray of shape (rows,)
            A probability for the binomial family, the quantile for quantile regression, for Cox
            the risk relative to the training means, and otherwise the mean.

        Raises
        ------
        ValueError
            If a column is absent, a value is missing, a level is new, or a prediction overflows.
        """
        X, offset = self.problem.rows_to_predict(data, offset)
        return self.problem.predict(self.optimum.coefficients, X, offset, kind)

    def residuals(self, kind: str = "response") -> np.ndarray:
        """Return a residual for each training row.

        Parameters
        ----------
        kind : {"response", "deviance"}
            The response less its mean: for the binomial family as proportions, and for Cox the
            martingale residual. Or the root of the row's weighted deviance, with that sign.

        Returns
        -------
        ndarray of shape (rows,)
            In the order of `predict` and of `Regression.rows`.

        Raises
        ------
        ValueError
            If the kind is unknown, or the fit is of an estimate, which has no rows.
        """
        if kind not in ("response", "deviance"):
            raise ValueError(
                f"kind must be 'deviance' or 'response', which for Cox is the martingale residual; "
                f"got {kind!r}."
            )
        if self.problem.rows is None:
            raise ValueError("An estimate has no rows, and so no residuals.")
        family, response = self.optimum.solved.family, self.problem.response
        eta = self.predict(kind="link")
        residuals = family.residuals(eta, response)
        if kind == "response":
            return residuals
        deviances = np.maximum(family.deviances(eta, response), 0)  # rounding can take 0 below
        return np.sign(residuals) * np.sqrt(response.weights * deviances)

    def survival(
        self,
        data: Any = None,
        times: Any = None,
        *,
        start: float | None = None,
        offset: Any = None,
        strata: Any = None,
    ) -> pd.DataFrame:
        """Return the probability of surviving past each time, from Breslow's baseline hazard.

        Parameters
        ----------
        data : frame, mapping or array, optional
            The new rows, as in `predict`. By default the training rows.
        times : number or array, optional
            By default the start of the follow-up, and every time that was observed.
        start : float, optional
            A time at which the rows are known to be alive. Their own entry times are not read.
        offset, strata : str or array, optional
            Those of the new rows, if the model has some that are not columns of ``data``.

        Returns
        -------
        DataFrame
            A row for each row, and a column for each time. A curve is NaN after the last time that
            was observed in its stratum.

        Raises
        ------
        ValueError
            If the family is not Cox's, a stratum is new, or a time is beyond the whole follow-up;
            and as `predict` does.

        Examples
        --------
        >>> import fatso_pm as fp
        >>> data = {"x": [0, 1, 0, 1], "time": [1, 1, 2, 2], "died": [1, 1, 0, 0]}
        >>> fit = fp.Regression("time ~ x", data, family=fp.families.cox("died")).find_map()
        >>> fit.survival({"x": [0]}, [0.5, 1]).round(3).to_numpy().tolist()
        [[1.0, 0.607]]
        """
        curves = Curves(self.problem, data, times, start, offset, strata)
        values = curves.survival(self.optimum.coefficients)
        return pd.DataFrame(values, curves.index, pd.Index(curves.times, name="time"))

    def covariance(self) -> pd.DataFrame:
        """Return the covariance of an unpenalised, unrestricted estimate.

        It is the inverse Hessian, or for quantiles Hendricks and Koenker's sandwich.

        Returns
        -------
        DataFrame
            A row and a column for each coefficient, with the intercept last.

        Raises
        ------
        ValueError
            If the fit has a penalty or rules, or the data give the formula nothing to work with.
        """
        optimum, problem = self.optimum, self.problem
        has_rules = len(optimum.solved.all_rules) > len(problem.family_rules)
        if self.k or has_rules or problem.costs:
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
        problem = replace(problem, prior=self.prior)
        matrix = covariance(problem, optimum.x, self.sigma, optimum.estimated)
        return pd.DataFrame(matrix, problem.labels, problem.labels)

    def summary(self, *, exponentiate: bool = False) -> pd.DataFrame:
        """Return each coefficient, raw and standardised, and how near it is to being selected.

        Parameters
        ----------
        exponentiate : bool
            Whether to give odds, rate or hazard ratios: for a unit of each column, and for its sd.

        Returns
        -------
        DataFrame
            The columns ``coef``, ``standardized``, ``selected`` and ``nearness``. The last is
            ``abs(x'residual) / threshold`` for a dropped variable, which enters at 1. It includes
            the force of rules that tie coefficients together, and exceeds 1 where only a bound
            holds the variable at zero.

        Raises
        ------
        ValueError
            If ratios are asked of coefficients that are not their logs.
        """
        problem, b = self.problem, self.optimum.coefficients
        standardized = np.full(len(b), np.nan)
        standardized[: problem.p] = problem.scaling.per_sd(b[: problem.p])
        columns = {
            "coef": as_ratios(problem, b) if exponentiate else b,
            "standardized": as_ratios(problem, standardized) if exponentiate else standardized,
            "selected": b != 0,
            "nearness": self.evidence.nearness,
        }
        return pd.DataFrame(columns, problem.labels)

    def band(self) -> Band:
        """Return the band of signals within which FATSO's selectivity leaves the choice open.

        Returns
        -------
        Band
            The two cut-offs, and whether this fit keeps them.

        Raises
        ------
        ValueError
            If the prior is not FATSO.
        """
        sizes = signals(self.problem)
        low, high = self.prior.band(sizes)
        kept = ~self.problem.at_corner(self.optimum.x)[self.problem.leading]
        return Band(low, high, bool(kept[sizes > high].all() and not kept[sizes < low].any()))

    def plot(self, ax: Any = None) -> Any:
        """Draw the score of each value, with a standard error where there is one, and the choice.

        After ``tune(max_selected=)``, draw the best score under each smaller limit too.

        Parameters
        ----------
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
        if self.tuning is None:
            raise ValueError("This fit was not tuned: use the result of Regression.tune().")
        from fatso_pm.results.figures import draw_sizes, draw_tuning  # matplotlib is slow to import

        method = str(self.chosen_by).split(" with")[0]
        if self.search and self.search.max_selected is not None:
            return draw_sizes(ax, self.tuning, len(self.selected_terms), method)
        chosen = self.prior.arguments[str(self.tuning.index.name)]
        return draw_tuning(ax, self.tuning, chosen, method)

    def _facts(self) -> list[str]:
        problem = self.problem
        kind = "Local mode" if self.local else "Mode"
        if self.approximate:
            kind = "Approximate mode"
        prior = f"Prior: {self.prior}"
        if self.chosen_by:
            prior += f", chosen by {self.chosen_by}"
        if self.search and self.search.max_selected is not None:
            prior += f", with max_selected={self.search.max_selected}"
        selected = f"Selected {len(self.selected)} of {problem.p}"
        if (terms := len(problem.grouping.names)) < problem.p:
            selected += f", in {len(self.selected_terms)} of {terms} terms"
        numbers = [
            selected,
            f"df {self.df:.3g}",
            *(f"{name} {value:.4g}" for name, value in self.parameters.items()),
            f"optimality {self.optimality:.0e}",
        ]
        lines = [f"{kind} of {problem.response_name}, {problem.family}", prior, "; ".join(numbers)]
        if self.event is not None:
            lines.append(f"Event: {self.event}")
        if binding := self.binding:
            if len(binding) > SHOWN_RULES:
                binding[SHOWN_RULES:] = [f"and {len(binding) - SHOWN_RULES} more"]
            lines.append(f"Binding: {'; '.join(binding)}")
        return lines

    def _table(self) -> pd.DataFrame:
        table = self.summary()
        if len(table) > SHOWN_COEFFICIENTS:
            table = table[table["selected"]]
        return table.drop(columns="selected")

    def __repr__(self) -> str:
        table = self._table().to_string(
            max_rows=SHOWN_ROWS, float_format="{:.4g}".format, na_rep=""
        )
        return "\n".join([*self._facts(), table])

    def _repr_html_(self) -> str:
        table = self._table().to_html(max_rows=SHOWN_ROWS, float_format="{:.4g}".format, na_rep="")
        return f"<div><p>{'<br>'.join(map(escape, self._facts()))}</p>{table}</div>"
