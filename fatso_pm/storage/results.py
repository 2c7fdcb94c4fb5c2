"""Fits, paths and bootstraps as plain values."""

from fatso_pm.problem import Problem
from fatso_pm.results import Bootstrap, Fit, Path
from fatso_pm.results.fit import Evidence, Search
from fatso_pm.results.optimum import Optimum
from fatso_pm.storage.documents import Plain, read_frame, read_index, write_frame, write_index
from fatso_pm.storage.problems import read_prior, read_problem, write_problem, write_recipe


def _write_optimum(optimum: Optimum) -> Plain:
    return {
        "prior": write_recipe(optimum.prior),
        "k": optimum.k,
        "coefficients": optimum.coefficients,
        "standardised": optimum.x,
        "optimality": optimum.optimality,
        "estimated": optimum.estimated,
        "df": optimum.df,
        "tight": optimum.tight,
    }


def _read_optimum(plain: Plain, problem: Problem) -> Optimum:
    return Optimum(
        problem=problem,
        prior=read_prior(plain["prior"]),
        k=plain["k"],
        coefficients=plain["coefficients"],
        x=plain["standardised"],
        optimality=plain["optimality"],
        estimated=plain["estimated"],
        df=plain["df"],
        tight=plain["tight"],
    )


def _write_search(search: Search | None) -> Plain | None:
    if search is None:
        return None
    return {
        "prior": write_recipe(search.prior),
        "method": search.method,
        "over": search.over,
        "values": search.values,
        "folds": search.folds,
        "rule": search.rule,
        "max_selected": search.max_selected,
    }


def _read_search(plain: Plain | None) -> Search | None:
    if plain is None:
        return None
    return Search(
        prior=read_prior(plain["prior"]),
        method=plain["method"],
        over=plain["over"],
        values=plain["values"],
        folds=plain["folds"],
        rule=plain["rule"],
        max_selected=plain["max_selected"],
    )


def write_fit(fit: Fit) -> Plain:
    """Return a fit with its problem."""
    return {
        "problem": write_problem(fit.problem),
        "optimum": _write_optimum(fit.optimum),
        "binding": fit.binding,
        "violation": fit.violation,
        "threshold": fit.threshold,
        "nearness": fit.evidence.nearness,
        "chosen_by": fit.chosen_by,
        "tuning": write_frame(fit.tuning),
        "approximate": fit.approximate,
        "search": _write_search(fit.search),
    }


def read_fit(plain: Plain) -> Fit:
    """Invert `write_fit`."""
    binding = tuple(plain["binding"])
    return Fit(
        optimum=_read_optimum(plain["optimum"], read_problem(plain["problem"])),
        evidence=Evidence(binding, plain["violation"], plain["threshold"], plain["nearness"]),
        chosen_by=plain["chosen_by"],
        tuning=read_frame(plain["tuning"]),
        approximate=plain["approximate"],
        search=_read_search(plain["search"]),
    )


def write_path(path: Path) -> Plain:
    """Return a path, with the problem that its modes share."""
    return {
        "problem": write_problem(path.optima[0].problem),
        "optima": [_write_optimum(optimum) for optimum in path.optima],
        "values": write_index(path.values),
        "exact": path.exact,
    }


def read_path(plain: Plain) -> Path:
    """Invert `write_path`."""
    problem = read_problem(plain["problem"])
    optima = [_read_optimum(optimum, problem) for optimum in plain["optima"]]
    return Path(optima, read_index(plain["values"]), plain["exact"])


def write_bootstrap(bootstrap: Bootstrap) -> Plain:
    """Return the resamples' modes, with the original fit."""
    draws = write_frame(bootstrap.draws)
    return {"fit": write_fit(bootstrap.fit), "draws": draws, "failed": bootstrap.failed}


def read_bootstrap(plain: Plain) -> Bootstrap:
    """Invert `write_bootstrap`."""
    return Bootstrap(read_fit(plain["fit"]), read_frame(plain["draws"]), plain["failed"])
