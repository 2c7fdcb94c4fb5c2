"""The cases that the compiled density serves. Every other posterior is sampled by PyMC."""

from typing import Any, NamedTuple

from fatso_pm.errors import listing
from fatso_pm.posterior.plan import Posterior
from fatso_pm.transforms.placement import AdaptivePolyhedron, Intervals, Polyhedron

# The families and the priors are the members of `LikelihoodTerm` and `PriorTerm`.
WALLS = {AdaptivePolyhedron, Intervals, Polyhedron}  # at most one of each
OPTIONS = {"draws", "tune", "chains", "cores", "random_seed", "progressbar", "quiet", "nuts"}
NUTS_OPTIONS = {"target_accept"}


class Normal(NamedTuple):
    """The parameters of a normal or half-normal prior."""

    location: float
    scale: float


def _fixed_parameters(dist: Any, op_name: str) -> Normal | None:
    from fatso_pm.distributions.graph import constant_value  # PyMC is slow to import

    if dist.owner.op.name != op_name:
        return None
    location, scale = (constant_value(p) for p in dist.owner.op.dist_params(dist.owner))
    return None if location is None or scale is None else Normal(float(location), float(scale))


def as_normal(dist: Any) -> Normal | None:
    """Return the parameters of a `pm.Normal` with fixed ones, or else None."""
    return _fixed_parameters(dist, "normal")


def as_half_normal(dist: Any) -> Normal | None:
    """Return the parameters of a `pm.HalfNormal` with a fixed scale, or else None."""
    found = _fixed_parameters(dist, "halfnormal")
    return found if found and not found.location else None


def why_not_compiled(posterior: Posterior, options: dict[str, Any]) -> str | None:
    """Return the first reason why the compiled density cannot serve, or None if it can."""
    problem, hyper = posterior.problem, posterior.hyper
    placement = posterior.approximation.placement
    walls = [type(wall) for wall in placement.walls]
    if problem.family.compiled(problem.response) is None or problem.family.unknown_parameter:
        return f"there is no compiled term for the family {problem.family}"
    if posterior.shrinkage.prior.compiled is None:
        return f"there is no compiled term for the prior {problem.prior}"
    if not posterior.rules.convex or not WALLS.issuperset(walls):
        return "the rules are not linear"
    if len(set(walls)) < len(walls):
        return "the rules form several large polyhedra"
    if not placement.chart.dimension:
        return "the rules fix every coefficient"
    others = [name for name, dist in hyper.parameters.items() if not as_half_normal(dist)]
    others += [problem.labels[j] for j, dist in hyper.coefficients.items() if not as_normal(dist)]
    if others:
        return f"the prior of {listing(others)} is not a fixed Normal or HalfNormal"
    if extra := (options.keys() - OPTIONS) | (options["nuts"].keys() - NUTS_OPTIONS):
        return f"only pm.sample takes {listing(sorted(extra))}"
    return None
