"""Parse linear relations such as ``"0 <= 2*a <= b + 1"``. Nothing is evaluated as code.

The grammar, of which `_Parser` has a method for each of the last three lines::

    relations = sum relation sum {relation sum}
    sum       = product {("+" | "-") product}
    product   = factor {("*" | "/") factor}
    factor    = number | label | ("+" | "-") factor | "(" sum ")"
"""

import math
import re
from typing import NamedTuple

# The characters in a rule, which bound the work, and its nesting, which stays well within
# Python's recursion limit.
MAX_LENGTH = 100_000
MAX_DEPTH = 50
# The characters of a rule that an error quotes.
MAX_QUOTED = 80

# A linear form: label -> coefficient, with the constant under None.
Form = dict[str | None, float]

_RELATIONS = {
    **dict.fromkeys(["<=", "=<", "<", "≤"], "<="),
    **dict.fromkeys([">=", "=>", ">", "≥"], ">="),
    **dict.fromkeys(["==", "="], "=="),
}
_TOKEN = re.compile(
    r"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
      | (?P<label>[^\W\d][\w.]*(?:\[[^\]\[]*\])?|`[^`]+`)
      | (?P<relation><=|>=|==|=<|=>|[<>=≤≥])
      | (?P<operator>[-−+*/()])
      | (?P<other>\S)""",
    re.VERBOSE,
)


class Relation(NamedTuple):
    """``form <= 0``, or ``form == 0``, and the text that said so."""

    form: Form
    equal: bool
    text: str


class _Token(NamedTuple):
    """A match of `_TOKEN`, whose group names the ``kind``, or the "end" of the rule."""

    kind: str
    text: str
    start: int


def shortened(text: str, most: int) -> str:
    """Return at most ``most`` characters, which end in dots if any were cut."""
    return text if len(text) <= most else text[: most - len("...")] + "..."


def _add(total: Form, other: Form, factor: float) -> Form:
    """Add ``factor * other`` to ``total``, in place, and return it."""
    for label, value in other.items():
        total[label] = total.get(label, 0.0) + factor * value
    return total


class _Parser:
    """Reads linear forms by recursive descent. ``depth`` counts the signs and brackets around."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_LENGTH:
            raise ValueError(
                f"A rule may have {MAX_LENGTH:,} characters; got {len(text):,}. "
                "Use constraints.linear or constraints.total for long sums."
            )
        self.text = text
        self.tokens = [
            _Token(str(match.lastgroup), match.group().replace("−", "-"), match.start())
            for match in _TOKEN.finditer(text)
        ] + [_Token("end", "", len(text))]
        self.position = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.position]

    def take(self) -> str:
        text = self.next.text
        self.position += 1
        return text

    def fail(self, reason: str) -> ValueError:
        shown = shortened(self.text, MAX_QUOTED)
        return ValueError(f"Cannot read the rule {shown!r}: {reason}.")

    def unexpected(self, expected: str) -> ValueError:
        kind, token, start = self.next
        found = "the end" if kind == "end" else f"{token!r} at character {start + 1}"
        return self.fail(
            f"expected {expected}, found {found}. Rules are linear, with * between a number and "
            "a label; odd labels go in backticks, and several rules go in a list"
        )

    def sum(self, depth: int) -> Form:
        total = self.product(depth)
        while self.next.text in ("+", "-"):
            sign = 1.0 if self.take() == "+" else -1.0
            _add(total, self.product(depth), sign)
        if not all(map(math.isfinite, total.values())):
            raise self.fail("a number is too large")
        return total

    def product(self, depth: int) -> Form:
        left = self.factor(depth)
        while self.next.text in ("*", "/"):
            operator = self.take()
            right = self.factor(depth)
            if operator == "*" and set(left) == {None}:
                left, right = right, left  # the number goes on the right
            if set(right) != {None}:
                raise self.fail("it is not linear. Use constraints.nonlinear")
            if operator == "/" and right[None] == 0:
                raise self.fail("it divides by zero")
            by = right[None]
            left = {key: v * by if operator == "*" else v / by for key, v in left.items()}
        return left

    def factor(self, depth: int) -> Form:
        if depth > MAX_DEPTH:
            raise self.fail(f"it nests more than {MAX_DEPTH} levels deep")
        kind, token, _ = self.next
        if kind == "number":
            return {None: float(self.take())}
        if kind == "label":
            return {self.take().strip("`"): 1.0}
        if token in ("+", "-"):
            sign = 1.0 if self.take() == "+" else -1.0
            return _add({}, self.factor(depth + 1), sign)
        if token != "(":
            raise self.unexpected("a label or a number")
        self.take()
        inner = self.sum(depth + 1)
        if self.next.text != ")":
            raise self.unexpected("')'")
        self.take()
        return inner


def parse_expression(text: str) -> Form:
    """Parse one linear expression."""
    parser = _Parser(text)
    form = parser.sum(0)
    if parser.next.kind != "end":
        raise parser.unexpected("the end")
    return form


def parse_relations(text: str) -> list[Relation]:
    """Parse a chain of comparisons into one relation for each link."""
    parser = _Parser(text)
    start = parser.next.start
    left = parser.sum(0)
    relations: list[Relation] = []
    while parser.next.kind != "end" or not relations:
        if parser.next.kind != "relation":
            raise parser.unexpected("<=, >= or ==")
        operator = _RELATIONS[parser.take()]
        right_start = parser.next.start
        right = parser.sum(0)
        small, large = (right, left) if operator == ">=" else (left, right)
        form = _add(dict(small), large, -1.0)
        if set(form) == {None}:
            raise parser.fail("it compares two numbers. Labels that are numbers go in backticks")
        relations.append(Relation(form, operator == "==", text[start : parser.next.start].strip()))
        start = right_start
        left = right
    return relations
