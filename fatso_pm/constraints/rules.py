"""The rules that users write, and their translation to a `ConstraintSet`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints.curved import Ball, Function, Nonlinear, Semidefinite
from fatso_pm.constraints.labels import Labels, Selection, Shape
from fatso_pm.constraints.limits import by_label, by_row, labelled, read_ends, sized
from fatso_pm.constraints.parser import Form, parse_expression, parse_relations
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import floats, number


@dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """A restriction that waits for the coefficients' labels. The functions here make them."""

    text: str
    build: Callable[..., ConstraintSet]
    arguments: tuple

    def __repr__(self) -> str:
        return self.text

    def compile(self, labels: Labels) -> ConstraintSet:
        """Resolve the labels, and return the set."""
        return self.build(labels, self.text, *self.arguments)


def compile_rules(constraints: Any, labels: Labels) -> ConstraintSet:
    """Return the intersection of a string, a rule or a list of them."""
    parts = [rule.compile(labels) for rule in _flatten(constraints)]
    return ConstraintSet.intersection(parts or [ConstraintSet.everything(len(labels.names))])


def _flatten(constraints: Any) -> list[Rule]:
    if isinstance(constraints, str):
        return [Rule(constraints, _relations, ())]
    if isinstance(constraints, Rule):
        return [constraints]
    if isinstance(constraints, Iterable) and not isinstance(constraints, dict | bytes):
        return [rule for item in constraints for rule in _flatten(item)]
    if constraints is None:
        return []
    raise TypeError(
        "constraints must be a string, a rule such as constraints.nonnegative(), or a list of "
        f"them; got {constraints!r}."
    )


def _rule(name: str, build: Callable, of: Any, *arguments: Any, **shown: Any) -> Rule:
    if isinstance(of, set | frozenset):
        raise TypeError("`of` must be a list: a set has no order.")
    if isinstance(of, Iterable) and not isinstance(of, str):
        of = [item.item() if isinstance(item, np.generic) else item for item in of]
    parts = [] if of is None else [repr(of)]
    shown = {key: v.to_dict() if isinstance(v, pd.Series) else v for key, v in shown.items()}
    parts += [f"{key}={value!r}" for key, value in shown.items() if value is not None]
    parts = [part if len(part) <= 60 else part[:57] + "..." for part in parts]
    return Rule(f"{name}({', '.join(parts)})", build, (of, *arguments))


def _homogeneous(matrix: Any, labels: list[str], text: str) -> ConstraintSet:
    rows = ConstraintSet.between(matrix, -np.inf, 0.0, labels, text)
    return replace(rows, labels=labels)


def _relations(labels: Labels, text: str) -> ConstraintSet:
    relations = parse_relations(text)
    matrix, constant = labels.rows([relation.form for relation in relations])
    rows = _homogeneous(matrix, [relation.text for relation in relations], text)
    return replace(rows, b=0.0 - constant, equal=np.array([r.equal for r in relations]))


def _bounds(labels: Labels, text: str, of: Any, *ends: np.ndarray) -> ConstraintSet:
    (chosen,) = labels.curves(of, Shape.BOUNDS)
    unlisted = (-np.inf, np.inf) if of is None else (None, None)
    ordered = (by_label(text, *pair) for pair in zip(ends, [chosen] * 2, unlisted, strict=True))
    lower, upper = sized(text, len(chosen), *ordered)
    return ConstraintSet.between(chosen.matrix, lower, upper, chosen.labels, text)


def bounds(of: Any = None, lower: Any = None, upper: Any = None) -> Rule:
    """Keep each coefficient within an interval, which need not contain 0.

    ``lower`` and ``upper`` are numbers, or have one entry for each coefficient of ``of``. A dict or
    a Series goes by its labels; without ``of``, the coefficients that it leaves out are free.

    Examples
    --------
    >>> bounds(["tv", "radio"], lower=0, upper=[1, 0.5])
    bounds(['tv', 'radio'], lower=0, upper=[1, 0.5])
    """
    return _rule("bounds", _bounds, of, *read_ends(lower, upper), lower=lower, upper=upper)


def nonnegative(of: Any = None) -> Rule:
    """Keep each coefficient at or above 0."""
    return _rule("nonnegative", _bounds, of, *read_ends(0, None))


def nonpositive(of: Any = None) -> Rule:
    """Keep each coefficient at or below 0."""
    return _rule("nonpositive", _bounds, of, *read_ends(None, 0))


def _order(chosen: Selection, text: str, small: Any, large: Any) -> ConstraintSet:
    if len(chosen) < 2:
        raise ValueError(
            f"{text} needs at least two coefficients; got {chosen.labels}. For the sign of a "
            "slope, use constraints.nonnegative or constraints.nonpositive."
        )
    names = [f"{chosen.labels[i]} <= {chosen.labels[j]}" for i, j in zip(small, large, strict=True)]
    return _homogeneous(chosen.matrix[small] - chosen.matrix[large], names, text)


def _umbrella(labels: Labels, text: str, of: Any, peak: Any, rising: bool | None) -> ConstraintSet:
    parts = []
    for chosen in labels.curves(of, Shape.ORDER):
        top = chosen.position("peak", peak) if rising is None else len(chosen) * rising
        step = np.arange(len(chosen.in_order()) - 1)
        parts.append(_order(chosen, text, step + (step >= top), step + (step < top)))
    return ConstraintSet.intersection(parts)


def increasing(of: Any = None) -> Rule:
    """Keep each coefficient at most the next one."""
    return _rule("increasing", _umbrella, of, None, True)


def decreasing(of: Any = None) -> Rule:
    """Keep each coefficient at least the next one."""
    return _rule("decreasing", _umbrella, of, None, False)


def umbrella(of: Any = None, *, peak: Any) -> Rule:
    """Rise up to ``peak`` and fall after it. ``peak`` is a label, a level or a place in ``of``."""
    return _rule("umbrella", _umbrella, of, peak, None, peak=peak)


def _tree(labels: Labels, text: str, of: Any, root: Any) -> ConstraintSet:
    own = labels.select(labels.only_term if of is None else of)
    if isinstance(root, str) and root in labels.index and root not in own.labels:
        (own,) = labels.curves(of, Shape.BOUNDS)
        matrix = sparse.vstack([own.matrix, labels.select(root).matrix], format="csr")
        curves, top = [Selection(matrix, [*own.labels, root])], len(own)
    else:
        curves, top = labels.curves(of, Shape.ORDER), own.position("root", root)
    if any(chosen.spline or len(chosen) != len(curves[0]) for chosen in curves):
        raise ValueError(
            f"{text} needs one factor, or coefficients. A spline can take an umbrella."
        )
    others = np.delete(np.arange(len(curves[0])), top)
    roots = np.full(len(others), top)
    return ConstraintSet.intersection([_order(chosen, text, others, roots) for chosen in curves])


def tree(of: Any = None, *, root: Any) -> Rule:
    """Keep every coefficient at most ``root``, which is a label, a level or a place in ``of``."""
    return _rule("tree", _tree, of, root, root=root)


def _curvature(labels: Labels, text: str, of: Any, at: Any, sign: float) -> ConstraintSet:
    curves = labels.curves(of, Shape.CURVATURE)
    return ConstraintSet.intersection([_bent(c.in_order(), text, at, sign) for c in curves])


def _bent(chosen: Selection, text: str, at: Any, sign: float) -> ConstraintSet:
    k = len(chosen)
    if chosen.spline and at is not None:
        raise ValueError(f"{text}: a spline's positions come from its knots, so leave out `at`.")
    if chosen.spline and k == 2:
        return ConstraintSet.everything(chosen.matrix.shape[1])  # a straight line
    if k < 3:
        raise ValueError(f"{text} needs at least three coefficients; got {chosen.labels}.")
    at = chosen.at if at is None else by_label(text, labelled(at), chosen)
    grid = np.arange(k) if at is None else np.asarray(at, dtype=float)
    if grid.shape != (k,) or not np.isfinite(grid).all() or not (np.diff(grid) > 0).all():
        raise ValueError(f"`at` must be {k} increasing numbers, one a coefficient; got {at!r}.")
    gaps = np.diff(grid)
    left = gaps[1:] / (gaps[1:] + gaps[:-1])
    above_chord = sparse.diags_array(
        [-left, np.ones(k - 2), left - 1], offsets=[0, 1, 2], shape=(k - 2, k)
    )
    names = [f"{'convex' if sign > 0 else 'concave'} at {name}" for name in chosen.labels[1:-1]]
    return _homogeneous(sign * above_chord @ chosen.matrix, names, text)


def convex(of: Any = None, at: Any = None) -> Rule:
    """Make the sequence convex, at increasing positions ``at``.

    They default to a factor's levels if those are numbers, to a B-spline's own, and otherwise to
    even spacing.
    """
    return _rule("convex", _curvature, of, at, 1.0, at=at)


def concave(of: Any = None, at: Any = None) -> Rule:
    """Make the sequence concave, at positions as in `convex`."""
    return _rule("concave", _curvature, of, at, -1.0, at=at)


def _total(labels: Labels, text: str, of: Any, *ends: np.ndarray) -> ConstraintSet:
    chosen = labels.select(of)
    names = chosen.labels if len(chosen) <= 6 else [*chosen.labels[:2], "...", chosen.labels[-1]]
    lower, upper = sized(text, 1, *map(floats, ends))
    row = chosen.matrix.sum(axis=0)[None]
    return ConstraintSet.between(row, lower, upper, [" + ".join(names)], text)


def total(of: Any = None, *, equals: Any = None, lower: Any = None, upper: Any = None) -> Rule:
    """Fix the sum with ``equals``, or bound it with ``lower`` and ``upper``."""
    if (equals is None) == (lower is None and upper is None):
        raise ValueError("total needs either `equals`, or `lower` and/or `upper`.")
    ends = read_ends(lower, upper) if equals is None else read_ends(equals, equals)
    return _rule("total", _total, of, *ends, equals=equals, lower=lower, upper=upper)


def _simplex(labels: Labels, text: str, of: Any) -> ConstraintSet:
    return _bounds(labels, text, of, *read_ends(0, None)) & _total(
        labels, text, of, *read_ends(1, 1)
    )


def simplex(of: Any = None) -> Rule:
    """Make the coefficients nonnegative, with a sum of 1."""
    return _rule("simplex", _simplex, of)


def _linear(labels: Labels, text: str, of: Any, A: Any, *ends: np.ndarray) -> ConstraintSet:
    chosen = labels.select(of)
    if A.shape[1] != len(chosen):
        raise ValueError(f"A has {A.shape[1]} columns, for {len(chosen)} coefficients.")
    lower, upper = sized(text, A.shape[0], *ends)
    names = [f"A[{i}] @ beta" for i in range(A.shape[0])]
    return ConstraintSet.between(A @ chosen.matrix, lower, upper, names, text)


def linear(A: Any, lower: Any = -np.inf, upper: Any = np.inf, of: Any = None) -> Rule:
    """Require ``lower <= A @ beta <= upper``; equal ends make an equality.

    ``A`` is an array, a sparse matrix, or a frame whose column names are labels.
    """
    ends = by_row(A, *read_ends(lower, upper))
    A = A.to_frame().T if isinstance(A, pd.Series) else A
    if hasattr(A, "columns") and (of is None or set(map(str, A.columns)) == set(map(str, of))):
        of = list(A.columns)
    if not sparse.issparse(A):
        A = np.atleast_2d(floats(A))
    if A.ndim != 2 or not np.isfinite(sparse.csr_array(A).data).all():
        raise ValueError("A must be a matrix of finite numbers.")
    A = sparse.csr_array(A, dtype=float, copy=True)
    return _rule("linear", _linear, of, A, *ends, rows=A.shape[0])


def _predictions(
    labels: Labels, text: str, _: None, data: Any, offset: Any, *ends: Any
) -> ConstraintSet:
    if labels.predictions is None:
        raise ValueError("constraints.predictions needs a Regression with data.")
    rows = np.shape(data)[0] if hasattr(data, "shape") else None
    matrix, lower, upper = labels.predictions(
        data, offset, *(sized(text, rows, *ends) if rows else ends)
    )
    names = [f"linear predictor at row {i}" for i in range(matrix.shape[0])]
    return ConstraintSet.between(matrix, lower, upper, names, text)


def predictions(data: Any, lower: Any = None, upper: Any = None, *, offset: Any = None) -> Rule:
    """Bound the mean response at the rows of ``data``. For `Regression` only.

    ``offset`` is needed if the model has one that is not a column of ``data``.
    """
    ends = by_row(data, *read_ends(lower, upper))
    return _rule("predictions", _predictions, None, data, offset, *ends, lower=lower, upper=upper)


def ball(label: str, weights: np.ndarray, radius: float) -> ConstraintSet:
    """Return ``weights @ abs(x) <= radius``."""
    if radius > 0:
        return ConstraintSet.everything(len(weights), Ball(label, weights, radius))
    rows = sparse.eye_array(len(weights), format="csr")[np.flatnonzero(weights)]
    zeros = _homogeneous(rows, [label] * rows.shape[0], label)
    return replace(zeros, equal=~zeros.equal)


def _l1_ball(labels: Labels, text: str, of: Any, radius: float) -> ConstraintSet:
    matrix = labels.select(of).matrix
    if (np.diff(matrix.indptr) > 1).any():
        raise ValueError(f"{text} needs plain coefficients: use treatment coding for the factor.")
    return ball(text, abs(matrix).sum(axis=0), radius)


def l1_ball(radius: float, of: Any = None) -> Rule:
    """Require ``sum(abs(beta)) <= radius``."""
    size = number("radius", radius)
    return _rule("l1_ball", _l1_ball, of, number("radius", size, 0, closed=True), radius=radius)


def _semidefinite(labels: Labels, text: str, rows: list, sign: float) -> ConstraintSet:
    def form(entry: Any) -> Form:
        if isinstance(entry, Real):
            return {None: number("A constant entry", entry)}
        return {entry: 1.0} if entry in labels.index else parse_expression(entry)

    k = len(rows)
    entries, constant = labels.rows([form(entry) for row in rows for entry in row])
    table = sparse.hstack([entries, sparse.csr_array(constant[:, None])], format="csr")
    differs = abs(table - table[np.arange(k * k).reshape(k, k).T.ravel()]).sum(axis=1)
    if differs.any():
        i, j = divmod(int(differs.argmax()), k)
        raise ValueError(f"{text} must be symmetric; got {rows[i][j]!r} and {rows[j][i]!r}.")
    rule = Semidefinite(text, sign * entries, sign * constant.reshape(k, k))
    return ConstraintSet.everything(len(labels.names), rule)


def _square(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    if not len(rows) or any(isinstance(row, str) or len(row) != len(rows) for row in rows):
        raise ValueError(f"rows must be a square nested list; got {rows!r}.")
    return [list(row) for row in rows]


def positive_semidefinite(rows: Sequence[Sequence[Any]]) -> Rule:
    """Make a symmetric matrix of labels, linear expressions or numbers positive semidefinite."""
    return _rule("positive_semidefinite", _semidefinite, _square(rows), 1.0)


def negative_semidefinite(rows: Sequence[Sequence[Any]]) -> Rule:
    """Make a symmetric matrix of labels, linear expressions or numbers negative semidefinite.

    Examples
    --------
    >>> negative_semidefinite([["xx", "xy/2"], ["xy/2", "yy"]])
    negative_semidefinite([['xx', 'xy/2'], ['xy/2', 'yy']])
    """
    return _rule("negative_semidefinite", _semidefinite, _square(rows), -1.0)


def _nonlinear(labels: Labels, text: str, of: Any, g: Function, *kind: bool) -> ConstraintSet:
    chosen = labels.select(of)
    function = Function(g.graph, len(chosen))
    function.check(text)
    rule = Nonlinear(text, function, chosen.matrix, np.zeros(len(chosen)), *kind)
    return ConstraintSet.everything(len(labels.names), rule)


def nonlinear(g: Callable, of: Any = None, *, convex: bool, equality: bool = False) -> Rule:
    """Require ``g(beta) <= 0``, or ``== 0`` with ``equality``.

    ``g`` maps a PyTensor vector to a scalar or a vector. Say whether it is ``convex``: if not,
    modes are local and posteriors need a slower sampler. An equality has a mode but no posterior.
    """
    if not callable(g) or not isinstance(convex, bool | np.bool_):
        raise TypeError("nonlinear needs a function g, and convex=True or convex=False.")
    name = f"nonlinear[{getattr(g, '__name__', 'g').strip('<>')}]"
    return _rule(name, _nonlinear, of, Function(g, 0), convex and not equality, equality)
