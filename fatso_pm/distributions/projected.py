"""`project`: a smooth map of any tensor into a set of linear rules.

See docs/mathematics.md, "Projection in place of truncation".
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
from pytensor.xtensor.type import XTensorVariable, as_xtensor
from scipy import linalg, sparse

from fatso_pm.constraints.feasibility import unit_rows
from fatso_pm.constraints.limits import is_tensor
from fatso_pm.constraints.sets import TOLERANCE, ConstraintSet
from fatso_pm.distributions.arguments import (
    check_last_axis,
    check_names,
    dims_in_model,
    labels_for,
    listed_names,
)
from fatso_pm.distributions.frozen import frozen
from fatso_pm.distributions.graph import constant, dot, double_precision, lengths_of, put, take
from fatso_pm.distributions.moving_limits import Axes, MovingRule, read_linear_rules
from fatso_pm.distributions.projection import push_inside
from fatso_pm.errors import listing, number
from fatso_pm.transforms.facets import MAX_FACES, irredundant
from fatso_pm.transforms.hull import (
    CONSTANT_ROW_TOLERANCE,
    MAX_BLOCK,
    MAX_ROWS,
    RANK_TOLERANCE,
    implied_equalities,
)

# Stands in for an infinite limit, whose gradient is NaN. It is finite in single precision too.
_ENDLESS = 1e30
# A wall this many times further off than the deepest broken one has no effect. It is held there,
# since the solver's tolerance grows with the slacks.
_OUT_OF_REACH = 1e3
# Each wall stands this far inside its limit, so that the solver's error never crosses the limit.
# The first is in units of the softness, and the second a share of the numbers involved. Both are
# ten times the solver's own tolerances.
_MARGIN, _RELATIVE_MARGIN = 1e-10, 1e-13
_ROUNDINGS = 200  # of the result's type, by which a point may miss a rule: JAX may work in that


class _Rows(NamedTuple):
    """The rows ``A @ x`` and their limits ``b``, a tensor with the rows on its last axis."""

    A: sparse.csr_array
    b: Any

    def __bool__(self) -> bool:
        return bool(self.A.shape[0])

    def keep(self, marked: np.ndarray) -> "_Rows":
        rows = np.flatnonzero(marked)
        return _Rows(self.A[rows], take(self.b, rows, len(marked)))


def _stacked(fixed: ConstraintSet, wanted: np.ndarray, moving: list[_Rows]) -> _Rows:
    """Join the ``wanted`` fixed rows and the moving ones."""
    parts = [_Rows(fixed.A[np.flatnonzero(wanted)], constant(fixed.b[wanted])), *moving]
    parts = [part for part in parts if part] or parts[:1]
    zeros = sum(pt.zeros_like(part.b[..., :1]) for part in moving)  # which have the batch's shape
    limits = pt.concatenate([zeros + part.b for part in parts], axis=-1)
    matrix = sparse.vstack([part.A for part in parts], format="csr")
    return _Rows(matrix, pt.clip(limits, -_ENDLESS, _ENDLESS))


def _simplified(fixed: ConstraintSet) -> ConstraintSet:
    """Mark hidden equalities and drop spare rows, so that the map depends on the set alone."""
    terms = np.diff(fixed.A.indptr)
    tied = np.zeros(fixed.size, bool)
    tied[fixed.A[np.flatnonzero(terms > 1)].indices] = True
    is_tied = abs(fixed.A) @ tied > 0
    if not is_tied.any():
        return fixed
    if tied.sum() > MAX_BLOCK or is_tied.sum() > MAX_ROWS:
        raise ValueError(
            f"Rules tie {tied.sum():,} coefficients together with {is_tied.sum():,} rows. project "
            f"is limited to {MAX_BLOCK:,} and {MAX_ROWS:,}, except for bounds."
        )
    own = fixed.subset(np.flatnonzero(is_tied))
    A, b = unit_rows(own.in_units(own.units).A[:, tied], own.b)
    equal = implied_equalities(A, b, own.equal)
    keep = equal.copy()
    if not equal.all():
        keep[~equal] = irredundant(A.toarray()[~equal], b[~equal])
    simple = replace(own, equal=equal).subset(np.flatnonzero(keep))
    return simple & fixed.subset(np.flatnonzero(~is_tied))


def _box(fixed: ConstraintSet, moving: list[MovingRule]) -> tuple[Any, Any]:
    """Return each coefficient's own lower and upper bound."""
    lower, upper = (constant(end.clip(-_ENDLESS, _ENDLESS)) for end in fixed.box)
    for rule in filter(_is_bounds, moving):
        # For each coefficient its row in the rule, where it has one.
        row = np.zeros(fixed.size, int)
        row[rule.matrix.indices] = np.arange(len(rule.names))
        has_row = np.isin(np.arange(fixed.size), rule.matrix.indices)
        if rule.lower is not None:
            lower = pt.maximum(lower, pt.switch(has_row, rule.lower[..., row], -_ENDLESS))
        if rule.upper is not None:
            upper = pt.minimum(upper, pt.switch(has_row, rule.upper[..., row], _ENDLESS))
    return lower, upper


def _is_bounds(rule: MovingRule) -> bool:
    """Say whether each row is one coefficient, and each coefficient has at most one row."""
    matrix = rule.matrix
    one_each = (np.diff(matrix.indptr) == 1).all() and len(set(matrix.indices)) == matrix.nnz
    return bool(one_each and (matrix.data == 1).all())


def _into_intervals(x: Any, lower: Any, upper: Any, softness: Any) -> Any:
    """Return x plus a softplus of how far it is below one end, less that for the other end."""
    below, above = (lower - x) / softness, (x - upper) / softness
    # The three are equal, and each keeps its digits in its own range.
    from_lower = lower + softness * (pt.softplus(-below) - pt.softplus(above))
    from_upper = upper + softness * (pt.softplus(below) - pt.softplus(-above))
    between = x + softness * (pt.softplus(below) - pt.softplus(above))
    return pt.switch(below > 0, from_lower, pt.switch(above > 0, from_upper, between))


def _into_polyhedron(x: Any, equalities: _Rows, walls: _Rows, softness: Any) -> Any:
    """Project onto the equalities, and then softly, within them, behind the walls."""
    G = walls.A.toarray()
    along = G
    if equalities:
        E = equalities.A.toarray()
        lengths = np.linalg.norm(E, axis=1).clip(min=np.finfo(float).tiny)
        inverse = linalg.pinv(E / lengths[:, None], rtol=RANK_TOLERANCE) / lengths
        x = x - dot(inverse, dot(E, x) - equalities.b)
        along = G - G @ inverse @ E
    lengths = np.linalg.norm(along, axis=1)
    moves = lengths > CONSTANT_ROW_TOLERANCE * np.linalg.norm(G, axis=1)
    if not moves.any():
        return x
    if moves.sum() > MAX_FACES:
        raise ValueError(
            f"project is limited to {MAX_FACES:,} inequalities on coefficients that rules tie "
            f"together; got {moves.sum():,}."
        )
    walls, normals = walls.keep(moves), along[moves] / lengths[moves, None]
    slack = (walls.b - dot(walls.A, x)) / (constant(lengths[moves]) * softness)
    depth = pt.maximum(-slack.min(-1, keepdims=True), 0)
    slack = pt.minimum(slack, frozen(_OUT_OF_REACH * (1 + depth)))
    size = abs(slack).sum(-1, keepdims=True) + abs(x).max(-1, keepdims=True) / softness
    push = push_inside(normals, slack, _MARGIN + _RELATIVE_MARGIN * size)
    return x - softness * dot(normals.T, push)


def _holds(x: Any, equalities: _Rows, walls: _Rows, magnitude: Any, tolerance: float) -> Any:
    """Say whether each point meets every row, to this share of the size of its terms."""
    verdict = pt.ones((1,) * x.ndim, dtype=bool)
    for rows, breach in ((equalities, abs), (walls, pt.as_tensor)):
        if rows:
            allowed = tolerance * (dot(abs(rows.A), magnitude) + abs(rows.b))
            verdict &= (breach(dot(rows.A, x) - rows.b) <= allowed).all(-1, keepdims=True)
    return verdict


@double_precision()
def _project(x: Any, fixed: ConstraintSet, moving: list[MovingRule], softness: Any) -> Any:
    dtype, p = x.dtype, fixed.size
    free = x = x.astype("float64")
    lower, upper = _box(fixed, moving)
    fixed = _simplified(fixed)
    loose = [rule for rule in moving if not rule.is_equality]
    moving_walls = [_Rows(rule.matrix, rule.upper) for rule in loose if rule.upper is not None]
    moving_walls += [_Rows(-rule.matrix, -rule.lower) for rule in loose if rule.lower is not None]
    walls = _stacked(fixed, ~fixed.equal, moving_walls)
    moving_equalities = [_Rows(rule.matrix, rule.upper) for rule in moving if rule.is_equality]
    equalities = _stacked(fixed, fixed.equal, moving_equalities)

    # Coefficients that have only their own bounds need no solver, however many they are.
    is_tied = np.zeros(p, bool)
    is_tied[fixed.A[np.flatnonzero(np.diff(fixed.A.indptr) > 1)].indices] = True
    for rule in moving:
        is_tied[rule.matrix.indices] |= not _is_bounds(rule)
    if not is_tied.all():
        x = _into_intervals(free, lower, upper, softness)
    if is_tied.any():
        tied = np.flatnonzero(is_tied)
        own = [rows.keep(abs(rows.A) @ is_tied > 0) for rows in (equalities, walls)]
        own_equalities, own_walls = (_Rows(rows.A[:, tied], rows.b) for rows in own)
        inside = _into_polyhedron(take(free, tied, p), own_equalities, own_walls, softness)
        x = put(x, tied, p, inside)

    # This mends rounding at the bounds, and leaves the gradient as it is.
    x = pt.switch(x < lower, lower + (x - frozen(x)), x)
    x = pt.switch(x > upper, upper + (x - frozen(x)), x)
    tolerance = max(TOLERANCE, _ROUNDINGS * float(np.finfo(dtype).eps))
    magnitude = abs(x) + softness + abs(free - x).max(-1, keepdims=True)
    holds = _holds(frozen(x), equalities, walls, frozen(magnitude), tolerance)
    return pt.switch(holds & (softness > 0), x, np.nan).astype(dtype)


def _softness(softness: Any) -> Any:
    if not is_tensor(softness):
        return constant(number("softness", softness, 0))
    if softness.ndim:
        raise ValueError(f"softness must be one number; got a tensor with {softness.ndim} axes.")
    plain = softness.values if isinstance(softness, XTensorVariable) else softness
    return plain.astype("float64")


def _named_axes(x: Any, dims: Any) -> tuple[str | None, ...]:
    """Return a name or None for each axis."""
    given = () if dims is None else (dims,) if isinstance(dims, str) else tuple(dims)
    if not x.ndim or len(given) > x.ndim:
        raise ValueError(
            f"x needs a last axis for the coefficients, and an axis for each of dims={dims!r}; "
            f"it has {x.ndim} axes."
        )
    own = () if isinstance(x, XTensorVariable) else dims_in_model(x)
    if own and own[len(own) - len(given) :] != given:
        raise ValueError(
            f"{x.name!r} has the dims {own}, which do not end in {given}. The rules are on the "
            "last axis, so transpose it."
        )
    return own or (None,) * (x.ndim - len(given)) + given


def project(x: Any, constraints: Any, *, softness: Any, dims: Any = None, names: Any = None) -> Any:
    """Map the last axis of a tensor into a set of linear rules, differentiably.

    A point well inside the set stays where it is. A point outside goes to about the nearest one
    of the set, within ``softness`` of its walls. So any prior on ``x``, a hierarchical one too,
    gives a prior that obeys the rules, with exact forward draws. It is not the truncated prior of
    `Constrained`: what lay outside is gathered near the walls.

    Parameters
    ----------
    x : tensor or array_like
        With the coefficients on its last axis; other axes are batches. For a `pymc.dims`
        variable, ``dims`` says which dim holds them.
    constraints : str, rule or list
        Linear rules. The limits of `bounds`, `total` and `linear` may be ``pm.Data``, random
        variables, or arrays that differ across the batch. For a rule of one row, such as a total,
        their axes are those of the batch. Otherwise the last runs over the rule's rows. A Series,
        a frame or a variable with dims goes by its labels.
    softness : float or scalar tensor
        The distance within which a wall acts, in the units of ``x``. About a tenth to a third of
        the prior's sd suits most models. A smaller one is harder to sample.
    dims : str or tuple of str, optional
        The dim of the last axis, whose coords label the coefficients; or those of several axes.
        By default they are those of ``x``, if the model has any for it.
    names : list of str, optional
        The coefficients' labels. By default they are the coords, or ``x0, x1, ...``.

    Returns
    -------
    TensorVariable or XTensorVariable
        With the shape of ``x``. Where a random limit or new data leave the set empty, that member
        of the batch is NaN.

    Raises
    ------
    InfeasibleError
        If the rules cannot hold together, at the current data and whatever the random limits are.
    ValueError
        If a rule cannot be read or is not linear, if a limit or the labels do not fit the shape
        of ``x``, or if ``softness`` is not positive.
    TypeError
        If ``softness`` is not a number, ``names`` is not a list, or ``dims`` comes without a model.
    KeyError
        If the last dim is unknown to the model.

    Examples
    --------
    >>> free = np.array([[3.0, 1.0], [1.0, 2.0], [-1.0, 4.0]])
    >>> inside = project(free, "tv >= radio", softness=0.01, names=["tv", "radio"])
    >>> inside.eval().round(3).tolist()
    [[3.0, 1.0], [1.5, 1.5], [1.5, 1.5]]
    """
    if isinstance(x, XTensorVariable):
        *_, along = _named_axes(x, dims or x.dims)
        if along not in x.dims:
            raise ValueError(f"x has the dims {x.dims}, and not {along!r}.")
        order = (*(dim for dim in x.dims if dim != along), along)
        plain = x.transpose(*order).values
        inside = project(plain, constraints, softness=softness, dims=order, names=names)
        return as_xtensor(inside, dims=order).transpose(*x.dims)

    columns = x.T.index if isinstance(x, pd.DataFrame | pd.Series) else None
    x = pt.as_tensor(x if is_tensor(x) else np.asarray(x))
    axis_dims = _named_axes(x, dims)
    if not x.dtype.startswith("float"):
        x = x.astype(pytensor.config.floatX)
    *batch, p = lengths_of(x)
    coords = None if axis_dims[-1] is None else check_last_axis({"dims": axis_dims, "shape": p})
    if columns is not None and not isinstance(columns, pd.RangeIndex):
        if coords is not None and list(columns) != coords:
            raise ValueError(f"x has the labels {listing(columns)}, and the dim {listing(coords)}.")
        coords = list(columns)
    names = listed_names(names)
    if names is not None and len(names) != p:
        raise ValueError(f"names has {len(names)} labels, but the last axis of x has {p} entries.")
    check_names(names, coords)
    unit = _softness(softness)
    with double_precision():
        fixed, moving = read_linear_rules(
            constraints, labels_for(p, names, coords), Axes(tuple(batch), axis_dims)
        )
    x = pt.specify_shape(x, (*x.type.shape[:-1], p))
    return _project(x, fixed, moving, unit) if len(fixed) or moving else x
