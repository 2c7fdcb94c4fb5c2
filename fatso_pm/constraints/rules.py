"""`Rule`, and the builders that turn each kind of rule into a `ConstraintSet`.

The functions that users call are in `linear_rules`, `shape_rules` and `curved_rules`. Each checks
its arguments and pairs them with a builder from this module, which runs once the model's labels
are known, as ``build(labels, text, *arguments)``. A pickled rule refers to its builder by module
and name, so neither may change.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fatso_pm.constraints.curved import Ball, Function, Nonlinear, Semidefinite
from fatso_pm.constraints.labels import Labels, Selection, Shape
from fatso_pm.constraints.limits import by_label, is_tensor, labelled, read_ends, sized
from fatso_pm.constraints.parser import Form, parse_expression, parse_relations, shortened
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import floats, number

# So that messages stay readable: the characters of an argument that a rule's text shows, and the
# terms of a sum that its label spells out.
MAX_ARGUMENT_LENGTH = 60
MAX_TERMS_SHOWN = 6


@dataclass(frozen=True, repr=False, eq=False)
class Rule:
    """A restriction that waits for the coefficients' labels.

    The functions of `fatso_pm.constraints` make rules, and one rule can serve any number of
    models. Pass it, or a list of rules and strings, as ``constraints``.

    Parameters
    ----------
    text : str
        How the rule is shown, in its ``repr`` and in messages.
    build : callable
        Returns the rule's set, when called as ``build(labels, text, *arguments)``.
    arguments : tuple
        What ``build`` needs besides the labels and the text.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> fp.constraints.bounds(["tv", "radio"], lower=0, upper=[1, 0.5])
    bounds(['tv', 'radio'], lower=0, upper=[1, 0.5])
    """

    text: str
    build: Callable[..., ConstraintSet]
    arguments: tuple

    def __repr__(self) -> str:
        return self.text

    def compile(self, labels: Labels) -> ConstraintSet:
        """Resolve the labels, and return the set. A model calls this when it is made.

        Parameters
        ----------
        labels : Labels
            The names of the model's coefficients and terms.

        Returns
        -------
        ConstraintSet
            The coefficients that satisfy the rule, in the user's units. It may be empty.

        Raises
        ------
        ValueError
            If the rule names something that the model lacks, or does not suit what it names.
        TypeError
            If the rule selects coefficients by a boolean mask, or has a limit that is not fixed.
        """
        if any(map(is_tensor, self.arguments)):
            raise TypeError(
                f"{self.text} has a limit that is pm.Data or a random variable. Here limits must "
                "be fixed numbers; fp.project takes the others."
            )
        return self.build(labels, self.text, *self.arguments)


def compile_rules(constraints: Any, labels: Labels) -> ConstraintSet:
    """Return the intersection of a string, a rule or a list of them."""
    parts = []
    seen: Counter[str] = Counter()
    for rule in flatten(constraints):
        part = rule.compile(labels)
        seen[rule.text] += 1
        if seen[rule.text] > 1 and rule.build is not _relations:
            # Two matrices or two lambdas read alike, and results must tell them apart.
            part = part.renamed(f"{rule.text} #{seen[rule.text]}")
        parts.append(part)
    return ConstraintSet.intersection(parts or [ConstraintSet.everything(len(labels.names))])


def flatten(constraints: Any) -> list[Rule]:
    """Return a string, a rule or nested lists of them as one list of rules."""
    if isinstance(constraints, str):
        return [Rule(constraints, _relations, ())]
    if isinstance(constraints, Rule):
        return [constraints]
    if isinstance(constraints, Iterable) and not isinstance(constraints, dict | bytes):
        return [rule for item in constraints for rule in flatten(item)]
    if constraints is None:
        return []
    raise TypeError(
        "constraints must be a string, a rule such as constraints.nonnegative(), or a list of "
        f"them; got {constraints!r}."
    )


def make_rule(name: str, build: Callable, of: Any, *arguments: Any, **shown: Any) -> Rule:
    """Return a rule that reads ``name(of, **shown)``, and gives ``build`` ``of`` and arguments."""
    if isinstance(of, set | frozenset):
        raise TypeError("`of` must be a list: a set has no order.")
    if isinstance(of, Iterable) and not isinstance(of, str):
        of = [item.item() if isinstance(item, np.generic) else item for item in of]
    parts = [] if of is None else [repr(of)]
    for key, value in shown.items():
        if isinstance(value, pd.Series):
            value = value.to_dict()
        if value is not None:
            with np.printoptions(legacy="1.25"):  # 0.5, and not np.float64(0.5)
                parts.append(f"{key}={value!r}")
    listed = ", ".join(shortened(part, MAX_ARGUMENT_LENGTH) for part in parts)
    return Rule(f"{name}({listed})", build, (of, *arguments))


# Linear rules


def _homogeneous(matrix: Any, row_labels: list[str], text: str) -> ConstraintSet:
    """Return ``matrix @ x <= 0``, with each row labelled exactly as given."""
    rows = ConstraintSet.between(matrix, -np.inf, 0.0, row_labels, text)
    return replace(rows, labels=row_labels)


def _relations(labels: Labels, text: str) -> ConstraintSet:
    """Build a string such as ``"0 <= a <= b"``, with a row for each comparison."""
    relations = parse_relations(text)
    matrix, constant = labels.rows([relation.form for relation in relations])
    rows = _homogeneous(matrix, [relation.text for relation in relations], text)
    equal = np.array([relation.equal for relation in relations])
    return replace(rows, b=0.0 - constant, equal=equal)  # -constant would give -0.0


def _bounds(labels: Labels, text: str, of: Any, lower: Any, upper: Any) -> ConstraintSet:
    """Build ``lower <= x <= upper``. Labelled bounds may omit coefficients only without ``of``."""
    (chosen,) = labels.curves(of, Shape.BOUNDS)
    lower = by_label(text, lower, chosen, unlisted=-np.inf if of is None else None)
    upper = by_label(text, upper, chosen, unlisted=np.inf if of is None else None)
    lower, upper = sized(text, len(chosen), lower, upper)
    return ConstraintSet.between(chosen.matrix, lower, upper, chosen.labels, text)


def _total(labels: Labels, text: str, of: Any, lower: Any, upper: Any) -> ConstraintSet:
    """Build ``lower <= sum(x) <= upper``."""
    chosen = labels.select(of)
    names = chosen.labels
    if len(names) > MAX_TERMS_SHOWN:
        names = [*names[:2], "...", names[-1]]
    lower, upper = sized(text, 1, floats(lower), floats(upper))
    row = chosen.matrix.sum(axis=0)[None]
    return ConstraintSet.between(row, lower, upper, [" + ".join(names)], text)


def _simplex(labels: Labels, text: str, of: Any) -> ConstraintSet:
    """Build ``x >= 0`` and ``sum(x) == 1``."""
    signs = _bounds(labels, text, of, *read_ends(0, None))
    return signs & _total(labels, text, of, *read_ends(1, 1))


def _linear(labels: Labels, text: str, of: Any, A: Any, lower: Any, upper: Any) -> ConstraintSet:
    """Build ``lower <= A @ x <= upper``."""
    chosen = labels.select(of)
    if A.shape[1] != len(chosen):
        raise ValueError(f"A has {A.shape[1]} columns, for {len(chosen)} coefficients.")
    lower, upper = sized(text, A.shape[0], lower, upper)
    names = [f"A[{i}] @ beta" for i in range(A.shape[0])]
    return ConstraintSet.between(A @ chosen.matrix, lower, upper, names, text)


def _predictions(
    labels: Labels, text: str, _: None, data: Any, offset: Any, lower: Any, upper: Any
) -> ConstraintSet:
    """Build bounds on the mean response, which the model turns into rows through its link."""
    if labels.predictions is None:
        raise ValueError("constraints.predictions needs a Regression with data.")
    if hasattr(data, "shape") and (rows := np.shape(data)[0]):
        lower, upper = sized(text, rows, lower, upper)
    matrix, lower, upper = labels.predictions(data, offset, floats(lower), floats(upper))
    names = [f"linear predictor at row {i}" for i in range(matrix.shape[0])]
    return ConstraintSet.between(matrix, lower, upper, names, text)


# Orders and curvature


def _order(chosen: Selection, text: str, small: Any, large: Any) -> ConstraintSet:
    """Return ``x[i] <= x[j]`` for each pair of positions from ``small`` and ``large``."""
    if len(chosen) < 2:
        raise ValueError(
            f"{text} needs at least two coefficients; got {chosen.labels}. For the sign of a "
            "slope, use constraints.nonnegative or constraints.nonpositive."
        )
    names = [f"{chosen.labels[i]} <= {chosen.labels[j]}" for i, j in zip(small, large, strict=True)]
    return _homogeneous(chosen.matrix[small] - chosen.matrix[large], names, text)


def _umbrella(labels: Labels, text: str, of: Any, peak: Any, rising: bool | None) -> ConstraintSet:
    """Build an order that is ``rising`` throughout, or falling, or if None turns at ``peak``."""
    parts = []
    for chosen in labels.curves(of, Shape.ORDER):
        if rising is None:
            top = chosen.position("peak", peak)
        else:
            top = len(chosen) - 1 if rising else 0
        left = np.arange(len(chosen.in_order()) - 1)
        right = left + 1
        rises = left < top
        small = np.where(rises, left, right)
        large = np.where(rises, right, left)
        parts.append(_order(chosen, text, small, large))
    return ConstraintSet.intersection(parts)


def _tree(labels: Labels, text: str, of: Any, root: Any) -> ConstraintSet:
    """Build ``x <= root``, where the root is one of ``of`` or another coefficient of the model."""
    own = labels.select(labels.only_term if of is None else of)
    if isinstance(root, str) and root in labels.index and root not in own.labels:
        # An outside root bounds the term, rather than ordering its levels.
        (own,) = labels.curves(of, Shape.BOUNDS)
        matrix = sparse.vstack([own.matrix, labels.select(root).matrix], format="csr")
        curves = [Selection(matrix, [*own.labels, root])]
        top = len(own)
    else:
        curves = labels.curves(of, Shape.ORDER)
        top = own.position("root", root)
    if any(chosen.spline or len(chosen) != len(curves[0]) for chosen in curves):
        raise ValueError(
            f"{text} needs one factor, or coefficients. A spline can take an umbrella."
        )
    others = np.delete(np.arange(len(curves[0])), top)
    roots = np.full(len(others), top)
    return ConstraintSet.intersection([_order(chosen, text, others, roots) for chosen in curves])


def _curvature(labels: Labels, text: str, of: Any, at: Any, sign: float) -> ConstraintSet:
    """Build convexity (``sign`` 1) or concavity (-1) of each curve."""
    curves = labels.curves(of, Shape.CURVATURE)
    parts = [_chords(chosen.in_order(), text, at, sign) for chosen in curves]
    return ConstraintSet.intersection(parts)


def _chords(chosen: Selection, text: str, at: Any, sign: float) -> ConstraintSet:
    """Keep each inner value below (``sign`` 1) or above (-1) the chord between its neighbours."""
    k = len(chosen)
    if chosen.spline and at is not None:
        raise ValueError(f"{text}: a spline's positions come from its knots, so leave out `at`.")
    if chosen.spline and k == 2:
        return ConstraintSet.everything(chosen.matrix.shape[1])  # a straight line
    if k < 3:
        raise ValueError(f"{text} needs at least three coefficients; got {chosen.labels}.")
    if at is None and chosen.coords is not None:
        chosen = chosen.by_coords()
    at = chosen.at if at is None else by_label(text, labelled(at), chosen)
    grid = np.arange(k) if at is None else np.asarray(at, dtype=float)
    if grid.shape != (k,) or not np.isfinite(grid).all() or not (np.diff(grid) > 0).all():
        raise ValueError(f"`at` must be {k} increasing numbers, one a coefficient; got {at!r}.")
    gaps = np.diff(grid)
    left_weight = gaps[1:] / (gaps[1:] + gaps[:-1])
    above_chord = sparse.diags_array(
        [-left_weight, np.ones(k - 2), left_weight - 1], offsets=[0, 1, 2], shape=(k - 2, k)
    )
    names = [f"{'convex' if sign > 0 else 'concave'} at {name}" for name in chosen.labels[1:-1]]
    return _homogeneous(sign * above_chord @ chosen.matrix, names, text)


# Curved rules


def ball(label: str, weights: np.ndarray, radius: float) -> ConstraintSet:
    """Return ``weights @ abs(x) <= radius``. A radius of 0 becomes equalities."""
    if radius > 0:
        return ConstraintSet.everything(len(weights), Ball(label, weights, radius))
    rows = sparse.eye_array(len(weights), format="csr")[np.flatnonzero(weights)]
    zeros = _homogeneous(rows, [label] * rows.shape[0], label)
    return replace(zeros, equal=np.ones(rows.shape[0], bool))


def _l1_ball(labels: Labels, text: str, of: Any, radius: float) -> ConstraintSet:
    """Build ``sum(abs(x)) <= radius``."""
    matrix = labels.select(of).matrix
    if (np.diff(matrix.indptr) > 1).any():
        raise ValueError(f"{text} needs plain coefficients: use treatment coding for the factor.")
    return ball(text, abs(matrix).sum(axis=0), radius)


def _semidefinite(labels: Labels, text: str, rows: list, sign: float) -> ConstraintSet:
    """Build the rule that ``sign`` times the matrix ``rows`` is positive semidefinite."""

    def form(entry: Any) -> Form:
        if isinstance(entry, Real):
            return {None: number("A constant entry", entry)}
        return {entry: 1.0} if entry in labels.index else parse_expression(entry)

    k = len(rows)
    entries, constant = labels.rows([form(entry) for row in rows for entry in row])
    table = sparse.hstack([entries, sparse.csr_array(constant[:, None])], format="csr")
    transposed = np.arange(k * k).reshape(k, k).T.ravel()
    asymmetry = abs(table - table[transposed]).sum(axis=1)
    if asymmetry.any():
        i, j = divmod(int(asymmetry.argmax()), k)
        raise ValueError(f"{text} must be symmetric; got {rows[i][j]!r} and {rows[j][i]!r}.")
    rule = Semidefinite(text, sign * entries, sign * constant.reshape(k, k))
    return ConstraintSet.everything(len(labels.names), rule)


def _nonlinear(
    labels: Labels, text: str, of: Any, g: Function, convex: bool, equality: bool
) -> ConstraintSet:
    """Build ``g(x) <= 0``, or ``g(x) == 0``, now that the length of ``x`` is known."""
    chosen = labels.select(of)
    function = Function(g.graph, len(chosen))
    function.check(text)
    rule = Nonlinear(text, function, chosen.matrix, np.zeros(len(chosen)), convex, equality)
    return ConstraintSet.everything(len(labels.names), rule)
