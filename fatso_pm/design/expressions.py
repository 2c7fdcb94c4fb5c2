"""One Python expression of a formula: which columns it reads, and what it must remember."""

import ast
import builtins
import keyword
import pickle
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_eval

from fatso_pm.design.splines import bs
from fatso_pm.errors import OWN_MODEL, unknown

# formulaic takes a column called 1 for the intercept, so such a name is marked while it is parsed.
NUMBER_MARK = "\N{WORD JOINER}"
# Either a string literal, which must be left alone, or a name in backticks.
_QUOTED = re.compile(r"""(?P<string>'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|`(?P<name>[^`]+)`""")
_CONTAINERS = np.ndarray | pd.Series | pd.Index | list

# What other packages' formulas have, and the way to it here.
_ELSEWHERE = {
    "offset": "Pass offset= to Regression, as a column's name or an array.",
    "weights": "Pass weights= to Regression, as a column's name or an array.",
    "strata": "Leave it out of the formula, and pass families.cox(event=..., strata=...).",
    "Surv": "Write the time alone as the response, and pass families.cox(event=..., entry=...).",
    "cbind": "Write the successes as the response, and pass family=families.binomial(trials=...).",
    **dict.fromkeys(["factor", "ordered"], "Write C(column) for a factor."),
    **dict.fromkeys(["s", "ns", "rcs", "te"], "Write bs(column, df=...) for a spline."),
    **dict.fromkeys(["cluster", "frailty"], f"Random effects are not supported. {OWN_MODEL}"),
}


class Categories(NamedTuple):
    """The arguments of a formula's ``C``."""

    data: Any
    contrasts: Any = None
    levels: Any = None
    spans_intercept: bool = True


_FUNCTIONS = TRANSFORMS | {"C": Categories, "bs": bs}


def is_row_vector(value: Any, rows: int) -> bool:
    """Say whether one of the caller's variables could be a column of the data."""
    return isinstance(value, _CONTAINERS | pd.Categorical) and np.shape(value) == (rows,)


def _snapshot(value: Any) -> Any:
    """Copy a value, or a function with the variables that it reads, so that neither can change."""
    with suppress(TypeError, pickle.PicklingError):
        return cloudpickle.loads(cloudpickle.dumps(value))
    return value


def unmarked(text: str) -> str:
    """Return a name without `NUMBER_MARK`."""
    return text.replace(NUMBER_MARK, "")


def _without_backticks(text: str) -> str:
    """Make valid Python, by writing each name in backticks as formulaic's ``Q("name")``."""
    return _QUOTED.sub(lambda match: match["string"] or f" Q({match['name']!r})", text).strip()


class _Resolver(ast.NodeTransformer):
    """Gives each column a name of its own in the code, and collects the caller's values.

    Attributes
    ----------
    called, owners
        The nodes that are called, and those whose attributes are read.
    bound
        The names that a comprehension or a lambda defines.
    aliases, constants
        The results: the name in the code of each column, and the caller's values by name.
    """

    def __init__(self, tree: ast.AST, frame: pd.DataFrame, scope: Mapping[str, Any]) -> None:
        self.frame = frame
        self.scope = scope
        nodes = list(ast.walk(tree))
        self.names = {node.id for node in nodes if isinstance(node, ast.Name)}
        self.called = {node.func for node in nodes if isinstance(node, ast.Call)}
        self.owners = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        self.bound = {n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store}
        self.aliases: dict[str, str] = {}
        self.constants: dict[str, Any] = {}

    def _column(self, name: str) -> ast.Name:
        """Return the node that stands for a column: an identifier that nothing else uses."""
        if name not in self.frame and not is_row_vector(self.scope.get(name), len(self.frame)):
            raise unknown("column", name, self.frame.columns)
        if name not in self.aliases:
            alias = re.sub(r"^(?=\d)|\W", "_", name)
            alias = alias if alias.isidentifier() and not keyword.iskeyword(alias) else "column"
            functions = {node.id for node in self.called if isinstance(node, ast.Name)}
            while alias in {*self.aliases.values(), *functions, *self.names - {name}}:
                alias += "_"
            self.aliases[name] = alias
        return ast.Name(self.aliases[name], ast.Load())

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:  # noqa: N802
        outer = self.bound
        self.bound = outer | {argument.arg for argument in node.args.args}
        self.generic_visit(node)
        self.bound = outer
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:  # noqa: N802
        if isinstance(node.func, ast.Name) and node.func.id == "Q" and len(node.args) == 1:
            return self._column(str(eval(ast.unparse(node.args[0]), {}, self.scope)))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:  # noqa: N802
        """Look a name up in the data, the formula's functions, the caller's scope and builtins."""
        name = node.id
        value = self.scope.get(name)
        called = node in self.called
        if name in self.bound:
            return node
        if name in self.frame and not called:
            return self._column(name)
        if name in _FUNCTIONS and (called or node in self.owners or name not in self.scope):
            # An import, such as math's log, must not displace the formula's own function.
            defined_in = getattr(value, "__globals__", {}).get("__name__")
            if defined_in is None or defined_in != self.scope.get("__name__"):
                return node
        if name in self.scope and (callable(value) or not called):
            if is_row_vector(value, len(self.frame)) and not isinstance(value, list):
                return self._column(name)
            self.constants[name] = _snapshot(value)
        elif called and name in _ELSEWHERE:
            raise ValueError(f"Formulas here have no {name}(). {_ELSEWHERE[name]}")
        elif not hasattr(builtins, name):
            valid = _FUNCTIONS if called else self.frame.columns
            raise unknown("function" if called else "column", name, valid)
        return node


@dataclass(frozen=True, eq=False)
class Expression:
    """A part of a formula, as ``text`` spells it.

    Attributes
    ----------
    code
        The Python that computes it, or None for a bare column.
    columns
        The name in the code of each column that it reads.
    constants, state
        The caller's functions and values, and what was learned from the training rows.
    own_types
        Whether integers and bools arrive as such. Otherwise they are floats, which do not overflow.
    """

    text: str
    code: str | None
    columns: dict[str, str]
    constants: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    own_types: bool = False

    @classmethod
    def parse(cls, factor: Any, frame: pd.DataFrame, scope: Mapping[str, Any]) -> "Expression":
        """Read one of formulaic's factors. Names are columns first, and then the caller's."""
        text = unmarked(factor.expr)
        if factor.eval_method.value == "lookup":
            if text not in frame and not is_row_vector(scope.get(text), len(frame)):
                raise unknown("column", text, frame.columns)
            return cls(text, None, {text: text})
        tree = ast.parse(_without_backticks(text), mode="eval")
        resolver = _Resolver(tree, frame, scope)
        body = resolver.visit(tree).body
        # Levels are spelled as in the data: C(year) gives C(year)[T.1990], not [T.1990.0].
        match body:
            case ast.Call(ast.Name("C"), [ast.Name(), *_]):
                own_types = True
            case _:
                own_types = any(getattr(node, "attr", "") == "astype" for node in ast.walk(body))
        return cls(text, ast.unparse(body), resolver.aliases, resolver.constants, {}, own_types)

    @property
    def opaque(self) -> bool:
        """Whether it calls a method or one of the caller's functions, which may do anything."""
        nodes = ast.walk(ast.parse(self.code or "0", mode="eval"))
        called = [node.func for node in nodes if isinstance(node, ast.Call)]
        return any(not isinstance(f, ast.Name) or f.id in self.constants for f in called)

    def __getstate__(self) -> dict[str, Any]:
        # Callers pass lambdas and local functions, which the standard pickle refuses.
        return self.__dict__ | {"constants": cloudpickle.dumps(self.constants)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, constants=cloudpickle.loads(state["constants"]))

    def _run(self, code: str | None, frame: pd.DataFrame, state: dict[str, Any]) -> Any:
        """Evaluate this expression's code, or a part of it, with its columns and constants."""
        values = {}
        for name, alias in self.columns.items():
            as_float = frame[name].dtype.kind in "iub" and not self.own_types
            values[alias] = frame[name].astype(float) if as_float else frame[name].copy()
        if code is None:
            return values[self.text]
        with np.errstate(all="ignore"):
            return stateful_eval(code, _FUNCTIONS | self.constants | values, None, state, None)

    def evaluate(self, frame: pd.DataFrame) -> Any:
        """Return the value at the rows of a frame."""
        try:
            return self._run(self.code, frame, self.state)
        except Exception as error:
            hint = " In Python, a power is written **." if "^" in self.text else ""
            reason = str(error).rstrip(".")
            raise ValueError(f"Cannot evaluate {self.text!r}: {reason}.{hint}") from error

    def _with_summaries(self, frame: pd.DataFrame) -> "Expression":
        """Replace each summary of a column, such as ``z.mean()``, by its value in this frame."""
        expression = self
        constants = dict(self.constants)
        aliases = set(self.columns.values())

        class Freezer(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                names = {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}
                if isinstance(node, ast.Call | ast.Subscript) and names & aliases:
                    try:
                        value = expression._run(ast.unparse(node), frame, {})
                    except Exception:  # it may need its surroundings, as in a lambda
                        return self.generic_visit(node)
                    short = isinstance(value, _CONTAINERS) and np.shape(value)[:1] != (len(frame),)
                    if short or pd.api.types.is_scalar(value):
                        name = f"_summary_{len(constants)}"
                        constants[name] = value
                        return ast.Name(name, ast.Load())
                return self.generic_visit(node)

        code = ast.unparse(Freezer().generic_visit(ast.parse(str(self.code), mode="eval").body))
        return replace(self, code=code, constants=constants, state={})

    def learn(self, frame: pd.DataFrame, copies: np.ndarray | None) -> "Expression":
        """Return the expression with the means, knots and such of the training rows.

        ``copies`` says how often each row counts, so that a table gets those of its long form.
        """
        if self.code is None:
            return self
        learned = self._with_summaries(frame)
        try:
            learned.evaluate(frame)
        except ValueError as error:
            if self.own_types or not isinstance(error.__cause__, TypeError | IndexError):
                raise
            # `&`, `~` and indexing need bools and integers.
            return replace(self, own_types=True).learn(frame, copies)
        if copies is not None and (learned.state or learned.code != self.code):
            long = frame[list(self.columns)].loc[frame.index.repeat(copies)].reset_index(drop=True)
            learned = self._with_summaries(long)
            learned.evaluate(long)
        return learned
