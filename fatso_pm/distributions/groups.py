"""The priors of whole terms: densities that depend on the lengths of groups of coordinates.

See docs/mathematics.md, "The normaliser of whole terms".
"""

import math
from abc import ABCMeta, abstractmethod
from typing import Any, override

import numpy as np
import pytensor.tensor as pt
from scipy import sparse, special

from fatso_pm.distributions.draws import draw_with
from fatso_pm.distributions.fatso_rv import norm
from fatso_pm.distributions.graph import constant, dot
from fatso_pm.distributions.laws import Law, LawRV
from fatso_pm.geometry.groups import draw_lengths, log_volume

# Under the square root of a length, this keeps the gradient finite at zero and changes no value.
LEAST_SQUARE = 1e-200


class _OfLengths(Law, metaclass=ABCMeta):
    """A law under which each group's direction is uniform. Its one parameter is a scale.

    ``of_coordinate`` numbers the groups from 0.
    """

    def __init__(self, of_coordinate: np.ndarray) -> None:
        size = len(of_coordinate)
        self.of_coordinate = of_coordinate
        self.dimensions = np.bincount(of_coordinate)
        self.sums = sparse.csr_array((np.ones(size), (of_coordinate, np.arange(size))))

    @abstractmethod
    def log_density(self, lengths: Any) -> Any:
        """Return the coordinates' log density at a scale of 1, given their groups' lengths."""

    @abstractmethod
    def draw_lengths(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return draws of the lengths at a scale of 1, one in each row."""

    def _draw(self, seed: np.ndarray, shape: np.ndarray, _: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng(int(seed))
        normal = rng.normal(size=(math.prod(shape[:-1]), len(self.of_coordinate)))
        factors = self.draw_lengths(rng, len(normal)) / np.sqrt(normal**2 @ self.sums.T)
        return np.ascontiguousarray(normal * factors[:, self.of_coordinate]).reshape(shape)

    @override
    def logp(self, value: Any, *params: Any) -> Any:
        (scale,) = params
        lengths = pt.sqrt(dot(self.sums, pt.sqr(value / scale)) + constant(LEAST_SQUARE))
        return self.log_density(lengths) - len(self.of_coordinate) * pt.log(scale)

    @override
    def resized(self, size: tuple, *params: Any) -> Any:
        (scale,) = params
        draw = draw_with(self._draw, (*size, len(self.of_coordinate)))
        return LawRV.make(self, scale * draw, scale)


class GroupFATSO(_OfLengths):
    """The density ``exp(-norm(lengths)**2 / (2 scale**2))``, normalised."""

    name = "GroupFATSO"

    def __init__(self, of_coordinate: np.ndarray, ratio: float) -> None:
        super().__init__(of_coordinate)
        self.ratio = ratio

    @override
    def log_density(self, lengths: Any) -> Any:
        half = len(self.of_coordinate) / 2
        radial = math.lgamma(half + 1) + half * math.log(2)
        log_normaliser = constant(log_volume(self.dimensions, self.ratio) + radial)
        return -(norm(lengths, constant(self.ratio)) ** 2) / 2 - log_normaliser

    @override
    def draw_lengths(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return draw_lengths(rng, count, self.dimensions, self.ratio)


class GroupLaplace(_OfLengths):
    """The density ``exp(-sum(lengths) / scale)``, normalised."""

    name = "GroupLaplace"

    @override
    def log_density(self, lengths: Any) -> Any:
        d = self.dimensions
        log_surfaces = math.log(2) + d / 2 * math.log(math.pi) - special.gammaln(d / 2)
        return -lengths.sum(-1) - constant((log_surfaces + special.gammaln(d)).sum())

    @override
    def draw_lengths(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_gamma(self.dimensions, (count, len(self.dimensions)))
