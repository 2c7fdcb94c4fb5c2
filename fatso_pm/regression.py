"""The regression helper. It checks arguments and delegates; the mathematics lives below it."""

import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from fatso_pm import priors
from fatso_pm.assembly import build_problem, require_information
from fatso_pm.design import dataset
from fatso_pm.errors import RuleWarning, listing
from fatso_pm.families import Family, gaussian
from fatso_pm.families.names import as_family
from fatso_pm.geometry.parameters import variance_rule
from fatso_pm.posterior.hyperpriors import Hyperpriors, check_given_priors
from fatso_pm.problem import NewData, Problem
from fatso_pm.results import Bootstrap, Fit, Path, Selection
from fatso_pm.results.overview import overview
from fatso_pm.results.survival import Curves
from fatso_pm.solvers.contradiction import contradicted
from fatso_pm.solvers.estimate import approximate_finder, signals
from fatso_pm.solvers.misfit import misfit
from fatso_pm.solvers.modes import ModeFinder, with_weights
from fatso_pm.storage.problems import read_regression, write_regression
from fatso_pm.tuning.bootstrap import bootstrap
from fatso_pm.tuning.choice import Choice, Settings
from fatso_pm.tuning.path import find_path
from fatso_pm.tuning.search import find_mode, tune
from fatso_pm.tuning.small import warn_if_empty_by_default

# PyMC takes seconds to import and a mode does not need it, so methods import it as they must.
if TYPE_CHECKING:
    import pymc as pm
    from pytensor.tensor import TensorVariable
    from xarray import DataArray, DataTree

    from fatso_pm.posterior.plan import Posterior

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
        One of `fatso_pm.families`, or the name of one that needs no arguments.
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
        PyMC ``.dist()`` priors by name, for "Intercept", "strength", the family's parameter such
        as "sigma", and unpenalised predictors. They replace the defaults that the repr lists. Those
        of coefficients hold in the mode too.

    Raises
    ------
    InfeasibleError
        If no coefficients satisfy the rules.
    TypeError, ValueError
        If the data, the formula or an argument are bad. The message names the cause.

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

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (rows, predictors)
            The predictors.
        y : array of shape (rows,), or str
            The response, or the name of its column in ``X``.
        names : list of str, optional
            By default the frame's columns, or ``x0, x1, ...``.
        intercept : bool
            Whether the model has one.
        prior, constraints, family, sigma, unpenalized, standardize
            As in `Regression`.
        weights, offset, missing, other_priors
            As in `Regression`.

        Returns
        -------
        Regression

        Raises
        ------
        TypeError, ValueError
            As `Regression` does.

        Examples
        --------
        >>> reg = Regression.from_arrays([[0], [1], [2]], [1, 3, 5], prior=priors.flat())
        >>> reg.find_map().coef.round(9).to_dict()
        {'x0': 2.0}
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

        Parameters
        ----------
        coef : array, Series or mapping of shape (p,)
            Another program's estimate.
        cov : array or frame of shape (p, p)
            Its covariance.
        names : list of str, optional
            By default the labels of ``coef``, or ``x0, x1, ...``.
        prior, constraints, unpenalized, other_priors
            As in `Regression`.

        Returns
        -------
        Regression

        Raises
        ------
        ValueError
            If ``cov`` is not positive definite or of the wrong size, and as `Regression` does.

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
            family=gaussian(),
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
        self._check_columns()
        check_given_priors(self._problem, self._other_priors)

    def _check_columns(self) -> None:
        require_information(self._problem)

    def __getstate__(self) -> dict[str, Any]:
        return write_regression(self._problem, self._other_priors)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._problem, self._other_priors = read_regression(state)

    @property
    def names(self) -> list[str]:
        """The labels of the predictors, as rules and results spell them."""
        return list(self._problem.names)

    @property
    def rows(self) -> np.ndarray:
        """The positions in the data of the rows that are used: not dropped, and of some weight."""
        return self._problem.row_numbers.copy()

    @property
    def prior(self) -> priors.Prior:
        """The prior, as it was given."""
        return self._problem.prior

    @cached_property
    def _hyperpriors(self) -> Hyperpriors:
        """The priors outside the penalty. Their problem has any adaptive weights filled in."""
        return Hyperpriors(with_weights(self._problem), self._other_priors)

    @cached_property
    def _for_modes(self) -> Problem:
        """The problem with the priors that the user gave for coefficients."""
        if not self._hyperpriors.coefficients:
            return self._hyperpriors.problem
        from fatso_pm.posterior.given import with_given_priors

        return with_given_priors(self._hyperpriors)

    def _checked_problem(self) -> Problem:
        problem = self._for_modes
        held = problem.rules.involved[-1] or problem.p in (problem.costs or ())
        problem.family.check(problem.response, problem.matrix.intercept and not held)
        return problem

    @cached_property
    def _fit(self) -> Fit:
        problem = self._checked_problem()
        choice = find_mode(ModeFinder(problem))
        choice.mode.checked()
        return choice.as_fit(problem)

    def _approximate_fit(self) -> Fit:
        if not self.prior.learned:
            problem = self._checked_problem()
            return find_mode(approximate_finder(problem)).as_fit(problem, approximate=True)
        exact = self._fit
        mode = approximate_finder(exact.problem).at(exact.prior)
        choice = Choice(mode, exact.prior, exact.tuning, exact.search)
        return choice.as_fit(exact.problem, approximate=True)

    @cached_property
    def _contradicted(self) -> list[str]:
        return contradicted(self._problem)

    def _warn_of_conflicts(self, fit: Fit | None) -> None:
        """Warn the caller of a public method if the data contradict a rule or the family."""
        if self._contradicted:
            warnings.warn(
                f"The data plainly contradict {listing(self._contradicted)}. The result obeys "
                "the rules all the same, so it can mislead. Compare it with a fit without them, "
                "or see bayes_factors().",
                RuleWarning,
                stacklevel=3,
            )
        # Without a fit, start from no predictors.
        x = np.zeros(self._problem.size) if fit is None else fit.optimum.x
        # A limit on the terms can leave effects in the residuals, as a given strength can.
        is_tuned = bool(fit and fit.search and fit.search.max_selected is None)
        if complaint := misfit(self._problem, x, is_tuned):
            warnings.warn(complaint, stacklevel=3)

    def _own_fit(self, fit: Any) -> Fit:
        """Return a fit that the user passed, if it belongs to these data and this family."""
        if not isinstance(fit, Fit):
            raise TypeError(f"fit must be a result of find_map or tune; got {type(fit).__name__}.")
        if fit.problem.labels != self._problem.labels:
            raise ValueError("fit has other predictors than this regression.")
        own, family = self._problem.family, fit.problem.family
        if not own.includes(family):
            raise ValueError(f"fit is of the family {family}; this regression has {own}.")
        if not fit.problem.response.equals(self._problem.response):
            raise ValueError("fit is the mode of other data than this regression's.")
        return fit

    def find_map(self, approximate: bool = False) -> Fit:
        """Return the posterior mode, with exact zeros, bounds and ties.

        Parameters
        ----------
        approximate : bool
            Whether to replace a non-Gaussian loss by its quadratic expansion at the unpenalised
            estimate. A strength that was left out is still chosen with the exact loss.

        Returns
        -------
        Fit

        Raises
        ------
        ValueError
            If there is no mode, or no single one, as on separated or collinear data.
        ConvergenceError
            If the optimality conditions cannot be verified.

        Warns
        -----
        RuleWarning
            If the data plainly contradict a rule.

        Examples
        --------
        >>> reg = Regression.from_estimate([3, -2], np.eye(2), constraints="x1 >= 0")
        >>> reg.find_map().selected
        ['x0']
        """
        is_exact = not approximate or self._problem.family.has_sigma
        fit = self._fit if is_exact else self._approximate_fit()
        self._warn_of_conflicts(fit)
        return fit

    def path(self, over: str = "k", values: Any = None, *, exact: bool | None = None) -> Path:
        """Return the modes over a range of strengths or selectivities.

        Parameters
        ----------
        over : {"k", "bound", "m", "rho", "ratio"}
            What to vary. Over a selectivity, a strength that was left out is learned at each value.
        values : array, optional
            By default they span the range in which the mode moves.
        exact : bool, optional
            Whether the values are to be the knots of the exact path, which a Gaussian lasso or
            fused lasso has under linear rules. By default they are, up to 500 predictors.

        Returns
        -------
        Path

        Raises
        ------
        ValueError
            If the prior has no such quantity, there is no exact path, or a mode is not unique.
        ConvergenceError
            If a mode cannot be verified.

        Examples
        --------
        >>> reg = Regression.from_estimate([3, 1], np.eye(2), prior=priors.lasso())
        >>> reg.path(values=[2, 0.5]).table["selected"].tolist()
        [1, 2]
        """
        return find_path(ModeFinder(self._checked_problem()), over, values, exact)

    def tune(
        self,
        method: str = "cv",
        *,
        over: str = "k",
        values: Any = None,
        folds: Any = 5,
        rule: str = "min",
        max_selected: int | None = None,
        random_seed: Any = 0,
        n_jobs: int | None = None,
        progressbar: bool = True,
    ) -> Fit:
        """Return the best fit over a range of values.

        Parameters
        ----------
        method : {"cv", "loo", "gcv", "aic", "bic"}
            How to score each value.
        over, values
            As in `path`. The default values of ``k`` include ``inf``, the empty model, where the
            rules allow it.
        folds : int, array, splitter or pairs
            A number of folds to deal the observations into. Or, to keep rows whole, a fold label
            for each row, a scikit-learn splitter, or pairs of training and test row numbers.
        rule : {"min", "1se"}
            The best score, or the sparsest fit within one standard error of it.
        max_selected : int, optional
            Consider only fits with at most this many `Fit.selected_terms`. Unless ``values`` are
            given, FATSO's ``ratio`` is then searched together with ``k``.
        random_seed : int or Generator
            What deals the folds.
        n_jobs : int, optional
            joblib's number of workers.
        progressbar : bool
            Whether a long run shows one.

        Returns
        -------
        Fit
            The chosen fit, with the scores in its ``tuning``.

        Raises
        ------
        ValueError
            If an argument does not suit the model, no fit is small enough, or there is no single
            mode.
        ConvergenceError
            If no mode can be verified.

        Examples
        --------
        >>> reg = Regression.from_estimate([4, 0.5], np.eye(2), prior=priors.lasso())
        >>> reg.tune("aic", values=[5, 1, 0.1]).prior
        lasso(k=1)
        """
        settings = Settings(
            method, over, values, folds, rule, random_seed, n_jobs, progressbar, max_selected
        )
        problem = self._checked_problem()
        choice = tune(ModeFinder(problem), settings)
        choice.mode.checked()
        fit = choice.as_fit(problem)
        self._warn_of_conflicts(fit)
        if max_selected is not None:
            warn_if_empty_by_default(fit, max_selected)
        return fit

    def bootstrap(
        self,
        draws: int = 1000,
        *,
        fit: Fit | None = None,
        retune: bool = False,
        random_seed: Any = None,
        n_jobs: int | None = None,
        progressbar: bool = True,
    ) -> Bootstrap:
        """Refit resampled observations, for standard errors, intervals and selection frequencies.

        For `from_estimate`, the estimate is redrawn from its Gaussian.

        Parameters
        ----------
        draws : int
            The number of resamples.
        fit : Fit, optional
            The fit to repeat, with its own prior and rules, such as a result of `tune`. By default
            that of `find_map`.
        retune : bool
            Whether to tune each resample as the fit was tuned, or by cross-validation if it was
            not. Otherwise the strength stays the fit's own.
        random_seed : int or Generator, optional
            What draws the resamples.
        n_jobs : int, optional
            joblib's number of workers.
        progressbar : bool
            Whether a long run shows one.

        Returns
        -------
        Bootstrap

        Raises
        ------
        TypeError
            If ``fit`` is no `Fit`, or is passed in the place of ``draws``.
        ValueError
            If ``fit`` is of other data or another family, its folds cannot be dealt again, or most
            resamples have no mode.

        Examples
        --------
        >>> reg = Regression.from_estimate([9, 0], np.eye(2), prior=priors.lasso())
        >>> strict = reg.tune("aic", values=[5])
        >>> reg.bootstrap(20, fit=strict, random_seed=0).frequency.tolist()
        [1.0, 0.0]
        """
        if isinstance(draws, Fit):
            raise TypeError("Pass the fit by name, as in reg.bootstrap(1000, fit=fit).")
        fit = self._fit if fit is None else self._own_fit(fit)
        return bootstrap(fit, draws, retune, random_seed, n_jobs, progressbar)

    def signal_ratios(self) -> pd.DataFrame:
        """Return the FATSO paper's ``r_ij = abs(x_i'y / x_j'y)``, on the standardised scale.

        Returns
        -------
        DataFrame
            A row and a column for each penalised predictor, or for each whole term.

        Raises
        ------
        ValueError
            Beyond 5,000 predictors.
        """
        if self._problem.p > MAX_RATIOS:
            raise ValueError(f"signal_ratios is limited to {MAX_RATIOS:,} predictors.")
        sizes = signals(self._hyperpriors.problem)
        names = self._problem.size_names
        with np.errstate(divide="ignore", invalid="ignore"):
            return pd.DataFrame(np.divide.outer(sizes, sizes), names, names)

    def variance_rule(self, sigma: float | None = None) -> float:
        """Return the FATSO ``scale`` at which one predictor could explain all but the noise.

        Parameters
        ----------
        sigma : float, optional
            The noise's standard deviation; by default the regression's own.

        Returns
        -------
        float

        Raises
        ------
        ValueError
            Unless the data are Gaussian and standardised, and vary by more than a known sigma.
        """
        problem, response = self._problem, self._problem.response
        sigma = problem.sigma if sigma is None else sigma
        if sigma is None or problem.unit_length is None or not problem.family.has_sigma:
            raise ValueError("The variance rule needs sigma and standardised Gaussian data.")
        y = response.y - response.offset
        return problem.unit_length * variance_rule(y, sigma, response.weights)

    @cached_property
    def _posterior(self) -> "Posterior":
        from fatso_pm.posterior.plan import Posterior

        return Posterior(self._hyperpriors)

    def build_model(self) -> "pm.Model":
        """Return the PyMC model that defines the posterior, to read or to extend.

        Returns
        -------
        pymc.Model
            A new one at each call. It is what `linear_predictor` adds, and the family's likelihood.

        Raises
        ------
        ValueError
            If the posterior is improper, or the rules are too large or leave no density.
        """
        from fatso_pm.posterior.model import build_model

        return build_model(self._posterior, name_eta=True)

    def linear_predictor(self, *, intercept: bool = True) -> "TensorVariable":
        """Add the coefficients, with their prior and rules, to the PyMC model in context.

        The likelihood and any other terms are yours to add. The regression's own family and
        response only scale the default priors and guide the sampler, so choose those that are
        closest to yours. The model gains ``beta``, ``Intercept``, a learned ``strength``, the data
        ``X``, and the dims ``predictor`` and ``obs``.

        Parameters
        ----------
        intercept : bool
            With False, the intercept is left out and the columns are centred, for a model that has
            a level of its own, such as cutpoints.

        Returns
        -------
        TensorVariable of shape (rows,)
            The deterministic ``linear_predictor``, with the offset, at the regression's `rows`.

        Raises
        ------
        TypeError
            Outside a model.
        ValueError
            If the model has one of the names already, or the strength is a ``k`` that is tied to
            sigma; and as `build_model` does.

        Examples
        --------
        >>> import pymc as pm
        >>> data = {"x": [0, 1, 2, 3], "y": [1, 3, 5, 9]}
        >>> with pm.Model() as model:
        ...     eta = Regression("y ~ x", data, constraints="x >= 0").linear_predictor()
        ...     y = pm.StudentT("y", nu=4, mu=eta, observed=data["y"], dims="obs")
        >>> [variable.name for variable in model.free_RVs]
        ['strength', 'beta', 'Intercept']
        """
        from fatso_pm.posterior.own_model import linear_predictor

        return linear_predictor(self._posterior, bool(intercept))

    def set_data(self, data: Any = None, *, offset: Any = None, trials: Any = None) -> None:
        """Put new rows in the PyMC model in context, as `pymc.set_data` does with arrays.

        Parameters
        ----------
        data : frame, mapping or array, optional
            The new rows, as in `predict`. By default the training rows come back.
        offset, trials : str or array, optional
            As in `predict`. Only the model of `build_model` has the trials.

        Returns
        -------
        None
            The dim ``obs`` now has the new rows, for `pymc.sample_posterior_predictive`.

        Raises
        ------
        TypeError
            Outside a model.
        ValueError
            If the model lacks this regression's `linear_predictor`, or as `Fit.predict` does.
        """
        from fatso_pm.posterior.own_model import set_data

        set_data(self._problem, data, offset, trials)

    def sample(self, draws: int | None = None, **as_pm_sample: Any) -> "DataTree":
        """Draw from the posterior, and warn if the diagnostics are poor.

        Parameters
        ----------
        draws : int, optional
            For each of 4 chains. The default is 1,000, or 2,000 beyond 50 predictors, where the
            largest R-hat is noisier.
        **as_pm_sample
            The arguments of `pymc.sample`. With ``log_likelihood=True`` or ``False``, the result
            has the pointwise log-likelihood and the log prior or not; by default it does up to 20
            million numbers.

        Returns
        -------
        DataTree
            Its posterior has ``beta``, ``Intercept``, the family's unknown parameter such as
            ``sigma``, and a learned ``strength``. The posterior's attribute ``density`` says
            whether the "compiled" density or "pymc" drew them.

        Raises
        ------
        TypeError, ValueError
            If an argument is unknown or bad, and as `build_model` does.

        Warns
        -----
        RuleWarning
            If the data plainly contradict a rule.

        Examples
        --------
        >>> reg = Regression.from_estimate([0], [[1]], constraints="x0 >= 1", prior=priors.flat())
        >>> beta = reg.sample(random_seed=0, quiet=True).posterior["beta"]
        >>> bool(beta.min() >= 1), round(float(beta.mean()), 1)
        (True, 1.5)
        """
        from fatso_pm.posterior.sampling import sample

        idata = sample(self._posterior, draws=draws, **as_pm_sample)
        self._warn_of_conflicts(None)
        return idata

    def select(
        self,
        rate: float = 0.1,
        *,
        draws: int | None = None,
        chains: int = 4,
        random_seed: Any = None,
        progressbar: bool = True,
    ) -> Selection:
        """Return which terms matter, and how sure that is, from FATSO with a point mass at zero.

        Signs, orders and shapes within a term hold in every draw, and leave its prior inclusion as
        it is. Terms that a rule ties together or keeps from zero stay in.

        Parameters
        ----------
        rate : float
            The expected share of the selected terms that may be false, or have the wrong sign.
        draws : int, optional
            For each chain. By default the run goes on until every inclusion probability has a Monte
            Carlo error of at most 0.02, and is thinned to 1,000 draws a chain.
        chains : int
            They run in threads.
        random_seed : int or Generator, optional
            What the chains draw with.
        progressbar : bool
            Whether a long run shows one.

        Returns
        -------
        Selection
            It comes with a `ConvergenceWarning` if the probabilities have not settled, or if
            Ctrl-C stopped the run.

        Raises
        ------
        ValueError
            If the prior is not FATSO, or the family, a rule or the size is not supported. The
            message names which.

        Examples
        --------
        >>> reg = Regression.from_estimate([6, 0, -5], np.eye(3), constraints="x1 >= 0")
        >>> reg.select(random_seed=0).selected
        ['x0', 'x2']
        """
        from fatso_pm.posterior.selection.sampling import select

        found = select(self._hyperpriors, rate, draws, chains, random_seed, progressbar)
        self._warn_of_conflicts(None)
        return found

    def bayes_factors(self, random_seed: Any = None) -> pd.DataFrame:
        """Return how much the data support each rule, and all of them together.

        A rule's Bayes factor is its posterior probability over its prior probability, both in the
        regression without inequalities. Equalities have no probability, and are conditioned on.

        Parameters
        ----------
        random_seed : int or Generator, optional
            What the chains draw with.

        Returns
        -------
        DataFrame
            A row for each rule, and a row "all". ``prior_mass`` and ``posterior_mass`` are the two
            probabilities. ``bayes_factor`` weighs the rule against no rule, and is at most
            ``1 / prior_mass``. ``against_complement`` weighs it against its being false. ``mcse``
            is the Monte Carlo error of ``log(bayes_factor)``. For a rule with equalities,
            ``contrast`` names the one furthest from holding, and ``contrast_lb`` and
            ``contrast_ub`` are the interval of its left side less its right, under no rules. That
            has ArviZ's probability, by default 0.89.

        Raises
        ------
        ValueError
            If there are no rules, one is not convex, a prior is improper, or the family is the
            quantile's; and as `build_model` does.

        Warns
        -----
        ConvergenceWarning
            If an ``mcse`` is above 0.1, or many transitions diverged.

        Examples
        --------
        >>> prior = priors.ridge(lam=1)
        >>> reg = Regression.from_estimate([4, 0], np.eye(2), prior=prior, constraints="x0 >= x1")
        >>> round(float(reg.bayes_factors(random_seed=0).loc["all", "bayes_factor"]))
        2
        """
        from fatso_pm.posterior.evidence.factors import bayes_factors

        return bayes_factors(self._hyperpriors, random_seed)

    def summary(
        self,
        idata: "DataTree",
        fit: Fit | None = None,
        *,
        var_names: str | Sequence[str] | None = None,
        exponentiate: bool = False,
        prob: float | None = None,
        **as_az_summary: Any,
    ) -> pd.DataFrame:
        """Return ArviZ's table by predictor name, with the mode and a row for each rule's slack.

        Parameters
        ----------
        idata : DataTree
            A result of `sample`, or draws of your own model on `linear_predictor`. Its other
            variables get rows too.
        fit : Fit, optional
            The mode to show, such as a result of `tune`. By default that of `find_map`, and none
            for your own model.
        var_names : str or list of str, optional
            The rows to show: predictors, terms, variables such as "beta" and "sigma", or "slack".
            A leading "~" leaves them out.
        exponentiate : bool
            Whether to summarise ``exp`` of each coefficient: an odds, rate or hazard ratio. The
            other rows stay as they are.
        prob : float, optional
            The probability of each interval. The default is ArviZ's, 0.89.
        **as_az_summary
            The other arguments of `arviz.summary`.

        Returns
        -------
        DataFrame

        Raises
        ------
        ValueError
            If ``idata`` or ``fit`` belongs to other data or another family, a name is unknown, or
            the coefficients are not the logs of ratios.
        """
        from fatso_pm.posterior.summary import summarise

        return summarise(
            self._problem,
            idata,
            None if fit is None else self._own_fit(fit),
            lambda: self._fit,
            var_names=var_names,
            exponentiate=exponentiate,
            prob=prob,
            **as_az_summary,
        )

    def effect(
        self,
        idata: "DataTree",
        column: str,
        by: str | None = None,
        values: Any = None,
        *,
        prob: float | None = None,
        data: Any = None,
    ) -> pd.DataFrame:
        """Return the mean response as one column varies, averaged over the training rows.

        Every row is given each value in turn, and keeps its other columns and its offset. The
        predictions are averaged on the scale of `Fit.predict`, counting weights and trials.

        Parameters
        ----------
        idata : DataTree
            A result of `sample`, or the ``idata`` of `select`. For your own model, the effect goes
            through this regression's link, and leaves out the terms that you added.
        column : str
            A column of the data, which may enter through a factor, a spline or several terms.
        by : str, optional
            Another, which every row is given each value of too. A measurement with more than ten
            values is set to its quartiles.
        values : array, optional
            Those of ``column``: by default its levels, or up to 50 points across its range.
        prob : float, optional
            The probability of the equal-tailed interval. The default is ArviZ's, 0.89.
        data : frame, optional
            Other rows to average over, each counting once.

        Returns
        -------
        DataFrame
            The columns ``by`` and ``column``, and then ``mean``, ``lower`` and ``upper``.

        Raises
        ------
        ValueError
            If a column is not in the model, a level is new, or ``idata`` is another regression's.

        Examples
        --------
        >>> data = {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]}
        >>> reg = Regression("y ~ x", data, sigma=0.01)
        >>> idata = reg.sample(random_seed=0, quiet=True)
        >>> reg.effect(idata, "x", values=[0, 2])["mean"].round(1).tolist()
        [1.0, 5.0]
        """
        from fatso_pm.results.effects import effect

        return effect(self._problem, idata, column, by, values, prob, data).table

    def survival(
        self,
        idata: "DataTree",
        data: Any = None,
        times: Any = None,
        *,
        start: float | None = None,
        offset: Any = None,
        strata: Any = None,
        draw_baseline: bool = True,
        random_seed: Any = None,
    ) -> "DataArray":
        """Return `Fit.survival` for each draw of a Cox model's posterior.

        Parameters
        ----------
        idata : DataTree
            A result of `sample`, or the ``idata`` of `select`.
        data, times, start, offset, strata
            As in `Fit.survival`.
        draw_baseline : bool
            Whether each draw has a baseline hazard from its posterior, whose mean is Breslow's.
            With False it has Breslow's itself, and bands from the curves are too narrow.
        random_seed : int or Generator, optional
            What draws the baselines.

        Returns
        -------
        DataArray of shape (chain, draw, obs, time)
            ``obs`` numbers the rows as in `predict`.

        Raises
        ------
        ValueError
            If ``idata`` is another regression's, beyond 100 million values, and as `Fit.survival`
            does.
        """
        from fatso_pm.results.naming import by_draw
        from fatso_pm.results.predictive import survival_draws

        draws = survival_draws(self._problem, idata)
        curves = Curves(self._problem, data, times, start, offset, strata)
        values = curves.survival(
            draws, np.random.default_rng(random_seed) if draw_baseline else None
        )
        rows = self.rows if data is None else np.arange(len(curves.index))
        return by_draw(idata, values, obs=rows, time=curves.times).rename("survival")

    def predict(
        self,
        idata: "DataTree",
        data: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        kind: str = "mean",
        random_seed: Any = None,
    ) -> "DataTree":
        """Return posterior predictive draws at new rows, or at the training rows.

        Parameters
        ----------
        idata : DataTree
            A result of `sample`.
        data : frame, mapping or array, optional
            The new rows. Columns are matched by name, and those of an array by position.
        offset, trials : str or array, optional
            Those of the new rows, if the model has some that are not columns of ``data``.
        kind : {"mean", "link"}
            With "link", the result has only ``posterior``, with the ``linear_predictor``.
        random_seed : int or Generator, optional
            What draws the responses.

        Returns
        -------
        DataTree
            The group ``posterior_predictive`` has the response; Cox and quantile models have none
            to draw, and give ``relative_risk`` and ``quantile``, and binomial rows without their
            trials give ``probability``. ``posterior`` has the draws of ``idata`` and the response's
            ``mean``, so ``idata.update(...)`` with it loses nothing.

        Raises
        ------
        ValueError
            If ``idata`` has other predictors, another family or a likelihood of your own, or as
            `Fit.predict` does.
        """
        from fatso_pm.results.predictive import predict

        return predict(self._problem, idata, data, offset, trials, kind, random_seed)

    def __repr__(self) -> str:
        return overview(self._problem, self._hyperpriors.describe())

    def _repr_html_(self) -> str:
        return f"<pre>{escape(repr(self))}</pre>"
