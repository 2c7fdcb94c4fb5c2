"""Minus the log density of any PyMC model, with its corners and its constraints laid bare."""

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
from fatso_pm.distributions.fatso import FATSORV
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


def _is_wall(node: Any) -> bool:
    return len(node.inputs) == 3 and node.inputs[0].name == INSIDE


def _grad(cost: Any, variable: Any) -> Any:
    return pt.grad(cost, variable, disconnected_inputs="ignore")


class Objective:
    """A function of one vector: constrained variables as they are, and others as PyMC frees them.

    Every ``abs`` in the density is a corner: ``residuals`` gives their arguments. No Jacobian is
    included, so the minimum is the mode of the variables as the user wrote them.
    """

    def __init__(self, model: pm.Model) -> None:
        if discrete := [rv.name for rv in model.free_RVs if not rv.dtype.startswith("float")]:
            raise ValueError(f"find_map needs continuous variables; {discrete} are discrete.")
        if not model.free_RVs:
            raise ValueError("The model has no free variables.")
        self.model = model
        self.special = [
            rv for rv in model.free_RVs if isinstance(rv.owner.op, FATSORV | ConstrainedRV)
        ]
        self.transforms = dict(model.rvs_to_transforms)
        self.values = dict(model.rvs_to_values)
        freed = model.initial_point(random_seed=0)
        natural = make_initial_point_fn(model=model, return_transformed=False)(0)
        starts = []
        for rv in model.free_RVs:
            if isinstance(rv.owner.op, ConstrainedRV):
                self.transforms[rv], self.values[rv] = None, rv.type(rv.name)
            starts.append(
                natural[rv.name] if self.transforms[rv] is None else freed[self.values[rv].name]
            )
        ends = np.cumsum([0, *(np.size(start) for start in starts)])
        self.places = {rv: np.arange(*ends[i : i + 2]) for i, rv in enumerate(model.free_RVs)}
        self.start = np.concatenate([np.ravel(start) for start in starts]).astype(float)
        self.x = pt.dvector("x")
        self.pieces = {}
        for rv, start, a, b in zip(model.free_RVs, starts, ends, ends[1:], strict=False):
            value = self.values[rv]
            piece = self.x[int(a) : int(b)].reshape(np.shape(start)).astype(value.dtype)
            self.pieces[value] = (
                as_xtensor(piece, value.type.dims) if isinstance(value.type, XTensorType) else piece
            )

    def _in_x(self, graphs: list) -> list:
        graphs = graph_replace(graphs, self.pieces, strict=False)
        tensors = [g.values if isinstance(g.type, XTensorType) else g for g in graphs]
        return rewrite_graph(tensors, include=("lower_xtensor",))

    def _by_values(self, graphs: list) -> list:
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
        cost = -pt.add(*(term.sum() for term in terms))
        checks = {v: v.owner.inputs[1] for v in ancestors([cost]) if v.owner and _is_wall(v.owner)}
        cost = graph_replace(cost, checks) if checks else cost
        # An optimum cannot be verified from gradients that have only seven digits.
        return in_double([cost])[0]

    @cached_property
    def _functions(self) -> tuple:
        cost = self._cost()
        with double_precision():
            return self._compile(cost)

    def _compile(self, cost: Any) -> tuple:
        x = self.x
        corners = [
            v
            for v in ancestors([cost])
            if v.owner
            and isinstance(getattr(v.owner.op, "scalar_op", None), Abs)
            and x in ancestors([v])
        ]
        arguments = [v.owner.inputs[0] for v in corners]
        residuals = pt.concatenate([0 * x[:1], *(r.ravel() for r in arguments)])
        signs, nudge, direction = pt.dvector(), pt.dvector(), pt.dvector()
        straight, at, opened = signs * residuals + nudge, 1, {}
        for corner, r in zip(corners, arguments, strict=True):
            piece = straight[at : at + r.size].reshape(r.shape, ndim=r.ndim).astype(corner.dtype)
            opened[corner], at = corner.type.filter_variable(piece), at + r.size
        smooth = graph_replace(cost, opened) if opened else cost
        along = _grad(pt.dot(_grad(pt.dot(signs, residuals), x), direction), signs)
        options = {"on_unused_input": "ignore"}
        return (
            pm.compile([x], cost, **options),
            pm.compile([x, signs, nudge], [_grad(smooth, x), _grad(smooth, nudge)], **options),
            pm.compile([x], residuals, mode=INTERPRETED),
            pm.compile([x, signs, direction], along, mode=INTERPRETED, **options),
        )

    def value(self, x: np.ndarray) -> float:
        return float(self._functions[0](x))

    def slopes(self, x: np.ndarray, signs: np.ndarray) -> Slopes:
        return Slopes(*self._functions[1](x, signs, np.zeros(len(signs))))

    def residuals(self, x: np.ndarray) -> np.ndarray:
        return self._functions[2](x)

    def residual_jacobian(self, x: np.ndarray, count: int) -> sparse.csr_array:
        columns = [self._functions[3](x, np.zeros(count), unit) for unit in np.eye(len(x))]
        return sparse.csr_array(np.transpose(columns))

    @cached_property
    def rules(self) -> ConstraintSet:
        """The rules of every constrained variable, for each member of its batch."""
        size = len(self.start)
        parts, eye = [ConstraintSet.everything(size)], sparse.eye_array(size, format="csr")
        for rv in self.special:
            if isinstance(rv.owner.op, ConstrainedRV):
                own = rv.owner.op.law.rules
                members = self.places[rv].reshape(-1, own.size)
                parts += [own.pull_back(eye[place], np.zeros(own.size)) for place in members]
        return ConstraintSet.intersection(parts)

    @cached_property
    def hyperparameters(self) -> list:
        """The free variables on which the prior of a FATSO or Constrained variable depends."""
        above = set(ancestors([value for rv in self.special for value in rv.owner.inputs]))
        return [rv for rv in self.model.free_RVs if rv in above and rv not in self.special]

    def named(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Return the free and the deterministic variables at ``x``."""
        variables = [*self.model.free_RVs, *self.model.deterministics]
        function = pm.compile([self.x], self._in_x(self._by_values(variables)), mode=INTERPRETED)
        return {v.name: np.array(value) for v, value in zip(variables, function(x), strict=True)}
