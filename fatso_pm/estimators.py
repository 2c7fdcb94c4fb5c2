"""A scikit-learn estimator. It needs the ``sklearn`` extra."""

import inspect
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from fatso_pm import priors
from fatso_pm.errors import floats, one_of
from fatso_pm.priors.names import MAKERS
from fatso_pm.regression import Regression

__all__ = ["FATSORegressor"]


def _unmasked(values: Any) -> Any:
    """Turn masked entries into NaN, since scikit-learn would read what they hide."""
    return floats(values) if np.ma.isMaskedArray(values) else values


class _AnyColumns(Regression):
    def _check_columns(self) -> None:
        """A rare dummy is often constant within a fold, which must not stop a grid search."""


class FATSORegressor(RegressorMixin, BaseEstimator):
    """The mode of a `Regression`, for pipelines and grid searches.

    Parameters
    ----------
    prior
        "fatso", "lasso", "elastic_net", "ridge", "fused_lasso" or "flat", or an object from
        `fatso_pm.priors`, which then overrides ``k``, ``ratio`` and ``l1_ratio``.
    k
        The strength, on the summed loss. None cross-validates it over ``cv``.
    ratio, l1_ratio
        FATSO's selectivity, and the L1 share of the elastic net or the fused lasso.
    constraints
        Rules on the columns of a frame by name, or on ``x0, x1, ...``. They speak of the columns
        that this step receives, so leave scaling to ``standardize``.
    family, standardize, unpenalized
        As in `Regression`.
    fit_intercept
        Whether the model has an intercept.
    cv
        A number of folds, a splitter, a fold label for each row, or pairs of row numbers.

    Attributes
    ----------
    coef_, intercept_
        The mode. A constant column is left to the prior and the rules.
    fit_
        The `Fit`.

    Examples
    --------
    >>> model = FATSORegressor("lasso", k=1, constraints="x0 <= 1.5")
    >>> model.fit([[0, 1], [1, 0], [2, 0], [3, 1]], [1, 3, 5, 7]).coef_.tolist()
    [1.5, 0.0]
    """

    def __init__(
        self,
        prior: str | priors.Prior = "fatso",
        *,
        k: float | None = None,
        ratio: float = 2.0,
        l1_ratio: float = 0.5,
        constraints: Any = (),
        family: Any = "gaussian",
        fit_intercept: bool = True,
        standardize: bool | str = True,
        unpenalized: Any = (),
        cv: Any = 5,
    ) -> None:
        self.prior = prior
        self.k = k
        self.ratio = ratio
        self.l1_ratio = l1_ratio
        self.constraints = constraints
        self.family = family
        self.fit_intercept = fit_intercept
        self.standardize = standardize
        self.unpenalized = unpenalized
        self.cv = cv

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _prior(self) -> priors.Prior:
        if isinstance(self.prior, priors.Prior):
            return self.prior
        make = MAKERS[one_of("prior", self.prior, MAKERS)]
        offered = {"k": self.k, "ratio": self.ratio, "l1_ratio": self.l1_ratio}
        taken = inspect.signature(make).parameters
        return make(**{name: value for name, value in offered.items() if name in taken})

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Find the mode.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (rows, predictors)
            The predictors.
        y : array of shape (rows,)
            The response.
        sample_weight : array of shape (rows,), optional
            A weight of 2 is that row twice.

        Returns
        -------
        FATSORegressor
            This estimator.

        Raises
        ------
        ValueError
            If the data or an argument are bad, the rules cannot hold, or there is no single mode.
        ConvergenceError
            If no mode can be verified.
        """
        X, y = validate_data(
            self,
            _unmasked(X),
            _unmasked(y),
            accept_sparse=["csr", "csc"],
            dtype=float,
            y_numeric=True,
            ensure_min_samples=2,
        )
        weights = _check_sample_weight(_unmasked(sample_weight), X, ensure_non_negative=True)
        regression = _AnyColumns.from_arrays(
            X,
            y,
            names=getattr(self, "feature_names_in_", None),
            intercept=self.fit_intercept,
            prior=self._prior(),
            constraints=self.constraints,
            family=self.family,
            standardize=self.standardize,
            unpenalized=self.unpenalized,
            weights=weights,
        )
        if regression.prior.learned:
            observations = regression._problem.response.count
            folds = min(self.cv, observations) if isinstance(self.cv, int) else self.cv
            self.fit_ = regression.tune(folds=folds, progressbar=False)
        else:
            self.fit_ = regression.find_map()
        self.coef_, self.intercept_ = self.fit_.coef.to_numpy(copy=True), self.fit_.intercept
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean response.

        Parameters
        ----------
        X : array, frame or sparse matrix of shape (rows, predictors)
            The new rows.

        Returns
        -------
        ndarray of shape (rows,)

        Raises
        ------
        NotFittedError
            Before `fit`.
        ValueError
            If the columns are not those of `fit`.
        """
        check_is_fitted(self)
        X = validate_data(
            self, _unmasked(X), accept_sparse=["csr", "csc"], dtype=float, reset=False
        )
        return self.fit_.predict(X)
