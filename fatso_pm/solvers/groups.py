"""The program of a penalty on whole terms. See docs/mathematics.md, "Modes of whole terms"."""

from contextlib import suppress
from typing import override

import numpy as np

from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import ConvergenceError
from fatso_pm.penalty import Penalty
from fatso_pm.solvers.group_descent import BlockDescent
from fatso_pm.solvers.group_planes import TurningPlanes
from fatso_pm.solvers.polyhedral import Hinges, Program, Solution
from fatso_pm.solvers.quadratic import Quadratic


class GroupProgram(Program):
    """A `Program` whose penalty has its corners where a whole group is zero.

    It is ``separable`` only if every rule bounds a coefficient that stands alone.
    """

    def __init__(self, rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None) -> None:
        super().__init__(rules, penalty, hinges)
        assert penalty.groups is not None
        self.separable &= bool(penalty.groups.is_plain[rules.involved].all())

    @override
    def solve(self, quadratic: Quadratic, k: float, start: np.ndarray | Solution) -> Solution:
        if k == 0:
            return super().solve(quadratic, k, start)
        if self.separable:
            with suppress(ConvergenceError):  # the planes are slower, but cope with collinearity
                return BlockDescent(self, quadratic, k, start).solve()
        return TurningPlanes(self, quadratic, k, start).solve()


def make_program(rules: ConstraintSet, penalty: Penalty, hinges: Hinges | None) -> Program:
    """Return the program that suits a penalty."""
    return (Program if penalty.groups is None else GroupProgram)(rules, penalty, hinges)
