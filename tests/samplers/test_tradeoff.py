"""On wide data, sigma and the strength have the right law, and mix along their arc."""

import arviz_stats
import numpy as np
import pytest
from scipy import special

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.posterior import compiled
from fatso_pm.posterior.evidence.runs import Run
from fatso_pm.samplers.tradeoff import Tradeoff
from tests.kit.density import Compiled

RNG = np.random.default_rng(0)
X = RNG.normal(size=(100, 800))
Y = X[:, :10].sum(1) + RNG.normal(size=100)
BARE = dict(quiet=True, cores=1, log_likelihood=False, compute_convergence_checks=False)


def ridge(X, y, **options):
    options |= dict(prior=priors.ridge(), intercept=False, standardize=False)
    return fp.Regression.from_arrays(X, y, **options)


def test_a_wide_ridge_matches_quadrature_and_mixes_well():
    reg = ridge(X, Y)
    hyper, (values, axes) = reg._posterior.hyper, np.linalg.eigh(X @ X.T)
    steps = (np.arange(300) + 0.5) / 300
    sigma, strength = np.meshgrid(6 * steps, 0.25 * steps)
    variances = sigma[..., None] ** 2 + strength[..., None] ** 2 * values
    deviance = (np.log(variances) + (Y @ axes) ** 2 / variances).sum(-1)
    deviance += (sigma / hyper.sigma_scale) ** 2 + (strength / hyper.strength_scale) ** 2
    weights = special.softmax(-deviance / 2)

    posterior = reg.sample(1000, chains=2, random_seed=0, **BARE).posterior
    for name, grid in {"sigma": sigma, "strength": strength}.items():
        draws = posterior[name].to_numpy()
        # With a coordinate each, they have under 200 effective draws.
        assert arviz_stats.ess(draws, chain_axis=0, draw_axis=1) > 600
        for power in (1, 2):
            error = arviz_stats.mcse(draws**power, chain_axis=0, draw_axis=1)
            expected = (weights * grid**power).sum()
            assert (draws**power).mean() == pytest.approx(expected, abs=4 * error)


def test_the_evidence_is_the_same_in_either_coordinates(monkeypatch):
    posterior = ridge(X[:8, :12], Y[:8])._posterior
    assert len(compiled.describe(posterior, 0.85).tradeoff.squares)
    joint = Run(posterior, False, np.random.default_rng(0)).integral
    monkeypatch.setattr(compiled, "_tradeoff", lambda posterior: Tradeoff())
    separate = Run(posterior, False, np.random.default_rng(1)).integral
    assert joint[0] == pytest.approx(separate[0], abs=0.03)


@pytest.mark.parametrize(
    "options, is_traded",
    [
        (dict(constraints=c.total(equals=0)), True),
        (dict(constraints=c.nonnegative(range(4))), True),
        (dict(constraints=c.nonnegative(range(5))), False),
        (dict(sigma=1), False),
    ],
)
def test_only_coefficients_without_walls_count_towards_fitting_every_row(options, is_traded):
    density = Compiled(ridge(X[:8, :12], Y[:8], **options), 0.85).density
    assert bool(len(density.tradeoff.squares)) == is_traded


def test_a_wide_response_that_never_varies_is_refused():
    with pytest.raises(ValueError, match="collapses to sigma = 0"):
        fp.Regression.from_arrays(X[:8, :12], np.ones(8)).sample(**BARE)


def test_a_strong_unpenalised_effect_leaves_no_funnel():
    options = dict(prior=priors.ridge(), unpenalized="x0")
    reg = fp.Regression.from_arrays(X[:30, :100], Y[:30] + 100 * X[:30, 0], **options)
    idata = reg.sample(1000, chains=2, random_seed=0, **BARE)
    effect = idata.posterior["beta"].sel(predictor="x0")
    assert abs(effect.mean() - 101) < 4 * effect.std() < 5
    assert not idata.sample_stats["diverging"].any()
    assert arviz_stats.ess(idata.posterior["sigma"].to_numpy(), chain_axis=0, draw_axis=1) > 400


def test_what_the_data_leave_open_keeps_its_prior():
    options = dict(prior=priors.ridge(), unpenalized=["x0", "x1"])
    reg = fp.Regression.from_arrays(X[:30, [0, *range(100)]], Y[:30] + 100 * X[:30, 0], **options)
    beta = reg.sample(1000, chains=2, random_seed=0, **BARE).posterior["beta"].to_numpy()
    squares = (beta[..., 0] - beta[..., 1]) ** 2
    error = arviz_stats.mcse(squares, chain_axis=0, draw_axis=1)
    expected = 2 * reg._posterior.hyper.coefficient_scales[0] ** 2
    assert squares.mean() == pytest.approx(expected, abs=4 * error) and error < expected / 5
