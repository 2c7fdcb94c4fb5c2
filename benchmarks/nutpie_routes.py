"""The same compiled density through nutpie's public interface, and through C callbacks."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numba
import numpy as np
import nutpie
from nutpie.compiled_pyfunc import from_pyfunc

import fatso_pm as fp
from benchmarks.datasets import read, simulate
from benchmarks.report import duration, figure, in_turns
from fatso_pm.posterior.compiled import describe, free_coordinates
from fatso_pm.samplers import nutpie_private
from fatso_pm.samplers.density import Density, log_density
from fatso_pm.samplers.records import pack

TARGET_ACCEPT = 0.85


@numba.njit(nogil=True)
def _logp(record: np.ndarray, theta: np.ndarray, gradient: np.ndarray) -> float:
    return log_density(record[0], theta, gradient, None, None)[0]


def _public(density: Density, size: int, **options: Any) -> None:
    """Sample with the least Python that the interface allows. It does not even map draws back."""
    packed = pack(density)
    # This overload is chosen once, so that no call pays for numba's dispatch on the record's type.
    _logp(packed.record, np.zeros(size), np.empty(size))
    logp = _logp.get_overload(_logp.signatures[0])

    def make_logp() -> Callable:
        gradient = np.empty(size)
        return lambda theta: (logp(packed.record, theta, gradient), gradient)

    def make_expand(*seeds: int) -> Callable:
        return lambda theta: {"theta": theta}

    model = from_pyfunc(size, make_logp, make_expand, [np.dtype(float)], [(size,)], ["theta"])
    nutpie.sample(model, progress_bar=False, save_warmup=False, **options)


def rows() -> Iterator[list[str]]:
    """Time 4 chains of 1,000 draws each way."""
    designs = {
        "prostate": read("prostate_1996", "lpsa"),
        "20,000 × 50": simulate(20_000, 50),
        "120 × 200": simulate(120, 200),
    }
    for label, data in designs.items():
        posterior = fp.Regression.from_arrays(*data)._posterior
        size = posterior.approximation.chart.dimension + len(free_coordinates(posterior))
        model = describe(posterior, TARGET_ACCEPT), size
        for cores in (1, 2):
            options = {"chains": 4, "cores": cores, "seed": 0, "target_accept": TARGET_ACCEPT}
            runs = [partial(route, *model, **options) for route in (nutpie_private.sample, _public)]
            private, public = in_turns(*runs, rounds=3)
            yield [label, str(cores), duration(private), duration(public), figure(public / private)]
