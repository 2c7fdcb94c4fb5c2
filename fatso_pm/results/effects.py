"""The mean response as one column of the data varies. See docs/mathematics.md, "Effects"."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from fatso_pm.design.dataset import ArrayEncoder, is_frame
from fatso_pm.design.frames import as_frame, plain
from fatso_pm.errors import listing, unknown
from fatso_pm.problem import Problem
from fatso_pm.results.naming import coefficient_draws, is_without_intercept, require_same_data
from fatso_pm.results.reporting import interval_ends

POINTS = 50  # on a curve
FEW_VALUES = 10  # with more, a count gets an even grid, and a `by` its quartiles
QUARTILES = [0.25, 0.5, 0.75]
# Work is draws times rows times points. Draws are thinned towards the usual amount, a few seconds'.
USUAL_WORK, MAX_WORK, LEAST_DRAWS = 10**9, 2 * 10**10, 500
AT_ONCE = 10**7  # draws times rows
RESULTS = ["mean", "lower", "upper"]


class Effect(NamedTuple):
    """A ``table`` whose columns are the group, if there is one, the column, and the `RESULTS`."""

    table: pd.DataFrame
    is_curve: bool


class _Rows(NamedTuple):
    """The rows to average over, and the part of the model that the varied columns reach.

    ``encoder`` builds the columns ``places`` of ``X`` from the data's own columns in ``frame``.
    """

    X: Any
    offset: np.ndarray
    shares: np.ndarray
    encoder: Any
    places: list[int]
    frame: pd.DataFrame


def _predictors(encoder: Any) -> list:
    return [predictor for term in encoder.terms for predictor in term.predictors]


def _data_column(encoder: Any, name: Any) -> str:
    """Return the data's column, given its name or that of a factor or a spline made from it."""
    columns = encoder.names if isinstance(encoder, ArrayEncoder) else list(encoder.dtypes)
    if not isinstance(name, str | int):
        raise TypeError(
            f"column and by each name one column, and points go in `values`; got {name!r}."
        )
    if str(name) in columns:
        return str(name)
    for predictor in _predictors(encoder):
        if predictor.name == name and len(predictor.expression.columns) == 1:
            return next(iter(predictor.expression.columns))
    raise unknown("column among the model's predictors:", name, columns)


def _rows(problem: Problem, columns: list[str], data: Any) -> _Rows:
    encoder = problem.new_data.encoder
    if is_frame(data) and (training := getattr(encoder, "training", None)) is not None:
        # The columns that are about to be set need not be there.
        data = as_frame(data).assign(**{name: training[name].iloc[0] for name in columns})
    X, offset = problem.rows_to_predict(data, None)
    mass = problem.response.mass if data is None else np.ones(X.shape[0])
    if isinstance(encoder, ArrayEncoder):
        places = [encoder.names.index(name) for name in columns]
        X = sparse.csr_array(X) if sparse.issparse(X) else X
        values = X[:, places].toarray() if sparse.issparse(X) else X[:, places]
        frame = pd.DataFrame(values.astype(float), columns=columns)
        return _Rows(X, offset, mass / mass.sum(), ArrayEncoder(columns), places, frame)
    if data is None and encoder.training is None:
        raise ValueError(
            "This regression was stored without its data's own columns. Pass the rows to average "
            "over as `data`."
        )
    encoder = encoder.reading(set(columns))
    frame = (encoder.training if data is None else as_frame(data))[list(encoder.dtypes)]
    places = [j for term in encoder.terms for j in term.columns]
    return _Rows(X, offset, mass / mass.sum(), encoder, places, frame)


def _observed(problem: Problem, rows: _Rows, name: str) -> pd.Series:
    """Return a column's training values where they are at hand, so that curves span those."""
    training = getattr(problem.new_data.encoder, "training", None)
    return (rows.frame if training is None else training)[name]


def _levels(encoder: Any, column: pd.Series) -> list | None:
    """Return a column's values in the model's order, or None if it is a measurement."""
    values = list(pd.Categorical(column).remove_unused_categories().categories)
    for factor in _factors(encoder, str(column.name)):
        if set(factor.levels) == set(values):
            return sorted(values, key=factor.levels.index)
        if len(factor.levels) == len(values):
            return values
    is_measured = len(values) > 2 and column.dtype.kind in "iufmM"
    return None if is_measured else values


def _factors(encoder: Any, name: str) -> list:
    """Return the factors that are made from a column."""
    readers = (p for p in _predictors(encoder) if name in p.expression.columns)
    return [predictor for predictor in readers if hasattr(predictor, "levels")]


def _grid(encoder: Any, column: pd.Series) -> list:
    """Span a measurement's range. A small count keeps to its own values."""
    is_count = column.dtype.kind in "iu" and np.ptp(column) <= FEW_VALUES
    if types.is_numeric_dtype(column) and not is_count and not _factors(encoder, str(column.name)):
        return np.linspace(column.min(), column.max(), POINTS).tolist()
    # A value between the observed ones could make a level that the model has not seen.
    observed = column.drop_duplicates().sort_values()
    return observed.iloc[np.unique(np.linspace(0, len(observed) - 1, POINTS).astype(int))].tolist()


def _groups(encoder: Any, column: pd.Series) -> list:
    if (levels := _levels(encoder, column)) is not None:
        return levels
    if column.nunique() > FEW_VALUES:
        column = column.quantile(QUARTILES, interpolation="lower")
    return column.drop_duplicates().sort_values().tolist()


def _given(name: str, values: Any) -> list:
    values = [values] if np.ndim(values) == 0 else list(values)
    if not values or np.ndim(values) > 1 or plain(pd.Series(values)).isna().any():
        raise ValueError(f"values must list some values of {name!r}; got {listing(values)}.")
    return values


def _thinned(b: np.ndarray, rows: int, points: int) -> np.ndarray:
    draws = min(len(b), max(LEAST_DRAWS, USUAL_WORK // (rows * points)))
    if draws * rows * points > MAX_WORK:
        raise ValueError(
            f"An effect is limited to {MAX_WORK // draws:,} rows times points, and this has "
            f"{rows:,} rows at {points:,}. Pass fewer `values`, or a sample of the rows as `data`."
        )
    return b[np.linspace(0, len(b) - 1, draws).astype(int)]


def _averages(problem: Problem, b: np.ndarray, rows: _Rows, settings: list[dict]) -> np.ndarray:
    """Return the mean response over the rows, under each setting of their columns and each draw."""
    averages, step = np.zeros((len(settings), len(b))), AT_ONCE // len(b) + 1
    slopes = b[:, rows.places]
    # A row for each setting, so that an error lists each bad value once.
    rows.encoder.encode(pd.DataFrame([rows.frame.iloc[0].to_dict() | each for each in settings]))
    for start in range(0, len(rows.frame), step):
        some = slice(start, start + step)
        frame = rows.frame.iloc[some].reset_index(drop=True)
        eta = problem.linear_predictor(b, rows.X[some], rows.offset[some])
        of_others = eta - slopes @ rows.encoder.encode(frame).T
        for i, setting in enumerate(settings):
            changed = pd.DataFrame(dict(frame.items()) | setting, frame.index)
            mean = problem.family.mean(of_others + slopes @ rows.encoder.encode(changed).T)
            averages[i] += mean @ rows.shares[some]
    if lost := [settings[i] for i in np.flatnonzero(~np.isfinite(averages).all(1))]:
        raise ValueError(
            f"The model has no finite mean at {listing(lost, 3)}. Pass other `values`."
        )
    return averages


def effect(
    problem: Problem, idata: Any, column: Any, by: Any, values: Any, prob: Any, data: Any
) -> Effect:
    """Return an effect, given the arguments of `Regression.effect`."""
    draws = coefficient_draws(problem, idata)
    require_same_data(problem, idata)
    if is_without_intercept(problem, idata):
        raise ValueError(
            "Without its intercept the linear predictor gives no mean response. In your model, "
            "predict at changed rows with reg.set_data; or see reg.predict(kind='link')."
        )
    if problem.rows is None:
        raise ValueError("An effect averages over rows, and an estimate has none.")
    ends, encoder = interval_ends(prob), problem.new_data.encoder
    names = [_data_column(encoder, name) for name in ([column] if by is None else [by, column])]
    if len(set(names)) < len(names):
        raise ValueError(f"by must be another column than {column!r}.")
    rows = _rows(problem, names, data)
    *group, varied = (_observed(problem, rows, name) for name in names)
    levels = _levels(encoder, varied)
    values = levels or _grid(encoder, varied) if values is None else _given(names[-1], values)
    cells = list(product(*(_groups(encoder, each) for each in group), values))

    b = _thinned(draws.reshape(-1, problem.size), len(rows.frame), len(cells))
    averages = _averages(problem, b, rows, [dict(zip(names, cell, strict=True)) for cell in cells])
    labels = [f"{name} (column)" if name in RESULTS else name for name in names]
    table = pd.DataFrame(cells, columns=labels)
    table[RESULTS] = np.c_[averages.mean(1), np.quantile(averages, ends, axis=1).T]
    return Effect(table, is_curve=levels is None)
