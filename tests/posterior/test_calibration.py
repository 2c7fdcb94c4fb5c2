"""A reduced run of the simulation-based calibration in benchmarks/."""

import pytest

from benchmarks import calibration, inclusion, pooling
from benchmarks.calibration import smallest_p_value

pytestmark = pytest.mark.slow
EXPERIMENTS = calibration.EXPERIMENTS | inclusion.EXPERIMENTS
FAULTS = calibration.FAULTS | inclusion.FAULTS


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_posteriors_are_calibrated(name):
    assert smallest_p_value(EXPERIMENTS[name](), 150)[0] > 1e-4


@pytest.mark.parametrize("name", FAULTS)
def test_a_missing_term_is_caught(name):
    # The fault in select() is the fainter, and needs the benchmark's full run to show.
    replications = 500 if name in inclusion.FAULTS else 150
    assert smallest_p_value(FAULTS[name](), replications)[0] < 1e-4


@pytest.mark.parametrize("name", pooling.EXPERIMENTS)
def test_projected_priors_are_calibrated(name):
    divergences = []
    assert smallest_p_value(pooling.EXPERIMENTS[name](divergences), 150)[0] > 1e-4
    assert sum(divergences) < 0.001 * 150 * 2 * calibration.KEPT * calibration.THIN
