"""A regression's linear predictor inside a model that the user builds, and new rows for it."""

import warnings
from typing import Any

import numpy as np
import pymc as pm
from scipy import sparse

from fatso_pm.distributions.graph import constant
from fatso_pm.errors import listing
from fatso_pm.posterior.model import add_linear_predictor
from fatso_pm.posterior.plan import Posterior
from fatso_pm.problem import Problem
from fatso_pm.results import naming
from fatso_pm.results.predictive import read_trials


def _model_in_context(method: str) -> pm.Model:
    if (model := pm.Model.get_context(error_if_none=False)) is None:
        raise TypeError(f"Call {method} inside a model: under `with pm.Model():` or `with model:`.")
    return model


def _check(posterior: Posterior, model: pm.Model, intercept: bool) -> None:
    """Refuse what cannot work, before anything is added to the user's model."""
    problem = posterior.problem
    if posterior.random_scale and not problem.prior.learned:
        raise ValueError(
            f"The strength of {problem.prior} is tied to sigma, which belongs to the likelihood. "
            "Give it as `lam` or `scale`, or leave it out to be learned."
        )
    if posterior.holds_intercept and not intercept:
        raise ValueError("intercept=False cannot drop an intercept that has rules or a prior.")
    names = {*posterior.free_variables, *posterior.derived_variables, "X", naming.LINEAR_PREDICTOR}
    names -= {"sigma", *([] if intercept else ["Intercept"])}
    if parameter := problem.family.parameter:
        names -= {parameter.name}
    in_use = model.root.named_vars.keys() | model.coords.keys()
    if taken := sorted(name for name in names if model.name_for(name) in in_use):
        raise ValueError(
            f"The model already has {listing(taken)}. Rename yours, or call linear_predictor "
            'under a nested `with pm.Model("name"):`, which gives its names a prefix.'
        )
    rows = len(problem.row_numbers)
    if "obs" in model.coords and (length := int(model.dim_lengths["obs"].eval())) != rows:
        raise ValueError(
            f"The model's dim 'obs' has {length} rows, and the regression has {rows}. "
            "reg.rows says which those are."
        )


def linear_predictor(posterior: Posterior, intercept: bool) -> Any:
    """Do the work of `Regression.linear_predictor`."""
    model, problem = _model_in_context("linear_predictor"), posterior.problem
    _check(posterior, model, intercept)
    if (problem.response.weights != 1).any():
        warnings.warn(
            "The regression has weights, which your likelihood must apply: the linear predictor "
            "cannot. Here they only count in standardising the columns.",
            stacklevel=3,
        )
    # The noise is the user's to model, so the sampler's coordinates stay at its typical value.
    eta = add_linear_predictor(posterior, constant(posterior.approximation.sigma), intercept)
    is_dropped = posterior.separate_intercept and not intercept
    pm.Data(naming.OWN_LIKELIHOOD, naming.WITHOUT_INTERCEPT if is_dropped else naming.AS_GIVEN)
    return pm.Deterministic(naming.LINEAR_PREDICTOR, eta, dims="obs")


def _new_values(problem: Problem, names: set[str], data: Any, offset: Any, trials: Any) -> dict:
    """Return the values of those of the regression's data that a model has, by these ``names``."""
    if "X" not in names:
        raise ValueError("Sparse columns are constants of the model. Fit it to a dense array.")
    for name, role, given in [(naming.OFFSET, "offset", offset), (naming.TRIALS, "trials", trials)]:
        if given is not None and name not in names:
            raise ValueError(f"The regression put no {role} in this model. Use pm.set_data.")
    X, offset = problem.rows_to_predict(data, offset)
    values = {"X": X.toarray() if sparse.issparse(X) else X, naming.OFFSET: offset}
    if naming.TRIALS in names:
        values[naming.TRIALS] = read_trials(problem, data, trials, len(offset))
        if values[naming.TRIALS] is None:
            raise ValueError("The model has trials: new rows need their column or `trials=`.")
    return {name: new for name, new in values.items() if name in names}


def set_data(problem: Problem, data: Any, offset: Any, trials: Any) -> None:
    """Do the work of `Regression.set_data`, for each linear predictor with these very columns."""
    model, key = _model_in_context("set_data").root, naming.design_key(problem)
    keys = (each for each in model.data_vars if each.name.endswith(naming.DESIGN_KEY))
    prefixes = [k.name.removesuffix(naming.DESIGN_KEY) for k in keys if k.get_value() == key]
    if not prefixes:
        raise ValueError(
            "This model has no linear predictor of this regression's data and columns."
        )
    for prefix in prefixes:
        names = {name.removeprefix(prefix) for name in model.named_vars if name.startswith(prefix)}
        values = _new_values(problem, names, data, offset, trials)
        rows = problem.row_numbers if data is None else np.arange(len(values["X"]))
        pm.set_data(
            {prefix + name: new for name, new in values.items()}, model, coords={"obs": rows}
        )
