"""Where a transform puts its free coordinates: centred, whitened, and with walls of the right size.

A free vector z reaches the coefficients in three steps:

1. An affine map, `Fixed` or `Conditional`, gives the chart's coordinates y a mean and a covariance.
2. Each wall (`Intervals`, `Polyhedron`, `AdaptivePolyhedron`, `ConvexBody`) moves its coordinates
   inside the set. Its softness is the distance from the boundary within which it has an effect.
3. The `Chart` turns y into coefficients.

The classes here hold the numbers for those steps; the distributions and the samplers apply them.
The first two steps follow ``scale_ratio``, the prior's scale over its typical value, and
``precision_ratio``, the typical ``sigma**2`` over the current one.

Any placement gives a valid transform. A good one makes the density look standard normal.
See docs/mathematics.md, "Whitening".
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fatso_pm.transforms.blocks import inverse_and_log_det
from fatso_pm.transforms.chart import Chart, Part
from fatso_pm.transforms.moments import truncated_moments
from fatso_pm.transforms.pseudo_observations import imitate_curved, imitate_linear

# A sorted normal sample spans about this many sds, which the gaps of a long order share.
ORDER_RANGE = 4


@dataclass(frozen=True, eq=False)
class Fixed:
    """``y = centre + scale_ratio * root @ z``, an affine map that knows nothing of the data.

    ``inverse`` and ``log_det`` are those of ``root``. The one variance that walls can follow is
    ``scale_ratio**2``.
    """

    centre: np.ndarray
    root: sparse.csr_array
    inverse: sparse.csr_array
    log_det: float


@dataclass(frozen=True, eq=False)
class Conditional:
    """A Gaussian that follows the prior's scale and the noise level, which removes their funnels.

    ``y = centre + root @ u``. With r for ``scale_ratio``, g for ``precision_ratio`` and
    ``a = axes.T @ u``, its log density is::

        -|u - r * prior_mean|**2 / (2 r**2) + g * (shift @ a - precision @ a**2 / 2)

    So ``a`` has the variances ``1 / (g * precision + 1 / r**2)``, and across the axes ``u`` keeps
    the prior's ``r**2``. The methods are for typical hyperparameters, ``r = g = 1``.

    Attributes
    ----------
    centre, root
        The prior's location, and a square root of its covariance: a dense or sparse matrix, or its
        diagonal.
    axes
        Orthonormal columns along which the data inform ``u``. None means the coordinate axes.
    precision, shift
        The data's quadratic and linear terms along each axis.
    prior_mean
        The prior mean of ``u``. It is 0 unless walls have been made part of the prior.
    """

    centre: np.ndarray
    root: np.ndarray
    axes: np.ndarray | None
    precision: np.ndarray
    shift: np.ndarray
    prior_mean: np.ndarray

    @property
    def prior_mean_along(self) -> np.ndarray:
        """The prior mean of ``a = axes.T @ u``."""
        return self.prior_mean if self.axes is None else self.prior_mean @ self.axes

    @property
    def mean(self) -> np.ndarray:
        """The mean of ``y``. That of ``a`` is ``(prior_mean_along + shift) / (1 + precision)``."""
        move = (self.shift - self.precision * self.prior_mean_along) / (1 + self.precision)
        u = self.prior_mean + (move if self.axes is None else self.axes @ move)
        return self.centre + self.through_root(u)

    @property
    def variances(self) -> np.ndarray:
        """The variance of ``u`` along each axis, and last that in any direction across them."""
        return np.append(1 / (1 + self.precision), 1.0)

    @cached_property
    def inverted_root(self) -> tuple[Any, float]:
        """The inverse of a ``root`` that is a matrix, and the log of its determinant."""
        return inverse_and_log_det(self.root)

    @property
    def root_log_det(self) -> float:
        """The log of the determinant of ``root``, in any of its forms."""
        return self.inverted_root[1] if self.root.ndim == 2 else float(np.log(self.root).sum())

    def through_root(self, u: np.ndarray) -> np.ndarray:
        """Return ``root @ u``, for a vector or for columns."""
        return self.root @ u if self.root.ndim == 2 else (self.root * u.T).T

    def rows_on_u(self, G: np.ndarray) -> np.ndarray:
        """Return ``G @ root``, which rewrites linear functions of ``y - centre`` on ``u``."""
        return G @ self.root if self.root.ndim == 2 else G * self.root

    def _shrink(self, u: np.ndarray) -> np.ndarray:
        """Multiply columns by ``S = I + axes diag(sd - 1) axes'``, the covariance's root for u."""
        sd = (1 + self.precision[:, None]) ** -0.5
        return sd * u if self.axes is None else u + self.axes @ ((sd - 1) * (self.axes.T @ u))

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Return ``C @ z``, where ``C = root @ S`` is a square root of the covariance of ``y``."""
        return self.through_root(self._shrink(z))

    def whiten(self, G: np.ndarray) -> np.ndarray:
        """Return ``G @ C``: the rows ``G`` as functions of a standard normal vector."""
        return self._shrink(self.rows_on_u(G).T).T

    def variance_weights(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Return ``W`` such that ``rows @ y`` has the variances ``W @ variances``, at any r and g.

        A row of ``W`` holds the squares of ``row @ root`` along each axis, then what is left of its
        squared length.
        """
        on_u = rows @ (self.root if self.root.ndim == 2 else sparse.diags_array(self.root))
        if self.axes is None:
            return sparse.hstack([on_u**2, sparse.csr_array((rows.shape[0], 1))], format="csr")
        along = (on_u @ self.axes) ** 2
        if self.axes.shape[0] == self.axes.shape[1]:
            across = np.zeros(len(along))  # the difference below would be only rounding
        else:
            across = np.maximum((on_u**2).sum(axis=1) - along.sum(1), 0)
        return sparse.csr_array(np.c_[along, across])


def _follow_scale_ratio() -> sparse.csr_array:
    """Return the variance weights that make a softness equal to a `Fixed` map's ``scale_ratio``."""
    return sparse.csr_array([[1.0]])


@dataclass(frozen=True, eq=False)
class Intervals:
    """``lower <= y[place] <= upper``, each coordinate with a softness of its own.

    That is ``sqrt(variance_weights @ variances)``, for the affine map's current variances.
    See docs/mathematics.md, "Intervals".
    """

    place: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    variance_weights: sparse.csr_array


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """``G @ y[place] <= h``, projected in the metric of one covariance V of ``y[place]``.

    ``y[place]`` moves by ``-softness * directions @ push``.
    See docs/mathematics.md, "The softened projection".

    Attributes
    ----------
    G, h
        The rows, scaled to have unit variance under V.
    whitened
        Rows of unit length with ``whitened @ whitened.T == G V G'``.
    directions
        ``V G'``, whose columns are the directions in which the faces push.
    variance_weights
        One row, which gives all faces one softness as in `Intervals`.
    """

    place: np.ndarray
    G: np.ndarray
    h: np.ndarray
    whitened: np.ndarray
    directions: np.ndarray
    variance_weights: sparse.csr_array

    @classmethod
    def under(
        cls,
        place: np.ndarray,
        G: np.ndarray,
        h: np.ndarray,
        whitened: np.ndarray,
        directions: np.ndarray,
    ) -> "Polyhedron":
        """Scale rows for ``V = C C'``, given ``whitened = G C`` and ``directions = V G'``."""
        sd = np.linalg.norm(whitened, axis=1)
        # Only the rows' inner products matter, so they need no more columns than there are rows.
        thin = np.ascontiguousarray(np.linalg.qr(whitened.T / sd, mode="r").T)
        return cls(place, G / sd[:, None], h / sd, thin, directions / sd, _follow_scale_ratio())


@dataclass(frozen=True, eq=False)
class AdaptivePolyhedron:
    """``G @ y <= h``, projected in the metric of a `Conditional` at the current hyperparameters.

    The covariance of ``y`` is ``directions @ diag(variances) @ directions.T``, with the variances
    along the axes. Each row's squared softness is ``softness_factor`` times its own variance.
    See docs/mathematics.md, "The adaptive projection".
    """

    G: np.ndarray
    h: np.ndarray
    directions: np.ndarray
    softness_factor: float


@dataclass(frozen=True, eq=False)
class ConvexBody:
    """A curved part, and a point well inside it, towards which the radial map pulls.

    Only a cone has ``variance_weights``: it is the same at every size, so its centre can be
    multiplied by a softness and stay inside. See docs/mathematics.md, "The radial map".
    """

    part: Part
    centre: np.ndarray
    variance_weights: sparse.csr_array | None = None


Wall = Intervals | Polyhedron | AdaptivePolyhedron | ConvexBody


@dataclass(frozen=True, eq=False)
class Placement:
    """An affine map from free coordinates, then ``walls`` in turn, then the chart."""

    chart: Chart
    affine: Fixed | Conditional
    walls: list[Wall]


def gap_scales(chart: Chart) -> np.ndarray:
    """Return factors that shrink the gaps of a long order to their share of its range."""
    scales = np.ones(chart.dimension)
    for chain in chart.chains:
        scales[chain.start + 1 : chain.stop] = ORDER_RANGE / (chain.stop - chain.start)
    return scales


class _PlacedPart(NamedTuple):
    """The mean of a part's coordinates, a square root of their covariance, and their wall."""

    centre: np.ndarray
    root: np.ndarray
    wall: Polyhedron | ConvexBody


def _posterior_root(rows: np.ndarray) -> np.ndarray:
    """Return ``(I + rows' rows)^-1/2``.

    The symmetric root keeps free coordinates close to coefficients, for diagonal adaptation.
    """
    _, values, axes = np.linalg.svd(np.vstack([np.eye(rows.shape[1]), rows]), full_matrices=False)
    return axes.T / values @ axes


def _place_curved(part: Part, mean: np.ndarray) -> _PlacedPart:
    """Approximate ``N(mean, I)`` restricted to a curved part."""
    observations, centre = imitate_curved(part.block, mean, np.eye(len(mean)))
    variance_weights = _follow_scale_ratio() if part.block.is_cone else None
    wall = ConvexBody(part, centre, variance_weights)
    return _PlacedPart(centre, _posterior_root(observations.rows), wall)


def _place_polyhedron(part: Part, mean: np.ndarray) -> _PlacedPart:
    """Approximate ``N(mean, I)`` restricted to a polyhedron.

    Pseudo-observations give it the covariance ``V = (I + rows' rows)^-1`` and the mean
    ``V (mean + rows' targets)``.
    """
    G, h = part.block.G, part.block.h
    rows, targets = imitate_linear(G, np.full(len(h), -np.inf), h, mean, G)
    root = _posterior_root(rows)
    covariance = root @ root
    wall = Polyhedron.under(part.place, G, h, G @ root, covariance @ G.T)
    return _PlacedPart(covariance @ (mean + targets @ rows), root, wall)


def place_prior(chart: Chart, location: np.ndarray, units: np.ndarray) -> Placement:
    """Place a transform from the prior alone; ``chart`` must have been made with these units.

    The prior is taken to be ``N(location, diag(units**2))``, restricted to the set. A coordinate
    with an interval gets the moments of its own truncated normal, and each part a full covariance.
    """
    mean = chart.inverse @ (location - chart.origin)
    prior_sd = np.sqrt(chart.inverse**2 @ units**2) * gap_scales(chart)
    cut_mean, cut_variance = truncated_moments(
        (chart.lower - mean) / prior_sd, (chart.upper - mean) / prior_sd
    )
    centre = mean + prior_sd * cut_mean
    sd = prior_sd * np.sqrt(cut_variance)

    walls: list[Wall] = []
    bounded = chart.bounded
    if len(bounded):
        variance_weights = sparse.csr_array(sd[bounded, None] ** 2)
        walls.append(
            Intervals(bounded, chart.lower[bounded], chart.upper[bounded], variance_weights)
        )

    root = sparse.diags_array(sd).tolil()
    inverse = sparse.diags_array(1 / sd).tolil()
    log_det = np.log(sd).sum()
    for part in chart.parts:
        place_part = _place_curved if part.block.is_curved else _place_polyhedron
        placed = place_part(part, mean[part.place])
        centre[part.place] = placed.centre
        square = np.ix_(part.place, part.place)
        root[square] = placed.root
        inverse[square] = np.linalg.inv(placed.root)
        log_det += np.linalg.slogdet(placed.root).logabsdet - np.log(sd[part.place]).sum()
        walls.append(placed.wall)
    return Placement(chart, Fixed(centre, root.tocsr(), inverse.tocsr(), float(log_det)), walls)
