"""Checks of the arguments that `FATSO`, `Constrained` and `project` share: axes and labels."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.xtensor.type import XTensorVariable

from fatso_pm.constraints.labels import Labels, require_unique
from fatso_pm.distributions.graph import vector_length
from fatso_pm.errors import listing


def check_last_axis(kwargs: dict[str, Any]) -> list | None:
    """Check that dims, shape and observed agree on the last axis, and return its labels."""
    model = pm.modelcontext(None)
    dims = kwargs.get("dims")
    last_dim = dims if isinstance(dims, str) or dims is None else dims[-1]
    lengths = {}
    labels = None
    if last_dim is not None:
        if last_dim not in model.dim_lengths:
            raise KeyError(f"Dimension {last_dim!r} is unknown to the model: add it to coords.")
        lengths["dims"] = vector_length(model.dim_lengths[last_dim])
        labels = model.coords.get(last_dim)
    if kwargs.get("shape") is not None:
        lengths["shape"] = vector_length(kwargs["shape"])
    if (observed := kwargs.get("observed")) is not None:
        lengths["observed"] = vector_length(
            tuple(pt.as_tensor(getattr(observed, "values", observed)).shape)
        )
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The last axis has different lengths: {lengths}.")
    if not lengths and "dist" not in kwargs:
        raise ValueError("FATSO is a distribution of vectors: give dims or shape.")
    return None if labels is None else list(labels)


def dims_in_model(variable: Any) -> tuple:
    """Return the dims of a variable of the current model, if it has one for every axis."""
    model = pm.Model.get_context(error_if_none=False)
    if model is None or model.named_vars.get(variable.name) is not variable:
        return ()
    dims = tuple(model.named_vars_to_dims.get(variable.name, ()))
    return () if None in dims else dims


def listed_names(names: Any) -> list[str] | None:
    """Return the coefficients' labels as text, in their order."""
    if isinstance(names, str | set | frozenset):
        raise TypeError(
            f"names must be a list, with one label for each coefficient; got {names!r}."
        )
    return None if names is None else [str(name) for name in names]


def labels_for(p: int, names: list[str] | None, coords: Any) -> Labels:
    """Return what rules may call p coefficients. Numbers and dates are also positions."""
    names = names or listed_names(coords) or [f"x{j}" for j in range(p)]
    require_unique("names", names)
    index = pd.Index([] if coords is None else coords)
    if index.inferred_type in ("date", "datetime", "datetime64"):
        dates = pd.to_datetime(index)
        return Labels(names, coords=(dates - dates[0]).total_seconds().to_numpy())
    is_numeric = index.dtype.kind in "iuf"
    return Labels(names, coords=index.to_numpy(float) if is_numeric else None)


def check_names(names: list[str] | None, coords: list | None) -> None:
    """Refuse names under which a rule would bind one coefficient and the results show another."""
    if names is None or coords is None:
        return
    labels = [str(label) for label in coords]
    exact = set(labels)
    folded = {label.casefold() for label in labels}
    moved = [
        name
        for name, label in zip(names, labels, strict=False)
        if (name in exact and name != label)
        or (name.casefold() in folded and name.casefold() != label.casefold())
    ]
    if moved:
        raise ValueError(
            f"names puts {listing(moved)} in other positions than the last dim's coords, "
            f"{listing(coords)}. Leave names out, or give them in the coords' order."
        )


def refuse_rng(kind: str, kwargs: dict[str, Any]) -> None:
    """Refuse ``rng``, which PyMC accepts for a named variable and then ignores."""
    if kwargs.get("rng") is not None:
        raise TypeError(
            f"{kind} has no argument 'rng'. Pass random_seed to pm.sample or pm.draw instead."
        )


def by_batch_dims(name: str, value: Any, dims: Any) -> Any:
    """Turn a `pymc.dims` parameter into a tensor whose axes follow ``dims``, less the last."""
    if not isinstance(value, XTensorVariable):
        return value
    batch = [] if dims is None or isinstance(dims, str) else list(dims)[:-1]
    if stray := [dim for dim in value.dims if dim not in batch]:
        raise ValueError(
            f"{name} has the dims {listing(stray)}. FATSO's parameters are shared by all "
            "coefficients, and vary only over the dims before its last. Give those in dims, or "
            f"pass {name}.values to match axes by position."
        )
    return along_dims(value, batch)


def along_dims(value: XTensorVariable, dims: Sequence[str | None]) -> Any:
    """Return a `pymc.dims` variable as a tensor with an axis for each of ``dims``, or with none."""
    if not value.dims:
        return value.values
    ordered = value.transpose(*(dim for dim in dims if dim in value.dims)).values
    return pt.expand_dims(ordered, [i for i, dim in enumerate(dims) if dim not in value.dims])
