"""`Factory`: one of the package's priors, in the form that other libraries take."""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any, Self

import numpy as np
import pymc as pm
import pymc.dims
import xarray as xr
from pymc.distributions.shape_utils import change_dist_size

from fatso_pm.constraints.plain import from_json, to_json
from fatso_pm.constraints.rules import Rule, flatten
from fatso_pm.distributions.constrained import Constrained
from fatso_pm.distributions.fatso import FATSO, UnsizedFATSO
from fatso_pm.distributions.projected import project
from fatso_pm.errors import listing, one_of
from fatso_pm.interop import bambi, stored
from fatso_pm.interop.bases import Named, as_parameter, from_dist

_KINDS: dict[str, Callable] = {"FATSO": FATSO, "Constrained": Constrained, "project": project}


def _as_tuple(dims: Any) -> tuple:
    return (dims,) if isinstance(dims, str) else tuple(dims or ())


class Factory:
    """A prior and its arguments, waiting for a name.

    It follows pymc-extras' ``VariableFactory`` protocol, so it goes wherever a ``Prior`` does in
    pymc-marketing, and it can be called as the ``dist`` of a ``bambi.Prior``. An argument that is
    itself a factory, such as a ``Prior``, becomes a hyperprior named ``<name>_<argument>``. So does
    such a parameter of the base.

    Parameters
    ----------
    distribution : callable
        `fatso_pm.FATSO`, `fatso_pm.Constrained` or `fatso_pm.project`.
    *args
        For the last two, the base and the rules. The base is a ``.dist()``, a ``Prior`` or a
        factory of FATSO. Under `project` it becomes the variable ``<name>_free``, and a rule's
        limit may be a ``Prior`` too.
    dims : str or tuple of str, optional
        The variable's dims; by default those of the base. Bambi supplies its own, and so does
        pymc-marketing for its adstocks and saturations.
    along : str, optional
        The dim that holds the coefficients; by default the last. The model's variable has it last.
    **kwargs
        The prior's keyword arguments.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> signs = Factory(fp.Constrained, pm.Normal.dist(), "tv >= radio >= 0", dims="channel")
    >>> with pm.Model(coords={"channel": ["tv", "radio"]}):
    ...     beta = signs.create_variable("beta", xdist=True)
    >>> beta.dims
    ('channel',)
    """

    along: str | None = None

    def __init__(
        self,
        distribution: Callable,
        *args: Any,
        dims: Any = None,
        along: str | None = None,
        **kwargs: Any,
    ) -> None:
        if distribution is Constrained or distribution is project:
            by_keyword = [kwargs.pop(key) for key in ("dist", "constraints") if key in kwargs]
            args = (*args, *by_keyword)
            if len(args) != 2:
                raise TypeError(
                    f"Factory({distribution.__name__}, base, rules) needs the base and the rules; "
                    f"got {len(args)} arguments. Pass several rules as one list."
                )
            dims = dims or getattr(args[0], "dims", None)
        self.distribution = distribution
        self.args = args
        self.kwargs = kwargs
        self.dims = _as_tuple(dims) or None
        self.along = along

    def __call__(self, name: str, *, dims: Any = None, **kwargs: Any) -> Any:
        """Add the variable to the current model. This is the call that Bambi makes.

        Parameters
        ----------
        name : str
            The variable's name.
        dims : str or tuple of str, optional
            Dims to use in place of the factory's own.
        **kwargs
            Further arguments of the distribution, which override the factory's own.

        Returns
        -------
        TensorVariable
            The variable, with its axes in the order of the dims.

        Raises
        ------
        ValueError
            If there are no dims, or ``along`` is not among them; or if, on a factor or a spline of
            Bambi's, an order or a curvature does not list the levels.
        """
        dims = _as_tuple(dims or self.dims)
        if not dims:
            raise ValueError(
                f"{name!r} needs a dim for its coefficients. In Bambi, join the columns in one "
                "term, as in y ~ c(a, b, d)."
            )
        along = one_of("dim in along:", self.along or dims[-1], dims)
        order = (*(dim for dim in dims if dim != along), along)
        try:
            variable = self._create(name, order, self.kwargs | kwargs, is_turned=order != dims)
        except ValueError as error:
            if len(dims) > 1:
                error.add_note(f"The rules of {name!r} are on {along!r}; along= chooses that dim.")
            elif along == f"{name}_dim":
                error.add_note(bambi.REFERENCE_NOTE)
            raise
        return variable if order == dims else variable.transpose([order.index(d) for d in dims])

    def _create(self, name: str, dims: tuple, kwargs: dict[str, Any], is_turned: bool) -> Any:
        """Add the variable, with the coefficients on its last dim."""
        varying = dims[:-1] if self.distribution is FATSO else dims
        for key, value in kwargs.items():
            if hasattr(value, "create_variable") or isinstance(value, Named | xr.DataArray):
                kwargs[key] = as_parameter(f"{name}_{key}", value, varying)
        if self.distribution is not Constrained and self.distribution is not project:
            return self.distribution(name, *self.args, dims=dims, **kwargs)

        base, rules = self.args
        if dims[-1] == f"{name}_dim":  # as Bambi names it
            coords = pm.modelcontext(None).coords[dims[-1]]
            rules = bambi.for_term(rules, name, coords, kwargs.get("names"))
        if is_turned:
            _require_named_axes(base)
        if self.distribution is Constrained:
            return Constrained(name, _as_dist(base, name, dims), rules, dims=dims, **kwargs)
        free = _as_variable(base, f"{name}_free", dims)
        rules = [_with_limits(rule, f"{name}_limit_{i}") for i, rule in enumerate(flatten(rules))]
        return pm.Deterministic(name, project(free, rules, dims=dims, **kwargs), dims=dims)

    def create_variable(self, name: str, xdist: bool = False) -> Any:
        """Add the variable to the current model. This is the call that pymc-extras makes.

        Parameters
        ----------
        name : str
            The variable's name.
        xdist : bool, default False
            Whether to return it with named dims, as `pymc.dims` needs.

        Returns
        -------
        TensorVariable or XTensorVariable
            The variable.

        Raises
        ------
        ValueError
            If the factory has no dims.
        TypeError
            In pymc-marketing, if `to_dict` would fail.
        """
        if xdist and "pymc_marketing" in sys.modules:
            self.to_dict()  # which it calls only at the end of a fit, when the draws would be lost
        variable = self(name)
        return pm.dims.as_xtensor(variable, dims=_as_tuple(self.dims)) if xdist else variable

    def to_dict(self) -> dict[str, Any]:
        """Return the factory as values that JSON can hold.

        Returns
        -------
        dict

        Raises
        ------
        TypeError
            If a rule holds a function, or anything holds a variable of a model; or if the base is
            an uncommon ``.dist()``, which a ``Prior`` can replace.
        """
        kind = next((k for k, made in _KINDS.items() if made is self.distribution), None)
        if kind is None:
            raise TypeError(f"Only a Factory of {listing(_KINDS)} can be stored as JSON.")
        data = {
            "dist": stored.DIST,
            "fatso_pm": stored.FORMAT,
            "kind": kind,
            "dims": list(_as_tuple(self.dims)),
            "along": self.along,
            "kwargs": {key: stored.write(value) for key, value in self.kwargs.items()},
        }
        if self.args:
            base, rules = self.args
            data |= {"base": stored.write(base), "rules": to_json(rules)}
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Return the factory that `to_dict` wrote.

        Parameters
        ----------
        data : dict
            Its result, or what `json.load` makes of that.

        Returns
        -------
        Factory

        Raises
        ------
        StorageError
            If this is no stored factory, or one of a later release.
        """
        stored.require_readable(data)
        args = []
        if "base" in data:
            args = [stored.read(data["base"], cls.from_dict), from_json(data["rules"])]
        kwargs = {key: stored.read(value, cls.from_dict) for key, value in data["kwargs"].items()}
        return cls(_KINDS[data["kind"]], *args, dims=data["dims"], along=data["along"], **kwargs)

    def __eq__(self, other: object) -> bool:
        # pymc-marketing compares a loaded model's priors with the original's.
        try:
            return isinstance(other, Factory) and self.to_dict() == other.to_dict()
        except TypeError:
            return self is other

    def __hash__(self) -> int:
        return hash(self.distribution)

    def __repr__(self) -> str:
        keywords = self.kwargs | {"dims": self.dims, "along": self.along}
        shown = [f"{key}={value!r}" for key, value in keywords.items() if value is not None]
        name = getattr(self.distribution, "__name__", self.distribution)
        return f"Factory({', '.join([str(name), *map(repr, self.args), *shown])})"

    def __deepcopy__(self, memo: dict) -> Self:
        # Libraries copy their configuration, and graphs must keep their identity.
        return copy(self)


def _require_named_axes(base: Any) -> None:
    """Refuse a ``Prior`` whose arrays would be matched to other dims than pymc-extras would."""
    if hasattr(base, "create_variable"):
        for key, value in getattr(base, "parameters", {}).items():
            if isinstance(value, np.ndarray) and value.ndim:
                raise ValueError(
                    f"With along=, the base's {key} needs named dims: give it as a DataArray."
                )


def _with_limits(rule: Rule, name: str) -> Rule:
    """Add a rule's limits that are factories to the model, and return the rule on the variables."""
    if not any(hasattr(argument, "create_variable") for argument in rule.arguments):
        return rule

    def add(limit: Any, name: str) -> Any:
        if not hasattr(limit, "create_variable"):
            return limit
        return pm.dims.as_xtensor(limit.create_variable(name), dims=_as_tuple(limit.dims))

    *others, lower, upper = rule.arguments
    if type(lower) is type(upper) and lower == upper:
        ends = [add(upper, name)] * 2
    else:
        ends = [add(lower, f"{name}_lower"), add(upper, f"{name}_upper")]
    return Rule(rule.text, rule.build, (*others, *ends))


def _as_dist(base: Any, name: str, dims: tuple) -> Any:
    """Return a base as a ``.dist()``, and add its hyperpriors to the model."""
    if isinstance(base, Factory) and base.distribution is FATSO:
        base = Named("FATSO", base.kwargs)
    elif hasattr(base, "create_variable"):
        if not hasattr(base, "pymc_distribution") or base.transform:
            raise TypeError(
                f"Constrained needs the density of its base, so {base!r} will not do. Give a Prior "
                "without a transform, or use Factory(fp.project, ...), which takes any factory."
            )
        base = Named(base.distribution, base.parameters)
    return base.dist(name, dims) if isinstance(base, Named) else base


def _as_variable(base: Any, name: str, dims: tuple) -> Any:
    """Add a base to the model, as a variable with these dims."""
    if hasattr(base, "create_variable"):
        whole = copy(base)
        whole.dims = dims
        if isinstance(base, Factory):
            return whole.create_variable(name)
        # Only with named dims does pymc-extras take a DataArray as a parameter.
        return whole.create_variable(name, xdist=True).transpose(*dims).values
    dist = _as_dist(from_dist(base) if isinstance(base, UnsizedFATSO) else base, name, dims)
    model = pm.modelcontext(None)
    size = [model.dim_lengths[dim] for dim in dims][: len(dims) - dist.owner.op.ndim_supp]
    return model.register_rv(change_dist_size(dist, size), name, dims=dims)
