"""Place the coefficients' transform from a Gaussian approximation to their posterior.

A `LinearModel` approximates the posterior without the rules. `typical_values` finds its scale and
noise level. `place_whitened` then adds pseudo-observations for the rules and chooses the walls.
Where a full covariance costs too much, `place_diagonal` stands in for both.

See docs/mathematics.md, "Whitening".
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from fatso_pm.transforms.chart import Chart, Part
from fatso_pm.transforms.moments import expectation_propagation, truncated_moments
from fatso_pm.transforms.placement import (
    AdaptivePolyhedron,
    Conditional,
    ConvexBody,
    Intervals,
    Placement,
    Polyhedron,
    Wall,
    gap_scales,
)
from fatso_pm.transforms.pseudo_observations import (
    PseudoObservations,
    imitate_curved,
    imitate_linear,
)

# Each of these caps a cost that grows as its cube.
DENSE = 500  # dimensions up to which any set is whitened with a full covariance
JOINT_FACES = 80  # faces, bounds included, up to which one softened projection takes them all
MOST_WALLS = 300  # bounds that may be whitened above DENSE; faces up to which polyhedra are joined

# A singular value, or a residual's norm, below this share of the largest or of the targets' norm is
# rounding. The second constant is the same for sums of squares.
RANK_TOLERANCE = 1e-12
EXACT_FIT_TOLERANCE = 1e-24
# A wall within this many prior sds of the prior's centre passes through it, but for rounding.
APEX_TOLERANCE = 1e-6
# Keeps 0 / 0 out of a ratio of precisions, and changes no precision that means anything.
LEAST_PRECISION = 1e-300
# However many faces there are, a wall's squared softness keeps this share of its row's variance.
LEAST_SOFTNESS_FACTOR = 0.3

# A ridge on the log hyperparameters, too weak to matter unless the evidence is flat in one of them.
LOG_RIDGE = 1e-6
# Typical values need be right only to about 2%. The search starts below the priors' own scales.
SEARCH_OPTIONS = {"xatol": 0.02, "fatol": 0.01, "initial_simplex": [[-1, -1], [0, -1], [-1, 0]]}
# EM stops when neither log hyperparameter would move by this much, since a `Conditional` follows
# such changes by itself. The steps are few because each repeats expectation propagation.
EM_TOLERANCE = 0.25
MAX_EM_STEPS = 6


class Spectrum(NamedTuple):
    """``rows @ root = U diag(values) axes'``, and the targets in those terms.

    ``along`` is ``U' (targets - rows @ centre)``, and ``residual`` is the sum of squares that the
    columns of U leave unexplained.
    """

    values: np.ndarray
    axes: np.ndarray
    along: np.ndarray
    residual: float


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A Gaussian likelihood and prior for the chart's coordinates ``y``, without the walls.

    With ``y = centre + root @ u``, the negative log density is::

        |rows @ y - targets|**2 / (2 sigma**2) + (|u|**2 + gap) / (2 scale_ratio**2)

    Here ``scale_ratio`` is the prior's scale over the one for which ``root`` was made.

    Attributes
    ----------
    centre, root
        The prior's mean, and a square root of its covariance: a matrix, or its diagonal.
    gap
        The prior's squared distance from its mean to the set's affine hull.
    unpenalised
        The number of dimensions that the prior's scale does not reach.
    """

    rows: np.ndarray
    targets: np.ndarray
    centre: np.ndarray
    root: np.ndarray
    gap: float
    unpenalised: int

    @cached_property
    def spectrum(self) -> Spectrum:
        """The decomposition in which the model is diagonal, whatever the hyperparameters."""
        whitened = self.rows @ self.root if self.root.ndim == 2 else self.rows * self.root
        left, values, axes = np.linalg.svd(whitened, full_matrices=False)
        targets = self.targets - self.rows @ self.centre
        along = targets @ left
        return Spectrum(values, axes.T, along, float(((targets - left @ along) ** 2).sum()))

    def conditional(self, scale_ratio: float, sigma: float) -> Conditional:
        """Return the posterior of ``y``, with these hyperparameters as its typical ones.

        An axis with the signal-to-noise ratio ``s = value * scale_ratio / sigma`` gets the
        precision ``s**2`` and the shift ``s * along / sigma``.
        """
        spectrum = self.spectrum
        signal = spectrum.values * scale_ratio / sigma
        return Conditional(
            centre=self.centre,
            root=self.root * scale_ratio,
            axes=spectrum.axes,
            precision=signal**2,
            shift=signal * spectrum.along / sigma,
            prior_mean=np.zeros(len(self.centre)),
        )

    def log_evidence(self, scale_ratio: float, sigma: float, n: float) -> float:
        """Return the log marginal likelihood of ``n`` observations, up to a constant.

        Each entry of ``along`` has the variance ``sigma**2 + (scale_ratio * value)**2``, and the
        other observations ``sigma**2``. That charges ``log(scale_ratio)`` for the unpenalised
        dimensions too, whose prior in ``root`` is a very wide stand-in, so it is given back.
        """
        values, _, along, residual = self.spectrum
        variance = sigma**2 + (scale_ratio * values) ** 2
        misfit = (along**2 / variance).sum() + residual / sigma**2 + self.gap / scale_ratio**2
        log_sds = np.log(variance).sum() / 2 + (n - len(values)) * np.log(sigma)
        return float(self.unpenalised * np.log(scale_ratio) - log_sds - misfit / 2)

    def fits_exactly(self, n: float) -> bool:
        """Say whether the misfit can vanish with rows to spare, so that nothing holds sigma up.

        Where there is nothing to explain, every row is spare.
        """
        values, _, along, residual = self.spectrum
        used = values > RANK_TOLERANCE * values.max()
        total = residual + along @ along
        unexplained = residual + (along[~used] ** 2).sum()
        spare = n - used.sum() if total else n
        return bool(spare >= 1 and unexplained <= EXACT_FIT_TOLERANCE * total)

    def observing(self, observations: PseudoObservations, sigma: float) -> "LinearModel":
        """Return the model with more rows, scaled so that they have unit noise at ``sigma``."""
        return replace(
            self,
            rows=np.vstack([self.rows, sigma * observations.rows]),
            targets=np.r_[self.targets, sigma * observations.targets],
        )


class TypicalPlacement(NamedTuple):
    """A placement, and the hyperparameters that it takes as typical."""

    placement: Placement
    scale_ratio: float
    sigma: float


class _Restricted(NamedTuple):
    """A Gaussian that pseudo-observations have pulled into the set.

    ``bodies`` are the walls of the curved parts, and ``wall_rows`` the rows of the
    pseudo-observations for `_linear_rows`.
    """

    affine: Conditional
    bodies: list[ConvexBody]
    wall_rows: np.ndarray


def _selector(place: np.ndarray, d: int) -> np.ndarray:
    """Return the rows of the identity that pick ``y[place]`` from ``d`` coordinates."""
    rows = np.zeros((len(place), d))
    rows[np.arange(len(place)), place] = 1.0
    return rows


def _polyhedral_parts(chart: Chart) -> list[Part]:
    return [part for part in chart.parts if not part.block.is_curved]


def _curved_parts(chart: Chart) -> list[Part]:
    return [part for part in chart.parts if part.block.is_curved]


def _linear_rows(chart: Chart) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return all intervals and polyhedra as ``lower <= G @ y <= upper``."""
    d = chart.dimension
    bounded = chart.bounded
    blocks = [(_selector(bounded, d), chart.lower[bounded], chart.upper[bounded])]
    for part in _polyhedral_parts(chart):
        h = part.block.h
        blocks.append((part.block.G @ _selector(part.place, d), np.full(len(h), -np.inf), h))
    G, lower, upper = (np.concatenate(items) for items in zip(*blocks, strict=True))
    return G, lower, upper


def _one_sided(
    G: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Rewrite ``lower <= G @ y <= upper`` as ``G @ y <= h``, with a row for each finite end."""
    h = np.r_[upper, -lower]
    finite = h < np.inf
    return np.r_[G, -G][finite], h[finite]


def _fits_one_projection(chart: Chart) -> bool:
    """Say whether there are linear faces, bounds included, and few enough to project together."""
    bounds = np.isfinite([chart.lower, chart.upper]).sum()
    faces = int(bounds + sum(len(part.block.h) for part in _polyhedral_parts(chart)))
    return 0 < faces <= JOINT_FACES


def _inverse_root(matrix: np.ndarray) -> np.ndarray:
    """Return the symmetric ``matrix^-1/2``."""
    values, axes = np.linalg.eigh(matrix)
    return axes / np.sqrt(values) @ axes.T


def _imitate_body(part: Part, affine: Conditional) -> tuple[PseudoObservations, ConvexBody]:
    """Return pseudo-observations on ``y`` for a curved part, and its wall about the new mean."""
    selector = _selector(part.place, len(affine.centre))
    marginal_root = np.linalg.qr(affine.whiten(selector).T, mode="r").T
    (rows, targets), centre = imitate_curved(part.block, affine.mean[part.place], marginal_root)
    return PseudoObservations(rows @ selector, targets), ConvexBody(part, centre)


def _restricted(model: LinearModel, chart: Chart, scale_ratio: float, sigma: float) -> _Restricted:
    """Add pseudo-observations for the linear rules together, then for each curved part in turn."""
    affine = model.conditional(scale_ratio, sigma)
    G, lower, upper = _linear_rows(chart)
    wall_rows = G
    if len(G):
        observations = imitate_linear(G, lower, upper, affine.mean, affine.whiten(G))
        wall_rows = observations.rows
        model = model.observing(observations, sigma)
    bodies = []
    for part in _curved_parts(chart):
        observations, body = _imitate_body(part, model.conditional(scale_ratio, sigma))
        model = model.observing(observations, sigma)
        bodies.append(body)
    return _Restricted(model.conditional(scale_ratio, sigma), bodies, wall_rows)


def _with_cone_in_prior(affine: Conditional, chart: Chart, wall_rows: np.ndarray) -> Conditional:
    """Return the same Gaussian, with the walls through the prior's centre counted as prior.

    Those walls form a cone, which squeezes the prior alike at every scale. If their
    pseudo-observations all counted as data, they would fade as the scale shrinks, and leave a
    funnel. Each wall's factor under the prior alone is therefore moved, scaled down if its
    precision exceeds the one that the wall has in ``wall_rows``.

    Let the moved factors have the precision matrix P and the linear term b on ``u``, and let
    ``S = (I + P)^-1/2``. Then ``u = S v`` gives ``v`` the prior ``N(S b, I)``, and leaves the data
    the precision ``S (axes diag(precision) axes' - P) S`` and the linear term
    ``S (axes @ shift - b)``.
    """
    d = chart.dimension
    if d > DENSE or affine.axes is None:
        return affine
    G, lower, upper = _linear_rows(chart)
    at_centre = G @ affine.centre
    lower, upper = lower - at_centre, upper - at_centre
    on_u = affine.rows_on_u(G)
    prior_sd = np.linalg.norm(on_u, axis=1)
    cone = np.minimum(np.abs(lower), np.abs(upper)) < APEX_TOLERANCE * prior_sd
    if not cone.any():
        return affine

    on_u = on_u[cone]
    under_posterior = (wall_rows**2).sum(1)[cone] / (G**2).sum(1)[cone]
    under_prior, prior_shift = expectation_propagation(on_u, lower[cone], upper[cone])
    share = np.minimum(1, under_posterior / (under_prior + LEAST_PRECISION))
    P = on_u.T * (share * under_prior) @ on_u
    b = share * prior_shift @ on_u
    S = _inverse_root(np.eye(d) + P)
    data_precision = affine.axes * affine.precision @ affine.axes.T - P
    precision, axes = np.linalg.eigh(S @ data_precision @ S)
    return Conditional(
        centre=affine.centre,
        root=affine.through_root(S),
        axes=axes,
        precision=np.maximum(precision, 0),
        shift=(affine.axes @ affine.shift - b) @ S @ axes,
        prior_mean=S @ b,
    )


def _shared_variance_weights(
    affine: Conditional, G: np.ndarray, slack: Any = 0.0
) -> sparse.csr_array:
    """Return the variance weights of one softness that serves all the rows ``G``.

    Its square is an average of each row's current variance over its typical one. A row counts in
    proportion to ``exp(-slack**2 / variance)``, so the nearest walls decide.
    """
    variance_weights = affine.variance_weights(sparse.csr_array(G)).toarray()
    variances = variance_weights @ affine.variances
    nearness = special.softmax(-(np.maximum(slack, 0) ** 2) / variances)
    return sparse.csr_array((nearness / variances @ variance_weights)[None])


def _softness_factor(dimensions: int, faces: int) -> float:
    """Return a factor on the squared softness. Many soft walls overlap and curve the density."""
    return float(np.clip(dimensions / faces, LEAST_SOFTNESS_FACTOR, 1))


def _polyhedron(affine: Conditional, place: np.ndarray, G: np.ndarray, h: np.ndarray) -> Polyhedron:
    """Return the wall for ``G @ y <= h`` that moves ``y[place]``, in the metric of ``affine``."""
    whitened = affine.whiten(G)
    directions = affine.colour(whitened.T)[place]
    wall = Polyhedron.under(place, G[:, place], h, whitened, directions)
    variance_weights = _shared_variance_weights(affine, G, h - G @ affine.mean)
    return replace(wall, variance_weights=_softness_factor(len(place), len(h)) * variance_weights)


def _intervals(chart: Chart, affine: Conditional, place: np.ndarray) -> list[Wall]:
    """Return the wall, if any, for the bounds on ``y[place]``. Each softness is that one's sd."""
    if not len(place):
        return []
    rows = sparse.eye_array(chart.dimension, format="csr")[place]
    return [Intervals(place, chart.lower[place], chart.upper[place], affine.variance_weights(rows))]


def _joint_walls(chart: Chart, affine: Conditional, unpenalised: np.ndarray) -> list[Wall]:
    """Return one projection for bounds and polyhedra together, which respects their correlation.

    One projection has one softness, and ``unpenalised`` coordinates do not shrink with the prior's
    scale. So bounds on them stay out of it, unless there are no other bounds.
    """
    separate = chart.bounded[unpenalised[chart.bounded]]
    if len(separate) == len(chart.bounded):
        separate = separate[:0]
    G, h = _one_sided(*_linear_rows(chart))
    joined = ~G[:, separate].any(1)
    place = np.setdiff1d(np.arange(chart.dimension), separate)
    return [*_intervals(chart, affine, separate), _polyhedron(affine, place, G[joined], h[joined])]


def _separate_walls(chart: Chart, affine: Conditional) -> list[Wall]:
    """Return intervals for the bounds, and projections for the polyhedra: one, if that is cheap."""
    walls = _intervals(chart, affine, chart.bounded)
    parts = _polyhedral_parts(chart)
    faces = sum(len(part.block.h) for part in parts)
    groups = [parts] if 0 < faces <= MOST_WALLS else [[part] for part in parts]
    for group in groups:
        G = np.vstack([part.block.G @ _selector(part.place, chart.dimension) for part in group])
        h = np.concatenate([part.block.h for part in group])
        place = np.concatenate([part.place for part in group])
        walls.append(_polyhedron(affine, place, G, h))
    return walls


def _placement(
    chart: Chart, affine: Conditional, bodies: list[ConvexBody], unpenalised: np.ndarray
) -> Placement:
    """Choose the walls that go with ``affine``, each in its metric at typical hyperparameters."""
    if _fits_one_projection(chart) and affine.axes is not None:
        walls = _joint_walls(chart, affine, unpenalised)
    else:
        walls = _separate_walls(chart, affine)
    for body in bodies:
        if body.part.block.is_cone:
            rows = _selector(body.part.place, chart.dimension)
            body = replace(body, variance_weights=_shared_variance_weights(affine, rows))
        walls.append(body)
    return Placement(chart, affine, walls)


def _adaptive_placement(
    model: LinearModel, chart: Chart, scale_ratio: float, sigma: float, unpenalised: np.ndarray
) -> Placement:
    """Place linear walls for a posterior in which sigma may come near 0.

    The walls' pseudo-observations join the prior, since they do not sharpen as sigma falls. Those
    on ``unpenalised`` coordinates do not follow the prior's scale either, and stay with the data.

    Let those that join have the precision matrix P and the linear term b on ``u``, and let
    ``S = (I + P)^-1/2``. Then ``u = S v`` gives ``v`` the prior ``N(S b, I)``, and the data the
    precision ``S axes diag(precision) axes' S`` and the linear term ``S axes @ shift``.
    See docs/mathematics.md, "The adaptive projection".
    """
    d = chart.dimension
    G, lower, upper = _linear_rows(chart)
    affine = model.conditional(scale_ratio, sigma)
    rows, targets = imitate_linear(G, lower, upper, affine.mean, affine.whiten(G))
    as_data = G[:, unpenalised].any(1)
    model = model.observing(PseudoObservations(rows[as_data], targets[as_data]), sigma)
    affine = model.conditional(scale_ratio, sigma)
    assert affine.axes is not None

    root = affine.through_root(np.eye(d))
    on_u = rows[~as_data] @ root
    b = (targets - rows @ affine.centre)[~as_data] @ on_u
    S = _inverse_root(np.eye(d) + on_u.T @ on_u)
    # The data reach few directions. A decomposition of their root keeps the rest at exactly 0.
    axes, values, _ = np.linalg.svd(S @ affine.axes * np.sqrt(affine.precision))
    reached = len(values)
    shift = affine.axes @ affine.shift @ S @ axes[:, :reached]
    affine = Conditional(
        centre=affine.centre,
        root=root @ S,
        axes=axes,
        precision=np.pad(values**2, (0, d - reached)),
        shift=np.pad(shift, (0, d - reached)),
        prior_mean=S @ b,
    )
    G, h = _one_sided(G, lower, upper)
    wall = AdaptivePolyhedron(G, h, affine.root @ axes, _softness_factor(d, len(h)))
    return Placement(chart, affine, [wall])


def can_whiten(chart: Chart) -> bool:
    """Say whether a full covariance is affordable, given that the data can supply one."""
    return chart.dimension <= DENSE or (len(chart.bounded) <= MOST_WALLS and not chart.chains)


def typical_values(
    model: LinearModel, n: float, settle: Callable[[float, float], tuple[float, float, float]]
) -> tuple[float, float]:
    """Return the ``scale_ratio`` and sigma that maximise the marginal posterior of their logs.

    ``settle`` takes proposals for the two, each over the scale of its own prior. It returns the
    values that apply, since either may be fixed, and their log prior.
    """

    def cost(logs: np.ndarray) -> float:
        scale_ratio, sigma, log_prior = settle(*np.exp(logs))
        return LOG_RIDGE * logs @ logs - log_prior - model.log_evidence(scale_ratio, sigma, n)

    best = optimize.minimize(cost, np.zeros(2), method="Nelder-Mead", options=SEARCH_OPTIONS).x
    scale_ratio, sigma, _ = settle(*np.exp(best))
    return scale_ratio, sigma


def _em_step(
    model: LinearModel, affine: Conditional, scale_ratio: float, n: float
) -> tuple[float, float]:
    """Return EM's next ``scale_ratio`` and sigma, from expectations under ``affine``.

    Their squares are ``gap + E|root^-1 (y - centre)|**2`` over the number of penalised dimensions,
    and ``E|rows @ y - targets|**2 / n``.
    """
    d = len(model.centre)
    mean = affine.shift / (1 + affine.precision)
    total_variance = d - (affine.precision / (1 + affine.precision)).sum()
    prior_squares = model.gap + scale_ratio**2 * (mean @ mean + total_variance)
    residual = model.rows @ affine.mean - model.targets
    residual_squares = residual @ residual + (affine.whiten(model.rows) ** 2).sum()
    penalised = max(d - model.unpenalised, 1)
    return np.sqrt(prior_squares / penalised), np.sqrt(residual_squares / n)


def place_whitened(
    chart: Chart,
    model: LinearModel,
    n: float,
    typical: tuple[float, float],
    revise: Callable[[float, float], tuple[float, float]],
    unpenalised: np.ndarray,
    can_interpolate: bool,
) -> TypicalPlacement:
    """Place a transform with a full covariance, from the model restricted to the set.

    Parameters
    ----------
    chart, model
        The set, and the approximate posterior of its coordinates without the walls.
    n
        The number of observations.
    typical
        The ``scale_ratio`` and sigma from `typical_values`. Rules that conflict with the data move
        both, so they are revised by EM steps.
    revise
        Takes proposals for the two, and returns the values that apply.
    unpenalised
        Marks the coordinates that do not shrink with the prior's scale.
    can_interpolate
        Whether sigma is random and the columns can fit every row.
    """
    scale_ratio, sigma = typical
    restricted = _restricted(model, chart, scale_ratio, sigma)
    if len(chart.bounded) or chart.parts:
        for _ in range(MAX_EM_STEPS):
            revised = revise(*_em_step(model, restricted.affine, scale_ratio, n))
            if np.abs(np.log(np.divide(revised, (scale_ratio, sigma)))).max() < EM_TOLERANCE:
                break
            scale_ratio, sigma = revised
            restricted = _restricted(model, chart, scale_ratio, sigma)

    can_adapt = not restricted.bodies and _fits_one_projection(chart) and chart.dimension <= DENSE
    if can_interpolate and can_adapt:
        placement = _adaptive_placement(model, chart, scale_ratio, sigma, unpenalised)
    else:
        affine = _with_cone_in_prior(restricted.affine, chart, restricted.wall_rows)
        placement = _placement(chart, affine, restricted.bodies, unpenalised)
    return TypicalPlacement(placement, scale_ratio, sigma)


def place_diagonal(
    chart: Chart,
    centre: np.ndarray,
    root: np.ndarray,
    information: np.ndarray,
    mode: np.ndarray,
    mixing: sparse.csr_array | None = None,
) -> Placement:
    """Place each coordinate alone, at a cost linear in their number.

    A coordinate has the prior ``N(centre, root**2)``, and the data add the precision
    ``information``. Its posterior is taken to be ``N(mode, 1 / (information + root**-2))``,
    truncated to its interval, and the `Conditional` is given that mean and variance. With
    ``mixing``, which leaves the rules' coordinates alone, all this holds for ``v`` in
    ``y - centre = mixing @ (v - centre)``.
    """
    root = root * gap_scales(chart)
    sd = (information + root**-2.0) ** -0.5
    cut_mean, cut_variance = truncated_moments((chart.lower - mode) / sd, (chart.upper - mode) / sd)
    total_precision = (root / sd) ** 2 / cut_variance  # of u, to which the prior gives 1
    affine = Conditional(
        centre=centre,
        root=root if mixing is None else mixing @ sparse.diags_array(root),
        axes=None,
        precision=total_precision - 1,
        shift=total_precision * (mode + sd * cut_mean - centre) / root,
        prior_mean=np.zeros(len(root)),
    )
    bodies = []
    for part in _curved_parts(chart):
        _, body = _imitate_body(part, affine)
        bodies.append(body)
    return _placement(chart, affine, bodies, unpenalised=np.zeros(len(root), bool))
