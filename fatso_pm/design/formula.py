"""Read a formula against a frame, and build its columns again for new data."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor as Symbol
from formulaic.parser.types import Term as Product

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.design.expressions import NUMBER_MARK, Categories, Expression, is_row_vector
from fatso_pm.design.frames import (
    aligned,
    as_frame,
    check_predictor,
    complete_rows,
    numeric,
    plain,
)
from fatso_pm.design.grouping import Grouping
from fatso_pm.design.predictors import (
    Factor,
    Predictor,
    evaluated,
    is_rowwise,
    read_predictor,
    unseen,
)
from fatso_pm.design.terms import Term, design, terms_of
from fatso_pm.errors import OWN_MODEL, listing, unknown

_NUMBER = r"[\d.]+"
_SPELLING = "Odd column names go in backticks, and Python such as day.dt.year inside I(...)."
KEPT_ROWS = 200  # training rows that are kept to try the caller's functions on


def _parse(formula: str, columns: list[str]) -> Any:
    """Parse a formula in which ``.`` stands for these columns."""
    try:
        if any(t.kind.value == "operator" and "|" in t.token for t in tokenize(formula)):
            raise ValueError(
                "Random effects such as (1|g) are not supported. Add the factor itself, whose "
                f"levels the prior shrinks. {OWN_MODEL}"
            )
        marked = [name + NUMBER_MARK if re.fullmatch(_NUMBER, name) else name for name in columns]
        parsed = formulaic.Formula.from_spec(
            re.sub(f"`({_NUMBER})`", rf"`\1{NUMBER_MARK}`", formula),
            context={"__formulaic_variables_available__": marked},
        )
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]  # the rest repeats the formula, in colour codes
        raise ValueError(f"Cannot read the formula {formula!r}. {reason} {_SPELLING}") from None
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


def _require_rowwise(entangled: list[str]) -> None:
    if entangled:
        raise ValueError(
            f"{listing(entangled)} depends on more than each row's own values, so it has no "
            "meaning at new rows. Compute it as a column of the data before fitting."
        )


@dataclass(frozen=True, eq=False)
class FormulaEncoder:
    """Builds the columns of the ``terms`` from data, whose own columns had these ``dtypes``.

    ``examples`` has some training rows of the columns that opaque expressions read. ``training``
    has all rows of all the columns, for effects to average over; early stored formats lack it.
    """

    terms: list[Term]
    dtypes: dict[str, Any]
    examples: pd.DataFrame | None = None
    training: pd.DataFrame | None = None

    @property
    def names(self) -> list[str]:
        """The labels of the columns."""
        return [label for term in self.terms for label in term.labels]

    @property
    def grouping(self) -> Grouping:
        """The columns of each term."""
        of_column = np.repeat(np.arange(len(self.terms)), [len(t.labels) for t in self.terms])
        is_coded = np.array([term.is_coded for term in self.terms])
        return Grouping([term.name for term in self.terms], of_column, is_coded[of_column], {})

    def reading(self, columns: set[str]) -> "FormulaEncoder":
        """Return the encoder of those terms that read some of these columns of the data."""

        def read_by(term: Term) -> set[str]:
            return {name for predictor in term.predictors for name in predictor.expression.columns}

        terms = [term for term in self.terms if read_by(term) & columns]
        needed = set().union(*map(read_by, terms))
        dtypes = {name: dtype for name, dtype in self.dtypes.items() if name in needed}
        return replace(self, terms=terms, dtypes=dtypes)

    def encode(self, data: Any) -> np.ndarray:
        """Return the columns at the rows of the data."""
        predictors = {p.name: p for term in self.terms for p in term.predictors}
        _require_rowwise([name for name, p in predictors.items() if not p.rowwise])
        source = as_frame(data)
        if absent := [name for name in self.dtypes if name not in source.columns]:
            raise ValueError(f"The data lack the columns {listing(absent)}.")
        given = {name: source[name].reset_index(drop=True) for name in self.dtypes}
        complete_rows({n: plain(given[n]).isna().to_numpy() for n in given}, source.index, "never")
        frame = pd.DataFrame({n: _like_training(n, given[n], self.dtypes[n]) for n in given})
        values = {name: predictor.values(frame) for name, predictor in predictors.items()}
        for name, predictor in predictors.items():
            if predictor.expression.opaque and np.isfinite(values[name]).all():
                if not is_rowwise(predictor, frame, values[name], self.examples):
                    _require_rowwise([name])
        return design(self.terms, values, len(source))


class FormulaReader:
    """Reads a formula against a frame, and against the caller's variables in ``scope``.

    ``.`` leaves out the response's columns, and the ``reserved`` ones. Given the former,
    ``find_outcomes`` names the columns that belong to the response too.
    """

    def __init__(
        self,
        formula: str,
        frame: pd.DataFrame,
        scope: Mapping[str, Any],
        reserved: list[str],
        find_outcomes: Callable[[list[str]], list[str]],
    ) -> None:
        if not isinstance(formula, str):
            raise TypeError(f"The formula must be a string such as 'y ~ .'; got {type(formula)}.")
        spelled = _parse(formula, [])
        for token in tokenize(formula):  # even a name that is subtracted must exist
            name = token.token
            if token.kind.value == "name" and name != "." and name not in frame:
                if not is_row_vector(scope.get(name), len(frame)):
                    error = unknown("column", name, frame.columns)
                    raise ValueError(f"{error} {_SPELLING}") if "." in name else error
        if len(responses := _symbols(spelled.lhs)) != 1:
            raise ValueError(
                f"The formula needs one response; got {listing(responses)}. Arithmetic on it goes "
                "inside I(...)."
            )
        (response,) = responses.values()
        self.response = Expression.parse(response, frame, scope)
        outcomes = find_outcomes(list(self.response.columns))
        left_out = {*reserved, *outcomes, *self.response.columns}
        self.formula = _parse(formula, [name for name in frame if name not in left_out]).rhs
        self.named = _symbols(spelled.rhs).keys()
        symbols = _symbols(self.formula).items()
        self.expressions = {key: Expression.parse(symbol, frame, scope) for key, symbol in symbols}
        self.variables = list({name: None for e in self.expressions.values() for name in e.columns})
        for outcome in (list(self.response.columns), *([name] for name in outcomes)):
            if outcome and set(outcome) <= set(self.variables):
                raise ValueError(f"The response cannot be a predictor too: see {listing(outcome)}.")
        if INTERCEPT in self.expressions:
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
        for key, expression in self.expressions.items():
            name = expression.text
            if expression.code is None:
                check_predictor(name, plain(frame[name]), swept_in=key not in self.named)
            learned = expression.learn(frame, copies)
            predictors[key], values[name], examples[key] = read_predictor(learned, frame)
        spec = self._structure(examples)
        for key, predictor in predictors.items():
            if isinstance(predictor, Factor) and key in spec.encoder_state:
                predictors[key] = predictor.coded(spec.encoder_state[key][1]["contrasts"])
        terms = terms_of(spec, predictors)
        watched = {name: None for e in self.expressions.values() if e.opaque for name in e.columns}
        kept = frame[list(watched)].iloc[:: 1 + len(frame) // KEPT_ROWS].copy()
        dtypes = {name: frame[name].dtype for name in self.variables}
        encoder = FormulaEncoder(terms, dtypes, kept, frame[self.variables])
        intercept = len(encoder.names) < len(spec.column_names)
        return self._response(frame, copies), design(terms, values, len(frame)), encoder, intercept

    def _structure(self, examples: dict[str, Any]) -> Any:
        """Let formulaic choose the contrasts and name the columns, from one row of examples."""

        def looked_up(symbol: Any) -> Any:
            return Symbol(symbol.expr, eval_method="lookup") if symbol.expr in examples else symbol

        terms = [Product(map(looked_up, term.factors)) for term in self.formula]
        try:
            matrix = formulaic.Formula(terms, _ordering="none").get_model_matrix(
                pd.DataFrame(index=[0]), context=examples, na_action="ignore", output="numpy"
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
