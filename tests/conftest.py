"""Settings for every test."""

import matplotlib
import pytest

matplotlib.use("agg")
pytest.register_assert_rewrite("tests.kit")
