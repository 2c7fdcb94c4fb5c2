"""JAX versions of the package's Ops.

The projection repeats the compiled one of `fatso_pm.transforms.projection`, in the same notation.
See docs/mathematics.md, "The softened projection".
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, softplus
from pytensor.link.jax.dispatch import jax_funcify

from fatso_pm.distributions.direction import DirectionRV
from fatso_pm.distributions.draws import Draw
from fatso_pm.distributions.frozen import Frozen
from fatso_pm.distributions.projection import SoftProjection
from fatso_pm.distributions.pytensor_private import register_jax_sampler

# Slacks, residuals and t are all in units of a wall's softness.
# Newton's method stops at this residual, well below what NUTS can feel, plus this many roundings
# of each slack, which is the least that single precision can reach.
_TOLERANCE = 1e-11
_ROUNDINGS = 50
_MAX_NEWTON_STEPS = 100  # a safeguard: JAX cannot interrupt a loop that does not converge
_ARMIJO_SHARE = 1e-4  # of the predicted fall in the residual: the usual value for backtracking
_SHORTEST_STEP = 1e-9  # of a full Newton step: after 30 halvings, shorter ones will not help
# Newton's method starts safely this far outside the set. Slacks from deeper are shrunk, and grown
# back by a fixed factor in stages, each of which need only be close enough to start the next.
_SAFE_DEPTH = 8
_GROWTH = 4
_STAGE_TOLERANCE = 1e-3
_FAR = 37.0  # beyond this t, exp(-t) is below rounding and the row has no effect
_JITTER = 1e-13  # of Q's unit diagonal: just above rounding, so that dependent rows can be factored
_SEED_WORDS = 4  # of 32 bits each, which fill NumPy's 128-bit seed


@jax_funcify.register(Frozen)
def _frozen(op: Frozen, **kwargs: Any) -> Callable:
    return jax.lax.stop_gradient


@register_jax_sampler(DirectionRV)
def _direction(op: DirectionRV, node: Any) -> Callable:
    def sample(key: Any, size: Any, dtype: str, ratio: Any, template: Any) -> Any:
        size = jnp.shape(ratio) if size is None else tuple(size)
        like = np.zeros(template.shape[-1])

        def draw(seed: Any, ratio: Any) -> np.ndarray:
            rng = np.random.default_rng(np.asarray(seed))
            return op.rng_fn(rng, np.asarray(ratio), like, size).astype(dtype)

        result = jax.ShapeDtypeStruct((*size, len(like)), dtype)
        return jax.pure_callback(draw, result, jax.random.bits(key, (_SEED_WORDS,)), ratio)

    return sample


@jax_funcify.register(Draw)
def _draw(op: Draw, node: Any, **kwargs: Any) -> Callable:
    dtype = jax.dtypes.canonicalize_dtype("float64")
    (output,) = node.outputs
    result = jax.ShapeDtypeStruct(output.type.shape, dtype)

    def draw(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        drawn = op.sampler(np.asarray(seed), np.asarray(shape), np.asarray(numbers, dtype=float))
        return drawn.astype(dtype)

    return lambda *inputs: jax.pure_callback(draw, result, *inputs)


def _residual(Q: Any, w: Any, t: Any) -> Any:
    return softplus(t) - Q @ softplus(-t) - w


def _newton_matrix(Q: Any, t: Any) -> Any:
    return jnp.diag(sigmoid(t) + _JITTER) + Q * sigmoid(-t)


def _newton(Q: Any, w: Any, t: Any, tolerance: Any) -> Any:
    """Solve for ``t`` from a first guess, by Newton's method with backtracking."""

    def error_at(t: Any) -> Any:
        return jnp.linalg.norm(_residual(Q, w, t))

    def unfinished(state: tuple) -> Any:
        _t, error, count = state
        return (error > tolerance) & (count < _MAX_NEWTON_STEPS)

    def improve(state: tuple) -> tuple:
        t, error, count = state
        step = jnp.linalg.solve(_newton_matrix(Q, t), _residual(Q, w, t))

        def too_long(length: Any) -> Any:
            falls = error_at(t - length * step) < (1 - _ARMIJO_SHARE * length) * error
            return ~falls & (length > _SHORTEST_STEP)

        length = jax.lax.while_loop(too_long, lambda length: length / 2, 1.0)
        return t - length * step, error_at(t - length * step), count + 1

    t, _error, _count = jax.lax.while_loop(unfinished, improve, (t, error_at(t), 0))
    return t


def _first_guess(Q: Any, w: Any) -> Any:
    """Far outside the set, solve a shrunken problem first and grow it back."""

    def shrunken(state: tuple) -> Any:
        _t, shrink = state
        return shrink < 1

    def grow(state: tuple) -> tuple:
        t, shrink = state
        return _GROWTH * _newton(Q, shrink * w, t, _STAGE_TOLERANCE), _GROWTH * shrink

    depth = jnp.clip(-w.min() / _SAFE_DEPTH, 1, jnp.finfo(w.dtype).max)
    stages = jnp.ceil(jnp.log2(depth) / math.log2(_GROWTH))
    shrink = (1 / _GROWTH) ** stages
    t, _shrink = jax.lax.while_loop(shrunken, grow, (shrink * w, shrink))
    return t


@jax.custom_jvp
def _solve(Q: Any, w: Any) -> Any:
    """Return the ``t`` at which `_residual` is zero, or NaN if it cannot be found."""
    t = _first_guess(Q, w)
    rounding = _ROUNDINGS * jnp.finfo(w.dtype).eps
    tolerance = jnp.maximum(_TOLERANCE, rounding) + rounding * jnp.abs(w).sum()
    t = _newton(Q, w, t, tolerance)
    # One more step takes the error from the tolerance down to rounding.
    t = t - jnp.linalg.solve(_newton_matrix(Q, t), _residual(Q, w, t))
    return jnp.where(jnp.linalg.norm(_residual(Q, w, t)) <= tolerance, t, jnp.nan)


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple:
    """Differentiate the equation for ``t``, since JAX cannot reverse the loops that solve it."""
    Q, w = primals
    dQ, dw = tangents
    t = _solve(Q, w)
    return t, jnp.linalg.solve(_newton_matrix(Q, t), dw + dQ @ softplus(-t))


@jax_funcify.register(SoftProjection)
def _projection(op: SoftProjection, **kwargs: Any) -> Callable:
    def project(G: Any, Q: Any, w: Any) -> tuple:
        t = _solve(jnp.asarray(Q), w)
        capped = jnp.minimum(t, _FAR)
        odds = jnp.exp(capped)
        factor = jnp.linalg.cholesky(Q + jnp.diag(odds + _JITTER))
        F = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(t)), lower=True)
        log_det = capped.sum() - 2 * jnp.log(jnp.diag(factor)).sum()
        leverage = 1 - odds * (F**2).sum(0)
        log_det_slope = F @ (leverage * (1 + odds)) @ F
        diagonal = jnp.zeros_like(t)
        sign = jnp.ones(())
        return softplus(-t), log_det, log_det_slope, diagonal, F, sign

    return project
