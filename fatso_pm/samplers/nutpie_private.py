"""Hand the compiled density to nutpie. All that nutpie does not document is in this file.

nutpie's public way in takes a Python function, which costs several times as much as a small
model's gradient and makes chains wait for each other. So this builds the object that nutpie makes
for a PyMC model, around two C callbacks. That is why `pyproject.toml` caps nutpie's version.
See docs/benchmarks.md, "The way into nutpie".
"""

import math
from functools import cache
from typing import Any

import numpy as np
import nutpie
import xarray as xr
from numba import carray, from_dtype, types
from nutpie.compile_pymc import CompiledPyMCModel

from fatso_pm.compiling import callback
from fatso_pm.samplers.density import Density, Draw, log_density, parts_of
from fatso_pm.samplers.records import pack, record_type

SUCCESS, DIVERGENCE = 0, 3  # nutpie treats a positive code as a divergence
# A stored draw is one vector: the coefficients, and then these three.
SIGMA, SCALE, INTERCEPT = -3, -2, -1
_FLOATS = types.CPointer(types.float64)
_MODEL = types.CPointer(from_dtype(record_type(Density)))


@cache
def callbacks(walls: bool | None, families: bool | None) -> tuple[Any, Any]:
    """Return the callbacks of the density and of a stored draw, for a result of `parts_of`."""

    @callback(types.int64(types.uint64, _FLOATS, _FLOATS, _FLOATS, _MODEL))
    def logp_callback(size: int, theta: Any, gradient: Any, logp: Any, model: Any) -> int:
        """Write the log density and its gradient."""
        d_theta = carray(gradient, size)
        logp[0], _ = log_density(carray(model, 1)[0], carray(theta, size), d_theta, walls, families)
        return SUCCESS if math.isfinite(logp[0] + d_theta.sum()) else DIVERGENCE

    @callback(types.int64(types.uint64, types.uint64, _FLOATS, _FLOATS, _MODEL))
    def expand_callback(size: int, width: int, theta: Any, out: Any, model: Any) -> int:
        """Write the values to store for a draw."""
        _, draw = log_density(
            carray(model, 1)[0], carray(theta, size), np.empty(size), walls, families
        )
        values = carray(out, width)
        for j in range(len(draw.b)):
            values[j] = draw.b[j]
        values[SIGMA], values[SCALE], values[INTERCEPT] = draw.sigma, draw.scale, draw.intercept
        return SUCCESS

    return logp_callback, expand_callback


def sample(density: Density, size: int, **options: Any) -> tuple[xr.DataTree, Draw]:
    """Return nutpie's result for ``size`` free coordinates, and its draws by chain and draw.

    ``options`` are those of `nutpie.sample`.
    """
    packed, (logp_callback, expand_callback) = pack(density), callbacks(*parts_of(density))
    width = density.chart.basis.rows - SIGMA
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=logp_callback,
        compiled_expand_func=expand_callback,
        initial_point_func=lambda seed: np.random.default_rng(seed).uniform(-1, 1, size),
        shared_data={"arrays": packed.arrays},  # alive for as long as nutpie's threads hold this
        shared_var_keys={},
        user_data=packed.record,
        n_expanded=width,
        shape_info=(["values"], [slice(0, width)], [(width,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"values": (width,)},
        _coords={},
    )
    idata = nutpie.sample(model, save_warmup=False, **{"progress_bar": False} | options)
    values = idata["posterior"]["values"].to_numpy()
    return idata, Draw(
        values[..., :SIGMA], values[..., SIGMA], values[..., SCALE], values[..., INTERCEPT]
    )
