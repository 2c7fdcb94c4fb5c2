"""Quadratic losses, with a Gram matrix that grows only as far as a solver needs it."""

from collections.abc import Callable
from typing import Any, override

import numpy as np

# The most coordinates in a Gram matrix, which then takes 200 MB.
MAX_GRAM = 5000
# A Gram matrix is worth its memory up to this many coordinates, or while the data have this many
# entries for each of its own.
CHEAP_GRAM = 700
DATA_PER_GRAM_ENTRY = 4


class Quadratic:
    """A convex quadratic in ``size`` coordinates, which should be on comparable scales.

    ``scale`` is a typical gradient and ``curvature`` a typical diagonal entry of the Hessian;
    tolerances are relative to them. ``gram`` is the Hessian over the coordinates ``cached``, and
    ``slot`` gives each coordinate's place there, or -1. In a few directions it may curve
    ``stiffness`` times as much, and smaller coordinates then matter.
    """

    stiffness = 1.0

    def __init__(self, size: int, scale: float, curvature: float) -> None:
        self.size = size
        self.scale = scale
        self.curvature = curvature
        self.forget()

    def gradient(self, x: np.ndarray) -> np.ndarray:
        """Return the gradient at ``x``, in all coordinates."""
        raise NotImplementedError

    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the given rows and columns of the Hessian."""
        raise NotImplementedError

    @property
    def gram_limit(self) -> int:
        """The number of coordinates beyond which products with the data beat a Gram matrix."""
        return MAX_GRAM

    def largest_term(self, x: np.ndarray) -> float:
        """Return the largest term of ``gram @ x``, whose rounding no point can escape."""
        return float((self.gram.diagonal() * np.abs(x[self.cached])).max(initial=0.0))

    def forget(self) -> None:
        """Empty the Gram matrix."""
        self.cached = np.zeros(0, np.int64)
        self.gram = np.zeros((0, 0))
        self.slot = np.full(self.size, -1)

    def cache(self, wanted: np.ndarray) -> None:
        """Extend the Gram matrix to the coordinates ``wanted``."""
        new = wanted[self.slot[wanted] < 0]
        old = len(self.cached)
        if not len(new):
            return
        if old + len(new) > MAX_GRAM:
            raise ValueError(
                f"This mode needs {old + len(new):,} coefficients in its working set, and the "
                f"limit is {MAX_GRAM:,}. Use a stronger or more selective prior, or only bounds."
            )
        self.cached = np.concatenate([self.cached, new])
        border = self.block(self.cached if old else new, new)
        gram = np.empty((len(self.cached),) * 2)
        gram[:old, :old] = self.gram
        gram[:, old:] = border
        gram[old:, :old] = border[:old].T
        self.gram = gram
        self.slot[new] = np.arange(old, len(gram))

    def dense(self) -> "DenseQuadratic":
        """Return the same loss with its whole Hessian."""
        self.cache(np.arange(self.size))
        hessian = self.gram[np.ix_(self.slot, self.slot)]
        at_zero = self.gradient(np.zeros(self.size))
        return DenseQuadratic(hessian, at_zero, self.scale, self.curvature)


class DenseQuadratic(Quadratic):
    """``x' hessian x / 2 + linear' x``."""

    def __init__(
        self, hessian: np.ndarray, linear: np.ndarray, scale: float, curvature: float
    ) -> None:
        super().__init__(len(linear), scale, curvature)
        self.hessian = hessian
        self.linear = linear

    def value(self, x: np.ndarray) -> Any:
        """Return the value at each point along the last axis of ``x``."""
        return ((x @ self.hessian / 2 + self.linear) * x).sum(-1)

    @override
    def gradient(self, x: np.ndarray) -> np.ndarray:
        return self.hessian @ x + self.linear

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.hessian[np.ix_(rows, columns)]


class DataQuadratic(Quadratic):
    """``eta' W eta / 2 + base' eta`` with ``eta = matrix.times(x)``.

    ``weights`` is the diagonal of ``W``, or a function that multiplies by it.
    """

    def __init__(
        self,
        matrix: Any,
        weights: np.ndarray | Callable,
        base: np.ndarray,
        scale: float,
        curvature: float,
    ) -> None:
        super().__init__(matrix.size, scale, curvature)
        self.matrix = matrix
        self.weights = weights
        self.base = base
        self._last = np.zeros(0), np.zeros(0)

    @property
    @override
    def gram_limit(self) -> int:
        if callable(self.weights):
            return MAX_GRAM
        affordable = int((self.matrix.values.size / DATA_PER_GRAM_ENTRY) ** 0.5)
        return min(MAX_GRAM, max(CHEAP_GRAM, affordable))

    def weigh(self, eta: np.ndarray) -> np.ndarray:
        """Return ``W @ eta``."""
        return self.weights(eta) if callable(self.weights) else self.weights * eta

    @override
    def gradient(self, x: np.ndarray) -> np.ndarray:
        # Along a path, each solve starts where the last was verified.
        point, gradient = self._last  # read once, since another thread may replace the pair
        if not np.array_equal(x, point):
            gradient = self.matrix.transpose_times(self.base + self.weigh(self.matrix.times(x)))
            self._last = x.copy(), gradient
        return gradient.copy()

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        places = self.slot[rows], self.slot[columns]
        if all((each >= 0).all() for each in places):
            return self.gram[np.ix_(*places)]
        return self.matrix.gram(rows, columns, self.weights)


class ZeroQuadratic(Quadratic):
    """No smooth loss at all, for losses that are piecewise linear."""

    @override
    def gradient(self, x: np.ndarray) -> np.ndarray:
        return np.zeros(self.size)

    @override
    def block(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.zeros((len(rows), len(columns)))
