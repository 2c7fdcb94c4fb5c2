"""Write a sample of every kind of stored object, with the numbers that it must give for good.

    PYTENSOR_FLAGS=traceback__limit=0 python -m tests.storage.samples tests/stored/N

The samples of a format are written once, by the release that brings it. The flag keeps the paths
of the machine out of them.
"""

import json
import operator
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
from scipy import sparse

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import families, priors
from fatso_pm.estimators import FATSORegressor

# Smooth functions of the row number, so that the data do not depend on a generator.
ROWS = np.arange(40)
DATA = pd.DataFrame({name: np.sin(ROWS * (1.3 + j) + j) for j, name in enumerate("abde")})
DATA["dose"] = pd.Categorical.from_codes(ROWS % 3, ["low", "medium", "high"], ordered=True)
DATA["y"] = 1 + DATA["a"] - DATA["b"] + ROWS % 3 / 2 + np.cos(ROWS**2)
DATA["count"] = np.round(np.exp(DATA["y"] / 1.2))
DATA["status"] = ROWS % 4 > 0
DATA["w"] = 1 + ROWS % 2
NUMBERS = DATA[["a", "b", "d", "e"]]


def formula(right, response="y", **options):
    return fp.Regression(f"{response} ~ {right}", DATA, **options)


def stored_objects():
    plain = "a + b + d + e"
    shaped = formula(
        "bs(a, df=4) + dose + scale(b) + dose:d",
        prior=priors.lasso(),
        constraints=[c.increasing("bs(a, df=4)"), "`dose[T.high]` <= 0.1"],
        weights="w",
    )
    curved = [
        c.negative_semidefinite([["a", "d"], ["d", "e"]]),
        c.nonlinear(operator.methodcaller("sum"), convex=True),  # a lambda would store bytecode
    ]
    counts = formula(plain, "count", family="poisson", prior=priors.lasso(k=4), offset="d")
    on_sparse = fp.Regression.from_arrays(
        sparse.csr_array(NUMBERS.clip(lower=0)),
        DATA["y"],
        family="quantile",
        prior=priors.ridge(k=1),
    )
    estimator = FATSORegressor(priors.elastic_net(k=3), constraints=c.nonnegative())
    return {
        "regression": shaped,
        "given priors": formula(plain, other_priors={"sigma": pm.HalfNormal.dist(2)}),
        "tuned fit": shaped.tune("bic"),
        "empty fit": formula(plain).tune("aic", values=[np.inf]),
        "fit over ratio": formula(plain, prior=priors.fatso(k=0.1)).tune(over="ratio", rule="1se"),
        "small fit": formula(plain).tune("bic", max_selected=1),
        "fit with a bound": formula(plain, prior=priors.lasso(bound=0.9)).find_map(),
        "fused fit": formula(plain, prior=priors.fused_lasso(k=9)).find_map(),
        "fit under curved rules": formula(
            plain, prior=priors.fatso(lam=0.1), constraints=curved
        ).find_map(),
        "cox fit": formula(
            plain, family=families.cox("status"), prior=priors.ridge(k=2)
        ).find_map(),
        "stratified cox fit": formula(
            "a + b",
            family=families.cox("status", strata=["dose", "w"], entry=DATA["y"] - 2 - DATA["e"]),
            prior=priors.ridge(k=2),
        ).find_map(),
        "negative binomial fit": formula(
            "d", "count", family="negative_binomial", prior=priors.ridge(k=2)
        ).find_map(),
        "approximate fit": counts.find_map(approximate=True),
        "sparse quantile fit": on_sparse.find_map(),
        "fit of an estimate": fp.Regression.from_estimate([3, 0.2], np.eye(2)).find_map(),
        "exact path": formula(plain, prior=priors.lasso(), constraints="a <= 0.5").path(),
        "path": counts.path(values=[np.inf, 30, 3]),
        "bootstrap": formula(plain, prior=priors.lasso(k=5)).bootstrap(5, random_seed=0),
        "fit of whole terms": formula("bs(a, df=4) + dose * b").tune("bic"),
        "fit of named groups": formula(
            plain, prior=priors.lasso(k=4, groups={"pair": ["a", "d"]})
        ).find_map(),
        "selection": formula(
            "dose + a + b + d", constraints=["a >= d", c.increasing("dose")]
        ).select(draws=500, chains=2, random_seed=0),
        "estimator": estimator.fit(NUMBERS, DATA["y"]),
    }


def numbers(name, stored):
    """Return what a stored object must go on giving."""
    kind = type(stored).__name__
    if kind == "Regression":
        return {"coef": stored.tune("aic", values=[2]).coef.tolist(), "names": stored.names}
    if kind == "Path":
        table = stored.table.drop(columns="optimality").reset_index()
        return {"coef": stored.coef.to_numpy().tolist(), "table": table.to_numpy().tolist()}
    if kind == "Bootstrap":
        return {"summary": stored.summary(prob=0.95).to_numpy().tolist()}
    if kind == "Selection":
        table = stored.summary()[["inclusion", "chance_false"]].to_numpy()
        return {
            "summary": table.tolist(),
            "names": [*stored.selected, *stored.kept.values()],
            "predictions": stored.predict(DATA.head()).tolist(),
        }
    if kind == "FATSORegressor":
        return {"predictions": stored.predict(NUMBERS.head()).tolist()}
    found = {
        "summary": stored.summary().to_numpy(float).tolist(),
        "numbers": [stored.k, stored.df, stored.threshold, stored.sigma or 0.0],
        "names": [repr(stored.prior), str(stored.chosen_by), *stored.binding],
    }
    if "whole terms" in name or "named groups" in name:
        found["names"] += stored.selected_terms
    if "stratified" in name:
        found["survival"] = stored.survival(DATA.head(), [0, 1, 2]).to_numpy().tolist()
    if "negative binomial" in name:
        found["alpha"] = stored.parameters["alpha"]
    if stored.tuning is not None:
        found["tuning"] = stored.tuning.reset_index().to_numpy(float).tolist()
    if "estimate" not in name:
        rows = NUMBERS.head().to_numpy() if "sparse" in name else DATA.head()
        predictions = stored.predict(rows)
        # Cox risks mean something only beside each other.
        found["predictions"] = (predictions / (predictions[0] if "cox" in name else 1)).tolist()
    return found


if __name__ == "__main__":
    folder, objects = Path(sys.argv[1]), stored_objects()
    (folder / "samples.pkl").write_bytes(pickle.dumps(objects))
    recorded = {name: numbers(name, stored) for name, stored in objects.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in recorded.items())
    (folder / "samples.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf8")
