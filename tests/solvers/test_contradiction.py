"""`RuleWarning`: it names what the data contradict, and leaves true rules alone."""

import warnings

import numpy as np
import pytest
from scipy import stats

import fatso_pm as fp
from benchmarks import rule_warnings
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.solvers import contradiction
from tests.kit.oracle import load, simulate


def named(reg):
    return contradiction.contradicted(reg._problem)


def esoph(rules):
    formula = "cases ~ C(age_level) + C(alc_level) + C(tob_level)"
    family = families.binomial(trials="trials")
    return fp.Regression(formula, load("esoph"), family=family, constraints=rules)


@pytest.mark.parametrize("method", ["find_map", "tune", "sample", "select"])
def test_smoking_does_not_protect(method):
    reg = esoph([c.increasing("C(alc_level)"), c.decreasing("C(tob_level)")])
    with pytest.warns(fp.RuleWarning) as record:
        getattr(reg, method)()
    (warning,) = (w for w in record if w.category is fp.RuleWarning)
    assert "contradict \"decreasing('C(tob_level)')\"." in str(warning.message)
    assert warning.filename == __file__


def test_true_orders_on_the_same_data():
    with warnings.catch_warnings(action="error"):
        esoph([c.increasing(f"C({name}_level)") for name in ("age", "alc", "tob")]).find_map()


@pytest.mark.parametrize("rule, tails", [("x0 >= 0", 1), ("x0 == 0", 2)])
def test_the_threshold_is_that_of_a_z_test(rule, tails):
    z = stats.norm.isf(contradiction.LEVEL / tails)
    for factor, expected in [(0.98, []), (1.02, [rule])]:
        coef, cov = [-3 * z * factor, 1], [[9, 1], [1, 1]]
        assert named(fp.Regression.from_estimate(coef, cov, constraints=rule)) == expected


def test_a_huge_coefficient_hides_no_conflict():
    assert named(fp.Regression.from_estimate([3000, -4], np.eye(2), constraints="x1 >= 0"))


def test_one_broken_row_is_not_drowned_by_many():
    coef = np.r_[-5.5, np.ones(99)]
    assert named(fp.Regression.from_estimate(coef, np.eye(100), constraints=c.nonnegative()))


def test_rules_that_fail_only_together_are_all_named():
    rules = [f"x{j} >= 0" for j in range(6)]
    reg = fp.Regression.from_estimate([*[-2.5] * 5, 1], np.eye(6), constraints=rules)
    assert named(reg) == rules[:5]


def test_every_contradicted_rule_is_named():
    rules = [f"x{j} >= 0" for j in range(8)]
    assert (
        named(fp.Regression.from_estimate(-np.arange(13, 5, -1), np.eye(8), constraints=rules))
        == rules
    )


def test_curved_rules_and_predictions():
    X, y = simulate(100, 3)
    for tight, loose in [
        (c.l1_ball(0.1), c.l1_ball(10)),
        (c.negative_semidefinite([["x0"]]), c.positive_semidefinite([["x0"]])),
        (c.predictions(X[:5], upper=-20), c.predictions(X[:5], upper=20)),
    ]:
        assert named(fp.Regression.from_arrays(X, y, constraints=tight)) == [tight.text]
        assert named(fp.Regression.from_arrays(X, y, constraints=loose)) == []


def test_separated_data_are_the_plainest_case():
    x = np.linspace(-1, 1, 40)[:, None]
    assert named(
        fp.Regression.from_arrays(x, x[:, 0] < 0, family="binomial", constraints="x0 >= 0")
    )


def test_what_the_data_cannot_tell_is_not_contradicted():
    X, y = simulate(60, 3)
    copies = np.c_[X, X[:, 0]]
    assert not named(fp.Regression.from_arrays(copies, y, constraints="x0 <= -50"))
    assert named(fp.Regression.from_arrays(copies, y, constraints="x0 + x3 <= 0"))
    exact = X @ [0.0, 1e3, 1e3]
    for rules in ("x0 >= 0", "x0 <= 0", "x1 == x2", "x1 >= 1000"):
        assert not named(fp.Regression.from_arrays(X, exact, constraints=rules))
    assert not named(fp.Regression.from_arrays(*simulate(10, 30), constraints="x0 <= -50"))


def test_a_strong_prior_neither_hides_nor_feigns_a_conflict():
    X, y = simulate(200, 3)
    strong = priors.ridge(k=1e6)
    assert named(fp.Regression.from_arrays(X, y, prior=strong, constraints="x0 <= 0.1"))
    assert not named(fp.Regression.from_arrays(X, y, prior=strong, constraints="x0 >= 0.1"))


def test_weights_count_as_rows():
    X, y = simulate(25, 3, noise=8)
    outcomes = set()
    for copies in (1, 3, 30):
        rule = dict(constraints="x0 <= -0.5")
        long = fp.Regression.from_arrays(X.repeat(copies, 0), y.repeat(copies), **rule)
        weighted = fp.Regression.from_arrays(X, y, weights=np.full(25, copies), **rule)
        assert named(long) == named(weighted)
        outcomes.add(bool(named(long)))
    assert outcomes == {False, True}


def test_large_data_are_tested_on_a_share_of_their_rows(monkeypatch):
    monkeypatch.setattr(contradiction, "MOST_WORK", 200 * 4**2)
    reg = fp.Regression.from_arrays(*simulate(2000, 3), constraints=["x0 <= 0", "x1 <= 0"])
    assert contradiction._testable(reg._problem).n == 200 and named(reg) == ["x0 <= 0"]


@pytest.mark.slow
@pytest.mark.parametrize("design", rule_warnings.DESIGNS)
def test_false_alarms_stay_under_one_percent(design):
    repeats = 125
    alarms = sum(
        rule_warnings.alarms(design, r, 0.0, repeats) for r in rule_warnings.RULES.values()
    )
    assert alarms < 0.01 * repeats * len(rule_warnings.RULES)
    assert rule_warnings.alarms(design, "x0 >= 0", -2.5, 20) >= 10
