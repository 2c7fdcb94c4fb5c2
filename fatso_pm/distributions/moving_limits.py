"""Linear rules whose limits differ across a batch, or move with data or random variables."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.xtensor.type import XTensorVariable, as_xtensor
from scipy import sparse

from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.labels import Labels, Selection
from fatso_pm.constraints.limits import by_label, is_tensor, read_ends
from fatso_pm.constraints.rules import Rule, _bounds, _linear, _total, compile_rules, flatten
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.arguments import along_dims, dims_in_model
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


def _batch_coords(index: pd.Index, axes: Axes) -> set[tuple]:
    """Return the coords of the axis before the last; if it has no name, all that it might have."""
    model = pm.Model.get_context(error_if_none=False)
    if model is None or not axes.batch:
        return set()
    if own := model.coords.get(axes.dims[-2]):
        return {own}
    return {labels for labels in model.coords.values() if labels and set(labels) & set(index)}


def _in_batch_order(text: str, table: Any, axes: Axes) -> Any:
    """Put the rows of a Series or a frame in the order of the coords that they are labelled by."""
    candidates = _batch_coords(table.index, axes)
    matching = [labels for labels in candidates if set(labels) <= set(table.index)]
    if len(matching) == 1 and table.index.is_unique:
        return table.loc[list(matching[0])]
    if not candidates or table.index.equals(pd.RangeIndex(len(table))):
        return table  # there is nothing to align it with, or it has only pandas' own numbering
    wanted = " or ".join(f"[{listing(labels)}]" for labels in candidates)
    raise ValueError(
        f"{text} has limits for {listing(table.index)}, which do not match the coords {wanted}. "
        "It needs one for each entry of the axis before the last, which dims may name."
    )


def _with_model_dims(text: str, limit: Any, rows: int, axes: Axes) -> Any:
    """Attach the dims that the model has for a variable, where they say which axes it is on."""
    own = dims_in_model(limit)
    if own and set(own) <= set(axes.dims):
        return as_xtensor(limit, dims=own)
    # Other dims are the rows' or an unnamed batch's, and then the lengths must tell which.
    if not own or axes.dims[-1] in (None, *own) or None not in axes.dims:
        return limit
    if lengths_of(limit) != axes.batch:
        return limit
    if rows > 1 and rows == axes.batch[-1]:
        raise ValueError(
            f"A limit of {text} has the dims {own}, whose length fits both the rule's rows and "
            "the batch. Name every axis of x in dims."
        )
    return limit[..., None]


def _by_dims(text: str, limit: XTensorVariable, rows: sparse.csr_array, axes: Axes) -> Any:
    """Give a `pymc.dims` variable the tensor's axes, with the rule's rows on the last."""
    if stray := [dim for dim in limit.dims if dim not in axes.dims]:
        raise ValueError(
            f"A limit of {text} has the dims {listing(stray)}. Name every axis of x in dims, or "
            "pass the limit's .values to match axes by position."
        )
    tensor = along_dims(limit, axes.dims)
    if axes.dims[-1] not in limit.dims:
        return tensor
    if (np.diff(rows.indptr) != 1).any():
        raise ValueError(
            f"{text} joins coefficients, so its limit cannot vary by {axes.dims[-1]!r}."
        )
    return tensor[..., rows.indices]


def _unlabelled(text: str, limit: Any, chosen: Selection, unlisted: Any, axes: Axes) -> Any:
    """Return a limit as an array or a plain tensor, with any labels followed."""
    if hasattr(limit, "create_variable"):
        raise TypeError(f"A limit of {text} is a Prior, which only a Factory can add to a model.")
    if isinstance(limit, pt.TensorVariable):
        limit = _with_model_dims(text, limit, len(chosen), axes)
    if isinstance(limit, XTensorVariable):
        return _by_dims(text, limit, chosen.matrix, axes)
    if isinstance(limit, pd.DataFrame):
        rows = _in_batch_order(text, limit, axes).iterrows()
        return np.array([by_label(text, row, chosen, unlisted) for _, row in rows])
    if not isinstance(limit, pd.Series):
        return limit
    if (len(chosen) == 1 and len(limit) > 1) or _is_by_batch(limit, chosen, axes):
        return _in_batch_order(text, limit, axes).to_numpy()[:, None]
    return by_label(text, limit, chosen, unlisted)


def _is_by_batch(limit: Any, chosen: Selection, axes: Axes) -> bool:
    """Say whether a limit is labelled by members of the batch, and not by coefficients."""
    if not isinstance(limit, pd.Series) or isinstance(limit.index, pd.RangeIndex):
        return False
    if any(chosen.named(label) is not None for label in limit.index):
        return False
    return any(set(labels) & set(limit.index) for labels in _batch_coords(limit.index, axes))


def _shaped(text: str, limit: Any, rows: int, axes: Axes, has_rows: bool) -> Any:
    """Return a limit with the rows on its last axis. That of a single row need not have one."""
    tensor = limit.astype("float64") if is_tensor(limit) else constant(limit)
    given = lengths_of(tensor)
    if not given or (rows == 1 and len(given) <= len(axes.batch) and not has_rows):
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
    chosen = Selection(rows.A, [label.removesuffix(" <= 0") for label in rows.labels])

    def moves(limit: Any) -> bool:
        if is_tensor(limit) or limit.ndim > 1 or _is_by_batch(limit, chosen, axes):
            return True
        return len(rows) == 1 and limit.size > 1

    if not moves(lower) and not moves(upper):
        return None
    limits: list = []
    for limit, open_end in ((lower, -np.inf), (upper, np.inf)):
        if not is_tensor(limit) and np.isinf(np.asarray(limit)).all():
            limits.append(None)
            continue
        plain = _unlabelled(rule.text, limit, chosen, open_end if of is None else None, axes)
        limits.append(_shaped(rule.text, plain, len(rows), axes, has_rows=plain is not limit))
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
