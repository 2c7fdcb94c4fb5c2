"""A formula's terms as plain values, with the knots, means and levels that they learned."""

from typing import Any

import cloudpickle
import numpy as np
import pandas as pd

from fatso_pm.design.expressions import Expression
from fatso_pm.design.formula import FormulaEncoder
from fatso_pm.design.predictors import Factor, Numeric, Predictor, Spline
from fatso_pm.design.terms import Block, Term
from fatso_pm.storage.documents import (
    Plain,
    read_frame,
    read_index,
    read_matrix,
    write_frame,
    write_index,
    write_matrix,
)


def _write_expression(expression: Expression) -> Plain:
    return {
        "text": expression.text,
        "code": expression.code,
        "columns": expression.columns,
        "constants": cloudpickle.dumps(expression.constants),  # the caller's own functions
        "state": expression.state,
        "own_types": expression.own_types,
    }


def _read_expression(plain: Plain) -> Expression:
    return Expression(
        text=plain["text"],
        code=plain["code"],
        columns=plain["columns"],
        constants=cloudpickle.loads(plain["constants"]),
        state=plain["state"],
        own_types=plain["own_types"],
    )


def _write_predictor(predictor: Predictor) -> Plain:
    plain = {"expression": _write_expression(predictor.expression), "rowwise": predictor.rowwise}
    if isinstance(predictor, Factor):
        return plain | {
            "levels": predictor.levels,
            "declared": predictor.declared,
            "ordered": predictor.ordered,
            "codings": [write_matrix(coding) for coding in predictor.codings],
        }
    plain |= {"width": predictor.width, "indicator": predictor.indicator}
    if isinstance(predictor, Spline):
        return plain | {
            "knots": predictor.knots,
            "degree": predictor.degree,
            "extrapolation": predictor.extrapolation,
            "first_column": predictor.first_column,
        }
    return plain


def _read_predictor(plain: Plain) -> Predictor:
    expression, rowwise = _read_expression(plain["expression"]), plain["rowwise"]
    if "levels" in plain:
        codings = tuple(read_matrix(coding) for coding in plain["codings"])
        return Factor(
            expression, plain["levels"], plain["declared"], plain["ordered"], rowwise, codings
        )
    if "knots" not in plain:
        return Numeric(expression, rowwise, plain["width"], plain["indicator"])
    return Spline(
        expression,
        rowwise,
        plain["width"],
        knots=plain["knots"],
        degree=plain["degree"],
        extrapolation=plain["extrapolation"],
        first_column=plain["first_column"],
    )


def _write_term(term: Term) -> Plain:
    blocks = [
        {
            "predictors": [predictor.name for predictor in block.predictors],
            "reduced": list(block.reduced),
            "scale": block.scale,
        }
        for block in term.blocks
    ]
    return {
        "name": term.name,
        "predictors": [predictor.name for predictor in term.predictors],
        "blocks": blocks,
        "first_column": term.columns.start,
        "labels": [str(label) for label in term.labels],
        "contains": list(term.contains),
    }


def _read_term(plain: Plain, predictors: dict[str, Predictor]) -> Term:
    def named(names: list[str]) -> tuple[Predictor, ...]:
        return tuple(predictors[name] for name in names)

    blocks = (
        Block(named(b["predictors"]), tuple(b["reduced"]), b["scale"]) for b in plain["blocks"]
    )
    start = plain["first_column"]
    return Term(
        name=plain["name"],
        predictors=named(plain["predictors"]),
        blocks=tuple(blocks),
        columns=range(start, start + len(plain["labels"])),
        labels=plain["labels"],
        contains=tuple(plain["contains"]),
    )


def _write_dtype(dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        return {"categories": write_index(dtype.categories), "ordered": bool(dtype.ordered)}
    return dtype.str if isinstance(dtype, np.dtype) else "O"


def _read_dtype(plain: Any) -> Any:
    if isinstance(plain, dict):
        return pd.CategoricalDtype(read_index(plain["categories"]), plain["ordered"])
    return np.dtype(plain)


def write_formula(encoder: FormulaEncoder) -> Plain:
    """Return what builds a formula's columns for new data."""
    predictors = {p.name: p for term in encoder.terms for p in term.predictors}
    return {
        "predictors": {name: _write_predictor(p) for name, p in predictors.items()},
        "terms": [_write_term(term) for term in encoder.terms],
        "dtypes": {name: _write_dtype(dtype) for name, dtype in encoder.dtypes.items()},
        "examples": write_frame(encoder.examples),
        "training": write_frame(encoder.training),
    }


def _read_rows(plain: Plain | None, dtypes: dict[str, Any]) -> pd.DataFrame | None:
    if (frame := read_frame(plain)) is None:
        return None
    categorical = (name for name in frame if isinstance(dtypes[name], pd.CategoricalDtype))
    return frame.astype({name: dtypes[name] for name in categorical})


def read_formula(plain: Plain) -> FormulaEncoder:
    """Invert `write_formula`."""
    predictors = {name: _read_predictor(p) for name, p in plain["predictors"].items()}
    dtypes = {name: _read_dtype(dtype) for name, dtype in plain["dtypes"].items()}
    terms = [_read_term(term, predictors) for term in plain["terms"]]
    frames = (_read_rows(plain[key], dtypes) for key in ("examples", "training"))
    return FormulaEncoder(terms, dtypes, *frames)
