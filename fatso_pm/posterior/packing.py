"""Pass arrays to compiled code through one flat buffer, which is all that a C callback gets."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.compiling import kernel
from fatso_pm.linalg import add_multiple


def pack(items: Sequence[Any]) -> np.ndarray:
    """Return the buffer: its length, where each item starts and ends, and the items."""
    flat = [np.ravel(np.asarray(item, dtype=float)) for item in items]
    ends = len(flat) + 2 + np.cumsum([0, *map(len, flat)])
    return np.concatenate([ends[-1:], ends, *flat])


def linear_map(matrix: Any) -> np.ndarray:
    """Flatten a matrix: its shape, whether it is dense, and its rows or (row, column, value)s."""
    if 0 in matrix.shape:
        return np.r_[matrix.shape, 0]
    if sparse.issparse(matrix) and matrix.nnz < matrix.shape[0] * matrix.shape[1] / 8 + 2:
        entries = matrix.tocoo()
        return np.r_[matrix.shape, 0, np.c_[entries.row, entries.col, entries.data].ravel()]
    return np.r_[matrix.shape, 1, (matrix.toarray() if sparse.issparse(matrix) else matrix).ravel()]


@kernel(inline="always")
def item(buffer: np.ndarray, index: int) -> np.ndarray:
    """Return one of the packed items."""
    return buffer[int(buffer[index + 1]) : int(buffer[index + 2])]


@kernel()
def times(matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Multiply by a `linear_map`."""
    m, k = int(matrix[0]), int(matrix[1])
    if matrix[2]:
        return np.dot(matrix[3:].reshape(m, k), x[:k])
    out = np.zeros(m)
    for e in range(3, len(matrix), 3):
        out[int(matrix[e])] += matrix[e + 2] * x[int(matrix[e + 1])]
    return out


@kernel()
def add_transposed(out: np.ndarray, factor: float, matrix: np.ndarray, y: np.ndarray) -> None:
    """Add ``factor * matrix.T @ y`` to ``out``, for a `linear_map`."""
    m, k = int(matrix[0]), int(matrix[1])
    if matrix[2]:
        add_multiple(out, factor, np.dot(y[:m], matrix[3:].reshape(m, k)), k)
    else:
        for e in range(3, len(matrix), 3):
            out[int(matrix[e + 1])] += factor * matrix[e + 2] * y[int(matrix[e])]
