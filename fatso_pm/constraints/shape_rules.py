"""The rules that give a sequence of coefficients, a factor or a spline an order or a curvature.

On a term, they hold for the fitted function. See docs/mathematics.md, "Shapes".
"""

from typing import Any

from fatso_pm.constraints.rules import Rule, _curvature, _tree, _umbrella, make_rule


def increasing(of: Any = None) -> Rule:
    """Keep each coefficient at most the next one: ``beta[j] <= beta[j + 1]``.

    On a factor or a spline, the fitted function never falls, in any group that it interacts with.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions in the sequence's order, or the name of a factor or a spline. The
        default is the model's term if it has only one, and otherwise every coefficient but the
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
        With a model, if ``of`` has fewer than two coefficients, or names something that the model
        lacks, a factor whose levels have no declared order, or a term whose fitted function could
        lose the shape.

    Examples
    --------
    Neighbours that are out of order are pooled.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.increasing()
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 1, "b": 4, "c": 2, "d": 5}, np.eye(4), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0, 3.0, 3.0, 5.0]
    """
    return make_rule("increasing", _umbrella, of, None, True)


def decreasing(of: Any = None) -> Rule:
    """Keep each coefficient at least the next one: ``beta[j] >= beta[j + 1]``.

    On a factor or a spline, the fitted function never rises, in any group that it interacts with.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions in the sequence's order, or the name of a factor or a spline. The
        default is the model's term if it has only one, and otherwise every coefficient but the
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
        With a model, if ``of`` has fewer than two coefficients, or names something that the model
        lacks, a factor whose levels have no declared order, or a term whose fitted function could
        lose the shape.

    Examples
    --------
    The reference level takes part, so the low dose cannot lie above it.

    >>> import fatso_pm as fp
    >>> data = {"dose": [0, 0, 1, 1, 2, 2], "y": [4.0, 6.0, 6.0, 8.0, 1.0, 3.0]}
    >>> rule = fp.constraints.decreasing("dose")
    >>> reg = fp.Regression("y ~ C(dose)", data, prior=fp.priors.flat(), constraints=rule)
    >>> reg.find_map().predict({"dose": [0, 1, 2]}).round(3).tolist()
    [6.0, 6.0, 2.0]
    """
    return make_rule("decreasing", _umbrella, of, None, False)


def umbrella(of: Any = None, *, peak: Any) -> Rule:
    """Rise up to ``peak`` and fall after it: ``beta[0] <= ... <= beta[peak] >= ... >= beta[-1]``.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions in the sequence's order, or the name of a factor or a spline. The
        default is the model's term if it has only one, and otherwise every coefficient but the
        intercept.
    peak : str, int or level
        A label, a factor's level, or else a position within ``of``. If the levels are numbers, a
        number is always a level.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` has fewer than two coefficients, or names something that the model
        lacks, a factor whose levels have no declared order, or a term whose fitted function could
        lose the shape. Also if ``peak`` is not in ``of``.

    Examples
    --------
    A second rise is flattened.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.umbrella(peak="b")
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 1, "b": 5, "c": 2, "d": 4}, np.eye(4), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0, 5.0, 3.0, 3.0]
    """
    return make_rule("umbrella", _umbrella, of, peak, None, peak=peak)


def tree(of: Any = None, *, root: Any) -> Rule:
    """Keep every coefficient at most one of them: ``beta[j] <= beta[root]``.

    The others are not ordered among themselves, so a factor's levels need no declared order.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions, or the name of a factor. The default is the model's term if it has only
        one, and otherwise every coefficient but the intercept.
    root : str, int or level
        A label, a factor's level, or else a position within ``of``. The label may be that of a
        coefficient outside ``of``.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` or ``root`` names something that it lacks, if there are fewer than
        two coefficients, or if the term is a spline or could lose the order.

    Examples
    --------
    A coefficient above the root is pooled with it.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.tree(root="a")
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 2, "b": 1, "c": 4}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [3.0, 1.0, 3.0]
    """
    return make_rule("tree", _tree, of, root, root=root)


def convex(of: Any = None, at: Any = None) -> Rule:
    """Make the sequence convex: the slopes ``diff(beta) / diff(at)`` never fall.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions in the sequence's order, or the name of a factor or a spline. The
        default is the model's term if it has only one, and otherwise every coefficient but the
        intercept.
    at : array_like, dict or Series, optional
        Increasing positions, one for each coefficient; a dict or a Series goes by its labels. The
        default is a factor's levels if those are numbers, a dim's coords if they are numbers or
        dates, and otherwise even spacing. A B-spline has positions of its own, and takes none.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` has fewer than three coefficients, or names something that the model
        lacks, a factor whose levels have no declared order, or a term whose fitted function could
        lose the shape. Also if ``at`` is not an increasing number for each coefficient, or is given
        for a spline.

    Examples
    --------
    A bump is pressed down onto a straight line.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.convex()
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 0, "b": 3, "c": 0}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0, 1.0, 1.0]
    """
    return make_rule("convex", _curvature, of, at, 1.0, at=at)


def concave(of: Any = None, at: Any = None) -> Rule:
    """Make the sequence concave: the slopes ``diff(beta) / diff(at)`` never rise.

    Parameters
    ----------
    of : str, int or list, optional
        Labels or positions in the sequence's order, or the name of a factor or a spline. The
        default is the model's term if it has only one, and otherwise every coefficient but the
        intercept.
    at : array_like, dict or Series, optional
        Increasing positions, one for each coefficient; a dict or a Series goes by its labels. The
        default is a factor's levels if those are numbers, a dim's coords if they are numbers or
        dates, and otherwise even spacing. A B-spline has positions of its own, and takes none.

    Returns
    -------
    Rule
        To pass as ``constraints``, alone or in a list.

    Raises
    ------
    TypeError
        At once, if ``of`` is a set.
    ValueError
        With a model, if ``of`` has fewer than three coefficients, or names something that the model
        lacks, a factor whose levels have no declared order, or a term whose fitted function could
        lose the shape. Also if ``at`` is not an increasing number for each coefficient, or is given
        for a spline.

    Examples
    --------
    At even spacing these would bend the wrong way. At these positions they are already concave.

    >>> import numpy as np
    >>> import fatso_pm as fp
    >>> rule = fp.constraints.concave(at=[0, 1, 10])
    >>> reg = fp.Regression.from_estimate(
    ...     {"a": 1, "b": 2, "c": 5}, np.eye(3), prior=fp.priors.flat(), constraints=rule
    ... )
    >>> reg.find_map().coef.round(3).tolist()
    [1.0, 2.0, 5.0]
    """
    return make_rule("concave", _curvature, of, at, -1.0, at=at)
