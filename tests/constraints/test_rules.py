"""Reading rules, and saying which of them clash."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.constraints.parser import parse_expression, parse_relations

LABELS = ["a", "b_2", "größe", "x.y", "dose[T.high]", "two words", "1990", "e1"]


def estimate(rules, names="abcd"):
    return fp.Regression.from_estimate(
        np.zeros(len(names)),
        np.eye(len(names)),
        names=list(names),
        prior=priors.flat(),
        constraints=rules,
    )


def expression(rng, point, depth):
    """Return a random linear expression, and its value at ``point`` worked out along the way."""
    number = float(f"{10 ** rng.uniform(-3, 3):.3g}")
    spelled = rng.choice([repr(number), f"{number:e}", f"{number:E}"])
    kind = rng.integers(7 if depth else 2)
    if kind == 0:
        return spelled, number
    if kind == 1:
        label = rng.choice(LABELS)
        plain = label in LABELS[:5] and rng.random() < 0.5
        return (label if plain else f"`{label}`"), point[label]
    (a, x), (b, y) = (expression(rng, point, depth - 1) for _ in range(2))
    return [
        (f"{a}+{b}", x + y),
        (f"{a} - ({b})", x - y),
        (f"{spelled} * ({a})", number * x),
        (f"({a})/{spelled}", x / number),
        (f"−({a})", -x),
    ][kind - 2]


def value(form, point):
    return sum(weight * point.get(label, 1.0) for label, weight in form.items())


def test_expressions_keep_their_value():
    rng = np.random.default_rng(0)
    for _ in range(500):
        point = dict(zip(LABELS, rng.normal(size=len(LABELS)), strict=True))
        text, expected = expression(rng, point, 4)
        assert value(parse_expression(text), point) == pytest.approx(expected, rel=1e-7, abs=1e-7)


@pytest.mark.parametrize(
    "text, excess, equal",
    [
        *((f"a {sign} 2*b", [-3], False) for sign in ("<=", "<", "≤", "=<")),
        *((f"a {sign} 2*b", [3], False) for sign in (">=", ">", "≥", "=>")),
        *((f"a {sign} -1e-3", [1.001], True) for sign in ("=", "==")),
        ("0 <= a <= b <= 1", [-1, -1, 1], False),
        ("a = b = 5", [-1, -3], True),
        ("100*a + 300*b <= 4e2", [300], False),
    ],
)
def test_relations(text, excess, equal):
    relations = parse_relations(text)
    assert [value(r.form, {"a": 1, "b": 2}) for r in relations] == pytest.approx(excess)
    assert {r.equal for r in relations} == {equal}


def test_any_text_is_read_or_refused_with_a_reason():
    rng, pieces = np.random.default_rng(0), [*"ab1.e+-*/()<=>` []\n", "<=", "1e999", "a", "2"]
    read = 0
    for _ in range(20_000):
        try:
            relations = parse_relations("".join(rng.choice(pieces, rng.integers(8))))
        except ValueError as error:
            assert str(error).startswith("Cannot read the rule")
        else:
            read += 1
            assert all(np.isfinite(list(r.form.values())).all() for r in relations)
    assert read > 50


@pytest.mark.parametrize(
    "rules, message",
    [
        ("a * b >= 0", "not linear"),
        ("a / 0 >= 0", "divides by zero"),
        ("a", "expected <=, >= or =="),
        ("2a >= 0", r"\* between a number and a label"),
        ("a >= 0, b >= 0", "several rules go in a list"),
        ("a != 0", "'!' at character 3"),
        ("abs(a) <= 1", "Rules are linear"),
        ("1 <= 2", "compares two numbers"),
        ("(" * 51 + "a" + ")" * 51 + " >= 0", "50 levels"),
        ("-" * 5000 + "a >= 0", "50 levels"),
        ("a + " * 30_000 + "a >= 0", "100,000 characters"),
        ("aa >= 0", "Did you mean 'a'"),
        (c.nonnegative([7]), "out of range"),
        (c.nonnegative([]), "empty"),
        (c.increasing(["a", "a"]), "repeated"),
        (c.convex(["a", "b"]), "at least three"),
        (c.convex(at=[0, 2, 1, 3]), "increasing numbers"),
        (c.bounds(lower=[0, 0]), "4 rows"),
        (c.linear(np.ones((1, 3)), upper=1), "3 columns"),
        (c.positive_semidefinite([["a", "b"], ["c", "d"]]), "symmetric"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_rules(rules, message):
    with pytest.raises(ValueError, match=message):
        estimate(rules)


def test_say_what_clashes():
    clashing = ["a + b + c == 1", "a >= 0.5", "b >= 0.4", "c >= 0.2"]
    with pytest.raises(fp.InfeasibleError) as caught:
        estimate(["d <= 3", *clashing])
    assert sorted(caught.value.rules) == sorted(clashing)
    assert all(rule in str(caught.value) for rule in clashing) and "d <= 3" not in str(caught.value)


@pytest.mark.parametrize(
    "rules",
    [
        [c.l1_ball(1), "a >= 2"],
        [c.positive_semidefinite([["a", "b"], ["b", "c"]]), "a <= -1"],
        [c.nonlinear(lambda b: (b**2).sum() - 1, convex=True), "a + b >= 2"],
        ["1e6*a >= 2", "a <= 1e-6"],
    ],
    ids=repr,
)
def test_curved_and_tiny_clashes(rules):
    with pytest.raises(fp.InfeasibleError) as caught:
        estimate(["d <= 0.1", *rules])
    assert len(caught.value.rules) == 2 and "d <= 0.1" not in caught.value.rules


@pytest.mark.parametrize("seed", range(10))
def test_the_named_group_clashes_and_no_part_of_it_does(seed):
    rng = np.random.default_rng(seed)
    A, h = rng.normal(size=(25, 4)).round(2), rng.normal(size=25).round(2)
    texts = [
        " + ".join(f"{w}*{name}" for w, name in zip(row, "abcd", strict=True)) + f" <= {limit}"
        for row, limit in zip(A, h, strict=True)
    ]
    with pytest.raises(fp.InfeasibleError) as caught:
        estimate(texts)

    def feasible(rows):
        return optimize.linprog(np.zeros(4), A[rows], h[rows], bounds=(None, None)).success

    named = [texts.index(rule) for rule in caught.value.rules]
    assert not feasible(named)
    assert all(feasible([j for j in named if j != i]) for i in named)


def flat_fit(formula, data, rules, **options):
    reg = fp.Regression(formula, data, prior=priors.flat(), constraints=rules, **options)
    return reg.find_map()


@pytest.mark.parametrize(
    "levels, trusted",
    [
        (["none", "low", "high"], False),
        (["1-5", "6-10", "11-20"], False),
        (["grade A", "grade B", "grade C"], True),
        (["10-19", "20-29", "30+"], True),
    ],
)
def test_an_order_that_only_the_alphabet_declared(levels, trusted):
    data = pd.DataFrame({"dose": levels, "y": [0, 1, 2]}).astype({"dose": "category"})
    if trusted:
        np.testing.assert_allclose(flat_fit("y ~ dose", data, c.increasing("dose")).coef, [1, 2])
    else:
        with pytest.raises(ValueError, match="no declared order"):
            flat_fit("y ~ dose", data, c.increasing("dose"))


def test_numeric_levels_stand_at_their_values():
    fit = flat_fit("y ~ C(v)", {"v": [1, 2, 10], "y": [1, 2, 10]}, c.concave("C(v)"))
    np.testing.assert_allclose(fit.coef, [1, 9])


@pytest.mark.parametrize("curve", ["bs(x,df=6)", "bs(x, df=6, degree=2, include_intercept=True)"])
def test_a_splines_curve_takes_its_rules(curve):
    x = np.linspace(-3, 3, 61)
    for rule, y, order in [(c.increasing, x**2, 1), (c.convex, np.sin(x), 2)]:
        fitted = flat_fit(f"y ~ {curve}", {"x": x, "y": y}, rule(curve)).predict()
        assert np.diff(fitted, order).min() > -1e-10 and np.ptp(fitted) > 0.5
    line = flat_fit(f"y ~ {curve}", {"x": x, "y": x}, c.convex(curve)).predict()
    np.testing.assert_allclose(line, x, atol=1e-9)


def test_bounds_on_predictions_with_an_offset():
    data, offset = {"x": [0.0, 1, 2], "y": [1.0, 3, 5]}, [1, 1, 1]
    fit = flat_fit("y ~ x", data, c.predictions({"x": 2}, upper=4, offset=1), offset=offset)
    assert fit.predict({"x": 2}, offset=1) == pytest.approx(4)


@pytest.mark.parametrize(
    "g, message",
    [(lambda b: np.linalg.norm(b) - 1, "other values"), (lambda b: b["a"], "position")],
)
def test_functions_that_do_not_work_on_tensors(g, message):
    with pytest.raises(ValueError, match=message):
        estimate(c.nonlinear(g, convex=True))


def test_numpy_numbers_are_shown_as_plain_ones():
    rule = c.bounds(["a", "b"], lower=np.float64(0.2), upper=[np.int64(1), 2])
    assert repr(rule) == "bounds(['a', 'b'], lower=0.2, upper=[1, 2])"
