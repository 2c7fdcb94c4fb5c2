"""The plots show the results' own numbers, and labels as they are."""

from collections import Counter

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import lars_path

import fatso_pm as fp
from fatso_pm import plots, priors
from tests.kit.oracle import load, simulate

plt.switch_backend("agg")
NAMES = ["_first", r"$\bad$", "a<b", "x3"]


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.gcf().canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def reg():
    return fp.Regression.from_arrays(*simulate(60, 4), names=NAMES, constraints="_first <= 0.3")


def shown(texts):
    return [text.get_text().replace(r"\$", "$") for text in texts]


def test_path(reg, ax):
    path = reg.path(values=[10, 1, 0.001])
    assert path.plot(ax, standardized=False) is ax
    names = shown(ax.get_legend().get_texts())
    assert sorted(names) == sorted(NAMES)
    for name, line in zip(names, ax.lines[1:], strict=True):
        np.testing.assert_array_equal(line.get_ydata(), path.coef[name][::-1])


def test_an_exact_path_is_drawn_between_its_knots(ax):
    path = fp.Regression.from_arrays(*simulate(60, 4), prior=priors.lasso()).path()
    path.plot(ax, standardized=False)
    name, (k, value) = shown(ax.get_legend().get_texts())[0], ax.lines[1].get_xydata()[100]
    assert value == pytest.approx(path.at(k)[name])


def test_a_path_names_the_terms_that_enter_first(ax):
    X, y = simulate(60, 14, correlation=0.9)
    _, entering, _ = lars_path((X - X.mean(0)) / X.std(0), y - y.mean(), max_iter=4)
    fp.Regression.from_arrays(X, y, prior=priors.lasso()).path().plot(ax)
    names = shown(ax.get_legend().get_texts())
    assert len(names) == 10 and names[:4] == [f"x{j}" for j in entering]


@pytest.fixture(scope="module")
def rising():
    formula = "log_wage ~ education + bs(age, df=5) + C(female + 2 * union)"
    rule = fp.constraints.increasing("bs(age, df=5)")
    return fp.Regression(formula, load("cps1985"), constraints=rule, prior=priors.lasso(k=1))


def test_a_term_has_one_name_and_one_colour_on_a_path(rising, ax):
    rising.path(values=[100, 10, 1]).plot(ax)
    names = shown(ax.get_legend().get_texts())
    assert sorted(names) == ["C(female + 2 * union)", "bs(age, df=5)", "education"]
    assert sorted(Counter(line.get_color() for line in ax.lines[1:]).values()) == [1, 3, 5]


def test_factors_and_splines_keep_their_units_so_a_rising_curve_rises(rising, ax):
    fit, idata = rising.find_map(), rising.sample(random_seed=0, quiet=True)
    plots.plot_intervals(fit, idata, ax)
    means, drawn = idata.posterior["beta"].mean(("chain", "draw")), ax.lines[1].get_xdata()
    np.testing.assert_allclose(drawn[1:], means[1:])
    assert drawn[0] == pytest.approx(means[0].item() * load("cps1985")["education"].std(ddof=0))
    assert (np.diff(drawn[1:6]) > 0).all()


def test_a_small_model_draws_the_best_score_within_each_size(reg, ax):
    fit = reg.tune(max_selected=3)
    fit.plot(ax)
    best = fit.tuning.groupby("terms")["score"].min().cummin().drop_duplicates()
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), np.c_[best.index, best])
    assert ax.lines[-1].get_xdata()[0] == len(fit.selected)


def test_tuning(reg, ax):
    fit = reg.find_map()
    fit.plot(ax)
    k, score = ax.lines[0].get_data()
    np.testing.assert_array_equal(score, fit.tuning["score"][k])
    assert ax.lines[-1].get_xdata()[0] == fit.prior.k


def test_intervals(reg, ax):
    idata = reg.sample(random_seed=0, quiet=True)
    plots.plot_intervals(reg.find_map(), idata, ax, prob=0.5, standardized=False)
    ends = np.array(ax.collections[0].get_segments())[:, :, 0]
    expected = idata.posterior["beta"].quantile([0.25, 0.75], ("chain", "draw"))
    np.testing.assert_allclose(ends.T, expected)
    assert shown(ax.get_yticklabels()) == NAMES


def test_frequencies(reg, ax):
    result = reg.bootstrap(20, random_seed=0)
    result.plot(ax)
    widths = [bar.get_width() for bar in ax.patches]
    assert widths == result.frequency[shown(ax.get_yticklabels())].tolist()


def test_contours(reg, ax):
    fit = reg.find_map()
    plots.plot_contours(fit, ax=ax)
    np.testing.assert_allclose(ax.lines[-1].get_xydata()[0], fit.coef[:2])
    wall = np.concatenate(ax.collections[-1].allsegs[0])
    np.testing.assert_allclose(wall[:, 0], 0.3)
    with pytest.raises(ValueError, match="Did you mean 'x3'"):
        plots.plot_contours(fit, "x33")


def assert_nothing_is_clipped(ax):
    ax.figure.canvas.draw()
    drawn, page = ax.get_tightbbox(), ax.figure.bbox
    assert page.contains(*drawn.min) and page.contains(*drawn.max)
    plt.close("all")


@pytest.mark.parametrize("rules", [(), "lcavol <= lweight"])
def test_the_contours_labels_and_legend_fit(rules):
    fit = fp.Regression("lpsa ~ .", load("prostate_1996"), constraints=rules).find_map()
    assert_nothing_is_clipped(plots.plot_contours(fit))


def test_the_esoph_dose_response_from_frame_to_figure():
    esoph, family = load("esoph"), fp.families.binomial(trials="trials")
    formula, rule = "cases ~ C(age_level) + C(alc_level)", fp.constraints.increasing("C(alc_level)")
    reg = fp.Regression(formula, esoph, family=family, constraints=rule)
    idata = reg.sample(random_seed=1, quiet=True)
    ax = plots.plot_effect(reg, idata, "alc_level")

    table = reg.effect(idata, "alc_level")
    np.testing.assert_allclose(ax.lines[0].get_ydata(), table["mean"])
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(ends, table[["lower", "upper"]])
    assert shown(ax.get_xticklabels()) == list("1234") and table["mean"].is_monotonic_increasing
    assert ax.get_ylabel() == "probability of cases\nwith 89% intervals"
    assert_nothing_is_clipped(ax)


def test_the_wage_curve_by_sex_from_frame_to_figure():
    wages = load("cps1985").eval("sex = female").replace({"sex": {0: "_men", 1: r"$\women$"}})
    reg = fp.Regression("log(wage) ~ bs(age, df=4) * sex + education", wages)
    idata = reg.sample(random_seed=1, quiet=True)
    ax = plots.plot_effect(reg, idata, "age", by="sex")

    assert shown(ax.get_legend().get_texts()) == [r"$\women$", "_men"]
    women, men = (line.get_ydata() for line in ax.lines)
    np.testing.assert_allclose(np.r_[women, men], reg.effect(idata, "age", by="sex")["mean"])
    assert 0.2 < (men - women)[20:35].mean() < 0.4 and len(ax.collections) == 2
    assert_nothing_is_clipped(ax)


def test_the_veteran_survival_curves_from_frame_to_figure():
    veteran, family = load("veteran"), fp.families.cox("status", strata="trt")
    reg = fp.Regression("time ~ karno + age", veteran, family=family)
    patients = pd.DataFrame({"karno": [40, 80], "age": 60, "trt": 1}, ["frail", "well"])
    ax = plots.plot_survival(reg, reg.sample(random_seed=1, quiet=True), patients)

    assert shown(ax.get_legend().get_texts()) == ["frail", "well"]
    curves = [line.get_ydata() for line in ax.lines]
    np.testing.assert_allclose(curves, reg.find_map().survival(patients), atol=0.04)
    assert_nothing_is_clipped(ax)
