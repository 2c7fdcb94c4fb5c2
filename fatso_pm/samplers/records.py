"""Pass named fields to compiled code through one pointer, which is all that a C callback gets.

Python fills nested named tuples, and `pack` copies one into a NumPy record with the same field
names. Compiled code reads ``record.field`` as Python would. An array stays where it is, and the
record holds its address: `floats` and `integers` turn such a field back into an array.
"""

from typing import Any, NamedTuple, get_type_hints

import numpy as np
from numba import carray, types
from numba.extending import intrinsic
from numpy.typing import NDArray
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
NO_FLOATS, NO_INTEGERS = np.zeros(0), np.zeros(0, np.int64)
_ARRAYS = {Floats: np.float64, Integers: np.int64}
_ADDRESS = np.dtype([("address", np.intp), ("length", np.intp)], align=True)
# A product with a sparse matrix is the faster one below about one entry in this many.
SPARSITY = 8


def record_type(kind: Any) -> np.dtype:
    """Return the NumPy type that stands for a named tuple, or for one of its fields."""
    if kind in _ARRAYS:
        return _ADDRESS
    if issubclass(kind, tuple):
        fields = [(name, record_type(field)) for name, field in get_type_hints(kind).items()]
        return np.dtype(fields, align=True)
    return np.dtype(np.float64 if kind is float else np.int64)


class Packed(NamedTuple):
    """An array of one ``record``, and the ``arrays`` that it points to, which must outlive it."""

    record: np.ndarray
    arrays: list[np.ndarray]


def pack(values: tuple) -> Packed:
    """Return the record of a named tuple."""
    arrays: list[np.ndarray] = []

    def plain(kind: Any, value: Any) -> Any:
        if kind in _ARRAYS:
            array = np.ascontiguousarray(value, _ARRAYS[kind]).ravel()
            arrays.append(array)
            return array.ctypes.data, len(array)
        if issubclass(kind, tuple):
            fields = get_type_hints(kind).items()
            return tuple(plain(field, getattr(value, name)) for name, field in fields)
        return value

    return Packed(np.array([plain(type(values), values)], record_type(type(values))), arrays)


@intrinsic
def _pointer(typing_context: Any, address: Any) -> tuple:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate


@kernel()
def floats(field: Any) -> np.ndarray:
    """Return the array of a `Floats` field, without a copy. Matrices come flat, row after row."""
    return carray(_pointer(field.address), field.length, np.float64)


@kernel()
def integers(field: Any) -> np.ndarray:
    """Return the array of an `Integers` field, without a copy."""
    return carray(_pointer(field.address), field.length, np.int64)


class LinearMap(NamedTuple):
    """A matrix: all its ``values`` if it is dense, or else those at ``row_of``, ``column_of``."""

    rows: int = 0
    columns: int = 0
    is_dense: bool = False
    values: Floats = NO_FLOATS
    row_of: Integers = NO_INTEGERS
    column_of: Integers = NO_INTEGERS

    def toarray(self) -> np.ndarray:
        """Return the matrix in NumPy's form, to read or to check."""
        if self.is_dense:
            return self.values
        entries = self.values, (self.row_of, self.column_of)
        return sparse.coo_array(entries, (self.rows, self.columns)).toarray()


def linear_map(matrix: Any) -> LinearMap:
    """Return a dense or sparse matrix in the form whose products are faster."""
    rows, columns = matrix.shape
    if not rows or not columns:
        return LinearMap(rows, columns)
    if not sparse.issparse(matrix):
        return LinearMap(rows, columns, is_dense=True, values=matrix)
    if matrix.nnz >= rows * columns / SPARSITY + 2:
        return linear_map(matrix.toarray())
    entries = matrix.tocoo()
    return LinearMap(rows, columns, False, entries.data, entries.row, entries.col)


@kernel()
def times(matrix: Any, x: np.ndarray) -> np.ndarray:
    """Return ``matrix @ x`` for a `LinearMap`. Further entries of ``x`` are ignored."""
    values = floats(matrix.values)
    if matrix.is_dense:
        return np.dot(values.reshape(matrix.rows, matrix.columns), x[: matrix.columns])
    row_of, column_of = integers(matrix.row_of), integers(matrix.column_of)
    product = np.zeros(matrix.rows)
    for e in range(len(values)):
        product[row_of[e]] += values[e] * x[column_of[e]]
    return product


@kernel()
def add_transposed(out: np.ndarray, factor: float, matrix: Any, y: np.ndarray) -> None:
    """Add ``factor * matrix.T @ y`` to ``out``: the chain rule through `times`."""
    values = floats(matrix.values)
    if matrix.is_dense:
        product = np.dot(y[: matrix.rows], values.reshape(matrix.rows, matrix.columns))
        add_multiple(out, factor, product, matrix.columns)
        return
    row_of, column_of = integers(matrix.row_of), integers(matrix.column_of)
    for e in range(len(values)):
        out[column_of[e]] += factor * values[e] * y[row_of[e]]
