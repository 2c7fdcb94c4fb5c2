"""`Regression.select` as users meet it: its result, its run, and what it refuses."""

import io
import pickle
import signal
import threading
import time

import arviz as az
import numpy as np
import pymc as pm
import pytest
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose
from scipy import sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.posterior.selection import chains, coordinates, sampling, setup
from fatso_pm.results.selection import Selection
from fatso_pm.results.settling import Draws
from tests.kit.oracle import simulate
from tests.kit.terms import frame

pytestmark = pytest.mark.filterwarnings("error::fatso_pm.ConvergenceWarning")
DATA = frame(300)
RIGHT = "a + noise + bs(x, df=4) + z + year"


@pytest.fixture(scope="module")
def reg():
    return fp.Regression(f"count ~ {RIGHT}", DATA, family="negative_binomial")


@pytest.fixture(scope="module")
def found(reg):
    return reg.select(random_seed=0)


def test_the_result_has_terms_and_averages(found):
    assert list(found.inclusion.index) == ["a", "noise", "bs(x, df=4)", "z", "year"]
    assert found.selected[:2] == ["a", "bs(x, df=4)"] and "noise" not in found.selected
    assert found.selected_terms == found.selected
    posterior = found.idata.posterior
    assert set(posterior.data_vars) == {"beta", "Intercept", "alpha", "strength"}
    assert posterior.sizes == {"chain": 4, "draw": 1000, "predictor": 11}
    zeros = posterior["beta"].to_numpy() == 0
    assert (zeros[..., 3] == zeros[..., 4]).all()
    assert found.inclusion["noise"] == pytest.approx(1 - zeros[..., 3].mean())
    assert_allclose(found.coef, posterior["beta"].mean(("chain", "draw")))
    assert found.intercept == pytest.approx(float(posterior["Intercept"].mean()))
    table = found.summary()
    assert table["mcse"].max() <= 0.02 and table["chance_false"].is_monotonic_increasing
    assert table.loc["z", "coef"] == found.coef["z"] and np.isnan(table.loc["a", "coef"])


def test_arviz_and_the_regression_take_the_draws(reg, found, tmp_path):
    means = reg.predict(found.idata, DATA.head(), random_seed=0).posterior["mean"]
    assert_allclose(found.predict(DATA.head()), means.mean(("chain", "draw")))
    assert_allclose(found.predict()[:5], found.predict(DATA.head()))
    assert 5 < az.loo(found.idata).p < 15
    assert reg.summary(found.idata).loc["z", "mean"] == pytest.approx(found.coef["z"])
    found.idata.to_netcdf(tmp_path / "draws.nc")
    assert az.from_netcdf(tmp_path / "draws.nc").posterior.equals(found.idata.posterior)


def test_it_is_stored_whole(found):
    again = pickle.loads(pickle.dumps(found))
    assert again.summary().equals(found.summary()) and again.idata.equals(found.idata)


def test_a_seed_repeats_a_run(reg, found):
    assert reg.select(random_seed=0).coef.equals(found.coef)
    assert not reg.select(random_seed=1).coef.equals(found.coef)


def test_the_list_is_the_longest_within_the_rate():
    problem = fp.Regression.from_estimate(np.zeros(5), np.eye(5))._problem
    # The chances of being zero or of the other sign are 0.16, 0, 0.5, 0.02 and 1.
    shares = [(0.84, 0), (0, 1), (0.5, 0.5), (0.98, 0.01), (0, 0)]
    columns = [
        np.repeat([1, -1, 0], np.round([100 * a, 100 * b, 100 - 100 * (a + b)]).astype(int))
        for a, b in shares
    ]
    draws = Draws(1.0 * np.transpose(columns)[None], {}, 1)
    lists = {rate: Selection(problem, draws, rate, {}).selected for rate in (0.005, 0.05, 0.1, 0.9)}
    assert list(lists.values()) == [
        ["x1"],
        ["x1", "x3"],
        ["x0", "x1", "x3"],
        ["x0", "x1", "x2", "x3"],
    ]


def test_the_result_says_which_terms_stay_in():
    rules = [
        "x >= year",
        "w >= 0.01",
        c.increasing("a"),
        c.total("b", equals=0),
        c.nonnegative("b"),
    ]
    reg = fp.Regression("y ~ a + b + x + year + w + z", DATA, constraints=rules, unpenalized="z")
    found = reg.select(random_seed=0)
    assert found.kept == {
        "x": "x >= year",
        "year": "x >= year",
        "w": "w >= 0.01",
        "z": "unpenalised",
    }
    assert set(found.kept) < set(found.selected) and found.inclusion["b"] == 0
    assert "In every model, and so not tested: 'x', 'year', 'w', 'z'" in repr(found)
    assert found.summary().loc["w", "kept"] == "w >= 0.01"


def test_what_a_rule_fixes_is_exact():
    rules = ["x == 0", "x <= z", "`a[T.r]` == 0", "year == 0.01"]
    found = fp.Regression("y ~ a + x + z + year", DATA, constraints=rules).select(random_seed=0)
    fixed = found.idata.posterior["beta"].sel(predictor=["a[T.r]", "x", "year"])
    assert (fixed == [0, 0, 0.01]).all() and "x" not in found.selected


def test_named_groups_and_single_columns_are_terms():
    def names(groups):
        reg = fp.Regression("y ~ b + x + z", DATA, prior=priors.fatso(groups=groups))
        return list(reg.select(random_seed=0).inclusion.index)

    assert names(None) == ["b[T.v]", "b[T.w]", "x", "z"]
    assert names({"both": ["x", "z"]}) == ["b[T.v]", "b[T.w]", "both"]


def test_data_as_people_keep_it():
    X, y = simulate(50, 4)
    X *= X > 0
    before = X.copy(), y.copy()
    dense, thin, shifted = (
        fp.Regression.from_arrays(each, y).select(draws=6000, random_seed=0).inclusion
        for each in (X, sparse.csr_array(X), 1e-6 * X + 1e3)
    )
    assert_allclose(thin, dense, atol=0.04)
    assert_allclose(shifted, dense, atol=0.04)
    assert np.array_equal(X, before[0]) and np.array_equal(y, before[1])


def test_labels_stay_text():
    X, y = simulate(50, 3)
    names = ["<b>x</b>", "$y$", "z"]
    found = fp.Regression.from_arrays(X, y, names=names, unpenalized="z").select(random_seed=0)
    assert "<b>" not in found._repr_html_() and "&lt;b&gt;" in found._repr_html_()
    ax = found.plot()
    assert r"\$y\$" in [label.get_text() for label in ax.get_yticklabels()]
    assert sorted(bar.get_width() for bar in ax.patches) == sorted(found.inclusion)
    assert "always in" in [text.get_text() for text in ax.get_legend().get_texts()]
    plt.close("all")


def wide():
    X, y = simulate(40, 120, noise=3)
    return fp.Regression.from_arrays(X, y)


def test_it_draws_until_settled_and_warns_if_it_may_not(monkeypatch):
    found = wide().select(random_seed=0)
    assert found.idata.posterior.attrs["sweeps_per_draw"] > 1
    assert found.summary()["mcse"].max() <= 0.02
    with pytest.warns(fp.ConvergenceWarning, match="Monte Carlo error of"):
        assert wide().select(draws=200, random_seed=0).idata.posterior.sizes["draw"] == 200
    with pytest.warns(fp.ConvergenceWarning, match="10 draws are too few"):
        wide().select(draws=10, chains=1)
    monkeypatch.setattr(sampling, "MOST_WORK", 0)
    with pytest.warns(fp.ConvergenceWarning, match="Do not trust"):
        wide().select(random_seed=0)


def interrupt_at(monkeypatch, title):
    """Press Ctrl-C a moment after a stage has begun, having made that stage all but endless."""
    draw = chains.Chains.draw

    def interrupted(self, count, thin, name, adapting=False):
        if name.startswith(title):
            main = threading.main_thread().ident
            threading.Timer(0.3, signal.pthread_kill, [main, signal.SIGINT]).start()
            thin = 10**9 if thin > 1 else 1
        return draw(self, count, thin, name, adapting)

    monkeypatch.setattr(chains.Chains, "draw", interrupted)


@pytest.fixture
def keyboard():
    """Heed Ctrl-C, which a process started in the background of a shell ignores."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_stops_the_threads_and_keeps_the_finished_draws(monkeypatch, keyboard):
    before = threading.active_count()
    interrupt_at(monkeypatch, "Settling")
    with pytest.warns(fp.ConvergenceWarning, match="Sampling was interrupted"):
        assert wide().select(random_seed=0).idata.posterior.sizes["draw"] == 1000
    interrupt_at(monkeypatch, "Sampling")
    with pytest.warns(fp.ConvergenceWarning, match="Sampling was interrupted"):
        long = fp.Regression("y ~ x + z", DATA).select(draws=10**6, chains=3)
    assert 0 < long.idata.posterior.sizes["draw"] < 10**6
    interrupt_at(monkeypatch, "Warming up")
    with pytest.raises(KeyboardInterrupt):
        wide().select(random_seed=0)
    time.sleep(0.1)  # for the timer's own thread
    assert threading.active_count() <= before


@pytest.mark.parametrize("progressbar", [True, False])
def test_a_long_run_shows_progress(monkeypatch, progressbar):
    screen = io.StringIO()
    console = chains.Console(file=screen, force_terminal=True)
    monkeypatch.setattr(chains, "Console", lambda **options: console)
    monkeypatch.setattr(chains, "PATIENCE", 0)
    wide().select(random_seed=0, progressbar=progressbar)
    assert ("Sampling" in screen.getvalue()) == progressbar


@pytest.mark.parametrize(
    ("response", "options", "message"),
    [
        ("y", {"prior": priors.lasso()}, r"the prior is lasso\(\)"),
        ("y", {"prior": priors.fatso(k=0)}, "k=0"),
        ("y", {"family": "quantile"}, "the family quantile"),
        ("sick", {"family": families.binomial(link="log_complement")}, "log_complement"),
        ("y", {"constraints": c.l1_ball(1)}, "only linear rules, and not .*l1_ball"),
        ("y", {"constraints": "0 <= x <= 1"}, "cannot hold 'x <= 1'"),
        ("y", {"other_priors": {"sigma": pm.Normal.dist()}}, "positive numbers"),
        ("y", {"other_priors": {"strength": pm.HalfFlat.dist()}}, "'strength'. is improper"),
        ("y", {"other_priors": {"strength": pm.Gamma.dist(0.001, 0.001)}}, "powers of ten"),
        ("y", {"weights": np.full(300, 1 / 300)}, "Weights count rows"),
        ("I(2 * w)", {"formula": " + exact"}, "collapses to sigma = 0"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(response, options, message):
    formula = f"{response} ~ x + z{options.pop('formula', '')}"
    with pytest.raises(ValueError, match=message):
        fp.Regression(formula, DATA.assign(exact=DATA["w"]), **options).select()


@pytest.mark.parametrize(
    "options", [{"rate": 0}, {"rate": 10}, {"rate": "0.1"}, {"draws": 0}, {"chains": 1.5}], ids=str
)
def test_bad_arguments_are_named(reg, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        reg.select(**options)


@pytest.mark.parametrize(
    "prior", [pm.HalfCauchy.dist(1), pm.Uniform.dist(0, 2)], ids=["wide", "ends"]
)
def test_proper_priors_on_the_strength_are_taken(prior):
    given = {"strength": prior, "sigma": pm.HalfFlat.dist()}
    assert (
        "a" in fp.Regression("y ~ a + z", DATA, other_priors=given).select(random_seed=0).selected
    )


def test_sizes_are_limited(monkeypatch, reg):
    monkeypatch.setattr(coordinates, "MAX_TERM", 3)
    with pytest.raises(ValueError, match=r"'bs\(x, df=4\)' has 4 columns"):
        reg.select()
    monkeypatch.setattr(setup, "MAX_ENTRIES", 1000)
    with pytest.raises(ValueError, match="300 rows of 11"):
        reg.select()


def test_overdispersion_is_pointed_out():
    counts = np.random.default_rng(0).negative_binomial(1, 0.05, 300)
    with pytest.warns(UserWarning, match="overdispersed"):
        fp.Regression("n ~ x + z", DATA.assign(n=counts), family="poisson").select()
