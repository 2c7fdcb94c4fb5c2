"""Small dense factorisations for compiled kernels, which cannot afford LAPACK's overhead."""

import math

import numpy as np

from fatso_pm.compiling import kernel

# Keeps a divisor off zero. It is near the least normal float, so it alters no real divisor.
TINY = 1e-300
# A squared pivot below this share of its diagonal entry, some 500 roundings, counts as zero.
SINGULAR_PIVOT = 1e-13


@kernel(fastmath=True)
def dot(a: np.ndarray, b: np.ndarray, n: int) -> float:
    """Return the inner product of the first ``n`` entries."""
    total = 0.0
    for i in range(n):
        total += a[i] * b[i]
    return total


@kernel(fastmath=True)
def add_multiple(target: np.ndarray, factor: float, source: np.ndarray, n: int) -> None:
    """Add ``factor * source`` to the first ``n`` entries of ``target``."""
    for i in range(n):
        target[i] += factor * source[i]


@kernel(fastmath=True)
def cholesky(a: np.ndarray, floor: float) -> None:
    """Overwrite the lower triangle with its Cholesky factor.

    A squared pivot below ``SINGULAR_PIVOT * (its diagonal entry + floor)`` is raised to that and
    decoupled from later ones, so that a singular matrix gives a long step along its null space.
    """
    n = len(a)
    for j in range(n):
        pivot_row = a[j]
        square = pivot_row[j] - dot(pivot_row, pivot_row, j)
        least = SINGULAR_PIVOT * (abs(pivot_row[j]) + floor)
        pivot_row[j] = pivot = math.sqrt(max(square, least))
        if square < least:
            for i in range(j + 1, n):
                a[i, j] = 0.0
            continue
        i = j + 1
        # Four rows at a time share the loads of the pivot row.
        while i + 3 < n:
            r0, r1, r2, r3 = a[i], a[i + 1], a[i + 2], a[i + 3]
            t0 = t1 = t2 = t3 = 0.0
            for c in range(j):
                value = pivot_row[c]
                t0 += r0[c] * value
                t1 += r1[c] * value
                t2 += r2[c] * value
                t3 += r3[c] * value
            r0[j] = (r0[j] - t0) / pivot
            r1[j] = (r1[j] - t1) / pivot
            r2[j] = (r2[j] - t2) / pivot
            r3[j] = (r3[j] - t3) / pivot
            i += 4
        for rest in range(i, n):
            a[rest, j] = (a[rest, j] - dot(a[rest], pivot_row, j)) / pivot


@kernel(fastmath=True)
def cholesky_solve(factor: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve ``factor @ factor.T @ x = b``, reading only the lower triangle of ``factor``."""
    x = b.copy()
    for i in range(len(x)):
        x[i] = (x[i] - dot(factor[i], x, i)) / factor[i, i]
    for i in range(len(x) - 1, -1, -1):
        x[i] /= factor[i, i]
        add_multiple(x, -x[i], factor[i], i)
    return x


@kernel(fastmath=True)
def triangular_inverse(factor: np.ndarray) -> np.ndarray:
    """Invert the lower triangle."""
    n = len(factor)
    inverse = np.zeros((n, n))
    for i in range(n):
        row = inverse[i]
        for j in range(i):
            add_multiple(row, -factor[i, j] / factor[i, i], inverse[j], j + 1)
        row[i] = 1.0 / factor[i, i]
    return inverse
