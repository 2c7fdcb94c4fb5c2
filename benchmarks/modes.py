"""Single modes and paths, against cvxpy, scikit-learn and skglm."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cvxpy as cp
import numpy as np
import skglm
from sklearn.linear_model import ElasticNet
from sklearn.model_selection import KFold

import fatso_pm as fp
from benchmarks.datasets import Data, external, simulate, standardised
from benchmarks.report import Race, in_turns, timed
from fatso_pm import constraints, geometry, priors

RATIO = 2.0
FOLDS = KFold(5, shuffle=True, random_state=0)
PATH_RULES = [constraints.increasing(range(20)), constraints.total(equals=0)]
CVXPY_TOLERANCES = {
    "CLARABEL": ("tol_gap_abs", "tol_gap_rel", "tol_feas"),
    "OSQP": ("eps_abs", "eps_rel"),
    "SCS": ("eps_abs", "eps_rel"),
    "HIGHS": (),
}


def mode(X: np.ndarray, y: np.ndarray, k: float) -> np.ndarray:
    """Fit FATSO from the arrays."""
    reg = fp.Regression.from_arrays(X, y, prior=priors.fatso(ratio=RATIO, k=k))
    return reg.find_map().coef.to_numpy()


def cross_validated(X: np.ndarray, y: np.ndarray) -> Any:
    """Tune FATSO over its default strengths."""
    return fp.Regression.from_arrays(X, y).tune(folds=FOLDS, progressbar=False)


def path(X: np.ndarray, y: np.ndarray, prior: priors.Prior, values: np.ndarray | None) -> Any:
    """Trace a path under an order and a zero sum."""
    reg = fp.Regression.from_arrays(X, y, prior=prior, constraints=PATH_RULES)
    return reg.path(values=values, exact=False).coef


def _loosest(solve: Callable, exact: np.ndarray, accuracy: float) -> Callable | None:
    """Give a peer the loosest tolerance at which its coefficients are within ``accuracy``."""
    for tolerance in 10.0 ** -np.arange(4, 15):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if np.abs(solve(tolerance) - exact).max() <= accuracy * np.abs(exact).max():
                return partial(solve, tolerance)
    return None


def _cvxpy(X: np.ndarray, y: np.ndarray, lasso: bool, rules: bool) -> tuple:
    """Return the variable, the strength and the problem. Tall data are reduced by QR."""
    p = X.shape[1]
    if len(X) > p:
        Q, X = np.linalg.qr(X)
        y = y @ Q
    b, t, k = cp.Variable(p), cp.Variable(nonneg=True), cp.Parameter(nonneg=True)
    limits = [cp.diff(b[:20]) >= 0, cp.sum(b) == 0] * rules
    if lasso:
        penalty = cp.norm1(b)
    else:
        penalty = (RATIO**2 - 1 + p) / (RATIO - 1) ** 2 * cp.square(t)
        limits.append(((RATIO - 1) * cp.quad_over_lin(b, t) + 2 * cp.norm1(b)) / (RATIO + 1) <= t)
    return b, k, cp.Problem(cp.Minimize(cp.sum_squares(y - X @ b) / 2 + k * penalty), limits)


def _cvxpy_path(
    data: Data, lasso: bool, rules: bool, values: Any, solver: str, tolerance: float
) -> np.ndarray:
    b, k, problem = _cvxpy(*data, lasso, rules)
    rows = []
    for k.value in values:
        problem.solve(solver, **dict.fromkeys(CVXPY_TOLERANCES[solver], tolerance))
        rows.append(b.value)
    return np.array(rows)


def _against_cvxpy() -> Race:
    X, y = standardised(*simulate(200, 1000))
    k = cross_validated(X, y).k
    solve = partial(_cvxpy_path, (X, y), False, False, [k], "CLARABEL")
    peer = _loosest(solve, mode(X, y, k), 1e-6)
    assert peer is not None
    ours, theirs = in_turns(partial(mode, X, y, k), peer)
    return Race("FATSO mode, 200 × 1000", ours, "cvxpy with Clarabel", theirs)


def _against_elastic_nets(label: str, data: Data) -> Race:
    X, y = standardised(*data)
    (n, p), k = X.shape, cross_validated(X, y).k
    exact, by_column = mode(X, y, k), np.asfortranarray(X)
    alpha = geometry.alpha(exact, ratio=RATIO)
    l2 = 2 * k * (RATIO**2 - 1 + p) * alpha / ((RATIO**2 - 1) * alpha - np.abs(exact).sum())

    def solve(kind: type, tolerance: float) -> np.ndarray:
        weights = {"alpha": l2 * (1 + alpha) / n, "l1_ratio": alpha / (1 + alpha)}
        model = kind(**weights, fit_intercept=False, tol=tolerance, max_iter=10**5)
        return model.fit(by_column, y).coef_

    peers = {
        name: solver
        for name, kind in {"scikit-learn": ElasticNet, "skglm": skglm.ElasticNet}.items()
        if (solver := _loosest(partial(solve, kind), exact, 1e-8))
    }
    ours, *theirs = in_turns(partial(mode, X, y, k), *peers.values())
    return Race(f"FATSO mode, {label}", ours, list(peers)[np.argmin(theirs)], min(theirs))


def _against_cvxpy_paths(prior: priors.Prior) -> Race:
    data, lasso, peers = standardised(*simulate(500, 200)), prior.name == "lasso", {}
    exact = path(*data, prior, None)
    values = exact.index.to_numpy()
    for solver in ["OSQP", "CLARABEL", "HIGHS", "SCS"] if lasso else ["CLARABEL", "SCS"]:
        solve = partial(_cvxpy_path, data, lasso, True, values, solver)
        if (peer := _loosest(solve, exact.to_numpy(), 1e-6)) is not None:
            peers[solver] = peer
    best = min(peers, key=lambda solver: timed(peers[solver])[0])
    ours, theirs = in_turns(partial(path, *data, prior, values), peers[best], rounds=3)
    job = f"Constrained {'lasso' if lasso else 'FATSO'} path, 500 × 200"
    return Race(job, ours, f"cvxpy with {best}", theirs)


def races(folder: Path | None) -> Iterator[Race]:
    """Run each job beside its peers."""
    yield _against_cvxpy()
    yield _against_elastic_nets("1000 × 5000", simulate(1000, 5000))
    yield _against_elastic_nets(*external("riboflavin", folder))
    yield _against_cvxpy_paths(priors.lasso())
    yield _against_cvxpy_paths(priors.fatso())
