"""The rules that are not linear: L1 balls, semidefinite matrices and functions of the user's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fatso_pm.constraints.curved import Function
from fatso_pm.constraints.rules import Rule, _l1_ball, _nonlinear, _semidefinite, make_rule
from fatso_pm.errors import number


def l1_ball(radius: float, of: Any = None) -> Rule:
    """Require ``sum(abs(beta)) <= radius``.

    Parameters
    ----------
    radius : float
        A finite number, at least 0, in the coefficients' own units. At 0 they are all 0.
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
        At once, if ``radius`` is not a number, or if ``of`` is a set.
    ValueError
        At once, if ``radius`` is negative or not finite. With a model, if ``of`` names something
        that it lacks, or a factor whose levels are combinations of coefficients, as under sum
        coding.

    Examples
    --------
    As under the lasso, each estimate shrinks by the same amount, and a small one becomes 0.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.l1_ball(3)
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 3, "b": -2, "c": 0.5}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [2.0, -1.0, 0.0]
    """
    size = number("radius", radius)  # the closed interval below would admit infinity
    size = number("radius", size, 0, closed=True)
    return make_rule("l1_ball", _l1_ball, of, size, radius=radius)


def _square(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    if not len(rows) or any(isinstance(row, str) or len(row) != len(rows) for row in rows):
        raise ValueError(f"rows must be a square nested list; got {rows!r}.")
    return [list(row) for row in rows]


def positive_semidefinite(rows: Sequence[Sequence[Any]]) -> Rule:
    """Make a matrix of coefficients positive semidefinite: ``v @ M @ v >= 0`` for every v.

    Parameters
    ----------
    rows : list of list
        The symmetric matrix M, row by row. An entry is a label, a linear expression such as
        ``"xy/2"``, or a number, which is a constant and not a position.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    ValueError
        At once, if ``rows`` is not square. With a model, if the matrix is not symmetric, or if an
        entry is not finite, cannot be read as a linear expression, or has an unknown label.

    Examples
    --------
    With a unit diagonal, the entry off it is a correlation.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.positive_semidefinite([[1, "r"], ["r", 1]])
    >>> reg = fp.Regression.from_estimate(
    ...     {"r": 1.4}, np.eye(1), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0]
    """
    return make_rule("positive_semidefinite", _semidefinite, _square(rows), 1.0)


def negative_semidefinite(rows: Sequence[Sequence[Any]]) -> Rule:
    """Make a matrix of coefficients negative semidefinite: ``v @ M @ v <= 0`` for every v.

    Parameters
    ----------
    rows : list of list
        The symmetric matrix M, row by row. An entry is a label, a linear expression such as
        ``"xy/2"``, or a number, which is a constant and not a position.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    ValueError
        At once, if ``rows`` is not square. With a model, if the matrix is not symmetric, or if an
        entry is not finite, cannot be read as a linear expression, or has an unknown label.

    Examples
    --------
    The surface ``a x**2 + b y**2 + c x y`` is a saddle at the estimate, and concave at the mode.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.negative_semidefinite([["a", "c/2"], ["c/2", "b"]])
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": -1, "b": -1, "c": 5}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [-2.0, -2.0, 4.0]
    """
    return make_rule("negative_semidefinite", _semidefinite, _square(rows), -1.0)


def nonlinear(g: Callable, of: Any = None, *, convex: bool, equality: bool = False) -> Rule:
    """Require ``g(beta) <= 0``, or ``g(beta) == 0``.

    Parameters
    ----------
    g : callable
        Maps a PyTensor vector, indexed by position within ``of``, to a scalar, a vector or a list
        of scalars. Every entry must meet the rule. Write it with PyTensor's functions.
    of : str, int or list, optional
        Labels or positions, or the name of a formula term. The default is every coefficient but the
        intercept.
    convex : bool
        Whether every entry of ``g`` is convex, which the package cannot check. If not, modes are
        local and posteriors need a slower sampler.
    equality : bool, default False
        Require ``g(beta) == 0``. That has a local mode, whatever ``convex`` says, and no posterior.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``g`` is not callable, ``convex`` is not a bool, or ``of`` is a set.
    ValueError
        With a model, if ``g`` fails on a PyTensor vector, returns a comparison or a matrix, or
        gives other values than for an array; also if ``of`` names something that the model lacks.

    Examples
    --------
    The mode is the point of the unit disc that is nearest to the estimate.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.nonlinear(lambda b: (b**2).sum() - 1, convex=True)
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 3, "b": 4}, np.eye(2), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [0.6, 0.8]
    """
    if not callable(g) or not isinstance(convex, bool | np.bool_):
        raise TypeError("nonlinear needs a function g, and convex=True or convex=False.")
    name = f"nonlinear[{getattr(g, '__name__', 'g').strip('<>')}]"
    function = Function(g, size=0)  # the size is known only once the rule meets a model
    return make_rule(name, _nonlinear, of, function, convex and not equality, equality)
