"""The priors that the compiled density has a term for.

Compiled code reads these numbers, so this file counts towards the fingerprint in
`fatso_pm.compiling`.
"""

from enum import IntEnum


class PriorTerm(IntEnum):
    """Each has one function in `fatso_pm.samplers.priors`, which reads the `PenaltyWeights`."""

    FLAT = 1
    FATSO = 2
    NET = 3  # any mix of absolute values, squares and absolute differences
