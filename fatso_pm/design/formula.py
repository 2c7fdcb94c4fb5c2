"""Read a formula against a frame, and build its columns again for new data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor as Symbol
from formulaic.parser.types import Term as Product

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.design.expressions import Categories, Expression
from fatso_pm.design.frames import (
    aligned,
    as_frame,
    check_predictor,
    complete_rows,
    numeric,
    plain,
)
from fatso_pm.design.predictors import Factor, Predictor, evaluated, read_predictor, unseen
from fatso_pm.design.stored import encoder_of_release
from fatso_pm.design.terms import Term, design, terms_of
from fatso_pm.errors import OWN_MODEL, listing


def _parse(formula: str, columns: list[str]) -> Any:
    """Parse a formula in which ``.`` stands for these columns."""
    try:
        if any(t.kind.value == "operator" and "|" in t.token for t in tokenize(formula)):
            raise ValueError(
                "Random effects such as (1|g) are not supported. Add the factor itself, whose "
                f"levels the prior shrinks. {OWN_MODEL}"
            )
        context = {"__formulaic_variables_available__": columns}
        parsed = formulaic.Formula.from_spec(formula, context=context)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"Cannot read the formula {formula!r}; odd column names go in backticks. {error}"
        ) from None
    simple = formulaic.formula.SimpleFormula
    if not all(isinstance(getattr(parsed, side, None), simple) for side in ("lhs", "rhs")):
        raise ValueError(f"A formula has the form 'response ~ predictors'; got {formula!r}.")
    return parsed


def _symbols(side: Any) -> dict[str, Any]:
    """Return what one side of a formula computes, without its plain numbers."""
    symbols = (symbol for term in side for symbol in term.factors)
    return {symbol.expr: symbol for symbol in symbols if symbol.eval_method.value != "literal"}


def _own_type(given: pd.Series, column: pd.Series) -> pd.Series:
    """Return a complete, plain ``column`` as integers or bools if it was ``given`` as those."""
    kind = pd.api.types.infer_dtype(given)
    if kind == "integer":
        return pd.Series(np.array(given.tolist()))  # floats would merge long codes
    return column.astype(bool) if kind == "boolean" else column


def _like_training(name: str, given: pd.Series, dtype: Any) -> pd.Series:
    """Give a column of new data the type that it had in training, where its values allow."""
    column = plain(given)
    if isinstance(dtype, pd.CategoricalDtype):
        known = set(dtype.categories)
        if new := [value for value in column.unique() if value not in known]:
            raise unseen(name, new, dtype.categories)
        return column.astype(object).astype(dtype)
    if dtype.kind not in "iufb":
        return column.astype(object) if isinstance(column.dtype, pd.CategoricalDtype) else column
    numbers = pd.Series(numeric(name, column))
    with np.errstate(invalid="ignore"):
        cast = numbers.to_numpy().astype(dtype)
    if dtype.kind in "iu" and given.dtype.kind in "iu":
        return _own_type(given, numbers)
    return pd.Series(cast) if (cast == numbers).all() else numbers


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """Builds the columns of the ``terms`` from data, whose own columns had these ``dtypes``."""

    terms: list[Term]
    dtypes: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(encoder_of_release(state) if "spec" in state else state)

    @property
    def names(self) -> list[str]:
        return [label for term in self.terms for label in term.labels]

    def encode(self, data: Any) -> np.ndarray:
        predictors = {p.name: p for term in self.terms for p in term.predictors}
        if entangled := [name for name, p in predictors.items() if not p.rowwise]:
            raise ValueError(
                f"{listing(entangled)} depends on more than each row's own values, so it has no "
                "meaning at new rows. Compute it as a column of the data before fitting."
            )
        source = as_frame(data)
        if absent := [name for name in self.dtypes if name not in source.columns]:
            raise ValueError(f"The data lack the columns {listing(absent)}.")
        given = {name: source[name].reset_index(drop=True) for name in self.dtypes}
        complete_rows({n: plain(given[n]).isna().to_numpy() for n in given}, source.index, "never")
        frame = pd.DataFrame({n: _like_training(n, given[n], self.dtypes[n]) for n in given})
        values = {name: predictor.values(frame) for name, predictor in predictors.items()}
        return design(self.terms, values, len(source))


class FormulaReader:
    """Reads a formula against a frame, and against the caller's variables in ``scope``.

    ``.`` leaves out the response's columns, and the ``reserved`` ones. ``outcomes`` are columns
    that belong to the response although the formula does not say so.
    """

    def __init__(
        self,
        formula: str,
        frame: pd.DataFrame,
        scope: Mapping[str, Any],
        reserved: list[str],
        outcomes: list[str],
    ) -> None:
        if not isinstance(formula, str):
            raise TypeError(f"The formula must be a string such as 'y ~ .'; got {type(formula)}.")
        spelled = _parse(formula, [])
        if len(responses := _symbols(spelled.lhs)) != 1:
            raise ValueError(
                f"The formula needs one response; got {listing(responses)}. Arithmetic on it goes "
                "inside I(...)."
            )
        (response,) = responses.values()
        self.response = Expression.parse(response, frame, scope)
        left_out = {*reserved, *outcomes, *self.response.columns}
        self.formula = _parse(formula, [name for name in frame if name not in left_out]).rhs
        self.named = _symbols(spelled.rhs).keys()
        self.expressions = [
            Expression.parse(symbol, frame, scope) for symbol in _symbols(self.formula).values()
        ]
        self.variables = list({name: None for e in self.expressions for name in e.columns})
        for outcome in (list(self.response.columns), outcomes):
            if outcome and set(outcome) <= set(self.variables):
                raise ValueError(f"The response cannot be a predictor too: see {listing(outcome)}.")
        if any(expression.text == INTERCEPT for expression in self.expressions):
            raise ValueError(f"Rename the column {INTERCEPT!r}: the intercept has that name.")
        self.given = {
            name: frame[name] if name in frame else aligned(name, scope[name], frame, frame.index)
            for name in (*self.response.columns, *self.variables)
        }
        self.columns = {name: plain(column) for name, column in self.given.items()}

    def read(
        self, keep: np.ndarray, copies: np.ndarray | None
    ) -> tuple[pd.Series, np.ndarray, FormulaEncoder, bool]:
        """Return the response, the columns, their encoder, and whether there is an intercept."""
        frame = pd.DataFrame(
            {
                name: _own_type(self.given[name][keep], column[keep].reset_index(drop=True))
                for name, column in self.columns.items()
            },
            pd.RangeIndex(keep.sum()),
        )
        predictors: dict[str, Predictor] = {}
        values, examples = {}, {}
        for expression in self.expressions:
            name = expression.text
            if expression.code is None:
                check_predictor(name, plain(frame[name]), swept_in=name not in self.named)
            learned = expression.learn(frame, copies)
            predictors[name], values[name], examples[name] = read_predictor(learned, frame)
        spec = self._structure(examples)
        for name, predictor in predictors.items():
            if isinstance(predictor, Factor) and name in spec.encoder_state:
                predictors[name] = predictor.coded(spec)
        terms = terms_of(spec, predictors)
        encoder = FormulaEncoder(terms, {name: frame[name].dtype for name in self.variables})
        intercept = len(encoder.names) < len(spec.column_names)
        return self._response(frame, copies), design(terms, values, len(frame)), encoder, intercept

    def _structure(self, examples: dict[str, Any]) -> Any:
        """Let formulaic choose the contrasts and name the columns, from one row of examples."""

        def looked_up(symbol: Any) -> Any:
            return Symbol(symbol.expr, eval_method="lookup") if symbol.expr in examples else symbol

        terms = [Product(map(looked_up, term.factors)) for term in self.formula]
        try:
            matrix = formulaic.Formula(terms, _ordering="none").get_model_matrix(
                pd.DataFrame(index=[0]), context=examples, na_action="ignore"
            )
        except (FormulaicError, ValueError) as error:
            raise ValueError(f"Cannot code the formula's factors: {error}") from None
        return matrix.model_spec

    def _response(self, frame: pd.DataFrame, copies: np.ndarray | None) -> pd.Series:
        name = self.response.text
        value = evaluated(self.response.learn(frame, copies), frame)
        if isinstance(value, dict):
            if len(value) != 1:
                raise ValueError(f"The formula needs one response; {name!r} has {len(value)}.")
            (value,) = value.values()
        if isinstance(value, Categories):
            value = value.data if value.levels is None else pd.Categorical(value.data, value.levels)
        return plain(pd.Series(value)).rename(name)
