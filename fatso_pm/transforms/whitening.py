"""Place the coefficients' transform from a Gaussian approximation to their posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import optimize, sparse, special

from fatso_pm.transforms.chart import Chart, Part, pseudo_observations, wall_observations
from fatso_pm.transforms.moments import expectation_propagation, truncated_moments
from fatso_pm.transforms.placement import (
    AdaptivePolyhedron,
    Conditional,
    ConvexBody,
    Intervals,
    Placement,
    Polyhedron,
    gap_scales,
)

DENSE = 500  # dimensions up to which any set is whitened with a full covariance
JOINT_FACES = 80  # faces up to which one softened projection takes them all
MOST_SITES = 300


@dataclass(frozen=True, eq=False)
class LinearModel:
    """``|rows @ y - targets|**2 / (2 sigma**2) + |(y - centre) / root|**2 / (2 width**2)``.

    ``root`` is a matrix or its diagonal. ``gap`` is the prior's squared distance from its mean
    to the set's affine hull, and ``unpenalised`` counts dimensions that ``width`` does not reach.
    """

    rows: np.ndarray
    targets: np.ndarray
    centre: np.ndarray
    root: np.ndarray
    gap: float
    unpenalised: int

    @cached_property
    def spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        """Singular values and axes of the whitened rows, the targets on them, and what is left."""
        whitened = self.rows @ self.root if self.root.ndim == 2 else self.rows * self.root
        left, values, axes = np.linalg.svd(whitened, full_matrices=False)
        targets = self.targets - self.rows @ self.centre
        along = targets @ left
        return values, axes.T, along, float(((targets - left @ along) ** 2).sum())

    def conditional(self, width: float, sigma: float) -> Conditional:
        values, axes, along, _ = self.spectrum
        values = values * width / sigma
        shift, prior_mean = values * along / sigma, np.zeros(len(self.centre))
        return Conditional(self.centre, self.root * width, axes, values**2, shift, prior_mean)

    def log_evidence(self, width: float, sigma: float, n: float) -> float:
        values, _, along, rest = self.spectrum
        variance = sigma**2 + (width * values) ** 2
        misfit = (along**2 / variance).sum() + rest / sigma**2 + self.gap / width**2
        size = np.log(variance).sum() / 2 + (n - len(values)) * np.log(sigma)
        return float(self.unpenalised * np.log(width) - size - misfit / 2)

    def fits_exactly(self, n: float) -> bool:
        """Say whether the misfit can vanish with rows to spare, so that nothing holds sigma up."""
        values, _, along, rest = self.spectrum
        used = values > 1e-12 * values.max()
        total = rest + along @ along
        return bool(n - used.sum() >= 1 and rest + (along[~used] ** 2).sum() <= 1e-24 * total)

    def with_rows(self, rows: np.ndarray, targets: np.ndarray) -> "LinearModel":
        return replace(
            self, rows=np.vstack([self.rows, rows]), targets=np.r_[self.targets, targets]
        )


def _unit_rows(place: np.ndarray, d: int) -> np.ndarray:
    rows = np.zeros((len(place), d))
    rows[np.arange(len(place)), place] = 1.0
    return rows


def _linear_rows(chart: Chart) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all intervals and polyhedra as ``lower <= G @ y <= upper``."""
    d, bounded = chart.dimension, chart.bounded
    blocks = [(_unit_rows(bounded, d), chart.lower[bounded], chart.upper[bounded])]
    for part in chart.parts:
        if not part.block.curved.curved:
            h = part.block.h
            blocks.append((part.block.G @ _unit_rows(part.place, d), np.full(len(h), -np.inf), h))
    G, lower, upper = (np.concatenate(items) for items in zip(*blocks, strict=True))
    return G, lower, upper


def _body(part: Part, affine: Conditional) -> tuple[np.ndarray, np.ndarray, ConvexBody]:
    picks = _unit_rows(part.place, len(affine.centre))
    root = np.linalg.qr(affine.whiten(picks).T, mode="r").T
    rows, targets, centre = pseudo_observations(part.block, affine.mean[part.place], root)
    return rows @ picks, targets, ConvexBody(part, centre)


def _restricted(
    gaussian: LinearModel, chart: Chart, width: float, sigma: float
) -> tuple[Conditional, list[ConvexBody], np.ndarray]:
    """Add pseudo-observations that pull the Gaussian into the set; also return the linear ones."""
    affine, bodies = gaussian.conditional(width, sigma), []
    G, lower, upper = _linear_rows(chart)
    sites = G
    if len(G):
        sites, targets = wall_observations(G, lower, upper, affine.mean, affine.whiten(G))
        gaussian = gaussian.with_rows(sigma * sites, sigma * targets)
    for part in chart.parts:
        if part.block.curved.curved:
            rows, targets, body = _body(part, gaussian.conditional(width, sigma))
            gaussian = gaussian.with_rows(sigma * rows, sigma * targets)
            bodies.append(body)
    return gaussian.conditional(width, sigma), bodies, sites


def _leaning(affine: Conditional, chart: Chart, sites: np.ndarray) -> Conditional:
    """Return the same Gaussian, with a cone's share of the walls moved from data to prior.

    A cone squeezes the prior alike at every width. If its pseudo-observations all counted as data,
    they would fade as the width shrinks, and leave a funnel. ``sites`` has their rows.
    """
    G, lower, upper = _linear_rows(chart)
    lower, upper, d = lower - G @ affine.centre, upper - G @ affine.centre, chart.dimension
    if d > DENSE or affine.axes is None:
        return affine
    on_u = G @ affine.root if affine.root.ndim == 2 else G * affine.root
    near = 1e-6 * np.linalg.norm(on_u, axis=1)
    cone = np.minimum(np.abs(lower), np.abs(upper)) < near
    if not cone.any():
        return affine
    on_u, whole = on_u[cone], (sites**2).sum(1)[cone] / (G**2).sum(1)[cone]
    precision, shift = expectation_propagation(on_u, lower[cone], upper[cone])
    share = np.minimum(1, whole / (precision + 1e-300))
    moved, pull = on_u.T * (share * precision) @ on_u, share * shift @ on_u
    values, axes = np.linalg.eigh(np.eye(d) + moved)
    narrow = axes / np.sqrt(values) @ axes.T
    rest = affine.axes * affine.precision @ affine.axes.T - moved
    values, axes = np.linalg.eigh(narrow @ rest @ narrow)
    shift = (affine.axes @ affine.shift - pull) @ narrow @ axes
    root = affine.through_root(narrow)
    return Conditional(affine.centre, root, axes, np.maximum(values, 0), shift, narrow @ pull)


def _average_mix(affine: Conditional, G: np.ndarray, slack: Any = 0.0) -> sparse.csr_array:
    """Let one softness follow the variances of the rows, of the nearest walls above all."""
    variance_weights = affine.variance_weights(sparse.csr_array(G)).toarray()
    variances = variance_weights @ affine.variances
    weights = special.softmax(-(np.maximum(slack, 0) ** 2) / variances)
    return sparse.csr_array((weights / variances @ variance_weights)[None])


def _sharper(dimensions: int, faces: int) -> float:
    """Return a factor on the squared softness. Many soft walls overlap and curve the density."""
    return float(np.clip(dimensions / faces, 0.3, 1))


def _faces(chart: Chart) -> int:
    flat = sum(len(part.block.h) for part in chart.parts if not part.block.curved.curved)
    return int(np.isfinite([chart.lower, chart.upper]).sum() + flat)


def _polyhedron(affine: Conditional, place: np.ndarray, G: np.ndarray, h: np.ndarray) -> Polyhedron:
    whitened = affine.whiten(G)
    wall = Polyhedron.under(place, G[:, place], h, whitened, affine.colour(whitened.T)[place])
    return replace(
        wall,
        variance_weights=_sharper(len(place), len(h))
        * _average_mix(affine, G, h - G @ affine.mean),
    )


def _placement(
    chart: Chart, affine: Conditional, bodies: list[ConvexBody], steady: np.ndarray
) -> Placement:
    """Choose the walls. ``steady`` marks coordinates that do not shrink with the prior's width.

    One projection has one softness, so bounds on those coordinates stay out of it.
    """
    d, bounded = chart.dimension, chart.bounded
    flat = [part for part in chart.parts if not part.block.curved.curved]
    joint = 0 < _faces(chart) <= JOINT_FACES and affine.axes is not None
    alone = bounded[steady[bounded] & ~steady[bounded].all()] if joint else bounded
    walls: list[Intervals | Polyhedron | AdaptivePolyhedron | ConvexBody] = []
    if len(alone):
        variance_weights = affine.variance_weights(sparse.eye_array(d, format="csr")[alone])
        walls.append(Intervals(alone, chart.lower[alone], chart.upper[alone], variance_weights))
    if joint:
        G, lower, upper = _linear_rows(chart)
        G, h = np.r_[G, -G], np.r_[upper, -lower]
        kept = (h < np.inf) & ~G[:, alone].any(1)
        walls.append(_polyhedron(affine, np.setdiff1d(np.arange(d), alone), G[kept], h[kept]))
    else:
        few = 0 < sum(len(part.block.h) for part in flat) <= MOST_SITES
        for parts in [flat] if few else [[part] for part in flat]:
            G = np.vstack([part.block.G @ _unit_rows(part.place, d) for part in parts])
            place = np.concatenate([p.place for p in parts])
            h = np.concatenate([p.block.h for p in parts])
            walls.append(_polyhedron(affine, place, G, h))
    for body in bodies:
        block = body.part.block
        cone = block.curved.is_cone and not block.h.any() and not block.origin.any()
        variance_weights = _average_mix(affine, _unit_rows(body.part.place, d)) if cone else None
        walls.append(replace(body, variance_weights=variance_weights))
    return Placement(chart, affine, walls)


def _following(
    gaussian: LinearModel, chart: Chart, width: float, sigma: float, steady: np.ndarray
) -> Placement:
    """Place linear walls for a posterior in which sigma may come near 0.

    The walls' pseudo-observations join the prior, since they do not sharpen as sigma falls. Those
    on ``steady`` coordinates do not follow the prior's width either, and stay with the data.
    """
    (G, lower, upper), d = _linear_rows(chart), chart.dimension
    affine = gaussian.conditional(width, sigma)
    sites, targets = wall_observations(G, lower, upper, affine.mean, affine.whiten(G))
    held = G[:, steady].any(1)
    affine = gaussian.with_rows(sigma * sites[held], sigma * targets[held]).conditional(
        width, sigma
    )
    assert affine.axes is not None
    root = affine.through_root(np.eye(d))
    on_u = sites[~held] @ root
    pull = (targets - sites @ affine.centre)[~held] @ on_u
    values, axes = np.linalg.eigh(np.eye(d) + on_u.T @ on_u)
    narrow = axes / np.sqrt(values) @ axes.T
    # The data reach few directions. A decomposition of their root keeps the rest at exactly 0.
    axes, values, _ = np.linalg.svd(narrow @ affine.axes * np.sqrt(affine.precision))
    unreached = (0, d - len(values))
    shift = np.pad(affine.axes @ affine.shift @ narrow @ axes[:, : len(values)], unreached)
    precision, root = np.pad(values**2, unreached), root @ narrow
    affine = Conditional(affine.centre, root, axes, precision, shift, narrow @ pull)
    G, h = np.r_[G, -G], np.r_[upper, -lower]
    G, h = G[h < np.inf], h[h < np.inf]
    return Placement(chart, affine, [AdaptivePolyhedron(G, h, root @ axes, _sharper(d, len(h)))])


def can_whiten(chart: Chart) -> bool:
    """Say whether a full covariance is affordable, given that the data can supply one."""
    return chart.dimension <= DENSE or (len(chart.bounded) <= MOST_SITES and not chart.chains)


def typical_values(
    gaussian: LinearModel, n: float, settle: Callable[[float, float], tuple[float, float, float]]
) -> tuple[float, float]:
    """Maximise the marginal posterior of the log width and the log of sigma.

    ``settle`` takes proposals for the two, and returns those that apply and their log prior.
    """

    def cost(logs: np.ndarray) -> float:
        width, sigma, log_prior = settle(*np.exp(logs))
        return 1e-6 * logs @ logs - log_prior - gaussian.log_evidence(width, sigma, n)

    options = {"xatol": 0.02, "fatol": 0.01, "initial_simplex": [[-1, -1], [0, -1], [-1, 0]]}
    best = optimize.minimize(cost, np.zeros(2), method="Nelder-Mead", options=options).x
    return settle(*np.exp(best))[:2]


def place_whitened(
    chart: Chart,
    gaussian: LinearModel,
    n: float,
    typical: tuple[float, float],
    revise: Callable[[float, float], tuple[float, float]],
    steady: np.ndarray,
    can_interpolate: bool,
) -> tuple[Placement, float, float]:
    """Return the placement, and the width and sigma at which it was made.

    Rules that conflict with the data move both, so they are revised by EM steps; ``revise`` takes
    proposals for the two and returns those that apply. For ``steady``, see `_placement`.
    ``can_interpolate`` says that sigma is random and that the columns can fit every row.
    """
    (width, sigma), d = typical, chart.dimension
    affine, bodies, sites = _restricted(gaussian, chart, width, sigma)
    for _ in range(6 * bool(len(chart.bounded) or chart.parts)):
        u = affine.shift / (1 + affine.precision)
        left = d - (affine.precision / (1 + affine.precision)).sum()
        square = gaussian.gap + width**2 * (u @ u + left)
        residual = gaussian.rows @ affine.mean - gaussian.targets
        noise = residual @ residual + (affine.whiten(gaussian.rows) ** 2).sum()
        new = revise(np.sqrt(square / max(d - gaussian.unpenalised, 1)), np.sqrt(noise / n))
        if np.abs(np.log(np.divide(new, (width, sigma)))).max() < 0.25:
            break
        width, sigma = new
        affine, bodies, sites = _restricted(gaussian, chart, width, sigma)
    if can_interpolate and not bodies and 0 < _faces(chart) <= JOINT_FACES and d <= DENSE:
        return _following(gaussian, chart, width, sigma, steady), width, sigma
    return _placement(chart, _leaning(affine, chart, sites), bodies, steady), width, sigma


def place_diagonal(
    chart: Chart, centre: np.ndarray, root: np.ndarray, information: np.ndarray, mode: np.ndarray
) -> Placement:
    """Place each coordinate alone, about ``mode``, at a cost linear in their number."""
    root = root * gap_scales(chart)
    sd = (information + root**-2.0) ** -0.5
    first, second = truncated_moments((chart.lower - mode) / sd, (chart.upper - mode) / sd)
    total = (root / sd) ** 2 / second
    shift = total * (mode + sd * first - centre) / root
    affine = Conditional(centre, root, None, total - 1, shift, np.zeros(len(root)))
    bodies = [_body(part, affine)[2] for part in chart.parts if part.block.curved.curved]
    return _placement(chart, affine, bodies, np.zeros(len(root), bool))
