"""Every private or undocumented name of PyMC that the package uses.

A release of PyMC may move any of them without notice, and then only this module has to follow.
"""

import re
from collections.abc import Callable
from typing import Any

from pymc.distributions.continuous import PositiveContinuous, UnitContinuous
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.dist_math import binomln, normal_lcdf
from pymc.distributions.distribution import _support_point
from pymc.distributions.shape_utils import _change_dist_size, convert_shape, rv_size_is_none
from pymc.distributions.transforms import _default_transform
from pymc.distributions.truncated import TruncatedRV
from pymc.initial_point import make_initial_point_fn
from pymc.logprob.abstract import _logprob
from pymc.logprob.basic import transformed_conditional_logp
from pymc.logprob.utils import replace_rvs_by_values
from pymc.pytensorf import find_rng_nodes, normalize_rng_param, reseed_rngs
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.hmc.base_hmc import BaseHMC
from pymc.util import check_dist_not_registered

# These are passed on under PyMC's own names.
__all__ = [
    "STEP_METHODS",  # the step methods, whose names pm.sample takes as keywords
    "BaseHMC",  # the class whose arguments NUTS takes too
    "CustomDistRV",  # the Op of a pm.CustomDist that is given by functions such as logp
    "CustomSymbolicDistRV",  # the Op of a pm.CustomDist that is built from other distributions
    "PositiveContinuous",  # the Ops that PyMC declares to be on (0, inf)
    "TruncatedRV",  # the Op of a pm.Truncated
    "UnitContinuous",  # the Ops that PyMC declares to be on (0, 1)
    "binomln",  # the log of a binomial coefficient
    "check_dist_not_registered",  # refuses a model's variable where a .dist() is needed
    "convert_shape",  # turns any spelling of a shape into a tuple
    "find_rng_nodes",  # lists the generators in a graph
    "make_initial_point_fn",  # gives a model's starting values, with or without transforms
    "normal_lcdf",  # the normal log CDF, accurate far into the tail
    "normalize_rng_param",  # makes a generator if none is given
    "replace_rvs_by_values",  # rewrites a graph in the variables that a sampler moves
    "reseed_rngs",  # seeds the generators of a compiled function
    "rv_size_is_none",  # says whether a variable's size was left out
    "transformed_conditional_logp",  # each variable's log density, under chosen transforms
]

# Decorators that take the class of an Op, and tell PyMC one thing about its variables.
register_logp = _logprob.register  # the log density
register_support_point = _support_point.register  # where samplers start
register_default_transform = _default_transform.register  # the map from free coordinates
register_resize = _change_dist_size.register  # how to give it another batch shape


def default_transform(rv: Any) -> Any:
    """Return the transform that PyMC would sample a variable through, or None."""
    return _default_transform(rv.owner.op, rv)


def print_name(op: Any) -> str:
    """Return the name under which a printed model shows a distribution."""
    text, _latex = op._print_name
    return text


def set_print_name(op: Any, name: str, remark: str = "") -> None:
    """Set the name under which a printed model shows an Op, or every Op of a class."""
    text, latex = name, rf"\operatorname{{{name}}}"
    if remark:
        # The remark holds the user's labels. PyMC aligns lines at "~", and LaTeX reads the others.
        text += f"[{remark.replace('~', '-')}]"
        plain = re.sub(r"[\\{}$%&#^~]", " ", remark).replace("_", r"\_")
        latex += rf"[\text{{{plain}}}]"
    op._print_name = (text, latex)


def printed_as(name: str) -> Callable[[type], type]:
    """Return `set_print_name` as a decorator for the class of an Op."""

    def decorate(op_class: type) -> type:
        set_print_name(op_class, name)
        return op_class

    return decorate


def untruncated(rv: Any) -> Any:
    """Return the distribution that a `pm.Truncated` one was made from."""
    *inputs, _lower, _upper = rv.owner.inputs
    return rv.owner.op.base_rv_op.make_node(*inputs).default_output()


def truncation_bounds(rv: Any) -> tuple[Any, Any]:
    """Return the lower and the upper bound of a `pm.Truncated` distribution."""
    *_, lower, upper = rv.owner.inputs
    return lower, upper
