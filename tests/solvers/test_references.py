"""Answers from glmnet, quadprog, survival, quantreg, lasso2 and genlasso."""

import json
from pathlib import Path

import numpy as np
import pytest

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from tests.kit.oracle import load

CASES = sorted((Path(__file__).parents[1] / "references").glob("*.json"))


def prior_of(terms, n):
    l1, l2, fused = n * terms["l1"], n * terms["l2"], n * terms["fused"]
    if terms["l1_bound"]:
        return priors.lasso(bound=terms["l1_bound"], weights=terms["l1_weights"])
    if fused:
        return priors.fused_lasso(k=l1 + fused, l1_ratio=l1 / (l1 + fused))
    if l2:
        return priors.elastic_net(k=l1 + l2, l1_ratio=l1 / (l1 + l2))
    return priors.lasso(k=l1, weights=terms["l1_weights"]) if l1 else priors.flat()


def family_of(case):
    if case["family"] == "cox":
        return families.cox(event=case["event"], ties=case["ties"])
    if case["family"] == "quantile":
        return families.quantile(case["tau"])
    return families.binomial(trials=case["trials"]) if case["trials"] else case["family"]


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_reference(path):
    case = json.loads(path.read_text())
    data, rules = load(case["data"].removesuffix(".csv")), case["constraints"]
    concave = path.stem == "ls_concave_electricity"
    if concave:
        rules = c.negative_semidefinite([["x2_sq", "two_x2_x3"], ["two_x2_x3", "x3_sq"]])
    n = data[case["trials"]].sum() if case["trials"] else case["n"]
    fit = fp.Regression(
        f"{case['response']} ~ {' + '.join(case['predictors'])}",
        data,
        prior=prior_of(case["penalty"], n),
        constraints=rules,
        family=family_of(case),
        standardize=False,
    ).find_map()

    np.testing.assert_allclose(fit.coef, case["coef"], rtol=0, atol=case["tolerance"])
    assert fit.intercept == pytest.approx(case["intercept"] or 0, abs=case["tolerance"])
    assert list(fit.coef == 0) == list(np.abs(case["coef"]) < 1e-10)
    assert set(fit.binding) == ({repr(rules)} if concave else set(case["active_constraints"]))
    assert fit.optimality < 1e-9 and fit.violation < 1e-12
    if case["covariance"]:
        names = [name.replace("intercept", "Intercept") for name in case["covariance"]["names"]]
        expected = np.array(case["covariance"]["matrix"])
        size = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        np.testing.assert_allclose(
            fit.covariance().loc[names, names] / size, expected / size, atol=1e-7
        )
