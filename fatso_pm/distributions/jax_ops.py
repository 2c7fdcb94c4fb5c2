"""JAX versions of the package's Ops."""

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

# Newton's method stops at this residual, or at this many roundings of each slack.
_TOLERANCE, _ROUNDINGS = 1e-11, 50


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
        return jax.pure_callback(draw, result, jax.random.bits(key, (4,)), ratio)

    return sample


@jax_funcify.register(Draw)
def _draw(op: Draw, node: Any, **kwargs: Any) -> Callable:
    dtype = jax.dtypes.canonicalize_dtype("float64")
    result = jax.ShapeDtypeStruct(node.outputs[0].type.shape, dtype)

    def draw(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        drawn = op.sampler(np.asarray(seed), np.asarray(shape), np.asarray(numbers, dtype=float))
        return drawn.astype(dtype)

    return lambda *inputs: jax.pure_callback(draw, result, *inputs)


def _residual(Q: Any, w: Any, t: Any) -> Any:
    return softplus(t) - Q @ softplus(-t) - w


def _newton_matrix(Q: Any, t: Any) -> Any:
    return jnp.diag(sigmoid(t)) + Q * sigmoid(-t)


def _newton(Q: Any, w: Any, t: Any, tolerance: Any) -> Any:
    def size(t: Any) -> Any:
        return jnp.linalg.norm(_residual(Q, w, t))

    def improve(state: tuple) -> tuple:
        t, before, count = state
        step = jnp.linalg.solve(_newton_matrix(Q, t), _residual(Q, w, t))
        length = jax.lax.while_loop(
            lambda s: ~(size(t - s * step) < (1 - 1e-4 * s) * before) & (s > 1e-9),
            lambda s: s / 2,
            1.0,
        )
        return t - length * step, size(t - length * step), count + 1

    return jax.lax.while_loop(
        lambda s: (s[1] > tolerance) & (s[2] < 100), improve, (t, size(t), 0)
    )[0]


@jax.custom_jvp
def _solve(Q: Any, w: Any) -> Any:
    shrink = 0.25 ** jnp.ceil(jnp.log2(jnp.clip(-w.min() / 8, 1, jnp.finfo(w.dtype).max)) / 2)
    t, _ = jax.lax.while_loop(
        lambda s: s[1] < 1,
        lambda s: (4 * _newton(Q, s[1] * w, s[0], 1e-3), 4 * s[1]),
        (shrink * w, shrink),
    )
    rounding = _ROUNDINGS * jnp.finfo(w.dtype).eps
    tolerance = jnp.maximum(_TOLERANCE, rounding) + rounding * jnp.abs(w).sum()
    t = _newton(Q, w, t, tolerance)
    # One more step takes the error from the tolerance down to rounding.
    t = t - jnp.linalg.solve(_newton_matrix(Q, t), _residual(Q, w, t))
    return jnp.where(jnp.linalg.norm(_residual(Q, w, t)) <= tolerance, t, jnp.nan)


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple:
    t = _solve(*primals)
    change = tangents[1] + tangents[0] @ softplus(-t)
    return t, jnp.linalg.solve(_newton_matrix(primals[0], t), change)


@jax_funcify.register(SoftProjection)
def _projection(op: SoftProjection, **kwargs: Any) -> Callable:
    def project(G: Any, Q: Any, w: Any) -> tuple:
        t = _solve(jnp.asarray(Q), w)
        near = jnp.minimum(t, 37.0)
        odds = jnp.exp(near)
        factor = jnp.linalg.cholesky(Q + jnp.diag(odds + 1e-13))
        F = jax.scipy.linalg.solve_triangular(factor, jnp.eye(len(t)), lower=True)
        log_det = near.sum() - 2 * jnp.log(jnp.diag(factor)).sum()
        pull = (1 - odds * (F**2).sum(0)) * (1 + odds)
        return softplus(-t), log_det, F @ pull @ F, jnp.zeros_like(t), F, jnp.ones(())

    return project
