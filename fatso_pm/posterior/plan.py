"""Everything about a regression's posterior that is worked out before a density is built."""

from functools import cached_property

import numpy as np

from fatso_pm.constraints.feasibility import is_bounded, require_point
from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.errors import NoModeError
from fatso_pm.posterior.approximation import Approximation
from fatso_pm.posterior.hyperpriors import Hyperpriors, unknown_parameters
from fatso_pm.posterior.shrinkage import Shrinkage, as_density
from fatso_pm.solvers.existence import require_proper
from fatso_pm.transforms.chart import require_chartable, require_density


class Posterior:
    """The checked parts of a posterior. `build_model` makes the PyMC model that defines it.

    The first ``size`` coefficients form one variable, under the ``rules``. That is ``beta``, unless
    rules or the user's prior involve the intercept. It then joins the slopes in ``coefficients``,
    and ``beta`` is a slice of that.
    """

    def __init__(self, hyper: Hyperpriors) -> None:
        self.hyper = hyper
        self.problem = problem = hyper.problem
        self._check_arguments()
        rules = problem.all_rules
        if hyper.coefficients:
            from fatso_pm.posterior.given import supports  # PyMC is slow to import

            rules &= supports(problem, hyper.coefficients)
        tied = problem.matrix.intercept and (rules.involved[-1] or problem.p in hyper.coefficients)
        self.size = problem.size if tied else problem.p
        self.rules = rules.restrict(np.arange(self.size))
        if len(rules) > len(problem.all_rules):
            require_point(rules)
        require_chartable(self.rules)
        self._require_proper()
        self.shrinkage = Shrinkage(problem, hyper.mean_working_scale, self.holds_intercept)
        self.approximation = Approximation(hyper, self.shrinkage, self.rules)

    def _check_arguments(self) -> None:
        require_density(self.problem.rules)
        self.hyper.require_observations()
        for name, dist in self.hyper.parameters.items():
            from fatso_pm.distributions.support import support_of

            if support_of(dist).lower < 0:
                raise ValueError(
                    f"other_priors[{name!r}] must be a distribution on positive numbers."
                )

    @cached_property
    def has_proper_prior(self) -> bool:
        """Whether the prior can be normalised, on its own or within the rules."""
        if not as_density(self.problem.prior).improper_because:
            return True
        return is_bounded(self.rules, self.problem.penalised[: self.size])

    def _require_proper(self) -> None:
        problem = self.problem
        if self.has_proper_prior:
            return
        if problem.prior.learned:
            raise ValueError(
                f"{problem.prior.improper_because} An improper prior cannot learn its strength: "
                "give `lam` or `k`."
            )
        try:
            require_proper(problem, problem.p in self.hyper.coefficients)
        except NoModeError as error:
            raise ValueError(f"The posterior is improper under {problem.prior}. {error}") from None

    @property
    def holds_intercept(self) -> bool:
        """Whether the intercept is part of the coefficients' variable."""
        return self.size > self.problem.p

    @property
    def separate_intercept(self) -> bool:
        """Whether the intercept is a variable of its own."""
        return self.size < self.problem.size

    @property
    def variable_name(self) -> str:
        """The name of the coefficients' variable."""
        return "coefficients" if self.holds_intercept else "beta"

    @property
    def free_variables(self) -> list[str]:
        """The names of the model's free variables."""
        names = [*unknown_parameters(self.problem), self.variable_name]
        return [*names, INTERCEPT] if self.separate_intercept else names

    @property
    def derived_variables(self) -> list[str]:
        """The names of the model's deterministic variables."""
        return ["beta", INTERCEPT] if self.holds_intercept else []

    @property
    def random_scale(self) -> bool:
        """Whether the prior's scale is learned, or follows an unknown sigma through ``k``."""
        problem = self.problem
        return problem.prior.learned or bool(problem.prior.k and problem.has_unknown_sigma)

    @cached_property
    def lost_dimensions(self) -> int:
        """How many dimensions equalities take from the penalised coefficients."""
        chart, problem = self.approximation.chart, self.problem
        return problem.n_penalised - chart.projected_dimension(problem.penalised[: self.size])

    @property
    def dimensions(self) -> int:
        """The number of dimensions that the prior's normaliser counts."""
        problem = self.problem
        if self.shrinkage.prior.improper_because and problem.differences is not None:
            return problem.differences.shape[0] - self.lost_dimensions
        return problem.n_penalised - self.lost_dimensions
