"""Minus the log density of any PyMC model, with its corners and its constraints laid bare.

See docs/mathematics.md, "The mode of any model".
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors
from pytensor.scalar import Abs
from pytensor.xtensor.type import XTensorType, as_xtensor
from scipy import sparse

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.distributions.fatso_rv import FATSORV
from fatso_pm.distributions.graph import INTERPRETED, double_precision
from fatso_pm.distributions.precision import in_double
from fatso_pm.distributions.pymc_private import (
    make_initial_point_fn,
    replace_rvs_by_values,
    transformed_conditional_logp,
)
from fatso_pm.distributions.restricted import INSIDE, ConstrainedRV


class Slopes(NamedTuple):
    """With each ``abs(r)`` read as ``signs * r``: the gradient, and the slope in ``abs(r)``."""

    gradient: np.ndarray
    weights: np.ndarray


class _Functions(NamedTuple):
    """What `Objective` compiles."""

    value: Callable
    slopes: Callable
    residuals: Callable
    residual_derivative: Callable  # along a direction


def _without_walls(cost: Any) -> Any:
    """Replace each ``switch(inside the set, logp, -inf)`` by its ``logp``."""
    densities = {}
    for v in ancestors([cost]):
        if v.owner and len(v.owner.inputs) == 3:
            condition, if_inside, _if_outside = v.owner.inputs
            if condition.name == INSIDE:
                densities[v] = if_inside
    return graph_replace(cost, densities) if densities else cost


def _corners(cost: Any, x: Any) -> dict:
    """Map each ``abs(r)`` in the cost that depends on ``x`` to its residual ``r``."""
    corners = {}
    for v in ancestors([cost]):
        is_abs = v.owner and isinstance(getattr(v.owner.op, "scalar_op", None), Abs)
        if is_abs and x in ancestors([v]):
            (corners[v],) = v.owner.inputs
    return corners


def _replace_corners(cost: Any, corners: dict, replacements: Any) -> Any:
    """Replace each corner by its entries of a vector that is laid out like the residuals."""
    pieces = {}
    start = 1  # past the residuals' leading zero
    for corner, residual in corners.items():
        piece = replacements[start : start + residual.size]
        piece = piece.reshape(residual.shape, ndim=residual.ndim).astype(corner.dtype)
        pieces[corner] = corner.type.filter_variable(piece)
        start = start + residual.size
    return graph_replace(cost, pieces) if pieces else cost


def _grad(cost: Any, variable: Any) -> Any:
    return pt.grad(cost, variable, disconnected_inputs="ignore")


class Objective:
    """A function of one vector: constrained variables as they are, and others as PyMC frees them.

    Every ``abs`` in the density is a corner: ``residuals`` gives their arguments. No Jacobian is
    included, so the minimum is the mode of the variables as the user wrote them.

    ``coefficients`` are the model's FATSO and Constrained variables, ``positions`` gives each free
    variable's entries of the vector, and ``start`` is the vector at the model's initial point.
    """

    def __init__(self, model: pm.Model) -> None:
        if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
            raise ValueError(f"find_map needs continuous variables; {discrete} are discrete.")
        if not model.free_RVs:
            raise ValueError("The model has no free variables.")
        self.model = model
        self.coefficients = [
            rv for rv in model.free_RVs if isinstance(rv.owner.op, FATSORV | ConstrainedRV)
        ]
        self.transforms = dict(model.rvs_to_transforms)
        self.values = dict(model.rvs_to_values)
        for rv in model.free_RVs:
            if isinstance(rv.owner.op, ConstrainedRV):
                # Behind a transform, a mode on the boundary would lie at infinity.
                self.transforms[rv] = None
                self.values[rv] = rv.type(rv.name)

        starts = self._initial_values()
        self.start = np.concatenate([np.ravel(start) for start in starts]).astype(float)
        self.x = pt.dvector("x")
        self.positions = {}
        self.pieces = {}  # each value variable, as a graph of x
        first = 0
        for rv, start in zip(model.free_RVs, starts, strict=True):
            stop = first + np.size(start)
            self.positions[rv] = np.arange(first, stop)
            value = self.values[rv]
            piece = self.x[first:stop].reshape(np.shape(start)).astype(value.dtype)
            has_dims = isinstance(value.type, XTensorType)
            self.pieces[value] = as_xtensor(piece, value.type.dims) if has_dims else piece
            first = stop

    def _initial_values(self) -> list:
        """Return each free variable's initial value, transformed if it keeps its transform."""
        transformed = self.model.initial_point(random_seed=0)
        natural = make_initial_point_fn(model=self.model, return_transformed=False)(0)
        return [
            natural[rv.name] if self.transforms[rv] is None else transformed[self.values[rv].name]
            for rv in self.model.free_RVs
        ]

    def _in_x(self, graphs: list) -> list:
        """Rewrite graphs of the value variables as plain tensors that depend on ``x``."""
        graphs = graph_replace(graphs, self.pieces, strict=False)
        tensors = [g.values if isinstance(g.type, XTensorType) else g for g in graphs]
        return rewrite_graph(tensors, include=("lower_xtensor",))

    def _by_values(self, graphs: list) -> list:
        """Rewrite graphs of the random variables as graphs of the value variables."""
        return replace_rvs_by_values(
            graphs, rvs_to_values=self.values, rvs_to_transforms=self.transforms
        )

    def _cost(self) -> Any:
        """Return the graph of the function, with the walls of constrained variables taken out."""
        model = self.model
        terms = transformed_conditional_logp(
            model.basic_RVs,
            rvs_to_values=self.values,
            rvs_to_transforms=self.transforms,
            jacobian=False,
        )
        terms = self._in_x([*terms, *self._by_values(model.potentials)])
        cost = _without_walls(-pt.add(*(term.sum() for term in terms)))
        # An optimum cannot be verified from gradients that have only seven digits.
        (cost,) = in_double([cost])
        return cost

    @cached_property
    def _functions(self) -> _Functions:
        cost = self._cost()
        with double_precision():
            return self._compile(cost)

    def _compile(self, cost: Any) -> _Functions:
        x = self.x
        corners = _corners(cost, x)
        # The leading zero keeps this a function of x in a model without corners.
        residuals = pt.concatenate([0 * x[:1], *(r.ravel() for r in corners.values())])
        signs, nudge, direction = pt.dvector(), pt.dvector(), pt.dvector()
        # The nudge is always zero. The gradient in it is the cost's slope in each abs(r).
        smooth = _replace_corners(cost, corners, signs * residuals + nudge)
        # With J the residuals' Jacobian, the gradient of signs' J direction is J direction.
        derivative = _grad(pt.dot(_grad(pt.dot(signs, residuals), x), direction), signs)
        options = {"on_unused_input": "ignore"}
        return _Functions(
            value=pm.compile([x], cost, **options),
            slopes=pm.compile(
                [x, signs, nudge], [_grad(smooth, x), _grad(smooth, nudge)], **options
            ),
            residuals=pm.compile([x], residuals, mode=INTERPRETED),
            residual_derivative=pm.compile(
                [x, signs, direction], derivative, mode=INTERPRETED, **options
            ),
        )

    def value(self, x: np.ndarray) -> float:
        """Return minus the log density, whether or not ``x`` meets the `rules`."""
        return float(self._functions.value(x))

    def slopes(self, x: np.ndarray, signs: np.ndarray) -> Slopes:
        """Return the derivatives on the side of each corner that ``signs`` gives."""
        return Slopes(*self._functions.slopes(x, signs, np.zeros(len(signs))))

    def residuals(self, x: np.ndarray) -> np.ndarray:
        """Return a zero, and then the argument of every ``abs`` in the density."""
        return self._functions.residuals(x)

    def residual_jacobian(self, x: np.ndarray, count: int) -> sparse.csr_array:
        """Return the derivatives of the ``count`` residuals, one residual in each row."""
        derivative = self._functions.residual_derivative
        columns = [derivative(x, np.zeros(count), unit) for unit in np.eye(len(x))]
        return sparse.csr_array(np.transpose(columns))

    @cached_property
    def rules(self) -> ConstraintSet:
        """The rules of every constrained variable, for each member of its batch."""
        size = len(self.start)
        eye = sparse.eye_array(size, format="csr")
        parts = [ConstraintSet.everything(size)]
        for rv in self.coefficients:
            if isinstance(rv.owner.op, ConstrainedRV):
                own = rv.owner.op.law.rules
                members = self.positions[rv].reshape(-1, own.size)
                parts += [own.pull_back(eye[member], np.zeros(own.size)) for member in members]
        return ConstraintSet.intersection(parts)

    @cached_property
    def hyperparameters(self) -> list:
        """The free variables on which the prior of a FATSO or Constrained variable depends."""
        above = set(ancestors([value for rv in self.coefficients for value in rv.owner.inputs]))
        return [rv for rv in self.model.free_RVs if rv in above and rv not in self.coefficients]

    def named(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return the free and the deterministic variables at ``x``."""
        variables = [*self.model.free_RVs, *self.model.deterministics]
        function = pm.compile([self.x], self._in_x(self._by_values(variables)), mode=INTERPRETED)
        return {v.name: np.array(value) for v, value in zip(variables, function(x), strict=True)}
