"""The numbers in a rule, which go by their labels where they have any."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.constraints.labels import Selection, require_unique
from fatso_pm.errors import floats, listing, unknown


def is_tensor(value: Any) -> bool:
    """Say whether a limit is part of a PyMC model, or is a ``Prior`` that will be."""
    # PyTensor's variables have an owner, and so has a Series with that label.
    is_variable = hasattr(value, "owner") or hasattr(value, "create_variable")
    return is_variable and not isinstance(value, pd.Series | pd.DataFrame)


def labelled(values: Any) -> Any:
    """Return numbers as an array, or as a Series or a frame if they carry labels."""
    if hasattr(values, "to_pandas") and getattr(values, "ndim", 0) in (1, 2):
        values = values.to_pandas()  # from xarray
    if isinstance(values, pd.DataFrame):
        return values.astype(float)
    if isinstance(values, Mapping | pd.Series):
        return pd.Series(values, dtype=float, copy=True)
    return floats(values)


def _read_end(end: Any, open_end: float) -> Any:
    if is_tensor(end):
        return end
    items = list(end.values()) if isinstance(end, Mapping) else end
    if isinstance(items, list | tuple) and any(map(is_tensor, items)):
        raise TypeError(
            "A list or a dict of limits must hold numbers. Give a variable a rule of its own, as "
            "in bounds('tv', upper=cap), or join the limits with pytensor.tensor.stack."
        )
    values = labelled(open_end if end is None else end)
    if isinstance(values, pd.Series) and values.isna().any():
        missing = listing(values.index[values.isna()])
        raise ValueError(f"Bounds must be numbers that can be met; got NaN for {missing}.")
    return values


def read_ends(lower: Any, upper: Any) -> tuple[Any, Any]:
    """Check a lower and an upper bound, of which one may be None. Tensors stay as they are."""
    ends = _read_end(lower, -np.inf), _read_end(upper, np.inf)
    low, high = (np.zeros(1) if is_tensor(end) else np.asarray(end) for end in ends)
    if not ((low < np.inf).all() and (high > -np.inf).all()):
        raise ValueError(f"Bounds must be numbers that can be met; got {lower!r} and {upper!r}.")
    if np.isinf(low).all() and np.isinf(high).all():
        raise ValueError("Give a finite lower or upper bound.")
    return ends


def by_label(text: str, values: Any, chosen: Selection, unlisted: float | None = None) -> Any:
    """Put labelled numbers in the order of a selection; ``unlisted`` fills in for any left out."""
    if not isinstance(values, pd.Series):
        return values
    places = [chosen.named(label) for label in values.index]
    if None in places and values.index.equals(pd.RangeIndex(len(chosen))):
        return values.to_numpy()  # pandas' own numbering, which labels nothing
    for label, place in zip(values.index, places, strict=True):
        if place is None:
            raise unknown(f"label in {text}:", label, chosen.labels)
    require_unique(text, [chosen.labels[place] for place in places if place is not None])
    absent = [label for i, label in enumerate(chosen.labels) if i not in places]
    if absent and unlisted is None:
        raise ValueError(f"{text} has no number for {listing(absent)}.")
    ordered = np.full(len(chosen), unlisted, dtype=float)
    ordered[np.array(places, dtype=int)] = values
    return ordered


def by_row(table: Any, *ends: Any) -> list:
    """Put bounds in a Series in the order of a frame's rows."""
    if not isinstance(table, pd.DataFrame):
        return list(ends)
    return [
        floats(_aligned(end, table.index)) if isinstance(end, pd.Series) else end for end in ends
    ]


def _aligned(end: pd.Series, index: pd.Index) -> pd.Series:
    if end.index.equals(index):
        return end
    if not end.index.is_unique or not index.isin(end.index).all():
        raise ValueError("The index of the bounds does not match the rows'. Align them.")
    return end.loc[index]


def sized(text: str, rows: int, *ends: Any) -> list[np.ndarray]:
    """Give each bound one number for each row."""
    for end in ends:
        if end.shape not in ((), (1,), (rows,)):
            raise ValueError(
                f"{text} has {rows} rows, but a bound has the shape {end.shape}. Only "
                "fp.project takes limits that differ across a batch."
            )
    return [np.broadcast_to(end, rows) for end in ends]
