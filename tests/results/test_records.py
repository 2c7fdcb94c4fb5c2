"""Results are records, and any fit can be bootstrapped."""

import gc
import types

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.solvers.modes import ModeFinder
from tests.kit.oracle import simulate

arrays = fp.Regression.from_arrays
X, Y = simulate(60, 5)
QUIET = dict(random_seed=0, progressbar=False)
MODELS = {
    "plain": {},
    "rules": dict(prior=priors.fused_lasso(), constraints=[c.increasing(), "x0 >= -0.1"]),
    "ball": dict(prior=priors.ridge(), constraints=c.l1_ball(0.3)),
    "cone": dict(constraints=c.negative_semidefinite([["x0", "x1"], ["x1", "x2"]])),
    "quantile": dict(prior=priors.lasso(), family="quantile"),
    "given": dict(unpenalized="x0", other_priors={"x0": pm.Normal.dist(0, 0.1)}),
}


def reachable_modules(root):
    seen, waiting = {}, [root]
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and not isinstance(
            item, type | types.ModuleType | types.FunctionType
        ):
            seen[id(item)] = item
            waiting += gc.get_referents(item)
    return {str(type(item).__module__) for item in seen.values()}


@pytest.mark.parametrize("name", MODELS)
def test_results_hold_no_solver_even_after_they_are_read(name):
    reg = arrays(X, Y, **MODELS[name])
    fit = reg.tune("aic", values=[5, 1])
    for result in (fit, reg.path(values=[5, 1]), reg.bootstrap(2, fit=fit, **QUIET)):
        assert repr(result)
        modules = reachable_modules(result)
        assert "fatso_pm.problem" in modules
        assert not [module for module in modules if module.startswith("fatso_pm.solvers")]


@pytest.mark.parametrize("name", MODELS)
def test_the_record_has_the_solvers_own_numbers(name):
    reg = arrays(X, Y, **MODELS[name])
    table, finder = reg.path(values=[20, 1]).table, ModeFinder(reg._for_modes)
    modes = [finder.solve(20), finder.solve(1)]
    for column in ("df", "loss", "penalty"):
        assert_allclose(table[column], [getattr(mode, column) for mode in modes], rtol=1e-7)


def test_what_a_reader_changes_does_not_change_the_fit():
    fit = arrays(X, Y, constraints="x0 <= 0").find_map()
    before = repr(fit)
    coef, summary = fit.coef, fit.summary()
    coef.iloc[:], summary.iloc[:, 0], summary.iloc[:, 3] = 9.0, 9.0, 9.0
    fit.binding.clear()
    assert repr(fit) == before


@pytest.mark.parametrize(
    "prior, tuning",
    [
        (priors.fatso(), dict(method="cv", rule="1se")),
        (priors.fatso(), dict(method="bic", over="ratio", values=[1.2, 5])),
        (priors.lasso(), dict(method="aic", over="bound", values=[0.5, 1.5])),
    ],
)
def test_a_tuned_fit_is_bootstrapped_at_its_own_prior(prior, tuning):
    reg = arrays(X, Y, prior=prior)
    fit = reg.tune(**tuning)
    result = reg.bootstrap(10, fit=fit, **QUIET)
    assert result.fit is fit
    assert_allclose(result.draws, arrays(X, Y, prior=fit.prior).bootstrap(10, **QUIET).draws)
    assert not np.allclose(result.draws, reg.bootstrap(10, **QUIET).draws)


@pytest.mark.parametrize("method", ["cv", "bic"])
def test_retuning_repeats_the_search_that_chose_the_fit(method):
    reg = arrays(X, Y, prior=priors.lasso())
    fit = reg.tune(method, over="bound", values=[0.1, 0.2], folds=3)
    draws = reg.bootstrap(6, fit=fit, retune=True, **QUIET).draws
    # Each resample has its own sds, so the bound holds only roughly in those of the data.
    assert_allclose(draws.iloc[:, :5].abs() @ X.std(0), 0.2, rtol=0.3)


def test_retuning_keeps_the_one_standard_error_rule():
    reg = arrays(*simulate(60, 12), prior=priors.lasso())
    best, sparse = (
        reg.bootstrap(6, fit=reg.tune(rule=rule), retune=True, **QUIET).draws.ne(0).sum(axis=1)
        for rule in ("min", "1se")
    )
    assert (sparse <= best).all() and sparse.sum() < best.sum()


def test_an_approximate_fit_is_bootstrapped_as_one():
    reg = arrays(X, Y > 1, family="binomial", prior=priors.lasso(k=4))
    fit = reg.find_map(approximate=True)
    rough, exact = (reg.bootstrap(8, fit=f, **QUIET).draws for f in (fit, reg.find_map()))
    # The likelihood flattens far from the origin, so its approximation there shrinks more.
    assert (rough["x0"] < exact["x0"]).mean() > 0.7


def test_a_fit_that_cannot_be_repeated_is_refused():
    reg = arrays(X, Y)
    with pytest.raises(ValueError, match="other data"):
        reg.bootstrap(fit=arrays(X, Y + 1).find_map())
    with pytest.raises(ValueError, match="other predictors"):
        reg.bootstrap(fit=arrays(X[:, :2], Y).find_map())
    with pytest.raises(TypeError, match="fit=fit"):
        reg.bootstrap(reg.find_map())
    with pytest.raises(TypeError, match="got Path"):
        reg.bootstrap(fit=reg.path(values=[1]))
    for tuning in (dict(folds=np.arange(60) % 2), dict(method="loo")):
        with pytest.raises(ValueError, match="deals new folds"):
            reg.bootstrap(fit=reg.tune(values=[1, 2], **tuning), retune=True)
