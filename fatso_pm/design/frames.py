"""Turn columns as people keep them into plain ones, or say what is wrong with them."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from fatso_pm.constraints.labels import require_unique
from fatso_pm.errors import listing, unknown

# Text is a column of numbers, badly read, if more than this share of it parses as numbers.
NUMERIC_SHARE = 0.5
# Labels look like IDs if they have more values than half the rows, and more than this, which
# spares the factors of a tiny table.
FEW_LEVELS = 4
# Names such as id, index, "Unnamed: 0", patient_id, id_number and userID.
_ID_NAME = re.compile(r"(?i:^(id|index|row|rownames?|unnamed: \d+)$|[ _.]id$|^id[ _.])|[a-z]I[dD]$")


def _sorted_levels(column: pd.Series) -> pd.Series:
    """Sort the levels of a categorical that has no order, and leave any other column alone."""
    if not isinstance(column.dtype, pd.CategoricalDtype) or column.cat.ordered:
        return column
    return column.cat.reorder_categories(column.cat.categories.sort_values())


def _from_arrow(data: Any) -> Any:
    """Convert polars or Arrow data, and sort unordered levels, which come in the rows' order."""
    data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        for name in data.select_dtypes("category"):
            data[name] = _sorted_levels(data[name])
    return _sorted_levels(data) if isinstance(data, pd.Series) else data


def as_frame(data: Any) -> pd.DataFrame:
    """Return a pandas frame with text names. It may share the caller's data: never write to it."""
    if isinstance(data, Mapping):
        one_row = len(data) and all(map(types.is_scalar, data.values()))
        data = pd.DataFrame([dict(data)] if one_row else dict(data))
    elif hasattr(data, "to_pandas"):
        data = _from_arrow(data)
    if not isinstance(data, pd.DataFrame):
        raise TypeError(
            f"data must be a data frame or a dict of columns; got {type(data).__name__}. "
            "For arrays, use Regression.from_arrays."
        )
    names = [str(name) for name in data.columns]
    require_unique("the data's columns", names)
    return data.set_axis(names, axis=1)


def plain(column: pd.Series) -> pd.Series:
    """Return a column as float64, as a categorical, or as Python objects, with NaN for missing."""
    if isinstance(column.dtype, pd.ArrowDtype) and str(column.dtype).startswith("dictionary"):
        return pd.Series(_from_arrow(column.array.__arrow_array__()).array, column.index)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column
    if types.is_complex_dtype(column):
        raise ValueError(f"Column {column.name!r} holds complex numbers.")
    numbers = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty")
    if types.is_numeric_dtype(column) or types.infer_dtype(column) in numbers:
        return pd.Series(column.to_numpy(dtype=float, na_value=np.nan), column.index)
    if is_date(column):
        return column
    values = column.to_numpy(object, copy=True)
    blank = [isinstance(value, str) and not value.strip() for value in values]
    values[pd.isna(values) | np.array(blank, bool)] = np.nan
    return pd.Series(values, column.index, object, column.name)


def is_date(column: pd.Series) -> bool:
    """Say whether a column holds dates, times, durations or periods."""
    return types.infer_dtype(column).startswith(("date", "time", "period"))


def merely_sorted(column: pd.Series) -> bool:
    """Say whether the order of a column's levels may be just the alphabet's.

    ``astype("category")`` sorts too. That is accepted only for labels such as a, b, c or Q1, Q2.
    """
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.dtype == object
    levels = list(column.cat.categories)
    all_text = all(isinstance(level, str) for level in levels)
    if column.cat.ordered or not all_text or levels != sorted(levels):
        return False
    numbers = pd.Series(levels).str.extract(r"(\d+\.?\d*)", expand=False).astype(float)
    stem = len(os.path.commonprefix(levels))
    numbered_in_order = (numbers.diff()[1:] > 0).all()
    lettered = all(len(level) == stem + 1 for level in levels)
    return not (numbered_in_order or lettered)


def _numbers_as_text(values: pd.Series) -> bool:
    """Say whether most values are numbers, but for spaces, commas and signs such as % or $."""
    codes, distinct = pd.factorize(values.astype(str), use_na_sentinel=False)
    text = distinct.str.replace(r"[\s,%$€£]", "", regex=True)
    return bool(pd.to_numeric(text, errors="coerce").notna()[codes].mean() > NUMERIC_SHARE)


def _text_error(name: str, values: pd.Series, otherwise: str = "") -> ValueError:
    """Build the error for numbers stored as text. ``otherwise`` offers a second way out."""
    odd = values[pd.to_numeric(values, errors="coerce").isna()].unique()
    return ValueError(
        f"Column {name!r} holds numbers stored as text, such as {values.iloc[0]!r}"
        + (f", and {listing(odd, 3)} cannot be read as numbers" if len(odd) else "")
        + f". Convert it with pd.to_numeric{otherwise}."
    )


def check_predictor(name: str, column: pd.Series, *, swept_in: bool) -> None:
    """Refuse a column that would silently become something that nobody meant.

    ``swept_in`` says that the formula's dot brought the column in, rather than its name.
    """
    spelled = name if name.isidentifier() else f"`{name}`"
    leave_out = f'leave it out (". - {spelled}")' if swept_in else "leave it out"
    if is_date(column):
        raise ValueError(
            f"Column {name!r} holds dates or times: convert it to numbers, or {leave_out}."
        )
    if column.dtype == object and _numbers_as_text(column):
        raise _text_error(name, column, f", or write C({spelled}) if they are labels")
    if types.is_numeric_dtype(column):
        is_id = swept_in and _ID_NAME.search(name) and column.is_unique and (column % 1 == 0).all()
        to_use = "name it in the formula"
    else:
        many = column.nunique() > max(FEW_LEVELS, len(column) / 2)
        is_id = many and (swept_in or column.dtype == object)
        to_use = f"write C({spelled})"
    if is_id:
        raise ValueError(
            f"Column {name!r} looks like an ID or a date: it has {column.nunique()} different "
            f"values in {len(column)} rows. To fix this, {leave_out}; to use it all the same, "
            f"{to_use}."
        )
    if column.dtype == object:
        require_distinct(name, column.unique(), f"or write C({spelled}) to keep them apart")


def require_distinct(name: str, levels: Any, way_out: str) -> None:
    """Refuse levels that differ only by spaces, by Unicode's forms or by letter case."""
    levels = pd.Series(levels, dtype=object).map(str)
    tidy = levels.str.normalize("NFKC").str.strip()
    if len(twins := levels[tidy.duplicated(keep=False)]):
        raise ValueError(
            f"Column {name!r} spells one level in several ways: {listing(twins)}. Clean it, "
            f"as with .str.strip(), {way_out}."
        )
    if len(twins := levels[tidy.str.casefold().duplicated(keep=False)]):
        raise ValueError(
            f"Column {name!r} has levels that differ only by letter case: {listing(twins)}. "
            "If they are one level, clean it with .str.lower(). If they differ, as genotypes do, "
            f"make the column categorical, {way_out}."
        )


def numeric(name: str, column: pd.Series) -> np.ndarray:
    """Return a column that must hold numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = plain(column.astype(object))
    if not types.is_numeric_dtype(column):
        present = column.dropna()
        if not is_date(column) and _numbers_as_text(present):
            raise _text_error(name, present)
        raise ValueError(f"Column {name!r} must hold numbers; got {listing(present.unique(), 3)}.")
    return column.to_numpy(dtype=float)


def aligned(name: str, value: Any, frame: pd.DataFrame | None, index: pd.Index) -> pd.Series:
    """Return one value for each row, from a column's name, a Series or an array."""
    if isinstance(value, str):
        if frame is None or value not in frame.columns:
            raise unknown(f"column for {name}", value, [] if frame is None else frame.columns)
        value = frame[value]
    if hasattr(value, "to_pandas"):
        value = _from_arrow(value)
    if isinstance(value, pd.DataFrame) and value.shape[1] == 1:
        value = value.iloc[:, 0]
    if not isinstance(value, pd.Series | pd.Categorical):
        if np.ma.isMaskedArray(value):
            value = np.ma.filled(value.astype(object), np.nan)
        value = np.asarray(value)
        if value.ndim == 0 and name != "y":
            value = np.full(len(index), value)
        if value.shape[1:] == (1,):
            value = value[:, 0]
    if value.shape != (len(index),):
        raise ValueError(
            f"{name} needs one value for each of {len(index)} rows; got shape {value.shape}."
        )
    if isinstance(value, pd.Series) and frame is not None and not value.index.equals(index):
        if index.is_unique and index.isin(value.index).all():
            value = value.loc[index]
        else:
            raise ValueError(
                f"The index of {name} does not match the data's. Align them, or pass "
                f"{name}.to_numpy() to match rows by position."
            )
    return pd.Series(value).reset_index(drop=True)


def vector(name: str, value: Any, frame: pd.DataFrame | None, index: pd.Index) -> pd.Series:
    """Return the `aligned` values as a `plain` column."""
    return plain(aligned(name, value, frame, index))


def complete_rows(missing: dict[str, np.ndarray], index: pd.Index, policy: str) -> np.ndarray:
    """Mark the rows with no missing value; under ``policy="raise"`` that must be all of them."""
    absent = np.zeros(len(index), bool)
    for mask in missing.values():
        absent |= mask
    if absent.any() and policy != "drop":
        names = [name for name, mask in missing.items() if mask.any()]
        advice = ', or pass missing="drop" to leave those rows out' if policy == "raise" else ""
        raise ValueError(
            f"Missing values in {listing(names)}, in {absent.sum()} of {len(index)} rows "
            f"({listing(index[absent], 3)}). Fill them in{advice}."
        )
    if absent.all():
        empty = [name for name, mask in missing.items() if len(mask) and mask.all()]
        raise ValueError(
            "The data have no complete rows" + (f": {listing(empty)} is empty." if empty else ".")
        )
    return ~absent
