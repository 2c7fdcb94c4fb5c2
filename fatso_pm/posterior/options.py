"""Check the arguments of `pymc.sample` before anything compiles."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from fatso_pm.errors import count, listing, number, one_of, unknown
from fatso_pm.posterior.cases import NUTS_OPTIONS, OPTIONS
from fatso_pm.posterior.plan import Posterior

FEW_COEFFICIENTS, FEW_ROWS = 2, 10
PLENTY_OF_ROWS = 100  # for each coefficient, which make a posterior close to Gaussian
MANY_PREDICTORS = 50  # beyond this, the largest R-hat is noisier, and the default draws double
_OWN_CALL = "Call pm.sample inside `with reg.build_model():` for that."
_REFUSED = {
    "model": "sample builds its own model.",
    "step": "a step method belongs to one model, and sample builds a new one.",
    "return_inferencedata": "sample always returns a DataTree.",
}


def _keywords(function: Any) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}


def _known_options(given: Mapping[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """Return the defaults of `pymc.sample`'s arguments, and the names that it passes on to NUTS."""
    if given.keys() <= OPTIONS | NUTS_OPTIONS:
        return dict.fromkeys(OPTIONS), NUTS_OPTIONS  # which spares the seconds of importing PyMC
    import pymc as pm

    from fatso_pm.distributions.pymc_private import STEP_METHODS, BaseHMC

    known = dict.fromkeys(method.name for method in STEP_METHODS) | _keywords(pm.sample)
    return known, {*NUTS_OPTIONS, *_keywords(pm.NUTS), *_keywords(BaseHMC)}


def _target_accept(posterior: Posterior) -> float:
    """Take smaller steps than PyMC's default, unless the posterior is close to Gaussian."""
    problem = posterior.problem
    if problem.has_unknown_sigma and problem.n < FEW_ROWS:
        return 0.98  # sigma and the strength trade off in a funnel
    if posterior.approximation.can_interpolate and posterior.rules.walled.any():
        return 0.95  # the walls cut a thin slice, whose thickness follows sigma
    if problem.prior.learned and problem.n_penalised <= FEW_COEFFICIENTS:
        return 0.95  # so few coefficients leave the strength spread over many decades
    plenty = problem.family.has_sigma and problem.n >= PLENTY_OF_ROWS * problem.size
    return 0.8 if plenty and not len(posterior.rules) else 0.85


def _gather_nuts(posterior: Posterior, options: dict[str, Any]) -> None:
    """Move every setting of NUTS into ``options["nuts"]``, and refuse unknown keywords."""
    nuts = options.pop("nuts_sampler_kwargs", {}) | options.pop("nuts", {})
    known, of_nuts = _known_options(options)
    for name in options.keys() - known:
        if name not in of_nuts:
            close = difflib.get_close_matches(name, [*known, *of_nuts, "log_likelihood"], 3, 0.5)
            hint = f" Did you mean {listing(close)}?" if close else ""
            raise TypeError(f"sample got an unknown argument {name!r}.{hint}")
        if name in nuts:
            raise ValueError(f"{name} is given twice: on its own, and in nuts.")
        nuts[name] = options.pop(name)
    if posterior.rules.convex:
        target = nuts.get("target_accept", _target_accept(posterior))
        options["nuts"] = nuts | {"target_accept": number("target_accept", target, 0, 1)}
    elif nuts or options.get("nuts_sampler", "pymc") != "pymc":
        raise ValueError(
            "Rules that are not convex are sampled by slices, not by NUTS: leave out "
            f"{listing(nuts or ['nuts_sampler'])}."
        )


def _check_variables(posterior: Posterior, options: dict[str, Any]) -> None:
    free, derived = posterior.free_variables, posterior.derived_variables
    if isinstance(options.get("var_names"), str):
        options["var_names"] = [options["var_names"]]
    for name in options.get("var_names", ()):
        one_of("variable in var_names:", name, free + derived)
    given = options.get("initvals", [])
    for point in [given] if isinstance(given, Mapping) else filter(None, given):
        for name, value in point.items():
            if name not in free:
                raise unknown("variable in initvals:", name, free)
            if name != posterior.variable_name or isinstance(value, str):
                continue
            if np.shape(value) != (posterior.size,):
                raise ValueError(f"initvals[{name!r}] needs {posterior.size} values.")
            rules, value = posterior.rules, np.asarray(value, dtype=float)
            strict = np.r_[~rules.equal, np.ones(len(rules.curved), bool)]
            if not rules.contains(value) or (rules.margins(value)[strict] <= 0).any():
                raise ValueError(f"initvals[{name!r}] must lie strictly inside the rules.")


def read_options(posterior: Posterior, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return checked copies of the arguments that differ from PyMC's defaults, and our own."""
    (defaults, _), options = _known_options(given), {}
    for name, value in given.items():
        is_default = isinstance(value, bool | str) and value == defaults.get(name)
        if (value is None and name != "blas_cores") or is_default:
            continue
        if name in _REFUSED:
            raise ValueError(f"{name}= cannot be used here: {_REFUSED[name]} {_OWN_CALL}")
        options[name] = dict(value) if isinstance(value, Mapping) else value
    options.setdefault("chains", 4)
    options.setdefault("draws", 1000 if posterior.problem.p <= MANY_PREDICTORS else 2000)
    for name, least in {"draws": 1, "chains": 1, "cores": 1, "tune": 0}.items():
        if name in options:
            options[name] = count(name, options[name], least)
    if "nuts_sampler" in options:
        one_of("nuts_sampler", options["nuts_sampler"], ["pymc", "nutpie", "numpyro", "blackjax"])
    if isinstance(seed := options.get("random_seed"), np.random.RandomState):
        options["random_seed"] = seed.randint(2**30)
    elif isinstance(seed, int | float | str):
        count("random_seed", seed, 0)
    _gather_nuts(posterior, options)
    _check_variables(posterior, options)
    return options
