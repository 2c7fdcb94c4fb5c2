"""Rules that are not linear rows: L1 balls, semidefinite matrices and general functions.

Each has ``columns`` (the coefficients it involves), ``margin`` (positive inside, for a batch of
points), ``magnitude`` (the size of the terms in that margin, against which rounding is judged) and
``pull_back`` (the same rule on ``x``, where ``coefficients = T @ x + shift``).
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
from scipy import sparse

# A compiled PyTensor function keeps its values in shared storage, and compiling sets global flags.
_PYTENSOR = threading.RLock()

# A diagonal entry below this share of the largest is rounding, which balancing must not magnify.
ZERO_DIAGONAL_TOLERANCE = 1e-13
# After balancing, the diagonal is near 1, and a singular value below this marks a null direction.
NULL_SPACE_TOLERANCE = 1e-10
# A function is tried at distinct values in this range, where logs, roots and logits are defined.
TRIAL_RANGE = (0.3, 0.7)


def apply(matrix: Any, x: np.ndarray) -> np.ndarray:
    """Multiply every vector along the last axis of ``x`` by a dense or sparse matrix."""
    flat = x.reshape(-1, x.shape[-1])
    return (matrix @ flat.T).T.reshape(*x.shape[:-1], matrix.shape[0])


@dataclass(frozen=True, eq=False)
class Ball:
    """``weights @ abs(x) <= radius``."""

    label: str
    weights: np.ndarray
    radius: float
    convex = True

    @property
    def columns(self) -> np.ndarray:
        """The positions of the coefficients that the rule involves."""
        return np.flatnonzero(self.weights)

    def margin(self, x: np.ndarray) -> np.ndarray:
        """Return how much of the radius each point leaves unused."""
        return self.radius - np.abs(x) @ self.weights

    def magnitude(self, x: np.ndarray) -> Any:
        """Return the radius, which is the size of the terms wherever the rule is near binding."""
        return self.radius

    def pull_back(self, T: sparse.csr_array, shift: np.ndarray) -> "Ball":
        """On the ball's own coefficients, ``T`` may only rescale or renumber, with no shift."""
        return replace(self, weights=self.weights @ abs(T))


@dataclass(frozen=True, eq=False)
class Semidefinite:
    """``constant + (entries @ x).reshape(k, k)`` is positive semidefinite."""

    label: str
    entries: sparse.csr_array
    constant: np.ndarray
    convex = True

    def __post_init__(self) -> None:
        self.entries.sum_duplicates()  # in place, so not later among threads

    @property
    def columns(self) -> np.ndarray:
        """The positions of the coefficients that the rule involves."""
        return np.unique(self.entries.indices)

    def matrix(self, x: np.ndarray) -> np.ndarray:
        """Return the matrix at each point, with shape (..., k, k)."""
        return self.constant + apply(self.entries, x).reshape(*x.shape[:-1], *self.constant.shape)

    def slices(self) -> np.ndarray:
        """Return the derivative of the matrix in each coefficient, with shape (q, k, k)."""
        return self.entries.toarray().T.reshape(-1, *self.constant.shape)

    def margin(self, x: np.ndarray) -> np.ndarray:
        """Return the least eigenvalue of the matrix at each point."""
        return np.linalg.eigvalsh(self.matrix(x))[..., 0]

    def magnitude(self, x: np.ndarray) -> Any:
        """Return a bound on the size of the matrix's entries, before any cancellation."""
        return apply(abs(self.entries), np.abs(x)).max(-1) + np.abs(self.constant).max()

    def pull_back(self, T: sparse.csr_array, shift: np.ndarray) -> "Semidefinite":
        """Return the rule on ``x``, where the coefficients are ``T @ x + shift``."""
        return Semidefinite(self.label, self.entries @ T, self.matrix(shift))

    def congruent(self, basis: np.ndarray) -> "Semidefinite":
        """Return the rule on ``basis.T @ matrix @ basis``."""
        entries = sparse.csr_array(np.kron(basis.T, basis.T) @ self.entries)
        return Semidefinite(self.label, entries, basis.T @ self.constant @ basis)

    def on_hull(self, origin: np.ndarray, basis: np.ndarray) -> "Semidefinite":
        """Balance the matrix, and project out the null space it has all over an affine set."""
        variation = np.abs(self.entries @ basis).max(1, initial=0).reshape(self.constant.shape)
        diagonal = np.diag(variation + np.abs(self.matrix(origin)))
        nonzero = diagonal > ZERO_DIAGONAL_TOLERANCE * diagonal.max()
        scales = np.where(nonzero, diagonal, diagonal.max() or 1.0)
        rule = self.congruent(np.diag(scales**-0.5))
        # A vector is null all over the set if it is at the origin and along each basis vector.
        slopes = (rule.entries @ basis).T.reshape(-1, len(self.constant))
        stack = np.vstack([rule.matrix(origin), slopes])
        _, values, vectors = np.linalg.svd(stack, full_matrices=False)
        kept = values > NULL_SPACE_TOLERANCE
        if not kept.any():  # the matrix is always zero, so a rule that always holds stands in
            return Semidefinite(self.label, 0 * self.entries[:1], np.ones((1, 1)))
        return rule if kept.all() else rule.congruent(vectors[kept].T)


class _Compiled(NamedTuple):
    """``values(batch)``, and ``gradient(point, weights)`` of the weighted sum of the values."""

    values: Callable
    gradient: Callable


class Function:
    """A user's PyTensor function of a vector, with numerical values and Jacobians."""

    def __init__(self, graph: Callable[[Any], Any], size: int) -> None:
        self.graph = graph
        self.size = size

    def __reduce__(self) -> tuple:
        # Users pass lambdas, which the standard pickle refuses.
        return _load_function, (cloudpickle.dumps(self.graph), self.size)

    def symbolic(self, x: Any) -> Any:
        """Apply the function along the last axis of a tensor; the result has such an axis too."""
        import pytensor.tensor as pt
        from pytensor.graph.replace import vectorize_graph

        core = pt.vector(shape=(self.size,))
        value = self.graph(core)
        value = pt.atleast_1d(pt.stack(value) if isinstance(value, list | tuple) else value)
        if value.ndim != 1 or not value.dtype.startswith("float"):
            raise ValueError(
                "g must return a real scalar or vector, such as b[0] * b[1] - 1, not a "
                f"comparison or a matrix; got {value.type}."
            )
        return vectorize_graph(value, {core: x})

    @cached_property
    def _compiled(self) -> _Compiled:
        import pytensor
        import pytensor.tensor as pt

        mode = pytensor.compile.Mode(linker="py", optimizer="fast_compile")
        batch = pt.matrix(shape=(None, self.size))
        values = pytensor.function([batch], self.symbolic(batch), mode=mode)
        point = pt.vector(shape=(self.size,))
        weights = pt.vector()
        gradient = pytensor.grad(self.symbolic(point) @ weights, point)
        return _Compiled(values, pytensor.function([point, weights], gradient, mode=mode))

    def check(self, label: str) -> None:
        """Refuse a function that fails on a tensor, or that means something else there."""
        point = np.linspace(*TRIAL_RANGE, num=self.size)
        try:
            values = self.values(point)
        except Exception as error:
            raise ValueError(
                f"g of {label} fails on a PyTensor vector of {self.size} coefficients. Index it "
                f"by position, and use pytensor.tensor's functions. The error was: {error}"
            ) from error
        try:
            with np.errstate(all="ignore"):
                plain = np.ravel(np.asarray(self.graph(point), dtype=float))
        except Exception:
            return  # it is written for tensors only
        plain = np.where(np.isnan(plain), np.inf, plain)
        if plain.size != values.size or not np.allclose(plain, values):
            raise ValueError(
                f"g of {label} gives other values for a PyTensor vector than for an array. Use "
                "pytensor.tensor's functions, such as pt.linalg.norm, in place of NumPy's."
            )

    def values(self, x: np.ndarray) -> np.ndarray:
        """Evaluate along the last axis. An undefined value is infinite, so it breaks the rule."""
        with _PYTENSOR, np.errstate(all="ignore"):
            flat = self._compiled.values(x.reshape(-1, self.size))
        return np.where(np.isnan(flat), np.inf, flat).reshape(*x.shape[:-1], flat.shape[-1])

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """Return the gradient of each value at one point, with 0 for what is not finite."""
        with _PYTENSOR, np.errstate(all="ignore"):
            rows = [self._compiled.gradient(x, unit) for unit in np.eye(len(self.values(x)))]
        return np.nan_to_num(rows, posinf=0.0, neginf=0.0)


def _load_function(graph: bytes, size: int) -> Function:
    return Function(cloudpickle.loads(graph), size)


@dataclass(frozen=True, eq=False)
class Nonlinear:
    """``function(inputs @ x + shift) <= 0``, or ``== 0``."""

    label: str
    function: Function
    inputs: sparse.csr_array
    shift: np.ndarray
    convex: bool
    equality: bool

    @property
    def columns(self) -> np.ndarray:
        """The positions of the coefficients that the rule involves."""
        return np.unique(self.inputs.indices)

    def values(self, x: np.ndarray) -> np.ndarray:
        """Return the function's values at each point, along the last axis."""
        return self.function.values(apply(self.inputs, x) + self.shift)

    def jacobian(self, x: np.ndarray) -> np.ndarray:
        """Return the gradient of each value in the coefficients, at one point."""
        return self.function.jacobian(self.inputs @ x + self.shift) @ self.inputs

    def margin(self, x: np.ndarray) -> np.ndarray:
        """Return minus the largest value at each point; for an equality, the largest in size."""
        values = self.values(x)
        return -(np.abs(values) if self.equality else values).max(-1)

    def magnitude(self, x: np.ndarray) -> Any:
        """Return the size of the terms in the tangent plane at one point; for a batch, 0."""
        if x.ndim > 1:
            return 0.0
        point = self.inputs @ x + self.shift
        return (np.abs(self.function.jacobian(point)) @ np.abs(point)).max()

    def pull_back(self, T: sparse.csr_array, shift: np.ndarray) -> "Nonlinear":
        """Return the rule on ``x``, where the coefficients are ``T @ x + shift``."""
        return replace(self, inputs=self.inputs @ T, shift=self.inputs @ shift + self.shift)


Curved = Ball | Semidefinite | Nonlinear
