"""Describe a posterior to the compiled density of `fatso_pm.samplers`, and sample that.

Each function fills one part of a `Density`. `cases.py` says which posteriors can come this way.
"""

from typing import Any

import numpy as np
import xarray as xr
from scipy import sparse

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.posterior.cases import Normal, as_half_normal, as_normal
from fatso_pm.posterior.plan import Posterior
from fatso_pm.results.naming import observed_data
from fatso_pm.samplers import nutpie_private
from fatso_pm.samplers.adaptive import AdaptiveWalls
from fatso_pm.samplers.chart import ChartMap
from fatso_pm.samplers.density import Density, Draw
from fatso_pm.samplers.hyperparameters import NOT_FREE, HalfNormal, Intercept, TiedScale
from fatso_pm.samplers.intervals import IntervalWalls
from fatso_pm.samplers.likelihoods import LinearPredictor, Observed, risk_factors
from fatso_pm.samplers.polyhedron import PolyhedronWalls
from fatso_pm.samplers.priors import GroupRows, Penalised, Unpenalised
from fatso_pm.samplers.records import LinearMap, linear_map
from fatso_pm.samplers.tradeoff import Tradeoff
from fatso_pm.samplers.whitening import Whitening
from fatso_pm.transforms.placement import (
    AdaptivePolyhedron,
    Conditional,
    Intervals,
    Placement,
    Polyhedron,
)
from fatso_pm.tuning.parallel import one_thread

SCALE_STEP = 0.3  # about the posterior sd of a learned scale's log
MOST_ROUNDING = 0.5  # nats
ROUNDING_BUDGET = 6.0  # see `_rounding`


def free_coordinates(posterior: Posterior) -> dict[str, int]:
    """Return the position in ``theta`` of each free scalar. They follow the coefficients'."""
    is_free = {
        "sigma": posterior.problem.has_unknown_sigma,
        "strength": posterior.problem.prior.learned,
        INTERCEPT: posterior.separate_intercept,
    }
    names = [name for name, free in is_free.items() if free]
    return {name: i for i, name in enumerate(names, posterior.approximation.chart.dimension)}


def _prior_scale(posterior: Posterior, name: str, default: float) -> float:
    given = posterior.hyper.parameters.get(name)
    prior = None if given is None else as_half_normal(given)
    return default if prior is None else prior.scale


def _sigma(posterior: Posterior, position: int) -> HalfNormal:
    return HalfNormal(
        position=position,
        typical=posterior.approximation.sigma,
        prior_scale=_prior_scale(posterior, "sigma", posterior.hyper.sigma_scale),
        floor=0.0,
        step=min((2 * posterior.problem.n) ** -0.5, 1.0),  # the standard error of log sigma
    )


def _scale(posterior: Posterior, position: int) -> HalfNormal:
    return HalfNormal(
        position=position,
        typical=posterior.approximation.scale,
        prior_scale=_prior_scale(posterior, "strength", posterior.hyper.strength_scale),
        floor=posterior.hyper.strength_floor,
        step=SCALE_STEP,
    )


def _tied_scale(posterior: Posterior) -> TiedScale:
    shrinkage, scale = posterior.shrinkage, posterior.approximation.scale
    linear, square = shrinkage.prior.scale_polynomial(shrinkage.p)
    follows_sigma = posterior.random_scale and not posterior.problem.prior.learned
    return TiedScale(follows_sigma, linear * scale, square * scale**2)


def _tradeoff(posterior: Posterior) -> Tradeoff:
    typical, model = posterior.approximation, posterior.approximation.model
    may_vanish = posterior.problem.prior.learned and not posterior.hyper.strength_floor
    if model is None or not (may_vanish and typical.can_interpolate_freely):
        return Tradeoff()
    values, _, along, residual = model.spectrum
    if not along.any():
        return Tradeoff()
    signal = values * typical.scale / typical.first_scale / typical.sigma
    # What no axis reaches is noise at any scale.
    squares, precision = np.append(along**2, residual), np.append(signal**2, 0.0)
    return Tradeoff(squares / (squares / (1 + precision)).sum(), precision)


def _intercept(posterior: Posterior, position: int) -> Intercept:
    mean, sd = posterior.approximation.intercept
    return Intercept(position, mean, sd, prior_sd=posterior.hyper.coefficient_scales[-1])


def _whitening(placement: Placement) -> Whitening:
    affine = placement.affine
    assert isinstance(affine, Conditional)
    root = affine.root if affine.root.ndim == 2 else sparse.diags_array(affine.root).tocsr()
    eye = sparse.eye_array(placement.chart.dimension, format="csr")
    return Whitening(
        centre=affine.centre,
        root=linear_map(root),
        axes=linear_map(eye if affine.axes is None else affine.axes.T),
        precision=affine.precision,
        shift=affine.shift,
        prior_mean=affine.prior_mean,
        prior_mean_along=affine.prior_mean_along,
    )


def _wall[Wall](placement: Placement, kind: type[Wall]) -> Wall | None:
    return next((wall for wall in placement.walls if isinstance(wall, kind)), None)


def _adaptive(placement: Placement) -> AdaptiveWalls:
    if (wall := _wall(placement, AdaptivePolyhedron)) is None:
        return AdaptiveWalls()
    return AdaptiveWalls(
        G=linear_map(wall.G),
        h=wall.h,
        rows=wall.G @ wall.directions,
        directions=linear_map(wall.directions),
        softness=wall.softness_factor**0.5,
    )


def _intervals(placement: Placement) -> IntervalWalls:
    if (wall := _wall(placement, Intervals)) is None:
        return IntervalWalls()
    return IntervalWalls(wall.place, wall.lower, wall.upper, linear_map(wall.variance_weights))


def _polyhedron(placement: Placement) -> PolyhedronWalls:
    if (wall := _wall(placement, Polyhedron)) is None:
        return PolyhedronWalls()
    on_all_of_y = sparse.eye_array(placement.chart.dimension, format="csr")[wall.place]
    return PolyhedronWalls(
        G=linear_map(sparse.csr_array(wall.G) @ on_all_of_y),
        h=wall.h,
        whitened=wall.whitened,
        gram=wall.whitened @ wall.whitened.T,
        directions=linear_map(sparse.csr_array(wall.directions.T) @ on_all_of_y),
        variance_weights=wall.variance_weights.toarray(),
    )


def _chart(placement: Placement) -> ChartMap:
    chart = placement.chart
    return ChartMap(
        origin=chart.origin,
        basis=linear_map(chart.basis),
        chain_starts=np.array([chain.start for chain in chart.chains]),
        chain_stops=np.array([chain.stop for chain in chart.chains]),
    )


def _rounding(posterior: Posterior, target_accept: float) -> np.ndarray:
    """Return how many nats of each corner the gradient rounds off; see `priors.rounded_sign`.

    Rounding leaves an energy error that no step size removes, with a variance of about
    ``rounding**3 / (14 * steepness)`` for each corner, where steepness is its slope per posterior
    sd. The budget lets all corners together use a third of the rejections that the target allows.
    """
    problem, shrinkage, typical = posterior.problem, posterior.shrinkage, posterior.approximation
    slope_per_prior_sd = shrinkage.prior.corner_slope(typical.scale, shrinkage.p)
    prior_variance = problem.scaling.sizes_from_user(typical.prior_sd) ** 2
    steepness = slope_per_prior_sd / np.sqrt(1 + typical.information * prior_variance)
    cubes = ROUNDING_BUDGET * (1 - target_accept) ** 2 * steepness[: posterior.size] / shrinkage.p
    may_cross_zero = problem.penalised[: posterior.size] & ~posterior.rules.walled
    rounding = np.where(may_cross_zero, np.minimum(MOST_ROUNDING, np.cbrt(cubes)), 0.0)
    if shrinkage.terms is None:
        return rounding
    # A path all but never meets the corner of a group of several coordinates.
    return rounding[problem.leading] * (np.bincount(shrinkage.terms.of_coordinate) == 1)


def _penalised(posterior: Posterior, target_accept: float) -> Penalised:
    problem, prior, p = posterior.problem, posterior.shrinkage.prior, posterior.shrinkage.p
    assert prior.compiled is not None
    weights = prior.penalty_weights(p)
    differences = LinearMap()
    if weights.fused:
        assert problem.differences is not None
        differences = linear_map(weights.fused * problem.differences[:, : posterior.size])
    linear, square = prior.scale_polynomial(p)
    multipliers, groups = problem.prior_multipliers[: posterior.size], GroupRows()
    if (terms := posterior.shrinkage.terms) is not None:
        multipliers = np.ones(p)
        groups = GroupRows(linear_map(terms.to_prior[terms.penalised]), terms.of_coordinate)
    return Penalised(
        term=prior.compiled,
        groups=groups,
        multipliers=multipliers,
        ratio=weights.ratio,
        l1=weights.l1,
        l2=weights.l2,
        differences=differences,
        linear=linear,
        square=square,
        dimensions=posterior.dimensions,
        rounding=_rounding(posterior, target_accept),
    )


def _unpenalised(posterior: Posterior) -> Unpenalised:
    problem, hyper = posterior.problem, posterior.hyper
    places = np.flatnonzero(~problem.penalised[: posterior.size]).tolist()
    rows, means = sparse.lil_array((len(places), posterior.size)), np.zeros(len(places))
    for i, j in enumerate(places):
        given = as_normal(hyper.coefficients[j]) if j in hyper.coefficients else None
        prior = given or Normal(hyper.coefficient_locations[j], hyper.coefficient_scales[j])
        rows[i, j] = 1 / prior.scale
        means[i] = prior.location / prior.scale
        if j == problem.p and given is None:
            # The intercept's default prior is on the fit at the columns' means.
            rows[i, :j] = problem.scaling.means / prior.scale
    return Unpenalised(linear_map(rows.tocsr()), means)


def _likelihood(posterior: Posterior) -> tuple[LinearPredictor, Observed]:
    """Return the rows. Those of a Gaussian are reduced, so that their number costs nothing."""
    problem, hyper = posterior.problem, posterior.hyper
    family, response, means = problem.family, problem.response, problem.scaling.means
    reduced = posterior.approximation.expansion.reduced
    if family.has_sigma and reduced is not None:
        columns, ones, y = reduced
        taken_from_columns = means
        offset = -problem.scaling.level * ones
        weights = np.ones(len(y))
    else:
        columns, taken_from_columns = problem.matrix.centred()
        y, offset, ones = family.observed(response), response.offset, np.ones(len(response.y))
        scales = 1.0 if hyper.working_scales is None else hyper.working_scales
        weights = response.weights / scales

    if posterior.holds_intercept:
        level_row = np.append(taken_from_columns, 1.0)
    else:
        level_row = taken_from_columns - means
    if posterior.separate_intercept:
        offset = offset + hyper.intercept_location * ones

    compiled = family.compiled(response)
    assert compiled is not None
    risks = risk_factors(compiled.risk_sets)
    return (
        LinearPredictor(linear_map(columns), ones, level_row, offset),
        Observed(compiled.term, y, weights, response.trials, problem.n, compiled.parameter, risks),
    )


def describe(posterior: Posterior, target_accept: float) -> Density:
    """Return the posterior as the compiled density reads it. A target of 1 rounds nothing."""
    placement, positions = posterior.approximation.placement, free_coordinates(posterior)
    predictor, observed = _likelihood(posterior)
    return Density(
        sigma=_sigma(posterior, positions.get("sigma", NOT_FREE)),
        scale=_scale(posterior, positions.get("strength", NOT_FREE)),
        tied_scale=_tied_scale(posterior),
        tradeoff=_tradeoff(posterior),
        intercept=_intercept(posterior, positions.get(INTERCEPT, NOT_FREE)),
        whitening=_whitening(placement),
        adaptive=_adaptive(placement),
        intervals=_intervals(placement),
        polyhedron=_polyhedron(placement),
        chart=_chart(placement),
        penalised=_penalised(posterior, target_accept),
        unpenalised=_unpenalised(posterior),
        predictor=predictor,
        observed=observed,
    )


def model_variables(posterior: Posterior, draw: Draw) -> dict[str, Any]:
    """Return the values of the PyMC model's variables by name, with any leading axes."""
    problem = posterior.problem
    variables = {"beta": draw.b[..., : problem.p]}
    if posterior.holds_intercept:
        variables[INTERCEPT] = draw.b[..., problem.p]
        variables["coefficients"] = draw.b
    elif posterior.separate_intercept:
        at_means = posterior.hyper.intercept_location + draw.intercept
        variables[INTERCEPT] = at_means - draw.b @ problem.scaling.means
    if problem.has_unknown_sigma:
        variables["sigma"] = draw.sigma
    if problem.prior.learned:
        variables["strength"] = draw.scale
    return variables


def all_coefficients(posterior: Posterior, draw: Draw) -> np.ndarray:
    """Return the slopes and any intercept, on the last axis."""
    if not posterior.separate_intercept:
        return draw.b
    return np.concatenate([draw.b, model_variables(posterior, draw)[INTERCEPT][..., None]], -1)


def constant_log_jacobian(posterior: Posterior, density: Density) -> float:
    """Return what the compiled density leaves out that differs from one placement to another."""
    placement = posterior.approximation.placement
    assert isinstance(placement.affine, Conditional)
    total = placement.chart.log_volume + placement.affine.root_log_det
    for parameter in (density.sigma, density.scale):
        if parameter.position != NOT_FREE:
            total += np.log(parameter.step if len(density.tradeoff.squares) else parameter.slope)
    if density.intercept.position != NOT_FREE:
        total += np.log(density.intercept.sd)
    return float(total)


def _posterior_group(posterior: Posterior, raw: Any, draw: Draw) -> xr.Dataset:
    problem = posterior.problem
    coords = {"chain": raw["chain"].values, "draw": raw["draw"].values, "predictor": problem.names}
    if posterior.holds_intercept:
        coords["coefficient"] = problem.labels
    last_dims = {"beta": ["predictor"], "coefficients": ["coefficient"]}
    variables = {
        name: (["chain", "draw", *last_dims.get(name, [])], values)
        for name, values in model_variables(posterior, draw).items()
    }
    return xr.Dataset(variables, coords, raw.attrs | {"inference_library": "nutpie"})


def sample_compiled(
    posterior: Posterior,
    draws: int,
    chains: int,
    nuts: dict[str, float],
    tune: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: Any = True,
    quiet: bool = False,
) -> xr.DataTree:
    """Run nutpie, with the arguments of `pymc.sample`."""
    density = describe(posterior, nuts["target_accept"])
    size = posterior.approximation.chart.dimension + len(free_coordinates(posterior))
    options: dict[str, Any] = {
        "draws": draws,
        "chains": chains,
        "cores": cores,
        "tune": None if tune is None else max(tune, 1),
        "seed": int(np.random.default_rng(random_seed).integers(2**32)),
        "target_accept": nuts["target_accept"],
        "progress_bar": bool(progressbar) and not quiet,
    }
    with one_thread:
        idata, draw = nutpie_private.sample(density, size, **options)
    idata["posterior"] = _posterior_group(posterior, idata["posterior"], draw)
    idata["observed_data"] = observed_data(posterior.problem)
    return idata
