"""The plots show the results' own numbers, and labels as they are."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import fatso_pm as fp
from fatso_pm import plots, priors
from tests.kit.oracle import simulate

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
