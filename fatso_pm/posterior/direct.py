"""Hand a regression's posterior to nutpie as the precompiled density."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import nutpie
import xarray as xr
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.progress_bar import NutpieProgressBarManager
from scipy import sparse

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.distributions.graph import constant_value
from fatso_pm.families.glm import LINKS, Binomial, Gaussian, Poisson
from fatso_pm.families.quantiles import Quantile
from fatso_pm.families.survival import Cox, risk_sets
from fatso_pm.posterior import density, terms
from fatso_pm.posterior.model import Posterior
from fatso_pm.posterior.packing import linear_map, pack
from fatso_pm.transforms.placement import (
    AdaptivePolyhedron,
    Conditional,
    ConvexBody,
    Intervals,
    Placement,
    Polyhedron,
)
from fatso_pm.tuning.parallel import one_thread


def _parameters(posterior: Posterior, key: str | int, default: tuple) -> tuple | None:
    """Return the location and scale of a prior, or None if it is not of the default's kind.

    ``key`` is the name of a parameter or the position of a coefficient.
    """
    hyper, positive = posterior.hyper, isinstance(key, str)
    dist = hyper.parameters.get(key) if isinstance(key, str) else hyper.coefficients.get(key)
    if dist is None:
        return default
    if dist.owner.op.name != ("halfnormal" if positive else "normal"):
        return None
    values = [constant_value(param) for param in dist.owner.op.dist_params(dist.owner)]
    return None if None in values or (positive and values[0]) else tuple(values)


def is_supported(posterior: Posterior) -> bool:
    """Say whether the density covers this posterior: linear rules, and (half-)normal priors."""
    placement = posterior.approximation.placement
    kinds = [type(wall) for wall in placement.walls]
    linear = posterior.rules.convex and ConvexBody not in kinds and kinds.count(Polyhedron) < 2
    given: list[str | int] = [*posterior.hyper.parameters, *posterior.hyper.coefficients]
    known = all(_parameters(posterior, key, (0, 1)) for key in given)
    return linear and known and placement.chart.dimension > 0


def _transform(placement: Placement) -> list:
    chart, affine, d = placement.chart, placement.affine, placement.chart.dimension
    assert isinstance(affine, Conditional)
    root = affine.root if affine.root.ndim == 2 else sparse.diags_array(affine.root).tocsr()
    axes = sparse.eye_array(d, format="csr") if affine.axes is None else affine.axes.T
    none = linear_map(np.zeros((0, 0)))
    intervals, faces = [[], none], [none, [], [], [], none, linear_map(np.zeros((1, 0)))]
    for wall in placement.walls:
        if isinstance(wall, Intervals):
            intervals = [
                np.c_[wall.place, wall.lower, wall.upper],
                linear_map(wall.variance_weights),
            ]
        elif isinstance(wall, Polyhedron):
            spread = sparse.eye_array(d, format="csr")[wall.place]
            G, back = (
                linear_map(sparse.csr_array(rows) @ spread) for rows in (wall.G, wall.directions.T)
            )
            gram = wall.whitened @ wall.whitened.T
            faces = [G, wall.h, wall.whitened, gram, back, linear_map(wall.variance_weights)]
    return [
        *(affine.centre, linear_map(root), linear_map(axes), affine.precision, affine.shift),
        *intervals,
        *faces,
        *(
            [(chain.start, chain.stop) for chain in chart.chains],
            chart.origin,
            linear_map(chart.basis),
        ),
    ]


def _following(placement: Placement) -> list:
    for wall in placement.walls:
        if isinstance(wall, AdaptivePolyhedron):
            rows, softness = wall.G @ wall.directions, wall.sharpness**0.5
            return [linear_map(wall.G), wall.h, rows, linear_map(wall.directions), softness]
    return [[]] * 5


def _rounding(posterior: Posterior, spare: float) -> np.ndarray:
    """Return how many nats of each corner the gradient rounds off; see `terms.log_shrinkage`.

    Rounding leaves an energy error that no step size removes, with a variance of about
    ``width**3 / (14 * steepness)`` for each corner, where steepness is its slope per posterior sd.
    It may use a third of ``spare``, the share of proposals that the sampler may reject.
    """
    problem, shrinkage, typical = posterior.problem, posterior.shrinkage, posterior.approximation
    size, p, scale = posterior.size, shrinkage.p, typical.scale
    if "fatso" in shrinkage.terms:
        slope = (0.6 + (shrinkage.terms["ratio"] ** 2 - 1) / p) ** -0.5
    else:
        slope = shrinkage.terms.get("l1", 0) and shrinkage.terms[
            "l1"
        ] * shrinkage.marginal * scale * shrinkage.lam(scale)
    prior_sd = (
        typical.units * scale / typical.first_scale * problem.prior_factor / problem.prior_scale
    )
    information = typical.expansion.weights.sum() / typical.sigma**2 * prior_sd**2
    steepness = slope / np.sqrt(1 + information[:size])
    crossing = problem.penalised[:size] & ~posterior.rules.involved
    return crossing * np.minimum(0.5, (6 * spare**2 * steepness / p) ** (1 / 3))


def _prior(posterior: Posterior, spare: float) -> list:
    problem = posterior.problem
    hyper = posterior.hyper
    shrinkage = posterior.shrinkage
    size = posterior.size
    weights = shrinkage.terms
    differences = np.zeros((0, 0))
    if problem.differences is not None and "fused" in weights:
        differences = weights["fused"] * problem.differences[:, :size]
    powers = (0, 1) if "fatso" in weights else shrinkage.powers
    dimensions = (
        shrinkage.p if shrinkage.proper else differences.shape[0]
    ) - posterior.lost_dimensions
    settings = [*(weights.get(name, 0) for name in ("ratio", "l1", "l2")), *powers, dimensions]

    loose = np.flatnonzero(~problem.penalised[:size])
    rows, targets = sparse.lil_array((len(loose), size)), np.zeros(len(loose))
    for i, j in enumerate(loose):
        default = hyper.intercept_location * (j == problem.p), hyper.coefficient_scales[j]
        location, scale = _parameters(posterior, int(j), default) or default
        rows[i, j], targets[i] = 1 / scale, location / scale
        if j == problem.p and j not in hyper.coefficients:
            rows[i, :j] = problem.matrix.means / scale
    factor = (problem.penalised * problem.prior_factor * problem.penalty_weights)[:size]
    widths = _rounding(posterior, spare)
    return [factor, widths, linear_map(differences), settings, linear_map(rows.tocsr()), targets]


def _likelihood(posterior: Posterior) -> list:
    """Write ``eta = columns @ b + ones * (free + carry @ b) + offset``.

    A Gaussian likelihood is reduced to its triangular factor, so that the cost of a gradient
    does not grow with the number of rows.
    """
    problem, table = posterior.problem, posterior.approximation.expansion.table
    family, response, matrix, p = problem.family, problem.response, problem.matrix, problem.p
    rows: Any = np.c_[response.y, posterior.weighted.response.weights, response.trials]
    ones, offset, removed, extra = np.ones(len(rows)), response.offset, matrix.means, np.zeros(0)
    if isinstance(family, Gaussian) and table is not None:
        columns = table[:, :p] * matrix.spread
        ones = table[:, p]
        offset = -problem.level * table[:, p]
        rows = np.c_[table[:, -1], np.ones((len(table), 2))]
    elif sparse.issparse(matrix.values):
        columns, removed = matrix.values, np.zeros(p)
    else:
        columns = matrix.values - matrix.centre
    carry = np.append(removed, 1.0) if posterior.size > p else removed - matrix.means
    if posterior.size < problem.size:
        offset = offset + posterior.hyper.intercept_location * ones

    kinds = {
        Gaussian: terms.GAUSSIAN,
        Poisson: terms.POISSON,
        Quantile: terms.QUANTILE,
        Cox: terms.COX,
    }
    kind = (
        terms.LOGIT + list(LINKS).index(family.link_name)
        if isinstance(family, Binomial)
        else kinds[type(family)]
    )
    if isinstance(family, Quantile):
        extra = np.array([family.q])
    elif isinstance(family, Cox):
        sets = risk_sets(response, family.ties)
        rows = np.c_[response.status, response.weights, sets.group]
        extra = np.c_[sets.time, sets.count, sets.fraction]
    return [(kind, problem.n), linear_map(columns), ones, carry, offset, rows, extra]


def layout(posterior: Posterior, spare: float) -> tuple[np.ndarray, int]:
    """Return the buffer that `density.log_density` reads, and the number of free coordinates."""
    problem, hyper, typical = posterior.problem, posterior.hyper, posterior.approximation
    noise_scale, strength_scale = (
        (_parameters(posterior, name, (0, default)) or ())[1]
        for name, default in (("sigma", hyper.sigma_scale), ("strength", hyper.strength_scale))
    )
    sigma = typical.sigma if problem.family.has_sigma else posterior.shrinkage.temperature
    source = density.FROM_SIGMA if posterior.random_scale else density.FIXED
    source = density.LEARNED if problem.prior.learned else source
    separate, affine = posterior.size < problem.size, typical.placement.affine
    assert isinstance(affine, Conditional)
    buffer = pack(
        [
            (posterior.random_sigma, sigma, noise_scale, (2 * problem.n) ** -0.5, 0.0),
            (source, typical.scale, strength_scale, 0.3, hyper.strength_floor),
            (separate, *typical.intercept, hyper.coefficient_scales[-1]),
            *_transform(typical.placement),
            *_prior(posterior, spare),
            *_likelihood(posterior),
            affine.prior_mean,
            affine.prior_mean_along,
            *_following(typical.placement),
        ]
    )
    return (
        buffer,
        typical.chart.dimension + posterior.random_sigma + problem.prior.learned + separate,
    )


def named(posterior: Posterior, values: np.ndarray) -> dict[str, tuple]:
    """Turn the density's outputs, on the last axis, into the model's variables with their dims."""
    problem, axes, p = posterior.problem, ("chain", "draw"), posterior.problem.p
    variables: dict[str, tuple] = {"beta": ((*axes, "predictor"), values[..., :p])}
    if posterior.size > p:
        variables[INTERCEPT] = axes, values[..., p]
        variables["coefficients"] = (*axes, "coefficient"), values[..., : p + 1]
    elif problem.matrix.intercept:
        at_means = posterior.hyper.intercept_location + values[..., -1]
        variables[INTERCEPT] = axes, at_means - values[..., :p] @ problem.matrix.means
    if posterior.random_sigma:
        variables["sigma"] = axes, values[..., -3]
    if problem.prior.learned:
        variables["strength"] = axes, values[..., -2]
    return variables


def sample_directly(
    posterior: Posterior,
    draws: int,
    chains: int,
    nuts: dict[str, float],
    tune: int | None = None,
    random_seed: Any = None,
    progressbar: Any = True,
    quiet: bool = False,
    **options: Any,
) -> xr.DataTree:
    """Run nutpie, with the arguments of `pymc.sample`."""
    options |= nuts
    (buffer, size), width = layout(posterior, 1 - nuts["target_accept"]), posterior.size + 3
    compiled = CompiledPyMCModel(
        dims={},
        compiled_logp_func=density.logp_callback,
        compiled_expand_func=density.expand_callback,
        initial_point_func=lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
        shared_data={},
        shared_var_keys={},
        user_data=buffer,
        n_expanded=width,
        shape_info=(["values"], [slice(0, width)], [(width,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"values": (width,)},
        _coords={},
    )
    options |= {"draws": draws, "chains": chains, "tune": None if tune is None else max(tune, 1)}
    options |= {
        "seed": int(np.random.default_rng(random_seed).integers(2**32)),
        "save_warmup": False,
    }
    with one_thread, ExitStack() as stack:
        if progressbar and not quiet:
            bars = NutpieProgressBarManager(chains=chains, draws=draws, progressbar=progressbar)
            options["progress_callback"] = stack.enter_context(bars).update
        idata = nutpie.sample(compiled, progress_bar=False, **options)
    raw, problem = idata["posterior"], posterior.problem
    coords = {"chain": raw["chain"].values, "draw": raw["draw"].values, "predictor": problem.names}
    coords |= {"coefficient": problem.labels} if posterior.size > problem.p else {}
    variables = named(posterior, raw["values"].to_numpy())
    idata["posterior"] = xr.Dataset(variables, coords, raw.attrs | {"inference_library": "nutpie"})
    return idata
