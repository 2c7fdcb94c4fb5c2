"""What a formula multiplies together: numbers, factors and splines."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import FactorValues, ModelSpec
from formulaic.transforms import C
from formulaic.utils.cast import as_columns
from scipy import sparse

from fatso_pm.design.expressions import Categories, Expression
from fatso_pm.design.frames import is_date, merely_sorted, numeric, plain
from fatso_pm.design.splines import SplineBasis
from fatso_pm.errors import listing

# A row computed alone may differ by this share of the column's size, through rounding.
ROUNDING = 1e-9
# Below this, a float holds every whole number exactly.
EXACT_INTEGERS = 2**53


def _series(expression: Expression, value: Any, rows: int) -> pd.Series:
    """Return an expression's value as a Series with one entry for each row, in their order."""
    if np.shape(value) != (rows,):
        raise ValueError(
            f"{expression.text!r} must give one value for each of {rows} rows; got the shape "
            f"{np.shape(value)}."
        )
    if isinstance(value, pd.Series) and value.index.equals(pd.RangeIndex(rows)):
        return value
    if isinstance(value, pd.Series) and pd.RangeIndex(rows).isin(value.index).all():
        value = value.loc[range(rows)]  # as pandas would, after a sort or a groupby
    return pd.Series(value, name=expression.text).reset_index(drop=True)


def evaluated(expression: Expression, frame: pd.DataFrame) -> Any:
    """Return `Categories` of a Series, a Series of numbers, or formulaic's dict of columns."""
    value = expression.evaluate(frame)
    if isinstance(value, Categories):
        return value._replace(data=_series(expression, value.data, len(frame)))
    if isinstance(value, FactorValues) and (encode := value.__formulaic_metadata__.encoder):
        value = encode(value, False, [], {}, ModelSpec(formula=[], output="pandas"))
        value = FactorValues(value, spans_intercept=False, encoded=False, kind="numerical")
    value = as_columns(value)
    if isinstance(value, dict):
        return value
    column = plain(_series(expression, getattr(value, "__wrapped__", value), len(frame)))
    return column if column.dtype == float or is_date(column) else Categories(column)


def _numbers(expression: Expression, value: Any, rows: int) -> np.ndarray:
    """Return a result of `evaluated` as a matrix of floats."""
    value = value.data if isinstance(value, Categories) else value
    columns = value.values() if isinstance(value, dict) else [value]
    series = (_series(expression, getattr(v, "__wrapped__", v), rows) for v in columns)
    return np.column_stack([numeric(expression.text, column) for column in series])


@dataclass(frozen=True, eq=False)
class Numeric:
    """One or more columns of numbers.

    ``rowwise`` says whether each row's value comes from that row alone, ``width`` counts the
    columns, and ``indicator`` says whether there is only one, of zeros and ones.
    """

    expression: Expression
    rowwise: bool = True
    width: int = 1
    indicator: bool = False

    @property
    def name(self) -> str:
        """The predictor as the formula spells it."""
        return self.expression.text

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        """Return a row for each row of the frame."""
        return _numbers(self.expression, evaluated(self.expression, frame), len(frame))

    def basis(self, values: np.ndarray, reduced: bool) -> np.ndarray:
        """Return the columns, ``reduced`` by the one that other terms stand in for."""
        return values[:, 1:] if reduced else values


@dataclass(frozen=True, eq=False, kw_only=True)
class Spline(Numeric):
    """A B-spline. Its coefficients are control points, whose order and curvature it inherits.

    Without ``first_column``, the first control point is 0, like a reference level.
    """

    knots: np.ndarray
    degree: int
    extrapolation: str
    first_column: bool

    @property
    def size(self) -> int:
        """The number of control points."""
        return len(self.knots) - self.degree - 1

    @property
    def continuous(self) -> bool:
        """Whether the curve cannot jump: no inner knot is repeated more often than the degree."""
        _, counts = np.unique(self.knots, return_counts=True)
        repeats = counts[1:-1]
        return bool(self.degree > 0 and repeats.max(initial=0) <= self.degree)

    @property
    def positions(self) -> np.ndarray:
        """Where the control points stand: Greville's averages of the knots."""
        window = max(self.degree, 1)
        return np.convolve(self.knots[1:], np.ones(window) / window, "valid")[: self.size]


@dataclass(frozen=True, eq=False)
class Factor:
    """Categories. ``levels`` are those that occur, in the order of the ``declared`` ones.

    ``ordered`` is false if that order is only the alphabet's. ``codings`` holds the columns of
    each level, in full and reduced by one.
    """

    expression: Expression
    levels: list
    declared: list
    ordered: bool
    rowwise: bool = True
    codings: tuple[sparse.csr_array, ...] = ()

    @property
    def name(self) -> str:
        """The predictor as the formula spells it."""
        return self.expression.text

    @property
    def positions(self) -> np.ndarray:
        """Where the levels stand: at their values if those are numbers, or else evenly."""
        levels = pd.Index(self.levels)
        if levels.dtype.kind in "iuf" and levels.is_monotonic_increasing:
            return levels.to_numpy(float)
        if levels.dtype.kind in "iuf" and levels.is_monotonic_decreasing:
            return -levels.to_numpy(float)
        return pd.Index(self.declared).get_indexer(levels).astype(float)

    def values(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the number of each row's level."""
        value = evaluated(self.expression, frame)
        column = value.data if isinstance(value, Categories) else value
        codes, present = pd.factorize(column)
        if (codes < 0).any():
            raise ValueError(
                f"The level of {self.name!r} is undefined in {(codes < 0).sum()} rows."
            )
        place = {level: i for i, level in enumerate(self.levels)}
        if new := [level for level in present if level not in place]:
            raise unseen(self.name, new, self.levels)
        return np.array([place[level] for level in present])[codes]

    def basis(self, values: np.ndarray, reduced: bool) -> np.ndarray:
        """Return the columns for numbered levels, ``reduced`` by one or in full."""
        return self.coding(reduced)[values].toarray()

    def coding(self, reduced: bool) -> sparse.csr_array:
        """Return the columns of each level, ``reduced`` by one or in full."""
        in_full, less_one = self.codings
        return less_one if reduced else in_full

    def coded(self, state: Any) -> "Factor":
        """Return the factor with the contrasts that formulaic chose for it."""
        matrices = (state.get_coding_matrix(reduced_rank=reduced) for reduced in (False, True))
        return replace(
            self, codings=tuple(sparse.csr_array(np.asarray(m, float)) for m in matrices)
        )


Predictor = Numeric | Factor


class ReadPredictor(NamedTuple):
    """A predictor, its ``values`` at the training rows, and one row for formulaic to name."""

    predictor: Predictor
    values: np.ndarray
    example: Any


def unseen(name: str, new: Any, known: Any) -> ValueError:
    """Build the error for levels that no training row had."""
    return ValueError(
        f"{name!r} has levels that the model has not seen: {listing(new)}. "
        f"It knows {listing(known)}."
    )


def _factor(expression: Expression, value: Categories, frame: pd.DataFrame) -> Factor:
    """Find a factor's levels in the training rows, and refuse stray values or a single level."""
    column = value.data
    name = expression.text
    if not isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.kind not in "iub":
        column = plain(column)
    # Integer columns are computed with as floats, and their levels should read 1990, not 1990.0.
    whole = all(frame[source].dtype.kind in "iub" for source in expression.columns)
    if (
        whole
        and column.dtype == float
        and (column % 1 == 0).all()
        and column.abs().max() < EXACT_INTEGERS
    ):
        column = column.astype(int)
    given = value.levels is not None
    declared = list(value.levels if given else pd.Categorical(column).categories)
    present = set(column.dropna().unique())
    if stray := present - set(declared):
        raise ValueError(
            f"{name!r} meets values outside its levels: {listing(sorted(stray, key=str))}."
        )
    levels = [level for level in dict.fromkeys(declared) if level in present]
    if len(levels) == 1 and column.notna().all():
        raise ValueError(f"{name!r} is constant: its only level is {listing(levels)}.")
    return Factor(expression, levels, declared, ordered=given or not merely_sorted(column))


def is_rowwise(
    predictor: Predictor,
    frame: pd.DataFrame,
    values: np.ndarray,
    company: pd.DataFrame | None = None,
) -> bool:
    """Compute the extreme rows alone, and half the rows backwards, to see if they change.

    With ``company``, those rows stand beside them. That shows up a function such as a cap on
    outliers, which does nothing until a new row meets the training rows.
    """
    columns = list(predictor.expression.columns)
    n = len(frame)
    singles = {0, n - 1}
    for column in (*(frame[name] for name in columns), values.reshape(n, -1)[:, 0]):
        ranks, _ = pd.factorize(column, sort=True)
        singles |= {int(ranks.argmin()), int(ranks.argmax())}
    with suppress(ValueError):
        for rows in [np.array([row]) for row in singles] + [np.arange(n)[::-2]]:
            parts = [frame[columns].iloc[rows]]
            if company is not None:
                parts.append(company[columns])
            again = predictor.values(pd.concat(parts, ignore_index=True))
            tolerance = ROUNDING * np.maximum(np.abs(values).max(0), np.abs(again).max(0))
            if not (np.abs(again[: len(rows)] - values[rows]) <= tolerance).all():
                return False
        return True
    return False


def read_predictor(expression: Expression, frame: pd.DataFrame) -> ReadPredictor:
    """Evaluate an expression on the training rows, and tell which kind of predictor it is."""
    value = evaluated(expression, frame)
    predictor: Predictor
    if isinstance(value, Categories):
        predictor = _factor(expression, value, frame)
        values = predictor.values(frame)
        options = {"levels": predictor.levels, "spans_intercept": value.spans_intercept}
        example = C(pd.Series(predictor.levels[:1]), value.contrasts, **options)
    else:
        values = _numbers(expression, value, len(frame))
        example = np.zeros(1)
        width = values.shape[1]
        indicator = width == 1 and bool(np.isin(values, [0, 1]).all())
        predictor = Numeric(expression, width=width, indicator=indicator)
        if isinstance(value, dict):
            metadata = FactorValues(value).__formulaic_metadata__
            example = FactorValues(dict.fromkeys(value, example), metadata=metadata)
        if isinstance(basis := getattr(value, "__wrapped__", None), SplineBasis):
            predictor = Spline(expression, width=width, first_column=0 in basis, **vars(basis))
    if expression.code is not None and np.isfinite(values).all():
        predictor = replace(predictor, rowwise=is_rowwise(predictor, frame, values))
    return ReadPredictor(predictor, values, example)
