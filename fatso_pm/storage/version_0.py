"""Migrate the pickles of release 0.1.0, which hold its internal objects with their live solver.

The unpickler gives each old class a stand-in, which takes the old attributes. Once it has them it
turns into today's object, or else stays a bare namespace for its owner to read.
"""

import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, override

import numpy as np
import pandas as pd

from fatso_pm import families, priors
from fatso_pm.constraints.curved import Ball, Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.dataset import ArrayEncoder
from fatso_pm.design.matrix import Matrix
from fatso_pm.families.response import Response
from fatso_pm.penalty import Penalty
from fatso_pm.problem import NewData, Problem
from fatso_pm.results import Bootstrap, Fit, Path
from fatso_pm.results.fit import Evidence, Search
from fatso_pm.results.optimum import Optimum
from fatso_pm.solvers.losses import ApproximateLoss, loss_of
from fatso_pm.solvers.modes import Mode, ModeFinder
from fatso_pm.solvers.polyhedral import Hinges, Program, Solution
from fatso_pm.tuning.choice import DEFAULT_FOLDS, METHODS

State = dict[str, Any]


class _StandIn:
    """An object of an old class. A named tuple's items are in ``items``."""

    migrate: Callable[[State], Any] | None = None
    items: tuple

    def __new__(cls, *items: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.items = items
        return self

    def __setstate__(self, state: State) -> None:
        migrate = type(self).migrate
        if migrate is None:
            self.__dict__.update(state)
            return
        # Others may already refer to this object, so it must become the new one in place.
        # Python allows that between classes with no base that has __slots__, as abc.ABC does.
        new = migrate(state)
        self.__dict__ = new.__dict__
        self.__class__ = type(new)


def _same_fields(make: Callable, names: str) -> Callable[[State], Any]:
    """Migrate by passing these attributes on. Any others were cached, and are left behind."""
    return lambda state: make(**{name: state[name] for name in names.split()})


def _formula(state: State) -> Any:
    """Read formulaic's own record of a formula, with the stored knots, means and levels."""
    from fatso_pm.design.expressions import Expression  # formulaic is slow to import
    from fatso_pm.design.formula import FormulaEncoder
    from fatso_pm.design.predictors import Factor, Numeric, Predictor
    from fatso_pm.design.terms import terms_of

    spec, frame = state["spec"], pd.DataFrame(columns=state["variables"])
    predictors: dict[str, Predictor] = {}
    for symbol in spec.factors:
        if symbol.eval_method.value == "literal":
            continue
        expression = replace(Expression.parse(symbol, frame, {}), state=spec.transform_state)
        if contrasts := spec.factor_contrasts.get(symbol):
            levels = list(contrasts.levels)
            predictors[symbol.expr] = Factor(expression, levels, levels, True).coded(contrasts)
        else:
            predictors[symbol.expr] = Numeric(expression)
    dtypes: dict[str, Any] = dict.fromkeys(state["variables"], np.dtype(object))
    dtypes |= dict.fromkeys(state["numbers"], np.dtype(float))
    return FormulaEncoder(terms_of(spec, predictors), dtypes)


def _finder(state: State) -> ModeFinder:
    """Return a finder whose loss has the old one's Hessian, and its rows in the old order."""
    problem, old = state["problem"], state["loss"]
    loss = loss_of(problem)
    if type(old).__name__ == "ApproximateLoss":
        loss = ApproximateLoss(loss, np.zeros(problem.size), old.quadratic.weights)
    elif loss.hinges is not None:
        loss.hinges = Hinges(*old.hinges.items)
    return ModeFinder(problem, loss)


def _mode(state: State) -> Mode:
    finder, old = state["finder"], state["solution"]
    program = finder.solver.program
    if finder.solver.curved or state["k"] == np.inf:
        program = Program(old.program.rules, old.program.penalty, finder.loss.hinges)
    solution = Solution(
        old.x,
        old.optimality,
        program,
        old.state,
        old.tight,
        old.duals,
        old.pull,
        old.threshold,
        old.bend,
    )
    return Mode(finder, state["k"], solution)


def _fit(state: State) -> Fit:
    mode, chosen_by, tuning = state["mode"], state["chosen_by"], state["tuning"]
    search = None
    if chosen_by is not None:
        # The grid and the folds were not stored, so the defaults stand in for them.
        how, _, one_standard_error = chosen_by.partition(" with ")
        method = next(name for name, spelled in METHODS.items() if spelled == how)
        rule = "1se" if one_standard_error else "min"
        search = Search(mode.problem.prior, method, tuning.index.name, None, DEFAULT_FOLDS, rule)
    optimum = Optimum.of(mode.problem, state["prior"], mode)
    return Fit(optimum, Evidence.of(mode), chosen_by, tuning, state["approximate"], search)


def _path(state: State) -> Path:
    modes, values = state["modes"], state["values"]
    problem = modes[0].problem
    optima = [
        Optimum.of(problem, problem.prior.at(values.name, value), mode)
        for value, mode in zip(values, modes, strict=True)
    ]
    return Path(optima, values, state["exact"])


_PROBLEM_FIELDS = (
    "names matrix response family prior rules point penalised weights differences unit_length "
    "centred sigma new_data response_name rows given_rows"
)
_MIGRATIONS: dict[str, Callable[[State], Any]] = {
    "constraints.curved.Ball": _same_fields(Ball, "label weights radius"),
    "constraints.curved.Nonlinear": _same_fields(
        Nonlinear, "label function inputs shift convex equality"
    ),
    "constraints.curved.Semidefinite": _same_fields(Semidefinite, "label entries constant"),
    "constraints.sets.ConstraintSet": _same_fields(
        ConstraintSet, "A b equal labels sources curved"
    ),
    "design.dataset.ArrayEncoder": _same_fields(ArrayEncoder, "names"),
    "design.formula.FormulaEncoder": _formula,
    "design.matrix.Matrix": _same_fields(Matrix, "values shift centre spread constant intercept"),
    "families.base.Response": _same_fields(Response, "y weights offset trials status event"),
    "families.glm.Binomial": lambda state: families.binomial(state["trials"], state["link_name"]),
    "families.quantiles.Quantile": _same_fields(families.quantile, "q"),
    "families.survival.Cox": _same_fields(families.cox, "event ties"),
    "penalty.Penalty": _same_fields(Penalty, "l1 l2 fatso ratio differences"),
    "priors.ElasticNet": _same_fields(priors.elastic_net, "lam k l1_ratio"),
    "priors.Fatso": _same_fields(partial(priors.fatso, groups=None), "m rho ratio lam k scale"),
    "priors.Flat": lambda state: priors.flat(),
    "priors.FusedLasso": _same_fields(priors.fused_lasso, "lam k l1_ratio of"),
    "priors.Lasso": _same_fields(priors.lasso, "lam k bound weights"),
    "priors.Ridge": _same_fields(priors.ridge, "lam k"),
    "problem.NewData": _same_fields(NewData, "encoder extras"),
    "problem.Problem": _same_fields(Problem, _PROBLEM_FIELDS),
    "results.Fit": _fit,
    "selection.bootstrap.Bootstrap": _same_fields(Bootstrap, "fit draws failed"),
    "selection.path.Path": _path,
    "solvers.modes.Mode": _mode,
    "solvers.modes.ModeFinder": _finder,
}
# These had no attributes, so today's classes serve as they are.
_RENAMED = {
    "families.glm.Gaussian": type(families.gaussian()),
    "families.glm.Poisson": type(families.poisson()),
}


class Unpickler(pickle.Unpickler):
    """Reads pickles of any format. Later ones name none of the classes that it replaces."""

    met_this_package = False

    @override
    def find_class(self, module: str, name: str) -> Any:
        package, _, inner = module.partition(".")
        if package != "fatso_pm":
            return super().find_class(module, name)
        self.met_this_package = True
        key = f"{inner}.{name}"
        if key in _RENAMED:
            return _RENAMED[key]
        if key in _MIGRATIONS or inner.startswith("solvers."):
            return type(name, (_StandIn,), {"migrate": _MIGRATIONS.get(key)})
        return super().find_class(module, name)
