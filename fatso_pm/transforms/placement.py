"""Where a transform puts its free coordinates: centred, whitened, and with walls of the right size.

Any placement gives a valid transform. A good one makes the density look standard normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from fatso_pm.transforms.chart import Chart, Part, pseudo_observations, wall_observations
from fatso_pm.transforms.moments import truncated_moments


@dataclass(frozen=True, eq=False)
class Fixed:
    """``y = centre + width * root @ z``, where ``width`` is 1 until the prior is widened."""

    centre: np.ndarray
    root: sparse.csr_array
    inverse: sparse.csr_array
    log_det: float


@dataclass(frozen=True, eq=False)
class Conditional:
    """A Gaussian that follows the prior's scale and the noise level, which removes their funnels.

    ``y = centre + root @ u``, and the prior gives ``u`` the mean ``width * prior_mean`` and the sd
    ``width``. The data add ``gain * precision`` along ``axes`` (the coordinate axes if None), with
    the linear term ``gain * shift``. ``width`` and ``gain`` are 1 at typical values of the
    hyperparameters. ``root`` is a matrix, or its diagonal.
    """

    centre: np.ndarray
    root: np.ndarray
    axes: np.ndarray | None
    precision: np.ndarray
    shift: np.ndarray
    prior_mean: np.ndarray

    @property
    def prior_mean_along(self) -> np.ndarray:
        return self.prior_mean if self.axes is None else self.prior_mean @ self.axes

    def through_root(self, u: np.ndarray) -> np.ndarray:
        return self.root @ u if self.root.ndim == 2 else (self.root * u.T).T

    @property
    def mean(self) -> np.ndarray:
        move = (self.shift - self.precision * self.prior_mean_along) / (1 + self.precision)
        u = self.prior_mean + (move if self.axes is None else self.axes @ move)
        return self.centre + self.through_root(u)

    def _shrink(self, u: np.ndarray) -> np.ndarray:
        """Multiply columns by the symmetric square root of the covariance of ``u``."""
        sd = (1 + self.precision[:, None]) ** -0.5
        return sd * u if self.axes is None else u + self.axes @ ((sd - 1) * (self.axes.T @ u))

    def colour(self, z: np.ndarray) -> np.ndarray:
        """Multiply columns by a square root ``C`` of the covariance of ``y``."""
        return self.through_root(self._shrink(z))

    def whiten(self, G: np.ndarray) -> np.ndarray:
        """Return ``G @ C``."""
        return self._shrink((G @ self.root if self.root.ndim == 2 else G * self.root).T).T

    def variance_weights(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Return weights on the variances (one per axis, then the rest) that give each row's."""
        on_u = rows @ (self.root if self.root.ndim == 2 else sparse.diags_array(self.root))
        if self.axes is None:
            return sparse.hstack([on_u**2, sparse.csr_array((rows.shape[0], 1))], format="csr")
        along = (on_u @ self.axes) ** 2
        complete = self.axes.shape[0] == self.axes.shape[1]
        rest = np.maximum((on_u**2).sum(axis=1) - along.sum(1), 0) * (not complete)
        return sparse.csr_array(np.c_[along, rest])

    @property
    def variances(self) -> np.ndarray:
        return np.append(1 / (1 + self.precision), 1.0)


@dataclass(frozen=True, eq=False)
class Intervals:
    """Coordinates with bounds. A wall's softness is ``sqrt(variance_weights @ variances)``."""

    place: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    variance_weights: sparse.csr_array


@dataclass(frozen=True, eq=False)
class Polyhedron:
    """``G @ y[place] <= h``, in rows of unit variance; ``G @ back == whitened @ whitened.T``."""

    place: np.ndarray
    G: np.ndarray
    h: np.ndarray
    whitened: np.ndarray
    directions: np.ndarray
    variance_weights: sparse.csr_array

    @classmethod
    def under(
        cls, place: np.ndarray, G: np.ndarray, h: np.ndarray, whitened: np.ndarray, back: np.ndarray
    ) -> "Polyhedron":
        """For the covariance ``C C'``, ``whitened`` is ``G C``, ``back`` is ``C C' G'``."""
        sd = np.linalg.norm(whitened, axis=1)
        thin = np.ascontiguousarray(np.linalg.qr(whitened.T / sd, mode="r").T)
        return cls(place, G / sd[:, None], h / sd, thin, back / sd, sparse.csr_array([[1.0]]))


@dataclass(frozen=True, eq=False)
class AdaptivePolyhedron:
    """``G @ y <= h``, projected in the metric of a `Conditional` at its current width and gain.

    The covariance of ``y`` is ``back @ diag(variances) @ back.T``. Each row's squared softness is
    ``sharpness`` times its own variance.
    """

    G: np.ndarray
    h: np.ndarray
    directions: np.ndarray
    sharpness: float


@dataclass(frozen=True, eq=False)
class ConvexBody:
    """A curved part, and a point well inside it. Only a cone has ``variance_weights``."""

    part: Part
    centre: np.ndarray
    variance_weights: sparse.csr_array | None = None


@dataclass(frozen=True, eq=False)
class Placement:
    """An affine map from free coordinates, then ``walls`` in turn, then the chart."""

    chart: Chart
    affine: Fixed | Conditional
    walls: list[Intervals | Polyhedron | AdaptivePolyhedron | ConvexBody]


def gap_scales(chart: Chart) -> np.ndarray:
    """Return factors that shrink the gaps of a long order to their share of its range."""
    scales = np.ones(chart.dimension)
    for chain in chart.chains:
        scales[chain.start + 1 : chain.stop] = 4 / (chain.stop - chain.start)
    return scales


def _place_part(
    part: Part, mean: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Polyhedron | ConvexBody]:
    block, eye = part.block, np.eye(len(mean))
    if block.curved.curved:
        rows, targets, centre = pseudo_observations(block, mean, eye)
    else:
        rows, targets = wall_observations(
            block.G, np.full(len(block.h), -np.inf), block.h, mean, block.G
        )
    _, values, axes = np.linalg.svd(np.vstack([eye, rows]), full_matrices=False)
    # The symmetric root keeps free coordinates close to coefficients, for diagonal adaptation.
    root = axes.T / values @ axes
    if block.curved.curved:
        is_cone = block.curved.is_cone and not block.h.any() and not block.origin.any()
        return (
            centre,
            root,
            ConvexBody(part, centre, sparse.csr_array([[1.0]]) if is_cone else None),
        )
    centre = root @ root @ (mean + targets @ rows)
    return (
        centre,
        root,
        Polyhedron.under(part.place, block.G, block.h, block.G @ root, root @ root @ block.G.T),
    )


def place_prior(chart: Chart, location: np.ndarray, units: np.ndarray) -> Placement:
    """Place a transform from the prior alone; ``chart`` must have been made with these units."""
    mean = chart.inverse @ (location - chart.origin)
    sd = np.sqrt(chart.inverse**2 @ units**2) * gap_scales(chart)
    first, second = truncated_moments((chart.lower - mean) / sd, (chart.upper - mean) / sd)
    centre, sd, bounded = mean + sd * first, sd * np.sqrt(second), chart.bounded
    walls: list[Intervals | Polyhedron | AdaptivePolyhedron | ConvexBody] = []
    if len(bounded):
        variance_weights = sparse.csr_array(sd[bounded, None] ** 2)
        walls.append(
            Intervals(bounded, chart.lower[bounded], chart.upper[bounded], variance_weights)
        )
    root, inverse = sparse.diags_array(sd).tolil(), sparse.diags_array(1 / sd).tolil()
    log_det = np.log(sd).sum()
    for part in chart.parts:
        centre[part.place], block, wall = _place_part(part, mean[part.place])
        square = np.ix_(part.place, part.place)
        root[square], inverse[square] = block, np.linalg.inv(block)
        log_det += np.linalg.slogdet(block)[1] - np.log(sd[part.place]).sum()
        walls.append(wall)
    return Placement(chart, Fixed(centre, root.tocsr(), inverse.tocsr(), float(log_det)), walls)
