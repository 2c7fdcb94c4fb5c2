"""Linear rules whose limits differ across a batch, or move with data or random variables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.xtensor.type import XTensorVariable
from scipy import sparse

from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.labels import Labels, Selection
from fatso_pm.constraints.limits import by_label, is_tensor, read_ends
from fatso_pm.constraints.rules import Rule, _bounds, _linear, _total, compile_rules, flatten
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.arguments import along_dims
from fatso_pm.distributions.graph import constant, evaluate, is_known, lengths_of
from fatso_pm.errors import listing


class Axes(NamedTuple):
    """The axes of the tensor that the rules are on: the ``batch``, and then the coefficients.

    ``dims`` has a name for each axis, or None where it has none.
    """

    batch: tuple[int, ...]
    dims: tuple[str | None, ...]


class MovingRule(NamedTuple):
    """``lower <= matrix @ x <= upper``, where ``names`` spell the rows.

    The limits are tensors with the rows on their last axis, which broadcast to the batch. In an
    equality they are one and the same. A side without a limit is None.
    """

    text: str
    matrix: sparse.csr_array
    names: list[str]
    lower: Any
    upper: Any

    @property
    def is_equality(self) -> bool:
        """Whether the rule fixes its rows."""
        return self.lower is self.upper


def _in_batch_order(text: str, table: Any, axes: Axes) -> Any:
    """Put the rows of a Series or a frame in the order of the coords that they are labelled by."""
    model = pm.Model.get_context(error_if_none=False)
    coords = {} if model is None else model.coords
    dim = axes.dims[-2] if axes.batch else None
    if dim is not None and coords.get(dim) is not None:
        candidates = {coords[dim]}
    else:
        candidates = {c for c in coords.values() if c and set(c) & set(table.index)}
    matching = [c for c in candidates if set(c) <= set(table.index)]
    if len(matching) == 1 and table.index.is_unique:
        return table.loc[list(matching[0])]
    if not candidates or table.index.equals(pd.RangeIndex(len(table))):
        return table  # there is nothing to align it with, or it has only pandas' own numbering
    raise ValueError(
        f"{text} has limits for {listing(table.index)}, which do not match the coords of the axis "
        "before the last. Name every axis in dims, and give one limit for each of its coords."
    )


def _by_dims(text: str, limit: XTensorVariable, axes: Axes) -> Any:
    """Give a `pymc.dims` variable the tensor's axes."""
    if stray := [dim for dim in limit.dims if dim not in axes.dims]:
        raise ValueError(
            f"A limit of {text} has the dims {listing(stray)}. Name every axis of x in dims, or "
            "pass the limit's .values to match axes by position."
        )
    return along_dims(limit, axes.dims)


def _unlabelled(text: str, limit: Any, chosen: Selection, unlisted: Any, axes: Axes) -> Any:
    """Return a limit as an array or a plain tensor, with any labels followed."""
    if isinstance(limit, XTensorVariable):
        return _by_dims(text, limit, axes)
    if isinstance(limit, pd.DataFrame):
        rows = _in_batch_order(text, limit, axes).iterrows()
        return np.array([by_label(text, row, chosen, unlisted) for _, row in rows])
    if not isinstance(limit, pd.Series):
        return limit
    if len(chosen) == 1 and len(limit) > 1:
        return _in_batch_order(text, limit, axes).to_numpy()
    return by_label(text, limit, chosen, unlisted)


def _shaped(text: str, limit: Any, rows: int, axes: Axes) -> Any:
    """Return a limit with the rows on its last axis. That of a single row need not have one."""
    tensor = limit.astype("float64") if is_tensor(limit) else constant(limit)
    given = lengths_of(tensor)
    if not given or (rows == 1 and len(given) <= len(axes.batch)):
        tensor = tensor[..., None]
    own, wanted = (*given, 1)[: tensor.ndim], (*axes.batch, rows)
    pairs = zip(own[::-1], wanted[::-1], strict=False)
    if len(own) > len(wanted) or any(n not in (1, length) for n, length in pairs):
        raise ValueError(
            f"A limit of {text} has the shape {given}, which does not broadcast to "
            f"{axes.batch if rows == 1 else wanted}. Its axes must be those of x before the last, "
            "and then one for the rule's rows if it has several, as in limit[:, None]."
        )
    tensor = pt.specify_broadcastable(tensor, *(i for i, n in enumerate(own) if n == 1))
    return tensor + np.zeros(rows)


def _are_equal(lower: Any, upper: Any) -> bool:
    if is_tensor(lower) or is_tensor(upper):
        return lower is upper
    return np.shape(lower) == np.shape(upper) and bool(np.array_equal(lower, upper))


def _as_moving(rule: Rule, labels: Labels, axes: Axes) -> MovingRule | None:
    """Return the rule with its limits as tensors, or None if each row has one fixed number."""
    if rule.build not in (_bounds, _total, _linear):
        return None
    of, *others, lower, upper = rule.arguments
    rows = rule.build(labels, rule.text, of, *others, *read_ends(None, 0))

    def moves(limit: Any) -> bool:
        return is_tensor(limit) or limit.ndim > 1 or (len(rows) == 1 and limit.size > 1)

    if not moves(lower) and not moves(upper):
        return None
    chosen = Selection(rows.A, [label.removesuffix(" <= 0") for label in rows.labels])
    limits: list = []
    for limit, open_end in ((lower, -np.inf), (upper, np.inf)):
        if not is_tensor(limit) and np.isinf(np.asarray(limit)).all():
            limits.append(None)
            continue
        plain = _unlabelled(rule.text, limit, chosen, open_end if of is None else None, axes)
        limits.append(_shaped(rule.text, plain, len(rows), axes))
    low, high = limits
    return MovingRule(
        rule.text, rows.A, chosen.labels, high if _are_equal(lower, upper) else low, high
    )


def _require_points(fixed: ConstraintSet, moving: list[MovingRule], axes: Axes) -> None:
    """Refuse rules that clash for some member of the batch. Random limits are left out."""
    known: list[tuple] = []
    for rule in moving:
        ends = []
        for limit, open_end in ((rule.lower, -np.inf), (rule.upper, np.inf)):
            (value,) = evaluate([limit]) if limit is not None and is_known(limit) else [open_end]
            if np.isnan(value).any():
                raise ValueError(f"A limit of {rule.text} is NaN.")
            ends.append(np.broadcast_to(value, (*axes.batch, len(rule.names))))
        known.append((rule, *ends))
    seen = set()
    for member in np.ndindex(axes.batch if moving else ()):
        parts = [
            ConstraintSet.between(rule.matrix, lower[member], upper[member], rule.names, rule.text)
            for rule, lower, upper in known
        ]
        rules = ConstraintSet.intersection([fixed, *parts])
        if (key := tuple(rules.labels)) not in seen:
            seen.add(key)
            require_point(rules)


def read_linear_rules(
    constraints: Any, labels: Labels, axes: Axes
) -> tuple[ConstraintSet, list[MovingRule]]:
    """Return the rules with fixed limits as one set, and the others, once they can all hold."""
    pairs = [(rule, _as_moving(rule, labels, axes)) for rule in flatten(constraints)]
    fixed = compile_rules([rule for rule, moving in pairs if moving is None], labels)
    if fixed.curved:
        raise ValueError(
            f"project takes linear rules, and {fixed.curved[0].label} is not one. Give that rule "
            "to fp.Constrained."
        )
    moving = [moving for _, moving in pairs if moving is not None]
    _require_points(fixed, moving, axes)
    return fixed, moving
