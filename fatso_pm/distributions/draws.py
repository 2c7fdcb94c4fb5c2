"""Draws from a distribution that is restricted to a set.

See docs/mathematics.md, "Prior draws on a set".
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, override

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
from fatso_pm.distributions.chain import ChainDraws
from fatso_pm.distributions.graph import INTERPRETED, data_in, double_precision, without_dims
from fatso_pm.distributions.pymc_private import find_rng_nodes, normal_lcdf, reseed_rngs
from fatso_pm.distributions.pytensor_private import infer_static_shape, numba_njit, register_numba
from fatso_pm.errors import listing
from fatso_pm.transforms.hull import Chain, as_chain, split

_SEEDS = 2**31 - 1  # JAX in single precision has no larger integers
_PROPOSAL_SEEDS = 2**62  # NumPy draws these, so they need only fit a signed 64-bit integer
_SAMPLERS_KEPT = 8  # prepared samplers, each of which may hold a whole NUTS run

# Rejection is used if the set holds this share of the base: a thousand proposals for each draw.
_LEAST_ACCEPTANCE = 1e-3
# NUTS cannot sample a set that is not convex, so there any accepted proposal in the pilot will do.
_LEAST_ACCEPTANCE_IF_NOT_CONVEX = 1e-9
_PILOT_PROPOSALS = 50_000  # about 50 are accepted at the least acceptance
# One round of proposals holds this many numbers (16 MB), unless that makes too few proposals.
_NUMBERS_PER_ROUND = 2 * 10**6
_FEWEST_PROPOSALS = 10


class Draw(Op):
    """Calls ``sampler(seed, shape, numbers)`` in Python; see `_pack` for ``numbers``."""

    __props__ = ("sampler",)

    def __init__(self, sampler: Callable) -> None:
        self.sampler = sampler

    @override
    def make_node(self, seed: Any, shape: Any, numbers: Any) -> Apply:
        _, static = infer_static_shape(tuple(shape))
        return Apply(self, [seed, shape, numbers], [pt.tensor(dtype="float64", shape=static)])

    @override
    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        (storage,) = outputs
        storage[0] = self.sampler(*inputs)

    @override
    def infer_shape(self, *args: Any) -> list:
        *_, node, _input_shapes = args  # the arguments before them vary with PyTensor's version
        _seed, shape, _numbers = node.inputs
        return [tuple(shape)]


@register_numba(Draw)
def _numba_draw(op: Draw, node: Apply, **kwargs: Any) -> Callable:
    # The sampler works on whole arrays, so calling back into Python costs little.
    sampler = op.sampler
    (output,) = node.outputs
    result = numba.types.Array(numba.float64, output.ndim, "C")

    def call(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        return sampler(seed, shape, numbers)

    @numba_njit
    def draw(seed: Any, shape: Any, numbers: Any) -> np.ndarray:
        with numba.objmode(out=result):
            out = call(seed, shape, numbers)
        return out

    return draw


def _pack(containers: list) -> Any:
    """Join data containers in one vector: a zero, then the shape and the entries of each."""
    tensors = [without_dims(container) for container in containers]
    pieces = [piece for tensor in tensors for piece in (tensor.shape, tensor.ravel())]
    return pt.concatenate([pt.zeros(1, dtype="float64"), *pieces])


def _unpack(containers: list, numbers: np.ndarray) -> dict:
    """Return a constant for each container, from the value that `_pack` gave."""
    constants = {}
    _zero, rest = np.split(numbers, [1])
    for container in containers:
        lengths, rest = np.split(rest, [container.ndim])
        shape = lengths.astype(int)
        entries, rest = np.split(rest, [shape.prod()])
        value = pt.constant(entries.reshape(shape).astype(container.dtype))
        has_dims = isinstance(container.type, XTensorType)
        constants[container] = as_xtensor(value, container.dims) if has_dims else value
    return constants


def draw_with(sampler: Callable, shape: tuple) -> Any:
    """Return a graph that draws an array of this shape from ``sampler``."""
    _, seed = pt.random.integers(
        0, _SEEDS, rng=pt.random.shared_rng(seed=None), return_next_rng=True
    )
    numbers = _pack(getattr(sampler, "data", []))
    return Draw(sampler)(seed, pt.as_tensor(shape, dtype="int64"), numbers).astype("floatX")


class Refusal:
    """A sampler for a law that has no right forward draws."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *inputs: Any) -> np.ndarray:
        """Refuse to draw, and say why."""
        raise ValueError(self.reason)


class Sampler:
    """Draws by rejection where that is affordable, and otherwise from a Markov chain.

    ``base`` has no random parameters. ``propose`` says whether it can be drawn from, and
    ``restrict`` turns it into the restricted variable that NUTS samples.
    """

    def __init__(self, base: Any, rules: ConstraintSet, restrict: Callable, propose: bool) -> None:
        self.base = base
        self.rules = rules
        self.restrict = restrict
        self.propose = propose
        self.data = data_in(base)

    def __call__(self, seed: np.ndarray, shape: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return draws of this shape, for the values of the base's data in ``numbers``."""
        method = _prepared(self, numbers.tobytes())
        count = int(np.prod(shape[: len(shape) - self.base.ndim]))
        draws = method(count, np.random.default_rng(int(seed)))
        return np.array(draws.reshape(shape), dtype=float, order="C")

    def frozen_base(self, numbers: np.ndarray) -> Any:
        """Return the base with the current values of its data as constants."""
        constants = _unpack(self.data, numbers)
        return graph_replace(self.base, constants) if constants else self.base


class _Rejection:
    """Exact draws. ``acceptance`` is the least share accepted for a member of the base's batch."""

    def __init__(self, base: Any, rules: ConstraintSet) -> None:
        self.rules = rules
        count = pt.lscalar()
        proposals = without_dims(change_dist_size(base, (count,), expand=True))
        self.function = pm.compile([count], proposals, mode=INTERPRETED)
        self.rngs = find_rng_nodes(self.function.maker.fgraph.outputs)
        one_proposal, _ = self.propose(1, np.random.default_rng(0))
        self.largest_round = max(_FEWEST_PROPOSALS, _NUMBERS_PER_ROUND // one_proposal.size)
        pilot_size = min(self.largest_round, _PILOT_PROPOSALS)
        _, inside = self.propose(pilot_size, np.random.default_rng(0))
        self.acceptance = inside.mean(0).min()

    def propose(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return draws of the base with the shape (count, batch, p), and which are in the set."""
        reseed_rngs(self.rngs, int(rng.integers(_PROPOSAL_SEEDS)))
        draws = self.function(count).astype(float).reshape(count, -1, self.rules.size)
        return draws, (self.rules.margins(draws) >= 0).all(-1)

    def __call__(self, count: int, rng: np.random.Generator) -> np.ndarray:
        # With twice the proposals that are needed on average, one round is usually enough.
        round_size = min(self.largest_round, int(2 * (count + 1) / self.acceptance))
        rounds = []
        accepted = np.zeros(1)
        while accepted.min() < count:
            draws, inside = self.propose(round_size, rng)
            rounds.append([draws[inside[:, i], i] for i in range(inside.shape[1])])
            accepted = accepted + inside.sum(0)
        by_member = zip(*rounds, strict=True)
        return np.stack([np.concatenate(kept)[:count] for kept in by_member], axis=1)


@lru_cache(maxsize=_SAMPLERS_KEPT)
def _prepared(sampler: Sampler, numbers: bytes) -> Callable[[int, np.random.Generator], np.ndarray]:
    """Choose and set up a way to draw, once for each value of the base's data."""
    base = sampler.frozen_base(np.frombuffer(numbers))
    rules = sampler.rules
    if sampler.propose and not rules.equal.any():
        rejection = _Rejection(base, rules)
        least = _LEAST_ACCEPTANCE if rules.convex else _LEAST_ACCEPTANCE_IF_NOT_CONVEX
        if rejection.acceptance >= least:
            return rejection
    if not rules.convex:
        raise ValueError(
            "Prior draws from a set that is not convex need rejection sampling, and the base "
            "distribution almost never falls in this one."
        )
    return ChainDraws(sampler.restrict(base), listing(dict.fromkeys(rules.all_sources), 3))


@double_precision()
def truncated_normal(mu: Any, sigma: Any, lower: Any, upper: Any, shape: tuple) -> Any:
    """Draw by the inverse CDF in the nearer tail. PyMC's own would run in object mode."""
    mu, sigma = (pt.as_tensor(value).astype("float64") for value in (mu, sigma))
    a, b = (lower - mu) / sigma, (upper - mu) / sigma
    # Reflect the interval into the lower tail, where the log CDF keeps its digits.
    sign = pt.switch(a > -b, -1.0, 1.0)
    log_low = normal_lcdf(0, 1, pt.minimum(sign * a, sign * b))
    log_high = normal_lcdf(0, 1, pt.maximum(sign * a, sign * b))
    log_level = log_high + pt.log1p(pm.Uniform.dist(shape=shape) * pt.expm1(log_low - log_high))
    return pt.clip(mu + sign * sigma * pt.ndtri_exp(log_level), lower, upper)


def sign_pattern(rules: ConstraintSet) -> np.ndarray | None:
    """Return +1, -1 or 0 for each coefficient, if signs are all that the rules ask for."""
    lower, upper = rules.box
    if not rules.is_box or not rules.is_cone or (lower == upper).any():
        return None
    return np.select([lower == 0, upper == 0], [1.0, -1.0], 0.0)


def order_pattern(rules: ConstraintSet) -> tuple[np.ndarray, list[Chain]] | None:
    """Return signs and separate orders, if those are all that the rules ask for."""
    if not rules.is_cone or rules.curved:
        return None
    alone, groups = split(rules)
    signs = sign_pattern(alone)
    chains = [as_chain(*group) for group in groups]
    found = [chain for chain in chains if chain is not None]
    if signs is None or len(found) < len(chains):
        return None
    for chain in found:
        signs[chain.columns] = chain.sign if chain.start == 0 else 0.0
    return signs, found


def fold(draw: Any, signs: np.ndarray, chains: list[Chain]) -> Any:
    """Reflect and sort, which is exact for a base with those symmetries."""
    if signs.any():
        draw = pt.switch(signs == 0, draw, pt.abs(draw) * signs.astype(draw.dtype))
    for chain in chains:
        ordered = pt.sort(draw[..., chain.columns], axis=-1)
        draw = draw[..., chain.columns].set(ordered if chain.sign > 0 else ordered[..., ::-1])
    return draw
