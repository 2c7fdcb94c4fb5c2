"""The inclusion probabilities of `Regression.select` against quadrature, and the prior."""

import itertools
import math

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, geometry, priors
from fatso_pm.posterior.selection import setup
from tests.kit.checks import assert_mean, assert_same_moments
from tests.kit.terms import frame

pytestmark = pytest.mark.filterwarnings("error::fatso_pm.ConvergenceWarning")
N, SCALE = 24, 0.6
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 3)) + 0.8 * RNG.normal(size=(N, 1))
X = (X - X.mean(0)) / X.std(0) * [1, 5, 0.2]
ETA = X @ [0.5, 0.04, 0]
Y, COUNTS = ETA + RNG.normal(size=N), RNG.poisson(np.exp(ETA))
SICK, TIMES = 1 * (RNG.logistic(size=N) < 2 * ETA), np.ceil(5 * RNG.exponential(np.exp(-ETA)))
WEIGHTS, OFFSET = RNG.integers(1, 3, N), RNG.normal(size=N) / 3
# Gauss-Legendre on each side of the corner at zero, in units of the scale.
NODES, SHARES = np.polynomial.legendre.leggauss(30)
NODES, SHARES = np.r_[-2.5 * (NODES + 1), 2.5 * (NODES + 1)], np.tile(2.5 * SHARES, 2)


SINGLES, FIXED = [[0], [1], [2]], priors.fatso(scale=SCALE)


def breslow(eta):
    return (eta - np.log(np.exp(eta) @ (TIMES[:, None] >= TIMES))).sum(1)


def normal(eta):
    return -((Y - eta) ** 2).sum(1) / 2


def unknown_noise(eta):
    sigmas = np.linspace(0.3, 3, 60)
    logs = normal(eta)[:, None] / sigmas**2 - N * np.log(sigmas) + stats.gamma(3).logpdf(sigmas)
    return special.logsumexp(logs, axis=1)


FAMILIES = {
    "gaussian": (Y, {"sigma": 1}, normal),
    "unknown sigma": (Y, {"other_priors": {"sigma": pm.Gamma.dist(3, 1)}}, unknown_noise),
    "weights and offset": (
        Y,
        {"sigma": 2, "weights": np.full(N, 3), "offset": OFFSET},
        lambda eta: 3 * normal(eta + OFFSET) / 4,
    ),
    "logit": (SICK, {"family": "binomial"}, lambda e: special.log_expit(e * (2 * SICK - 1)).sum(1)),
    "probit": (
        SICK,
        {"family": families.binomial(link="probit")},
        lambda eta: special.log_ndtr(eta * (2 * SICK - 1)).sum(1),
    ),
    "poisson": (COUNTS, {"family": "poisson"}, lambda eta: eta @ COUNTS - np.exp(eta).sum(1)),
    "negative binomial": (
        COUNTS,
        {"family": families.negative_binomial(2)},
        lambda eta: eta @ COUNTS - np.logaddexp(eta, np.log(2)) @ (COUNTS + 2),
    ),
    "cox": (TIMES, {"family": families.cox(np.ones(N), "breslow")}, breslow),
}


def quadrature(log_likelihood, terms=SINGLES, inside=None, ratio=2, kept=(), scales=None):
    """Return each column's inclusion and mean. Each set's prior is normalised on the same grid."""
    free = [term for term in terms if term not in kept]
    total, inclusion, mean = 0.0, np.zeros(3), np.zeros(3)
    for size in range(len(free) + 1):
        for chosen in itertools.combinations(free, size):
            chosen = [*chosen, *kept]
            d = sum(map(len, chosen))
            u = np.array(list(itertools.product(NODES, repeat=d))).reshape(len(NODES) ** d, d)
            mass = np.array([math.prod(each) for each in itertools.product(SHARES, repeat=d)])
            b, lengths, start = np.zeros((len(u), 3)), [np.zeros(len(u))], 0
            for term in chosen:
                own, start = u[:, start : start + len(term)], start + len(term)
                root = np.linalg.cholesky(X[:, term].T @ X[:, term] / N * len(term)).T
                b[:, term] = np.linalg.solve(root, own.T).T
                lengths.append(np.linalg.norm(own, axis=1))
            mass = mass * np.exp(-(geometry.norm(np.transpose(lengths), ratio=ratio) ** 2) / 2)
            mass = mass * (True if inside is None else inside(b))
            mass /= mass.sum() * (size + 1) * math.comb(len(free), size)
            for scale, share in (scales or {SCALE: 1}).items():
                weights = share * mass * np.exp(log_likelihood(scale * b @ X.T))
                total += weights.sum()
                inclusion += weights @ (b != 0)
                mean += scale * weights @ b
    return inclusion / total, mean / total


def assert_matches(expected, y=Y, prior=FIXED, **options):
    reg = fp.Regression.from_arrays(X, y, intercept=False, prior=prior, **options)
    beta = reg.select(draws=12_000, random_seed=0).idata.posterior["beta"]
    inclusion, mean = expected
    assert ((inclusion > 0.05) & (inclusion < 0.95)).any()
    assert_mean(1.0 * (beta != 0), inclusion, rounding=1e-3)
    assert_mean(beta * X.std(0), mean * X.std(0), rounding=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_three_coefficients(name):
    y, options, log_likelihood = FAMILIES[name]
    assert_matches(quadrature(log_likelihood), y, **options)


@pytest.mark.parametrize("ratio", [1.05, 20])
def test_other_ratios(ratio):
    prior = priors.fatso(ratio=ratio, scale=SCALE)
    assert_matches(quadrature(normal, ratio=ratio), prior=prior, sigma=1)


@pytest.mark.parametrize("groups", [SINGLES, [[0], [1, 2]]], ids=["singles", "a group"])
def test_a_joint_move_in_every_sweep(monkeypatch, groups):
    monkeypatch.setattr(setup, "LEAST_JOINT_SHARE", 1)
    prior = priors.fatso(scale=SCALE, groups={f"g{i}": group for i, group in enumerate(groups)})
    y, options, log_likelihood = FAMILIES["poisson"]
    assert_matches(quadrature(log_likelihood, groups), y, prior, **options)


def test_a_learned_scale():
    scales = {0.2 + 0.4 * (x + 1): share for x, share in np.transpose(special.roots_legendre(6))}
    given = {"strength": pm.Uniform.dist(0.2, 1)}
    expected = quadrature(normal, scales=scales)
    assert_matches(expected, prior=priors.fatso(), sigma=1, other_priors=given)


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_a_group_and_a_sign(name):
    y, options, log_likelihood = FAMILIES[name]
    prior = priors.fatso(scale=SCALE, groups={"pair": [1, 2]})
    expected = quadrature(log_likelihood, ([0], [1, 2]), lambda b: b[:, 0] <= 0)
    assert_matches(expected, y, prior, constraints="x0 <= 0", **options)


def test_a_cone_within_a_group():
    prior = priors.fatso(scale=SCALE, groups={"pair": [1, 2]})
    # These walls are the axes of the grid, on which quadrature is accurate.
    root = np.linalg.cholesky(X[:, 1:].T @ X[:, 1:]).T
    rules = c.linear(np.c_[[0, 0], root], lower=0)
    expected = quadrature(normal, ([0], [1, 2]), lambda b: (b[:, 1:] @ root.T > -1e-12).all(1))
    assert_matches(expected, prior=prior, constraints=rules, sigma=1)


def test_terms_that_are_tied_together_stay_in():
    def ordered(b):
        return np.sign(np.round(5 * b[:, 1] - b[:, 0], 12)) / 2 + 0.5

    expected = quadrature(normal, inside=ordered, kept=([0], [1]))
    assert_matches(expected, constraints="5 * x1 >= x0", sigma=1)


DATA = frame(80)
RULES = {
    "none": [],
    "signs": ["z >= 0", c.nonpositive("b")],
    "an order and a shape": [
        c.increasing("a"),
        c.increasing("bs(x, df=7)"),
        c.concave("bs(x, df=7)"),
    ],
    "equalities": [c.total("a", equals=0), c.increasing("b"), "`b[T.v]` == `b[T.w]`"],
}


@pytest.mark.parametrize("rules", RULES)
def test_without_data_the_prior_comes_back_whatever_the_rules(rules):
    options = {"sigma": 1e4, "prior": priors.fatso(scale=1), "constraints": RULES[rules]}
    reg = fp.Regression("y ~ a + b + bs(x, df=7) + z", DATA, **options)
    found = reg.select(draws=4000, random_seed=0)
    beta = found.idata.posterior["beta"]
    present = 1.0 * (beta.isel(predictor=[0, 3, 5, 12]) != 0)
    chances = 1 / np.arange(1, 6) / (1 / np.arange(1, 6)).sum()
    assert_mean(present, np.full(4, chances @ np.arange(5) / 4))
    assert_mean(1.0 * (present.sum("predictor") == 0), chances[0])
    b = np.dstack([beta, found.idata.posterior["Intercept"]])
    assert reg._problem.rules.contains(b).all() and not found.kept


@pytest.mark.parametrize(
    ("right", "options"),
    [
        ("x + z + year", {"constraints": ["x + z + year == 1", "year >= 0"], "unpenalized": "z"}),
        (
            "x + z",
            {"constraints": "x + z == 0", "other_priors": {"Intercept": pm.Laplace.dist(0, 1)}},
        ),
        ("x + z + year + w", {"constraints": ["x <= z", "year + w == 0.5"]}),
        ("a + z", {"constraints": [c.increasing("a"), "`a[T.q]` >= 0.3", "z <= -0.01"]}),
        ("b * z", {"constraints": "z >= `b[T.v]`", "prior": priors.fatso(k=1)}),
        (
            "x + z",
            {
                "constraints": "x >= 0.1",
                "unpenalized": "z",
                "other_priors": {"z": pm.HalfNormal.dist(0.1), "Intercept": pm.Uniform.dist(1, 2)},
            },
        ),
    ],
)
@pytest.mark.slow
def test_with_every_term_kept_it_is_the_posterior_of_sample(right, options):
    reg = fp.Regression(f"y ~ {right}", DATA, **options)
    found = reg.select(draws=3000, random_seed=0)
    assert (found.inclusion == 1).all() and list(found.kept) == found.selected
    expected = reg.sample(3000, random_seed=0, quiet=True, target_accept=0.95).posterior
    for name, draws in found.idata.posterior.items():
        assert_same_moments(draws, expected[name])


@pytest.mark.slow
def test_an_unknown_alpha_has_the_posterior_of_sample():
    reg = fp.Regression("count ~ x", DATA, family="negative_binomial", constraints="x >= 0.01")
    found = reg.select(draws=3000, random_seed=0).idata.posterior
    expected = reg.sample(2000, chains=2, random_seed=0, quiet=True).posterior
    assert_same_moments(np.log(found["alpha"]), np.log(expected["alpha"]))
    assert_same_moments(found["beta"], expected["beta"])


def test_no_coding_changes_the_probabilities():
    def present(a, b):
        found = fp.Regression(f"y ~ {a} + {b} * z + noise", DATA).select(random_seed=0, draws=5000)
        return found.summary().loc[found.inclusion.index]

    plain, coded = present("a", "b"), present("C(a, contr.sum)", "C(b, contr.treatment('w'))")
    gaps = plain["inclusion"].to_numpy() - coded["inclusion"].to_numpy()
    assert (np.abs(gaps) <= 5 * np.hypot(plain["mcse"], coded["mcse"].to_numpy())).all()
    assert plain.loc["b", "inclusion"] >= plain.loc["b:z", "inclusion"] > 0.05


def test_a_weight_is_that_many_rows():
    data = pd.DataFrame(X, columns=list("abc")).assign(y=SICK, w=WEIGHTS)
    weighted = fp.Regression("y ~ a + b + c", data, family="binomial", weights="w")
    repeated = fp.Regression(
        "y ~ a + b + c", data.loc[data.index.repeat(WEIGHTS)], family="binomial"
    )
    draws = (
        r.select(draws=4000, random_seed=0).idata.posterior["beta"] for r in (weighted, repeated)
    )
    assert_same_moments(*(1.0 * (beta != 0) for beta in draws))


def test_two_copies_of_a_column_share_its_effect():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(60, 300))
    Z[:, 1] = Z[:, 0]
    found = fp.Regression.from_arrays(Z, 2 * Z[:, 0] + rng.normal(size=60)).select(random_seed=0)
    present = 1.0 * (found.idata.posterior["beta"][..., :2] != 0)
    assert_mean(present[..., 0] - present[..., 1], 0)
    assert present.max("predictor").min() == 1 and found.inclusion.iloc[:2].max() < 0.8


@pytest.mark.parametrize("p", [5, 80])
def test_a_strong_effect_on_large_counts_is_found(p):
    rng = np.random.default_rng(0)
    Z = rng.lognormal(size=(60, p))
    y = rng.poisson(np.exp(3 + 8 * Z[:, 0] / Z[:, 0].max()))
    found = fp.Regression.from_arrays(Z, y, family="poisson").select(random_seed=0)
    assert found.selected == ["x0"]
    assert found.coef["x0"] == pytest.approx(8 / Z[:, 0].max(), rel=0.02)


def test_a_pair_that_matters_only_together_is_found():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(200, 12))
    Z[:, 1] = Z[:, 0] + 0.02 * Z[:, 1]
    y = 50 * (Z[:, 1] - Z[:, 0]) + rng.normal(size=200)
    assert fp.Regression.from_arrays(Z, y).select(random_seed=0).selected == ["x0", "x1"]


def test_data_that_all_columns_together_separate():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(150, 50))
    sick = rng.logistic(size=150) < Z[:, :3] @ [2, -2, 2]
    reg = fp.Regression.from_arrays(Z, sick, family="binomial")
    found = reg.select(random_seed=0)
    assert found.inclusion.iloc[:3].min() > 0.99 and found.inclusion.iloc[3:].mean() < 0.15
    assert found.coef.iloc[:3].abs().between(1.2, 3.2).all()


@pytest.mark.parametrize("seed", range(8))
def test_every_draw_obeys_any_mix_of_rules(seed):
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(40, 12)) + rng.normal(size=(40, 1))
    columns = [f"x{j}" for j in rng.permutation(12)]
    rules = [
        c.nonnegative(columns[:3]),
        c.total(columns[3:5], equals=rng.normal()),
        c.increasing(columns[5:8]),
        c.simplex(columns[8:11]),
    ]
    prior = priors.fatso(groups={"ordered": columns[5:8]})
    options = {"prior": prior, "constraints": rules, "unpenalized": columns[10:]}
    reg = fp.Regression.from_arrays(Z, Z[:, 0] + rng.normal(size=40), **options)
    draws = reg.select(random_seed=seed).idata.posterior
    assert reg._problem.rules.contains(np.dstack([draws["beta"], draws["Intercept"]])).all()
