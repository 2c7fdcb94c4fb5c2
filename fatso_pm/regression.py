"""The regression helper. It checks arguments and delegates; the mathematics lives below it."""

import sys
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from html import escape
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from fatso_pm import priors
from fatso_pm.design import dataset
from fatso_pm.errors import listing
from fatso_pm.families import Family, as_family
from fatso_pm.geometry.parameters import variance_rule
from fatso_pm.hyperpriors import Hyperpriors
from fatso_pm.posterior.pilot import pilot_fit
from fatso_pm.problem import NewData, Problem, build_problem
from fatso_pm.results import Fit, signals
from fatso_pm.solvers.modes import ModeFinder, with_weights
from fatso_pm.solvers.unpenalised import approximate_finder
from fatso_pm.tuning import search
from fatso_pm.tuning.bootstrap import Bootstrap, bootstrap
from fatso_pm.tuning.path import Path, find_path

if TYPE_CHECKING:
    import pymc as pm
    from xarray import DataTree

    from fatso_pm.posterior.model import Posterior

_FATSO = priors.fatso()
MAX_RATIOS = 5000


def _extras(family: Family, weights: Any, offset: Any) -> dict[str, Any]:
    given = {"weights": weights, "offset": offset} | family.columns
    return {role: value for role, value in given.items() if value is not None}


class Regression:
    """A regression with a selection prior, rules on its coefficients, or both.

    Parameters
    ----------
    formula, data
        A formulaic formula such as ``"y ~ ."``, and a pandas or polars frame. Formulas are
        evaluated as Python code: never take one from an untrusted source. They may use the
        caller's functions and variables.
    prior
        One of `fatso_pm.priors`. A strength that is left out is learned: `find_map`
        cross-validates it and `sample` gives it a hyperprior.
    constraints
        A string, a rule from `fatso_pm.constraints`, or a list of them, in the user's units.
    family
        "gaussian", "binomial", "poisson", or one of `fatso_pm.families`.
    sigma
        The noise's standard deviation, when it is known.
    unpenalized
        Labels or terms that stay outside the prior, as the intercept does.
    standardize
        The scale on which the prior applies: True for columns of unit variance (divisor n),
        "norm" for unit length, False for the columns as they are. Without an intercept, columns
        are not centred and their root mean square stands in for the standard deviation.
    weights, offset
        Column names or arrays. A weight of 2 is that row twice.
    missing
        "raise", or "drop" to leave out the rows that have a missing value.
    other_priors
        PyMC ``.dist()`` priors by name, for "Intercept", "sigma", "strength" and unpenalised
        predictors. They replace the defaults that the repr lists. Those of coefficients hold in
        the mode too.

    Examples
    --------
    >>> data = {"x": [0, 1, 2, 3], "z": [1, 0, 0, 1], "y": [1, 3, 5, 7]}
    >>> fit = Regression("y ~ .", data, prior=priors.lasso(k=1), constraints="x <= 1.5").find_map()
    >>> fit.coef.to_dict(), fit.binding
    ({'x': 1.5, 'z': 0.0}, ['x <= 1.5'])
    """

    def __init__(
        self,
        formula: str,
        data: Any,
        *,
        prior: priors.Prior = _FATSO,
        constraints: Any = (),
        family: str | Family = "gaussian",
        sigma: float | None = None,
        unpenalized: Any = (),
        standardize: bool | str = True,
        weights: Any = None,
        offset: Any = None,
        missing: str = "raise",
        other_priors: Mapping[str, Any] | None = None,
    ) -> None:
        family = as_family(family)
        extras = _extras(family, weights, offset)
        caller = sys._getframe(1)
        scope = ChainMap(caller.f_locals, caller.f_globals)
        self._set_up(
            dataset.from_formula(formula, data, scope, extras, missing),
            extras,
            other_priors,
            prior=prior,
            constraints=constraints,
            family=family,
            sigma=sigma,
            unpenalized=unpenalized,
            standardize=standardize,
        )

    @classmethod
    def from_arrays(
        cls,
        X: Any,
        y: Any,
        *,
        names: Any = None,
        intercept: bool = True,
        prior: priors.Prior = _FATSO,
        constraints: Any = (),
        family: str | Family = "gaussian",
        sigma: float | None = None,
        unpenalized: Any = (),
        standardize: bool | str = True,
        weights: Any = None,
        offset: Any = None,
        missing: str = "raise",
        other_priors: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build a regression from an array, a numeric frame or a SciPy sparse matrix.

        ``names`` default to the frame's columns, or to ``x0, x1, ...``. The other arguments are
        those of `Regression`.
        """
        family = as_family(family)
        extras = _extras(family, weights, offset)
        self = cls.__new__(cls)
        self._set_up(
            dataset.from_arrays(X, y, names, bool(intercept), extras, missing),
            extras,
            other_priors,
            prior=prior,
            constraints=constraints,
            family=family,
            sigma=sigma,
            unpenalized=unpenalized,
            standardize=standardize,
        )
        return self

    @classmethod
    def from_estimate(
        cls,
        coef: Any,
        cov: Any,
        *,
        names: Any = None,
        prior: priors.Prior = _FATSO,
        constraints: Any = (),
        unpenalized: Any = (),
        other_priors: Mapping[str, Any] | None = None,
    ) -> Self:
        """Build a regression whose loss is ``(b - coef)' inv(cov) (b - coef) / 2``.

        There is no intercept and no standardisation: list an estimated intercept under
        ``unpenalized``. With no rows to hold out, `find_map` learns a missing strength by AIC.

        Examples
        --------
        >>> reg = Regression.from_estimate([3, 0.5], np.eye(2), prior=priors.lasso(k=1))
        >>> reg.find_map().coef.round(12).tolist()
        [2.0, 0.0]
        """
        self = cls.__new__(cls)
        self._set_up(
            dataset.from_estimate(coef, cov, names),
            {},
            other_priors,
            prior=prior,
            constraints=constraints,
            family=as_family("gaussian"),
            sigma=1.0,
            unpenalized=unpenalized,
            standardize=False,
        )
        self._problem = replace(self._problem, rows=None)
        return self

    def _set_up(
        self, data: dataset.Dataset, extras: dict[str, Any], other_priors: Any, **arguments: Any
    ) -> None:
        columns = {
            role: value if isinstance(value, str) else None for role, value in extras.items()
        }
        self._problem = build_problem(data, NewData(data.encoder, columns), **arguments)
        self._other_priors = dict(other_priors or {})
        self._check_columns(data)
        Hyperpriors.check(self._problem, self._other_priors)

    def _check_columns(self, data: dataset.Dataset) -> None:
        constant = self._problem.matrix.constant.copy()
        for term in data.terms:
            if term.has_cells:
                # An empty cell cannot be left out of a formula, and the prior settles it.
                constant[term.columns] = False
        if names := list(compress(self._problem.names, constant)):
            raise ValueError(
                f"Constant columns carry no information: {listing(names)}. Leave them out."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in ("_problem", "_other_priors")}

    @property
    def names(self) -> list[str]:
        """The labels of the predictors, as rules and results spell them."""
        return list(self._problem.names)

    @property
    def prior(self) -> priors.Prior:
        """The prior, as it was given."""
        return self._problem.prior

    @cached_property
    def _weighed(self) -> Problem:
        """The problem with its adaptive weights."""
        return with_weights(self._problem)

    @cached_property
    def _for_modes(self) -> Problem:
        """The problem with the priors that the user gave for coefficients."""
        given = Hyperpriors(self._problem, self._other_priors).coefficients
        if not given:
            return self._weighed
        from fatso_pm.posterior.given import with_given_priors

        return with_given_priors(self._weighed, given)

    def _checked_finder(self) -> ModeFinder:
        """Return a finder for one call. Its work arrays change, so threads must not share it."""
        problem = self._for_modes
        held = problem.rules.involved[-1] or problem.p in (problem.costs or ())
        problem.family.check(problem.response, problem.matrix.intercept and not held)
        return ModeFinder(problem)

    @cached_property
    def _hyperpriors(self) -> Hyperpriors:
        return Hyperpriors(self._weighed, self._other_priors, pilot_fit(self._weighed))

    @cached_property
    def _fit(self) -> Fit:
        fit = search.find_fit(self._checked_finder())
        fit.mode.checked()
        return fit

    def find_map(self, approximate: bool = False) -> Fit:
        """Return the posterior mode, with exact zeros, bounds and ties.

        With ``approximate``, a non-Gaussian loss is replaced by its quadratic expansion at the
        unpenalised estimate; a strength that was left out is still chosen with the exact loss.
        """
        if not approximate or self._problem.family.has_sigma:
            return self._fit
        finder = approximate_finder(self._checked_finder())
        if self.prior.learned:
            return replace(self._fit, mode=finder.at(self._fit.prior), approximate=True)
        return replace(search.find_fit(finder), approximate=True)

    def path(self, over: str = "k", values: Any = None, *, exact: bool | None = None) -> Path:
        """Return the modes over a range of "k", "bound", "m", "rho" or "ratio".

        The default values span the range in which the mode moves. For a Gaussian lasso or fused
        lasso under linear rules, they are the knots of the exact path: by default up to 500
        predictors, or as ``exact`` says. Over a selectivity, a strength that was left out is
        learned at each value.
        """
        return find_path(self._checked_finder(), over, values, exact)

    def tune(
        self,
        method: str = "cv",
        *,
        over: str = "k",
        values: Any = None,
        folds: Any = 5,
        rule: str = "min",
        random_seed: Any = 0,
        n_jobs: int | None = None,
        progressbar: bool = True,
    ) -> Fit:
        """Return the best fit over a range of values, with the scores in its ``tuning``.

        Parameters
        ----------
        method
            "cv", "loo", "gcv", "aic" or "bic".
        over, values
            As in `path`. The default values of ``k`` include ``inf``, the empty model, where the
            rules allow it.
        folds
            A number of folds to deal the observations into. Or, to keep rows whole, a fold label
            for each row, a scikit-learn splitter, or pairs of training and test row numbers.
        rule
            "min", or "1se" for the sparsest fit within one standard error of the best.
        random_seed, n_jobs
            The seed that deals the folds, and joblib's number of workers.
        """
        settings = search.Settings(
            method, over, values, folds, rule, random_seed, n_jobs, progressbar
        )
        fit = search.tune(self._checked_finder(), settings)
        fit.mode.checked()
        return fit

    def bootstrap(
        self,
        draws: int = 1000,
        *,
        retune: bool = False,
        random_seed: Any = None,
        n_jobs: int | None = None,
        progressbar: bool = True,
    ) -> Bootstrap:
        """Refit resampled observations, for standard errors, intervals and selection frequencies.

        The strength stays at that of `find_map`, or with ``retune`` is cross-validated on each
        resample. For `from_estimate`, the estimate is redrawn from its Gaussian.
        """
        return bootstrap(self._fit, draws, retune, random_seed, n_jobs, progressbar)

    def signal_ratios(self) -> pd.DataFrame:
        """Return the FATSO paper's ``r_ij = abs(x_i'y / x_j'y)``, on the standardised scale."""
        if self._problem.p > MAX_RATIOS:
            raise ValueError(f"signal_ratios is limited to {MAX_RATIOS:,} predictors.")
        size = signals(self._weighed)
        with np.errstate(divide="ignore", invalid="ignore"):
            return pd.DataFrame(np.divide.outer(*[size.to_numpy()] * 2), size.index, size.index)

    def variance_rule(self, sigma: float | None = None) -> float:
        """Return the FATSO ``scale`` at which one predictor could explain all but the noise."""
        problem, response = self._problem, self._problem.response
        sigma = problem.sigma if sigma is None else sigma
        if sigma is None or problem.unit_length is None or not problem.family.has_sigma:
            raise ValueError("The variance rule needs sigma and standardised Gaussian data.")
        y = response.y - response.offset
        return problem.unit_length * variance_rule(y, sigma, response.weights)

    @cached_property
    def _posterior(self) -> "Posterior":
        from fatso_pm.posterior.model import Posterior

        return Posterior(self._weighed, self._other_priors)

    def build_model(self) -> "pm.Model":
        """Return a new PyMC model with the posterior of `sample`, to read or to extend."""
        return self._posterior.build()

    def sample(self, draws: int | None = None, **as_pm_sample: Any) -> "DataTree":
        """Draw from the posterior, and warn if the diagnostics are poor.

        Takes the arguments of `pymc.sample`; the default is 4 chains of 1,000 draws, or of 2,000
        beyond 50 predictors, where the largest R-hat is noisier. The result has ``beta``,
        ``Intercept``, ``sigma`` and a learned ``strength``. It has the pointwise log-likelihood
        too, up to 20 million numbers or as ``log_likelihood=True`` or ``False`` says.
        """
        from fatso_pm.posterior.sampling import sample

        return sample(self._posterior, draws=draws, **as_pm_sample)

    def summary(
        self, idata: "DataTree", fit: Fit | None = None, **as_az_summary: Any
    ) -> pd.DataFrame:
        """Return ArviZ's table by predictor name, with the mode and a row for each rule's slack.

        The mode is that of `find_map`, unless ``fit`` gives another, such as a result of `tune`.
        """
        from fatso_pm.posterior.summary import summarise

        if fit is not None and fit.mode.problem.labels != self._problem.labels:
            raise ValueError("fit has other predictors than this regression.")
        problem = self._weighed
        return summarise(problem, idata, lambda: fit or self.find_map(), **as_az_summary)

    def predict(
        self,
        idata: "DataTree",
        data: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        random_seed: Any = None,
    ) -> "DataTree":
        """Return posterior predictive draws at new rows, or at the training rows.

        The group ``posterior_predictive`` has the response; Cox and quantile models have none to
        draw, and give ``relative_risk`` and ``quantile``. ``posterior`` has the draws of ``idata``
        and the response's ``mean``, so ``idata.update(...)`` with the result loses nothing.
        """
        from fatso_pm.posterior.predictive import predict

        return predict(self._problem, idata, data, offset, trials, random_seed)

    def __repr__(self) -> str:
        problem = self._weighed
        rows = "an estimate" if problem.rows is None else f"{len(problem.rows)} rows"
        if problem.rows is not None and (dropped := problem.given_rows - len(problem.rows)):
            rows += f" ({dropped} dropped)"
        if (weights := problem.response.weights).sum() != len(weights):
            rows += f" that count as {weights.sum():g}"
        lines = [
            f"Regression of {problem.response_name} on {problem.p} predictors, from {rows}",
            f"Family: {problem.family}"
            + (f", event: {problem.response.event}" if problem.response.event is not None else ""),
            f"Prior: {problem.prior}" + ", strength learned" * problem.prior.learned,
        ]
        if rules := list(
            dict.fromkeys([*problem.rules.sources, *(r.label for r in problem.rules.curved)])
        ):
            lines.append(f"Rules: {'; '.join(rules[:10])}{'; ...' * (len(rules) > 10)}")
        if described := self._hyperpriors.describe():
            lines += ["In the posterior:", *(f"  {line}" for line in described)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"
