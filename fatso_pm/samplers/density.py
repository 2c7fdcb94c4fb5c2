"""The log posterior in free coordinates ``theta``, and its gradient.

``theta`` starts with the coordinates ``z`` of the coefficients. Those of sigma, the prior's scale
and the intercept follow, where they are free. The way from there to the density is

    z -> whitening -> y -> walls -> y inside the set -> chart -> b -> priors and likelihood

The gradient retraces that way by the chain rule. A name such as ``d_b`` is the derivative of the
log density in ``b``, and each step ``f`` has an ``f_gradient`` that turns the derivative in its
output into that in its input. See "The compiled density" in docs/development.md.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fatso_pm.compiling import kernel
from fatso_pm.families.compiled import LikelihoodTerm
from fatso_pm.samplers.adaptive import (
    AdaptiveWalls,
    project_adaptively,
    project_adaptively_gradient,
)
from fatso_pm.samplers.chart import ChartMap, coefficients, coefficients_gradient
from fatso_pm.samplers.hyperparameters import (
    HalfNormal,
    Intercept,
    TiedScale,
    half_normal,
    half_normal_gradient,
    intercept,
    intercept_gradient,
    tied_scale,
)
from fatso_pm.samplers.intervals import IntervalWalls, squeeze, squeeze_gradient
from fatso_pm.samplers.likelihoods import (
    LinearPredictor,
    Observed,
    gaussian,
    linear_predictor,
    linear_predictor_gradient,
    log_likelihood,
)
from fatso_pm.samplers.polyhedron import PolyhedronWalls, project, project_gradient
from fatso_pm.samplers.priors import Penalised, Unpenalised, log_prior, normals
from fatso_pm.samplers.tradeoff import Tradeoff, trade, trade_gradient
from fatso_pm.samplers.whitening import Whitening, whiten, whiten_gradient


class Density(NamedTuple):
    """One posterior. `posterior/compiled.py` fills it, and `records.pack` hands it over."""

    sigma: HalfNormal
    scale: HalfNormal
    tied_scale: TiedScale
    tradeoff: Tradeoff
    intercept: Intercept
    whitening: Whitening
    adaptive: AdaptiveWalls
    intervals: IntervalWalls
    polyhedron: PolyhedronWalls
    chart: ChartMap
    penalised: Penalised
    unpenalised: Unpenalised
    predictor: LinearPredictor
    observed: Observed


class Draw(NamedTuple):
    """The values at one ``theta``. `posterior.compiled.model_variables` names them for users.

    ``intercept`` is the fit at the columns' means less its prior mean, or 0 without a coordinate.
    """

    b: Any
    sigma: Any
    scale: Any
    intercept: Any


def parts_of(density: Density) -> tuple[bool | None, bool | None]:
    """Return `log_density`'s ``walls`` and ``families``. numba does not compile what is None.

    So the commonest models wait half as long after an install.
    """
    walls = density.adaptive.G, density.intervals.variance_weights, density.polyhedron.G
    if any(wall.rows for wall in walls):
        return True, True
    return None, None if density.observed.term == LikelihoodTerm.GAUSSIAN else True


@kernel(error_model="numpy")
def log_density(
    model: Any, theta: np.ndarray, d_theta: np.ndarray, walls: bool | None, families: bool | None
) -> tuple[float, Draw]:
    """Return the log density and the model's variables, and write the gradient to ``d_theta``."""
    # Sigma and the scale, each as a ratio to its typical value, and the intercept.
    if model.tradeoff.squares.length:
        of_sigma, of_scale, arc_slope = trade(model, theta)
    else:
        of_sigma, of_scale = half_normal(model.sigma, theta), half_normal(model.scale, theta)
    log_scale_ratio, scale_in_sigma = of_scale.log_ratio, 0.0
    if model.tied_scale.follows_sigma:
        log_scale_ratio, scale_in_sigma = tied_scale(model.tied_scale, of_sigma.log_ratio)
    scale_ratio = math.exp(log_scale_ratio)
    # Where data hold the coefficients, the coordinates narrow with sigma. A prior has no data.
    follows_noise = 1.0 if model.observed.n >= 1 else 0.0
    log_noise_ratio = follows_noise * of_sigma.log_ratio
    precision_ratio = math.exp(-2 * log_noise_ratio)
    sigma = model.sigma.typical * math.exp(of_sigma.log_ratio)
    scale = model.scale.typical * scale_ratio
    level, of_intercept = intercept(model.intercept, theta, log_noise_ratio)
    logp = of_sigma.log_density + of_scale.log_density + of_intercept

    # The coefficients. Each wall moves y in place, and each step adds its log Jacobian.
    z = theta[: model.chart.basis.columns]
    whitened = whiten(model.whitening, z, scale_ratio, precision_ratio)
    y, variances = whitened.y, whitened.variances
    logp += whitened.log_jacobian
    if walls is not None:
        if model.adaptive.G.rows:
            adapted = project_adaptively(model.adaptive, variances, y)
            logp += adapted.projection.log_jacobian
        if model.intervals.variance_weights.rows:
            squeezed = squeeze(model.intervals, variances, y)
            logp += squeezed.log_jacobian
        if model.polyhedron.G.rows:
            projected = project(model.polyhedron, variances, y)
            logp += projected.projection.log_jacobian
    b = coefficients(model.chart, y)

    # The priors and the likelihood, which start the gradient.
    d_b = np.zeros(len(b))
    of_penalised, d_log_scale = log_prior(model.penalised, b, scale, d_b)
    of_unpenalised = normals(model.unpenalised, b, d_b)
    eta = linear_predictor(model.predictor, b, level)
    d_eta = np.empty(len(eta))
    if families is None:
        of_data, d_log_sigma = gaussian(model.observed, eta, sigma, d_eta)
    else:
        of_data, d_log_sigma = log_likelihood(model.observed, eta, sigma, d_eta)
    d_level = linear_predictor_gradient(model.predictor, d_eta, d_b)
    logp += of_penalised + of_unpenalised + of_data

    # Back through the coefficients' steps, in reverse. The walls' softness follows the variances.
    d_y = coefficients_gradient(model.chart, d_b)
    d_variances = np.zeros(len(variances))
    if walls is not None:
        if model.polyhedron.G.rows:
            project_gradient(model.polyhedron, projected, d_y, d_variances)
        if model.intervals.variance_weights.rows:
            squeeze_gradient(model.intervals, squeezed, d_y, d_variances)
        if model.adaptive.G.rows:
            project_adaptively_gradient(model.adaptive, variances, adapted, d_y, d_variances)
    scale_by_whitening, sigma_by_whitening = whiten_gradient(
        model.whitening, z, scale_ratio, precision_ratio, whitened, d_y, d_variances, d_theta
    )

    # Back to the coordinates of the intercept, the scale and sigma.
    d_log_scale += scale_by_whitening
    by_intercept = intercept_gradient(model.intercept, level, log_noise_ratio, d_level, d_theta)
    d_log_sigma += follows_noise * (sigma_by_whitening + by_intercept)
    d_log_sigma += scale_in_sigma * d_log_scale
    half_normal_gradient(model.scale, of_scale, d_log_scale, d_theta)
    half_normal_gradient(model.sigma, of_sigma, d_log_sigma, d_theta)
    if model.tradeoff.squares.length:
        trade_gradient(model, arc_slope, d_theta)
    return logp, Draw(b, sigma, scale, level)
