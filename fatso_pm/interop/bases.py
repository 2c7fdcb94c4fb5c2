"""A factory's base distribution, as a name and parameters that may be factories themselves."""

from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr

from fatso_pm.distributions.arguments import along_dims
from fatso_pm.distributions.fatso import FATSO, UnsizedFATSO
from fatso_pm.distributions.graph import constant_value, is_random_variable, parameters
from fatso_pm.errors import listing

# By the name of the distribution's Op: its class, and the keywords of the Op's parameters. None
# stands for one that the class fixes.
_SIMPLE: dict[str, tuple[str, list]] = {
    "normal": ("Normal", ["mu", "sigma"]),
    "halfnormal": ("HalfNormal", [None, "sigma"]),
    "truncated_normal": ("TruncatedNormal", ["mu", "sigma", "lower", "upper"]),
    "lognormal": ("LogNormal", ["mu", "sigma"]),
    "laplace": ("Laplace", ["mu", "b"]),
    "logistic": ("Logistic", ["mu", "s"]),
    "cauchy": ("Cauchy", ["alpha", "beta"]),
    "halfcauchy": ("HalfCauchy", ["beta"]),
    "t": ("StudentT", ["nu", "mu", "sigma"]),
    "halfstudentt": ("HalfStudentT", ["nu", "sigma"]),
    "exponential": ("Exponential", ["scale"]),
    "gamma": ("Gamma", ["alpha", "1/beta"]),
    "invgamma": ("InverseGamma", ["alpha", "beta"]),
    "beta": ("Beta", ["alpha", "beta"]),
    "uniform": ("Uniform", ["lower", "upper"]),
    "flat": ("Flat", []),
    "half_flat": ("HalfFlat", []),
    "multivariate_normal": ("MvNormal", ["mu", "cov"]),
    "dirichlet": ("Dirichlet", ["a"]),
    "fatso": ("FATSO", ["ratio", "scale", None]),
    "student_fatso": ("FATSO", ["ratio", "scale", "nu", None]),
}


class Named(NamedTuple):
    """A distribution by the name of its class, which is FATSO or one of PyMC's."""

    distribution: str
    parameters: dict[str, Any]

    def dist(self, name: str, dims: tuple[str, ...]) -> Any:
        """Return the ``.dist()`` of a variable with these dims, and add its hyperpriors."""
        is_fatso = self.distribution == "FATSO"
        arguments = {
            key: as_parameter(f"{name}_{key}", value, dims[:-1] if is_fatso else dims)
            for key, value in self.parameters.items()
        }
        if is_fatso or self.distribution == "ZeroSumNormal":  # no parameter gives their length
            shape = tuple(int(pm.modelcontext(None).dim_lengths[dim].eval()) for dim in dims)
            is_shared = not any(np.ndim(value) for value in arguments.values())
            arguments["shape"] = shape[-1:] if is_shared else shape
        return (FATSO if is_fatso else getattr(pm, self.distribution)).dist(**arguments)


def as_parameter(name: str, value: Any, dims: tuple[str, ...]) -> Any:
    """Turn a factory into a variable of the model, and match the axes of what has dims by name."""
    if isinstance(value, Named):  # as FATSO's radius is, once it has been stored
        return value.dist(name, ())
    own = getattr(value, "dims", None)
    if hasattr(value, "create_variable"):
        value = value.create_variable(name)
    elif isinstance(value, xr.DataArray):
        value = value.to_numpy()
    if not own:
        return value
    own = (own,) if isinstance(own, str) else tuple(own)
    if stray := [dim for dim in own if dim not in dims]:
        raise ValueError(
            f"{name} has the dims {listing(stray)}, but may vary only over {dims}. Check the "
            "factory's dims, and that FATSO's parameters are shared by all coefficients."
        )
    return along_dims(pm.dims.as_xtensor(value, dims=own), dims)


def from_dist(dist: Any) -> Named:
    """Return a ``.dist()`` by name, if it is a common one and its parameters are numbers."""
    if isinstance(dist, UnsizedFATSO):
        return Named("FATSO", {key: v for key, v in dist.arguments.items() if v is not None})
    if is_random_variable(dist) and dist.owner.op.name in _SIMPLE:
        distribution, keywords = _SIMPLE[dist.owner.op.name]
        pairs = zip(keywords, map(constant_value, parameters(dist)), strict=True)
        values: dict[str, Any] = {key: value for key, value in pairs if key is not None}
        if all(value is not None for value in values.values()):
            if "1/beta" in values:
                values["beta"] = np.reciprocal(values.pop("1/beta"), dtype=float)
            return Named(distribution, {key: _tidy(value) for key, value in values.items()})
    raise TypeError(
        f"The base {dist} cannot be stored as JSON. Give a pymc-extras Prior, or a common .dist() "
        "whose parameters are numbers."
    )


def _tidy(value: Any) -> Any:
    return value.item() if value.size == 1 else value
