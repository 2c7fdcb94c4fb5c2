"""The rules that bound coefficients, their sums and other linear functions of them."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints.limits import by_row, is_tensor, read_ends
from fatso_pm.constraints.rules import (
    Rule,
    _bounds,
    _linear,
    _predictions,
    _simplex,
    _total,
    make_rule,
)
from fatso_pm.errors import floats


def bounds(of: Any = None, lower: Any = None, upper: Any = None) -> Rule:
    """Keep each coefficient within an interval: ``lower <= beta[j] <= upper``.

    The interval need not contain 0, and equal ends fix the coefficient. On a factor or a spline,
    the bound is on what the term adds to its reference level, or to the spline's left end.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.
    lower, upper : float, array_like, dict or Series, optional
        One number, or one for each coefficient of ``of``. None or infinity leaves that side open. A
        dict or a Series goes by its labels; without ``of``, the coefficients that it leaves out are
        free.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set. With a model, if a bound is ``pm.Data`` or a random variable,
        which only `fatso_pm.project` takes.
    ValueError
        At once, if no bound is finite, or if one is NaN or cannot be met. With a model, if the
        bounds do not match ``of`` in number or in labels, or if ``of`` names something that the
        model lacks, or a term whose coefficients do not bound the function that it fits.
    InfeasibleError
        With a model, if a lower bound exceeds its upper bound.

    Examples
    --------
    Estimates outside their intervals stop at the nearer end.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.bounds(lower=0.25, upper={"a": 1})
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 3, "b": -1, "c": 2}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0, 0.25, 2.0]
    """
    return make_rule("bounds", _bounds, of, *read_ends(lower, upper), lower=lower, upper=upper)


def nonnegative(of: Any = None) -> Rule:
    """Keep each coefficient at or above 0: ``beta[j] >= 0``.

    On a factor, this says that no level is below the reference level.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` names something that it lacks, or a term whose coefficients do not
        bound the function that it fits.

    Examples
    --------
    The mode has an exact zero where the estimate has the wrong sign.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.nonnegative(["a", "b"])
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 2, "b": -1, "c": -3}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [2.0, 0.0, -3.0]
    """
    return make_rule("nonnegative", _bounds, of, *read_ends(0, None))


def nonpositive(of: Any = None) -> Rule:
    """Keep each coefficient at or below 0: ``beta[j] <= 0``.

    On a factor, this says that no level is above the reference level.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` names something that it lacks, or a term whose coefficients do not
        bound the function that it fits.
    """
    return make_rule("nonpositive", _bounds, of, *read_ends(None, 0))


def total(of: Any = None, *, equals: Any = None, lower: Any = None, upper: Any = None) -> Rule:
    """Fix or bound a sum: ``sum(beta) == equals``, or ``lower <= sum(beta) <= upper``.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.
    equals : float, optional
        The value of the sum.
    lower, upper : float, optional
        Bounds on the sum, in place of ``equals``. One of them is enough.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set. With a model, if a bound is ``pm.Data`` or a random variable,
        which only `fatso_pm.project` takes.
    ValueError
        At once, unless there is either ``equals`` or a bound, but not both; also if no bound is
        finite, or if one is NaN or cannot be met. With a model, if a bound is more than one number,
        or if ``of`` names something that the model lacks.

    Examples
    --------
    Equally precise estimates share the correction equally.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.total(equals=3)
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 2, "b": 4, "c": 6}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [-1.0, 1.0, 3.0]
    """
    if (equals is None) == (lower is None and upper is None):
        raise ValueError("total needs either `equals`, or `lower` and/or `upper`.")
    ends = read_ends(lower, upper) if equals is None else read_ends(equals, equals)
    return make_rule("total", _total, of, *ends, equals=equals, lower=lower, upper=upper)


def simplex(of: Any = None) -> Rule:
    """Make the coefficients weights: ``beta[j] >= 0`` and ``sum(beta) == 1``.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` names something that it lacks, or a term whose coefficients do not
        bound the function that it fits.

    Examples
    --------
    The mode is the nearest set of weights, which may have exact zeros.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.simplex()
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 0.9, "b": 0.5, "c": -0.2}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [0.7, 0.3, 0.0]
    """
    return make_rule("simplex", _simplex, of)


def linear(A: Any, lower: Any = -np.inf, upper: Any = np.inf, of: Any = None) -> Rule:
    """Require ``lower <= A @ beta <= upper``; equal ends make an equality.

    Parameters
    ----------
    A : array_like, sparse matrix, DataFrame or Series
        A row for each condition, and a column for each coefficient of ``of``. A vector is one row.
        A frame's column names, or a Series' index, are labels, unless ``of`` names other
        coefficients.
    lower, upper : float, array_like or Series, optional
        One number, or one for each row. Infinity leaves that side open. If ``A`` is a frame, a
        Series goes by its index.
    of : str, int or list, optional
        The coefficients that the columns stand for. The default is the labels of ``A``, or else
        every coefficient but the intercept.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set. With a model, if a bound is ``pm.Data`` or a random variable,
        which only `fatso_pm.project` takes.
    ValueError
        At once, if ``A`` is not a matrix of finite numbers, or a bound's index does not match its
        rows; also if no bound is finite, or if one is NaN or cannot be met. With a model, if the
        shapes of ``A``, the bounds and ``of`` disagree, or if a label is unknown.

    Examples
    --------
    A budget, ``a + 2 b <= 4``, takes more from the dearer coefficient.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.linear([[1, 2]], upper=4)
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 3, "b": 3}, np.eye(2), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [2.0, 1.0]
    """
    if is_tensor(A):
        raise ValueError("A must be a matrix of fixed numbers. Only limits may be data or random.")
    ends = by_row(A, *read_ends(lower, upper))
    if isinstance(A, pd.Series):
        A = A.to_frame().T
    if hasattr(A, "columns") and (of is None or set(map(str, A.columns)) == set(map(str, of))):
        of = list(A.columns)
    if not sparse.issparse(A):
        A = np.atleast_2d(floats(A))
    if A.ndim != 2 or not np.isfinite(sparse.csr_array(A).data).all():
        raise ValueError("A must be a matrix of finite numbers.")
    A = sparse.csr_array(A, dtype=float, copy=True)
    return make_rule("linear", _linear, of, A, *ends, rows=A.shape[0])


def predictions(data: Any, lower: Any = None, upper: Any = None, *, offset: Any = None) -> Rule:
    """Bound the mean response at the rows of ``data``. For `Regression` only.

    The rule is ``lower <= mean(x @ beta + offset) <= upper`` for each row x, intercept included.
    The link is monotone, so that is linear in ``beta``. For a Cox model, the mean is the risk
    relative to the average training row.

    Parameters
    ----------
    data : DataFrame, dict or array_like
        Rows of predictors, in a form that the model can predict from.
    lower, upper : float, array_like or Series, optional
        One number, or one for each row, on the scale of the mean response. None leaves that side
        open. If ``data`` is a frame, a Series goes by its index.
    offset : float or array_like, optional
        The offset at these rows. It is needed if the model has one that is not a column of
        ``data``.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        With a model, if a bound is ``pm.Data`` or a random variable.
    ValueError
        At once, if a bound's index does not match the rows'; also if no bound is finite, or if one
        is NaN or cannot be met. With a model, if it is not a `Regression` with data, if it cannot
        predict at these rows, or if the bounds do not match them in number or lie beyond the range
        of the family's mean.

    Examples
    --------
    The least-squares line would fall to -2 at ``x = 5``.

    >>> import fatso_pm as fp
    >>> data = {"x": [0, 1, 2], "y": [3.0, 2.0, 1.0]}
    >>> rule = fp.constraints.predictions({"x": [5]}, lower=0.5)
    >>> fit = fp.Regression("y ~ x", data, prior=fp.priors.flat(), constraints=rule).find_map()
    >>> fit.predict({"x": [0, 5]}).round(3).tolist()
    [2.5, 0.5]
    """
    ends = by_row(data, *read_ends(lower, upper))
    return make_rule(
        "predictions", _predictions, None, data, offset, *ends, lower=lower, upper=upper
    )
