"""FATSO's norm, its volume and its parameters."""

import math

import numpy as np
import pytest

from fatso_pm import geometry


@pytest.mark.parametrize(
    "p, kappa, expected",
    [
        (3, 4.5, 1.7324962522655551),
        (8, 12, 6.379313011259589),
        (20, 30, 18.184802089864263),
        (20, 3, -21.633019646776777),
        (100, 150, 99.06248780740664),
        (100, 3, -255.321856526237),
    ],
)
def test_volume_table(p, kappa, expected):
    ratio = math.sqrt(1 + kappa)
    assert geometry.log_volume(p, ratio) + p * math.log(ratio - 1) == pytest.approx(
        expected, abs=1e-11
    )


@pytest.mark.parametrize("p", [1, 2, 50, 100_000])
def test_volume_runs_from_the_l1_to_the_l2_ball(p):
    assert geometry.log_volume(p, 1 + 1e-12) == pytest.approx(p * math.log(2) - math.lgamma(p + 1))
    assert geometry.log_volume(p, 1e13) == pytest.approx(
        p / 2 * math.log(math.pi) - math.lgamma(p / 2 + 1)
    )


def test_alpha_and_conversions():
    rng = np.random.default_rng(0)
    for p in (1, 2, 7, 300):
        beta, spelled = rng.normal(size=p), geometry.selectivity(p, m=rng.uniform(1.1, 9))
        alpha = geometry.alpha(beta, m=spelled.m)
        assert ((np.abs(beta) + alpha) ** 2).sum() == pytest.approx(spelled.rho**2 * p * alpha**2)
        for name, value in spelled._asdict().items():
            assert geometry.selectivity(p, **{name: value}) == pytest.approx(spelled)
    assert geometry.selectivity(2, m=3).ratio == pytest.approx(3)
