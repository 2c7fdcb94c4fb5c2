"""A regression's checked data, from a formula, from arrays or from an estimate."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import linalg, sparse

from fatso_pm.constraints.labels import INTERCEPT, require_unique
from fatso_pm.design.frames import as_frame, complete_rows, numeric, plain, vector
from fatso_pm.design.grouping import Grouping
from fatso_pm.errors import floats, listing, one_of

if TYPE_CHECKING:
    from fatso_pm.design.terms import Term

# Knots and means are those of a table's long form. A longer one is thinned to about this length.
MAX_LONG_FORM = 10**6
# A column with more values than this (censored, transplanted, dead) is not a recoded event.
STATUS_CODES = 3
# A covariance may be asymmetric by this much in correlation, as after printing to several digits.
SYMMETRY_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ArrayEncoder:
    """Builds the fitted columns from a frame, by name, or from an array, by position."""

    names: list[str]

    @property
    def grouping(self) -> Grouping:
        """A term for each column."""
        p = len(self.names)
        return Grouping(self.names, np.arange(p), np.zeros(p, bool), {})

    @property
    def terms(self) -> list:
        """The terms of a formula, of which there are none."""
        return []

    def encode(self, data: Any) -> Any:
        """Return the design matrix for new rows."""
        if is_frame(data):
            frame = as_frame(data)
            if absent := [name for name in self.names if name not in frame.columns]:
                raise ValueError(f"The data lack the columns {listing(absent)}.")
            data = frame[self.names]
        X = _as_matrix(data)
        if X.shape[1] != len(self.names):
            raise ValueError(f"X must have {len(self.names)} columns; got {X.shape[1]}.")
        return X


@dataclass(frozen=True)
class Dataset:
    """The complete rows of a regression's data.

    Attributes
    ----------
    X, y
        The predictors, without an intercept, and the response. ``X`` may be the caller's own array.
    extras
        Other columns by their role, such as "weights".
    encoder
        Has the ``names`` of the columns of ``X``, and can ``encode`` new data in the same way.
    intercept
        Whether an intercept was asked for.
    kept
        Marks these rows among those given.
    terms
        The formula's terms, if there was one.
    index
        The index of all the rows given, if they came in a frame.
    """

    X: Any
    y: pd.Series
    extras: dict[str, pd.Series]
    encoder: Any
    intercept: bool
    kept: np.ndarray
    terms: list["Term"] = field(default_factory=list)
    index: pd.Index | None = None


def is_frame(data: Any) -> bool:
    """Say whether data have named columns."""
    return hasattr(data, "columns") or isinstance(data, dict)


def _as_matrix(X: Any) -> Any:
    """Return a numeric array, or a CSR or CSC matrix, without a copy where that is possible."""
    if sparse.issparse(X):
        return X if X.format in ("csr", "csc") else X.tocsc()
    if is_frame(X):
        frame = as_frame(X)
        if all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in frame.dtypes):
            return frame.to_numpy(dtype=float)
        for name in frame.select_dtypes("category"):
            raise ValueError(f"Column {name!r} is categorical: use a formula, which codes factors.")
        return np.column_stack([numeric(name, plain(frame[name])) for name in frame])
    X = floats(X) if np.ma.isMaskedArray(X) else np.asarray(X)
    if X.ndim != 2:
        raise ValueError(f"X must have two axes, rows by columns; got the shape {X.shape}.")
    return X if X.dtype.kind in "fiub" else _as_matrix(pd.DataFrame(X))


def _flawed(X: Any, names: list[str], test: Any) -> dict[str, np.ndarray]:
    """Mark, for each column that has any, the rows whose value passes ``test``."""
    # One product finds the columns worth a look, with no mask as large as X.
    with np.errstate(invalid="ignore", over="ignore"):
        suspects = np.flatnonzero(~np.isfinite(np.ones(X.shape[0]) @ X))
    block = X[:, suspects].toarray() if sparse.issparse(X) else X[:, suspects]
    return {names[j]: mask for j, mask in zip(suspects, test(block).T, strict=True) if mask.any()}


def require_finite(X: Any, names: list[str]) -> None:
    """Refuse missing and infinite values, naming their columns."""
    if bad := _flawed(X, names, np.isinf):
        raise ValueError(f"Infinite values in {listing(bad)}.")
    if bad := _flawed(X, names, np.isnan):
        raise ValueError(f"Missing or undefined values (NaN) in {listing(bad)}.")


def _select(columns: dict[str, pd.Series], keep: np.ndarray) -> dict[str, pd.Series]:
    return {name: column if keep.all() else column[keep] for name, column in columns.items()}


def _absent(columns: dict[str, pd.Series]) -> dict[str, np.ndarray]:
    """Mark the missing rows of each column."""
    return {name: np.asarray(pd.isna(column.array)) for name, column in columns.items()}


def _own_columns(frame: pd.DataFrame, value: Any, recoded: bool = False) -> list[str]:
    """Return the column that a value is, by name or as a Series, or that was ``recoded`` to it."""
    if isinstance(value, str):
        return [value] if value in frame else []
    if not isinstance(value, pd.Series) or (name := str(value.name)) not in frame:
        return []
    column = plain(frame[name])
    values = vector(name, value, frame, frame.index)
    pairs = pd.DataFrame({"column": column.array, "value": values.array}).drop_duplicates()
    recodes = recoded and len(pairs) <= STATUS_CODES and pairs["column"].is_unique
    return [name] if recodes or pairs["column"].equals(pairs["value"]) else []


def _outcomes(frame: pd.DataFrame, extras: dict[str, Any], response: list[str]) -> list[str]:
    """Return the columns that give the response away: the events, or the failures among trials."""
    if isinstance(event := extras.get("event"), np.ndarray | list):
        return [name for name in frame if np.array_equal(frame[name], event)]
    if "trials" not in extras or len(response) != 1 or response[0] not in frame:
        return _own_columns(frame, event, recoded=True)
    trials = vector("trials", extras["trials"], frame, frame.index)
    successes = plain(frame[response[0]])
    if trials.dtype != float or successes.dtype != float or not successes.any():
        return []
    failures = trials.to_numpy() - successes.to_numpy()
    others = (name for name in frame.select_dtypes("number") if name != response[0])
    return [name for name in others if np.array_equal(plain(frame[name]), failures, equal_nan=True)]


def _copies(columns: dict[str, pd.Series]) -> np.ndarray | None:
    """Return how often each row stands in the long form, or None if each does once."""
    given = [numeric(role, columns[role]) for role in ("weights", "trials") if role in columns]
    whole = [v for v in given if np.isfinite(v).all() and (v > 0).all() and (v % 1 == 0).all()]
    copies = np.prod(whole, axis=0)  # 1 if there are none
    if (copies == 1).all():
        return None
    return np.ceil(copies * min(1, MAX_LONG_FORM / copies.sum())).astype(int)


def from_formula(
    formula: str, data: Any, scope: Mapping[str, Any], extras: dict[str, Any], missing: str
) -> Dataset:
    """Read a formula, which may use the caller's variables in ``scope``.

    ``extras`` maps roles such as "weights" to column names or arrays.
    """
    from fatso_pm.design.formula import FormulaReader  # formulaic is slow to import

    frame = as_frame(data)
    reserved = [name for value in extras.values() for name in _own_columns(frame, value)]
    reader = FormulaReader(formula, frame, scope, reserved, partial(_outcomes, frame, extras))
    columns = {name: vector(name, value, frame, frame.index) for name, value in extras.items()}
    absent = _absent(reader.columns) | _absent(columns)
    keep = complete_rows(absent, frame.index, one_of("missing", missing, ["raise", "drop"]))
    # A row that counts for nothing must not bring a level or move a knot.
    for role in columns.keys() & {"weights", "trials"}:
        counted = keep & (numeric(role, columns[role]) != 0)
        keep = counted if counted.any() else keep
    columns = _select(columns, keep)
    y, X, encoder, intercept = reader.read(keep, _copies(columns))
    require_unique("the model's columns", encoder.names)
    return Dataset(X, y, columns, encoder, intercept, keep, encoder.terms, frame.index)


def _names(names: Any, own: Any, p: int) -> list[str]:
    """Return ``p`` labels: the ``names`` given, or the data's ``own``, or x0, x1 and so on."""
    if names is None and own is None:
        return [f"x{j}" for j in range(p)]
    names = own if names is None else names
    names = [names] if isinstance(names, str) else [str(name) for name in names]
    if len(names) != p:
        raise ValueError(f"names has {len(names)} entries, for {p} coefficients.")
    require_unique("names", names)
    return names


def from_arrays(
    X: Any, y: Any, names: Any, intercept: bool, extras: dict[str, Any], missing: str
) -> Dataset:
    """Read an array, a frame or a sparse matrix. Columns named by ``extras`` are not predictors."""
    frame = as_frame(X) if is_frame(X) else None
    if frame is not None:
        named = [value for value in (y, *extras.values()) if isinstance(value, str)]
        X = frame.drop(columns=named, errors="ignore")
        if copies := _own_columns(X, y) + _outcomes(X, extras, []):
            raise ValueError(
                f"The response cannot be a predictor too: drop {listing(copies)} from X."
            )
    own = getattr(X, "columns", None)
    X = _as_matrix(X)
    names = _names(names, own, X.shape[1])
    if intercept and INTERCEPT in names:
        raise ValueError(f"X has a column {INTERCEPT!r}: drop it, or pass intercept=False.")
    index = pd.RangeIndex(X.shape[0]) if frame is None else frame.index
    columns = {
        name: vector(name, value, frame, index) for name, value in {"y": y, **extras}.items()
    }
    absent = _flawed(X, names, np.isnan) | _absent(columns)
    keep = complete_rows(absent, index, one_of("missing", missing, ["raise", "drop"]))
    columns = _select(columns, keep)
    y = columns.pop("y").rename("y")
    if not keep.all():
        X = X[keep]
    own_index = None if frame is None else index
    return Dataset(X, y, columns, ArrayEncoder(names), intercept, keep, index=own_index)


def from_estimate(coef: Any, cov: Any, names: Any) -> Dataset:
    """Write ``(b - coef)' inv(cov) (b - coef) / 2`` as least squares with unit noise.

    With ``cov = L L'``, the design is ``X = inv(L)`` and the response is ``X @ coef``.
    """
    coef = pd.Series(coef) if isinstance(coef, Mapping) else coef
    own: Any = coef.index if isinstance(coef, pd.Series) else getattr(cov, "columns", None)
    if isinstance(coef, pd.Series) and isinstance(cov, pd.DataFrame):
        if absent := [name for name in own if name not in cov.index or name not in cov.columns]:
            raise ValueError(f"cov lacks the rows or columns {listing(absent)}.")
        cov = cov.loc[own, own]
    coef = np.atleast_1d(floats(coef))
    cov = np.atleast_2d(floats(cov))
    if coef.ndim != 1 or cov.shape != (len(coef),) * 2:
        raise ValueError(f"cov must be square and match coef; got {cov.shape} and {coef.shape}.")
    if not (np.isfinite(coef).all() and np.isfinite(cov).all()):
        raise ValueError("coef and cov must have no missing or infinite values.")
    sd_products = np.sqrt(np.abs(np.outer(np.diag(cov), np.diag(cov))))
    if (np.abs(cov - cov.T) > SYMMETRY_TOLERANCE * sd_products).any():
        raise ValueError("cov must be symmetric.")
    try:
        X = linalg.solve_triangular(linalg.cholesky(cov, lower=True), np.eye(len(cov)), lower=True)
    except linalg.LinAlgError:
        raise ValueError("cov must be positive definite.") from None
    encoder = ArrayEncoder(_names(names, own, len(coef)))
    y = pd.Series(X @ coef, name="estimate")
    return Dataset(X, y, extras={}, encoder=encoder, intercept=False, kept=np.ones(len(X), bool))
