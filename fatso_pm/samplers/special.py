"""Special functions for compiled code."""

import math

from fatso_pm.compiling import kernel

ERFCX_SERIES = 25.0  # from here exp(x**2) nears overflow, and five terms are exact to rounding


@kernel()
def softplus(a: float) -> tuple[float, float]:
    """Return ``log(1 + exp(a))`` and its slope, the logistic function."""
    small = math.exp(-abs(a))
    return max(a, 0.0) + math.log1p(small), (1.0 if a > 0 else small) / (1.0 + small)


@kernel(error_model="numpy")
def erfcx(x: float) -> float:
    """Return ``exp(x**2) * erfc(x)``."""
    if x < ERFCX_SERIES:
        return math.exp(x * x) * math.erfc(x)
    r = 0.5 / (x * x)
    return (1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r)))) / (x * math.sqrt(math.pi))
