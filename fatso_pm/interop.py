"""Adapters for Bambi, `pymc.dims`, and the variable factories of pymc-extras and pymc-marketing."""

from collections.abc import Callable
from typing import Any

import pymc as pm
import pymc.dims

from fatso_pm.distributions.fatso import FATSO

__all__ = ["Factory"]


def _as_tuple(dims: Any) -> tuple:
    return (dims,) if isinstance(dims, str) else tuple(dims)


class Factory:
    """A distribution and its arguments, waiting for a name.

    It follows pymc-extras' ``VariableFactory`` protocol, and can be called as the ``dist`` of a
    ``bambi.Prior``. An argument that is itself a factory, such as a pymc-extras ``Prior``, becomes
    a hyperprior named ``<name>_<argument>``.

    Parameters
    ----------
    distribution : callable
        `fatso_pm.FATSO` or `fatso_pm.Constrained`.
    *args
        Its positional arguments after the name.
    dims : str or tuple of str, optional
        The variable's dims; the last holds the coefficients. Bambi supplies its own.
    **kwargs
        Its keyword arguments. Only these may be factories.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> signs = Factory(fp.Constrained, pm.Normal.dist(), "tv >= radio >= 0", dims="channel")
    >>> with pm.Model(coords={"channel": ["tv", "radio"]}):
    ...     beta = signs.create_variable("beta", xdist=True)
    >>> beta.dims
    ('channel',)
    """

    def __init__(self, distribution: Callable, *args: Any, dims: Any = (), **kwargs: Any) -> None:
        self.distribution = distribution
        self.args = args
        self.kwargs = kwargs
        self.dims = _as_tuple(dims)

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
            The variable.

        Raises
        ------
        ValueError
            If neither the call nor the factory gives dims.
        """
        dims = dims or self.dims
        if not dims:
            raise ValueError(
                f"{name!r} needs a dim for its coefficients. In Bambi, join the columns in one "
                "term, as in y ~ c(a, b, d)."
            )
        arguments = {
            key: self._argument(f"{name}_{key}", value)
            for key, value in (self.kwargs | kwargs).items()
        }
        return self.distribution(name, *self.args, dims=dims, **arguments)

    def _argument(self, name: str, value: Any) -> Any:
        """Turn an argument that is a factory into a variable of the model."""
        if not hasattr(value, "create_variable"):
            return value
        variable = value.create_variable(name)
        dims = getattr(value, "dims", None)
        if self.distribution is not FATSO or not dims:
            return variable
        # Factories match axes by their dims, and plain tensors would match them by position.
        return pm.dims.as_xtensor(variable, dims=_as_tuple(dims))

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
        """
        variable = self(name)
        return pm.dims.as_xtensor(variable, dims=self.dims) if xdist else variable

    def __deepcopy__(self, memo: dict) -> "Factory":
        # Libraries copy their configuration, and graphs must keep their identity.
        return Factory(self.distribution, *self.args, dims=self.dims, **self.kwargs)
