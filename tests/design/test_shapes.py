"""A rule on a term holds for the fitted function wherever the model predicts, or is refused."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors

SHAPES = ["increasing", "decreasing", "convex", "concave", "nonnegative", "umbrella"]


def flat(formula, data, rules=()):
    return fp.Regression(formula, data, prior=priors.flat(), constraints=rules).find_map()


def assert_shape(shape, values):
    slack, steps = 1e-9 * (1 + np.abs(values).max()), np.diff(values)
    if shape == "umbrella":
        fallen = np.maximum.accumulate(steps < -slack)
        assert (steps[fallen] <= slack).all()
        return
    signed = {"increasing": steps, "convex": np.diff(steps), "nonnegative": values}
    signed |= {"decreasing": -signed["increasing"], "concave": -signed["convex"]}
    assert signed[shape].min() >= -slack


def random_spline(rng):
    """Return a term, its column, and how far past the data it predicts."""
    x = rng.uniform(0, 10, 150)
    for pile in (0, 10, 4):
        x[rng.random(150) < rng.choice([0, 0, 0.5])] = pile
    x[:2] = 0, 10
    degree, first = rng.integers(5), rng.random() < 0.3
    arguments = [f"degree={degree}", *["include_intercept=True"] * first]
    if rng.random() < 0.5:
        arguments.append(f"df={degree + first + rng.integers(2, 6)}")
    else:
        arguments.append(f"knots={[5, *rng.choice([0, 2, 2, 2, 7, 10], 4).tolist()]}")
    beyond = rng.choice(["raise", "raise", "bounds", "clip", "extend", "zero"])
    arguments.append(
        "lower_bound=-3, upper_bound=13" if beyond == "bounds" else f"extrapolation='{beyond}'"
    )
    return f"bs(x, {', '.join(arguments)})", x, 3 * (beyond != "raise")


def test_shapes_hold_on_dense_grids_over_random_terms():
    held = 0
    for seed in range(150):
        rng = np.random.default_rng(seed)
        (spline, x, beyond), shape = random_spline(rng), SHAPES[seed % 6]
        data = pd.DataFrame(
            {"x": x, "g": rng.choice(list("abc"), 150), "f": rng.integers(2, size=150)}
        )
        data["y"] = np.sin(x * rng.uniform(0.5, 2) + data.g.map("abc".index) + data.f) * 3
        right, term = [
            ("{s} + g", "{s}"),
            ("g + g:{s}", "g:{s}"),
            ("g * {s}", "g:{s}"),
            ("C(g, contr.sum) * {s} + f * {s}", "{s}"),
        ][0 if shape == "nonnegative" else rng.integers(4)]
        term = term.format(s=spline)
        rule = c.umbrella(term, peak=1) if shape == "umbrella" else getattr(c, shape)(term)
        try:
            reg = fp.Regression(
                "y ~ " + right.format(s=spline), data, prior=priors.ridge(k=0.01), constraints=rule
            )
        except ValueError as error:
            assert "cannot be held" in str(error) or "Constant columns" in str(error), error
            continue
        fit, grid, held = reg.find_map(), np.linspace(-beyond, 10 + beyond, 801), held + 1
        for g, f in zip("abcabc", [0, 0, 0, 1, 1, 1], strict=True):
            curve = fit.predict(pd.DataFrame({"x": grid, "g": g, "f": f}))
            assert_shape(shape, curve - curve[0] if shape == "nonnegative" else curve)
    assert held >= 75


@pytest.mark.parametrize("piles", [[0] * 1, [0] * 40, [0] * 200, [10] * 60, [4] * 100])
def test_concave_spline_of_a_predictor_with_a_pile_of_equal_values(piles):
    """The best concave fit to convex data is the least squares line."""
    term, grid = "bs(x, df=6)", np.linspace(0, 10, 11)
    x = np.r_[piles, np.linspace(0, 10, 61)]
    fit = flat(f"y ~ {term}", {"x": x, "y": x**2 / 10}, c.concave(term))
    line = np.polyval(np.polyfit(x, x**2 / 10, 1), grid)
    assert len(fit.coef) == 6
    assert_allclose(fit.predict({"x": grid}), line, atol=1e-8)


@pytest.mark.parametrize("term", ["g:bs(x, df=4)", "bs(x,df=4):g", "bs(x, df=4)"])
@pytest.mark.parametrize("right", ["g + g:bs(x, df=4)", "g * bs(x, df=4)"])
def test_one_monotone_curve_for_each_group(right, term):
    """Both lines rise and lie in the spline's span, so the rule costs nothing."""
    d = pd.DataFrame({"x": np.tile(np.linspace(0, 1, 30), 2), "g": np.repeat(["a", "b"], 30)})
    d["y"] = np.where(d.g == "a", 3, 1) * d.x
    fit = flat(f"y ~ {right}", d, c.increasing(term))
    assert_allclose(fit.predict(d), d.y, atol=1e-8)
    falling = flat(
        f"y ~ {right}", d.assign(y=d.y * np.where(d.g == "a", 1, -1)), c.increasing(term)
    )
    assert_allclose(falling.predict(d), np.where(d.g == "a", d.y, -0.5), atol=1e-8)
    assert all(label.endswith("at g[b]") for label in falling.binding) and falling.binding


def test_an_ordered_factor_rises_in_each_group_and_all_along_a_spline():
    rng = np.random.default_rng(0)
    d = pd.DataFrame({"dose": rng.integers(4, size=300), "x": rng.uniform(size=300)})
    d = d.assign(g=rng.choice(["a", "b"], 300), y=d.dose * np.sin(6 * d.x))
    fit = flat("y ~ C(dose) * (g + bs(x, df=4))", d, c.increasing("dose"))
    curves = np.array([fit.predict(d.assign(dose=level)) for level in range(4)])
    assert np.diff(curves, axis=0).min() >= -1e-9 and np.ptp(curves, axis=0).max() > 1


def test_a_surface_that_rises_both_ways():
    x, z = np.random.default_rng(0).uniform(size=(2, 300))
    data = pd.DataFrame({"x": x, "z": z, "y": np.sin(4 * x) * np.cos(4 * z) + x + z})
    fit = flat("y ~ bs(x) * bs(z)", data, c.increasing(["bs(x)", "bs(z)"]))
    grid = np.meshgrid(*(np.linspace(v.min(), v.max(), 40) for v in (x, z)))
    surface = fit.predict({"x": grid[0].ravel(), "z": grid[1].ravel()}).reshape(40, 40)
    assert (
        min(np.diff(surface, axis=0).min(), np.diff(surface).min()) >= -1e-9 and np.ptp(surface) > 1
    )


@pytest.mark.parametrize("term", ["dose", "C(dose, levels=['none', 'low', 'mid', 'high', 'top'])"])
def test_declared_levels_that_were_not_observed_keep_their_places(term):
    """At the places 1, 3 and 4, these values lie on a line."""
    dose = pd.Categorical(["low", "high", "top"], ["none", "low", "mid", "high", "top"])
    for rule in (c.convex, c.concave):
        fit = flat(f"y ~ {term}", {"dose": dose, "y": [1.0, 3, 4]}, rule("dose"))
        assert_allclose(fit.predict(), [1, 3, 4])
    with pytest.raises(ValueError, match="not seen: 'mid'"):
        fit.predict({"dose": ["mid"]})


def test_a_peak_among_numeric_levels_is_a_level():
    data = {"dose": [1.0, 2, 4, 5], "y": [0.0, 2, 1, 0]}
    assert_allclose(
        flat("y ~ C(dose)", data, c.umbrella("dose", peak=2)).predict(), data["y"], atol=1e-12
    )
    with pytest.raises(ValueError, match="Unknown peak 3"):
        flat("y ~ C(dose)", data, c.umbrella("dose", peak=3))


@pytest.mark.parametrize(
    "right, rule, message",
    [
        ("poly(x, 3)", c.increasing("poly(x, 3)"), "do not settle its shape"),
        ("poly(x, 3)", c.nonnegative("poly(x, 3)"), "do not settle its shape"),
        ("cr(x, df=4)", c.convex("cr(x, df=4)"), "do not settle its shape"),
        ("g:poly(x, 2)", c.nonnegative("g:poly(x, 2)"), "do not settle its shape"),
        ("x + bs(x)", c.increasing("bs(x)"), "also enters through 'x'"),
        ("z * bs(x)", c.increasing("bs(x)"), "without limit with 'z'"),
        ("g * z", c.increasing("g"), "without limit with 'z'"),
        ("g * z", c.increasing("g:z"), "any of 'g', 'z'"),
        ("bs(x) + z", c.increasing(["bs(x)", "z"]), "mixes terms with coefficients"),
        ("bs(x)", c.convex("bs(x)", at=[0, 1, 2, 9]), "leave out `at`"),
        ("bs(x)", c.tree("bs(x)", root=0), "needs one factor"),
        ("x", c.increasing("x"), "For the sign of a slope"),
    ],
    ids=str,
)
def test_shapes_that_would_not_hold_are_refused(right, rule, message):
    x, z, y = np.random.default_rng(0).normal(size=(3, 40))
    data = {"x": x, "z": z, "y": y, "g": pd.Categorical(["a", "b"] * 20)}
    with pytest.raises(ValueError, match=message):
        fp.Regression(f"y ~ {right}", data, constraints=rule)


def test_labels_and_positions_stay_rules_on_coefficients():
    x = np.linspace(0, 1, 30)
    labels = [f"poly(x, 3)[{i}]" for i in (1, 2, 3)]
    for of in (labels, [0, 1, 2]):
        fit = flat("y ~ poly(x, 3)", {"x": x, "y": -2 * x}, c.increasing(of))
        assert_allclose(fit.predict(), -2 * x, atol=1e-9)


def test_a_shape_without_of_is_on_the_only_term():
    fit = flat("y ~ C(k)", {"k": [0, 1, 2], "y": [5.0, 0, 1]}, c.increasing())
    assert_allclose(fit.predict(), [2, 2, 2])
