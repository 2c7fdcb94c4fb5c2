"""Draws from a distribution that is restricted to a set."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op
from pytensor.graph.replace import graph_replace
from pytensor.xtensor.type import XTensorType, as_xtensor

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.graph import INTERPRETED, data_in, double_precision, without_dims
from fatso_pm.distributions.pymc_private import find_rng_nodes, normal_lcdf, reseed_rngs
from fatso_pm.distributions.pytensor_private import infer_static_shape, numba_njit, register_numba
from fatso_pm.transforms.hull import Chain, as_chain, split

LEAST_ACCEPTANCE = 1e-3
POOL = 20_000
_SEEDS = 2**31 - 1  # JAX in single precision has no larger integers


class Draw(Op):
    """Calls ``sampler(seed, shape, numbers)`` in Python."""

    __props__ = ("sampler",)

    def __init__(self, sampler: Callable) -> None:
        self.sampler = sampler

    def make_node(self, seed: Any, shape: Any, numbers: Any) -> Apply:
        static = infer_static_shape(tuple(shape))[1]
        return Apply(self, [seed, shape, numbers], [pt.tensor(dtype="float64", shape=static)])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        outputs[0][0] = self.sampler(*inputs)

    def infer_shape(self, *args: Any) -> list:
        return [tuple(args[-2].inputs[1])]


@register_numba(Draw)
def _numba_draw(op: Draw, node: Apply, **kwargs: Any) -> Callable:
    # The sampler works on whole arrays, so calling back into Python costs little.
    sampler, result = op.sampler, numba.types.Array(numba.float64, node.outputs[0].ndim, "C")

    def call(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        return sampler(seed, shape, numbers)

    @numba_njit
    def draw(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        with numba.objmode(out=result):
            out = call(seed, shape, numbers)
        return out

    return draw


def draw_with(sampler: Callable, shape: tuple) -> Any:
    """Return a graph that draws an array of this shape from ``sampler``."""
    _, seed = pt.random.integers(
        0, _SEEDS, rng=pt.random.shared_rng(seed=None), return_next_rng=True
    )
    data = [without_dims(v) for v in getattr(sampler, "data", [])]
    pieces = [x for v in data for x in (v.shape, v.ravel())]
    numbers = pt.concatenate([pt.zeros(1, dtype="float64"), *pieces])
    return Draw(sampler)(seed, pt.as_tensor(shape, dtype="int64"), numbers).astype("floatX")


class Refusal:
    """A sampler for a law that has no right forward draws."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *inputs: Any) -> np.ndarray:
        raise ValueError(self.reason)


class Sampler:
    """Draws by rejection where that is affordable, and otherwise from a long NUTS run.

    ``base`` has no random parameters. ``propose`` says whether it can be drawn from, and
    ``restrict`` turns it into the restricted variable that NUTS samples.
    """

    def __init__(self, base: Any, rules: ConstraintSet, restrict: Callable, propose: bool) -> None:
        self.base, self.rules, self.restrict, self.propose = base, rules, restrict, propose
        self.data = data_in(base)

    def __call__(self, seed: np.ndarray, shape: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        method = _prepared(self, numbers.tobytes())
        count = int(np.prod(shape[: len(shape) - self.base.ndim]))
        draws = method(count, np.random.default_rng(int(seed)))
        return np.array(draws.reshape(shape), dtype=float, order="C")

    def frozen_base(self, numbers: np.ndarray) -> Any:
        """Return the base with the current values of its data as constants."""
        values, rest = {}, numbers[1:]
        for v in self.data:
            shape, rest = rest[: v.ndim].astype(int), rest[v.ndim :]
            value, rest = rest[: shape.prod()], rest[shape.prod() :]
            fixed = pt.constant(value.reshape(shape).astype(v.dtype))
            values[v] = as_xtensor(fixed, v.dims) if isinstance(v.type, XTensorType) else fixed
        return graph_replace(self.base, values) if values else self.base


class _Rejection:
    def __init__(self, base: Any, rules: ConstraintSet) -> None:
        count = pt.lscalar()
        self.rules = rules
        proposals = without_dims(change_dist_size(base, (count,), expand=True))
        self.function = pm.compile([count], proposals, mode=INTERPRETED)
        self.rngs = find_rng_nodes(self.function.maker.fgraph.outputs)
        size = self.propose(1, np.random.default_rng(0))[0].size
        self.most = max(10, 2 * 10**6 // size)
        self.acceptance = (
            self.propose(min(self.most, 50_000), np.random.default_rng(0))[1].mean(0).min()
        )

    def propose(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        reseed_rngs(self.rngs, int(rng.integers(2**62)))
        draws = self.function(count).astype(float).reshape(count, -1, self.rules.size)
        return draws, (self.rules.margins(draws) >= 0).all(-1)

    def __call__(self, count: int, rng: np.random.Generator) -> np.ndarray:
        rounds, have = [], np.zeros(1)
        while have.min() < count:
            draws, inside = self.propose(
                min(self.most, int(2 * (count + 1) / self.acceptance)), rng
            )
            rounds.append([draws[inside[:, i], i] for i in range(inside.shape[1])])
            have = have + inside.sum(0)
        return np.stack(
            [np.concatenate(kept)[:count] for kept in zip(*rounds, strict=True)], axis=1
        )


@lru_cache(maxsize=8)
def _prepared(sampler: Sampler, numbers: bytes) -> Callable[[int, np.random.Generator], np.ndarray]:
    base, rules = sampler.frozen_base(np.frombuffer(numbers)), sampler.rules
    if sampler.propose and not rules.equal.any():
        rejection = _Rejection(base, rules)
        if rejection.acceptance >= (LEAST_ACCEPTANCE if rules.convex else 1e-9):
            return rejection
    if not rules.convex:
        raise ValueError(
            "Prior draws from a set that is not convex need rejection sampling, and the base "
            "distribution almost never falls in this one."
        )
    with pm.Model(model=None) as model:
        model.register_rv(sampler.restrict(base), "x")
        size = model.initial_point()["x_constrained__"].size
        draws = max(500, min(POOL, 10**6 // size) // 2)
        idata = pm.sample(
            draws,
            chains=2,
            target_accept=0.9,
            random_seed=0,
            quiet=True,
            compute_convergence_checks=False,
        )
    pool = idata.posterior["x"].to_numpy().reshape(2 * draws, -1)
    return lambda count, rng: pool[rng.choice(len(pool), count, replace=count > len(pool))]


@double_precision()
def truncated_normal(mu: Any, sigma: Any, lower: Any, upper: Any, shape: tuple) -> Any:
    """Draw by the inverse CDF in the nearer tail. PyMC's own would run in object mode."""
    mu, sigma = (pt.as_tensor(value).astype("float64") for value in (mu, sigma))
    a, b = (lower - mu) / sigma, (upper - mu) / sigma
    sign = pt.switch(a > -b, -1.0, 1.0)
    low, high = (
        normal_lcdf(0, 1, end)
        for end in (pt.minimum(sign * a, sign * b), pt.maximum(sign * a, sign * b))
    )
    level = high + pt.log1p(pm.Uniform.dist(shape=shape) * pt.expm1(low - high))
    return pt.clip(mu + sign * sigma * pt.ndtri_exp(level), lower, upper)


def sign_pattern(rules: ConstraintSet) -> np.ndarray | None:
    """Return +1, -1 or 0 for each coefficient, if signs are all that the rules ask for."""
    lower, upper = rules.box
    if not rules.is_box or not rules.is_cone or (lower == upper).any():
        return None
    return 1.0 * (lower == 0) - (upper == 0)


def order_pattern(rules: ConstraintSet) -> tuple[np.ndarray, list[Chain]] | None:
    """Return signs and separate orders, if those are all that the rules ask for."""
    if not rules.is_cone or rules.curved:
        return None
    alone, groups = split(rules)
    signs, chains = sign_pattern(alone), [as_chain(*group) for group in groups]
    found = [chain for chain in chains if chain is not None]
    if signs is None or len(found) < len(chains):
        return None
    for chain in found:
        signs[chain.columns] = chain.sign * (chain.start == 0)
    return signs, found


def fold(draw: Any, signs: np.ndarray, chains: list[Chain]) -> Any:
    """Reflect and sort, which is exact for a base with those symmetries."""
    if signs.any():
        draw = pt.switch(signs == 0, draw, pt.abs(draw) * signs.astype(draw.dtype))
    for chain in chains:
        ordered = pt.sort(draw[..., chain.columns], axis=-1)
        draw = draw[..., chain.columns].set(ordered if chain.sign > 0 else ordered[..., ::-1])
    return draw
