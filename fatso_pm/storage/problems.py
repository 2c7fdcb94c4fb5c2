"""A `Problem` as plain values.

What the user wrote in code has no plain form: a function in a rule, a PyMC prior, a family or a
prior of their own. That is kept as the bytes of its own pickle.
"""

from typing import Any

import cloudpickle
import numpy as np

from fatso_pm.constraints.curved import Ball, Curved, Function, Nonlinear, Semidefinite
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.design.dataset import ArrayEncoder
from fatso_pm.design.grouping import Grouping
from fatso_pm.design.matrix import Matrix
from fatso_pm.errors import StorageError
from fatso_pm.families import Family
from fatso_pm.families import names as family_names
from fatso_pm.families.response import Response
from fatso_pm.priors import Prior
from fatso_pm.priors import names as prior_names
from fatso_pm.problem import NewData, Problem
from fatso_pm.storage.documents import (
    Plain,
    read_index,
    read_matrix,
    seal,
    unseal,
    write_index,
    write_matrix,
)


def is_built_in(cls: type) -> bool:
    """Say whether a class is this package's own."""
    return cls.__module__.startswith("fatso_pm.")


def write_recipe(made: Family | Prior) -> Plain:
    """Return a family or a prior as the call of the public function that makes it."""
    if not is_built_in(type(made)):
        return {"pickle": cloudpickle.dumps(made)}
    return {"name": made.name, "arguments": made.arguments}


def _follow(recipe: Plain, makers: dict[str, Any]) -> Any:
    if "pickle" in recipe:
        return cloudpickle.loads(recipe["pickle"])
    if recipe["name"] not in makers:
        raise StorageError(f"It uses {recipe['name']}(), which came later: upgrade fatso_pm.")
    return makers[recipe["name"]](**recipe["arguments"])


def read_family(recipe: Plain) -> Family:
    """Invert `write_recipe` for a family."""
    return _follow(recipe, family_names.MAKERS)


def read_prior(recipe: Plain) -> Prior:
    """Invert `write_recipe` for a prior."""
    return _follow(recipe, prior_names.MAKERS)


def _write_fitted_family(family: Family) -> Plain:
    """Return the recipe, without a container that the user gave a column in; it has been read."""
    recipe = write_recipe(family)
    for role, column in family.columns.items():
        if "arguments" in recipe and not isinstance(column, str):
            recipe["arguments"][role] = np.zeros(0)
    return recipe


def _write_curved(rule: Curved) -> Plain:
    if isinstance(rule, Ball):
        return {"label": rule.label, "weights": rule.weights, "radius": rule.radius}
    if isinstance(rule, Semidefinite):
        entries = write_matrix(rule.entries)
        return {"label": rule.label, "entries": entries, "constant": rule.constant}
    return {
        "label": rule.label,
        "function": cloudpickle.dumps(rule.function.graph),
        "inputs": write_matrix(rule.inputs),
        "shift": rule.shift,
        "convex": rule.convex,
        "equality": rule.equality,
    }


def _read_curved(plain: Plain) -> Curved:
    if "radius" in plain:
        return Ball(plain["label"], plain["weights"], plain["radius"])
    if "entries" in plain:
        return Semidefinite(plain["label"], read_matrix(plain["entries"]), plain["constant"])
    inputs = read_matrix(plain["inputs"])
    function = Function(cloudpickle.loads(plain["function"]), inputs.shape[0])
    return Nonlinear(
        plain["label"], function, inputs, plain["shift"], plain["convex"], plain["equality"]
    )


def _write_rules(rules: ConstraintSet) -> Plain:
    return {
        "A": write_matrix(rules.A),
        "b": rules.b,
        "equal": rules.equal,
        "labels": list(rules.labels),
        "sources": list(rules.sources),
        "curved": [_write_curved(rule) for rule in rules.curved],
    }


def _read_rules(plain: Plain) -> ConstraintSet:
    curved = tuple(_read_curved(rule) for rule in plain["curved"])
    A = read_matrix(plain["A"])
    return ConstraintSet(A, plain["b"], plain["equal"], plain["labels"], plain["sources"], curved)


def _write_columns(matrix: Matrix) -> Plain:
    return {
        "values": write_matrix(matrix.values),
        "shift": matrix.shift,
        "centre": matrix.centre,
        "spread": matrix.spread,
        "constant": matrix.constant,
        "intercept": bool(matrix.intercept),
    }


def _read_columns(plain: Plain) -> Matrix:
    return Matrix(
        values=read_matrix(plain["values"]),
        shift=plain["shift"],
        centre=plain["centre"],
        spread=plain["spread"],
        constant=plain["constant"],
        intercept=plain["intercept"],
    )


def _write_response(response: Response) -> Plain:
    return {
        "y": response.y,
        "weights": response.weights,
        "offset": response.offset,
        "trials": response.trials,
        "status": response.status,
        "event": response.event,
        "rates": response.rates,
        "stratum": response.stratum,
        "strata": response.strata,
        "entry": response.entry,
    }


def _read_response(plain: Plain) -> Response:
    return Response(
        y=plain["y"],
        weights=plain["weights"],
        offset=plain["offset"],
        trials=plain["trials"],
        status=plain["status"],
        event=plain["event"],
        rates=plain["rates"],
        stratum=plain["stratum"],
        strata=plain["strata"],
        entry=plain["entry"],
    )


def _write_new_data(new_data: NewData) -> Plain:
    if isinstance(new_data.encoder, ArrayEncoder):
        return {"extras": new_data.extras, "formula": None}
    from fatso_pm.storage.formulas import write_formula  # formulaic is slow to import

    return {"extras": new_data.extras, "formula": write_formula(new_data.encoder)}


def _read_new_data(plain: Plain, names: list[str]) -> NewData:
    if plain["formula"] is None:
        return NewData(ArrayEncoder(names), plain["extras"])
    from fatso_pm.storage.formulas import read_formula

    return NewData(read_formula(plain["formula"]), plain["extras"])


def _write_terms(terms: Grouping | None) -> Plain | None:
    if terms is None:
        return None
    return {
        "names": terms.names,
        "of_column": terms.of_column,
        "is_coded": terms.is_coded,
        "contains": terms.contains,
    }


def _read_terms(plain: Plain | None) -> Grouping | None:
    if plain is None:
        return None
    return Grouping(plain["names"], plain["of_column"], plain["is_coded"], plain["contains"])


def write_dists(dists: dict[Any, Any]) -> dict[Any, bytes]:
    """Return the user's PyMC distributions, each as its own pickle."""
    return {key: cloudpickle.dumps(dist) for key, dist in dists.items()}


def read_dists(plain: dict[Any, bytes]) -> dict[Any, Any]:
    """Invert `write_dists`."""
    return {key: cloudpickle.loads(dist) for key, dist in plain.items()}


def _read_costs(plain: dict[int, bytes]) -> dict[int, Any] | None:
    if not plain:
        return None
    from fatso_pm.distributions.costs import Cost  # PyMC is slow to import

    return {j: Cost(dist) for j, dist in read_dists(plain).items()}


def write_problem(problem: Problem) -> Plain:
    """Return everything that defines a fit."""
    return {
        "names": [str(name) for name in problem.names],
        "columns": _write_columns(problem.matrix),
        "response": _write_response(problem.response),
        "family": _write_fitted_family(problem.family),
        "prior": write_recipe(problem.prior),
        "rules": _write_rules(problem.rules),
        "point": problem.point,
        "penalised": problem.penalised,
        "weights": problem.weights,
        "differences": write_matrix(problem.differences),
        "unit_length": problem.unit_length,
        "centred": bool(problem.centred),
        "sigma": problem.sigma,
        "new_data": _write_new_data(problem.new_data),
        "response_name": problem.response_name,
        "rows": problem.rows,
        "given_rows": problem.given_rows,
        "index": write_index(problem.index),
        "coefficient_priors": write_dists({j: c.dist for j, c in (problem.costs or {}).items()}),
        "cost_weight": problem.cost_weight,
        "terms": _write_terms(problem.terms),
    }


def read_problem(plain: Plain) -> Problem:
    """Invert `write_problem`."""
    return Problem(
        names=plain["names"],
        matrix=_read_columns(plain["columns"]),
        response=_read_response(plain["response"]),
        family=read_family(plain["family"]),
        prior=read_prior(plain["prior"]),
        rules=_read_rules(plain["rules"]),
        point=plain["point"],
        penalised=plain["penalised"],
        weights=plain["weights"],
        differences=read_matrix(plain["differences"]),
        unit_length=plain["unit_length"],
        centred=plain["centred"],
        sigma=plain["sigma"],
        new_data=_read_new_data(plain["new_data"], plain["names"]),
        response_name=plain["response_name"],
        rows=plain["rows"],
        given_rows=plain["given_rows"],
        index=read_index(plain["index"]),
        costs=_read_costs(plain["coefficient_priors"]),
        cost_weight=plain["cost_weight"],
        terms=_read_terms(plain["terms"]),
    ).grouped()


def write_regression(problem: Problem, other_priors: dict[str, Any]) -> Plain:
    """Return the document of a `Regression`."""
    content = {"problem": write_problem(problem), "other_priors": write_dists(other_priors)}
    return seal("regression", content)


def read_regression(document: Plain) -> tuple[Problem, dict[str, Any]]:
    """Invert `write_regression`. In format 0, `version_0` has already migrated the parts."""
    if "format" not in document:
        return document["_problem"], document["_other_priors"]
    _, content = unseal(document)
    return read_problem(content["problem"]), read_dists(content["other_priors"])
