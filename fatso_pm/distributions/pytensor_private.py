"""Every private or undocumented name of PyTensor that the package uses.

A release of PyTensor may move any of them without notice, and then only this module has to follow.
"""

from collections.abc import Callable

from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.dispatch.basic import (
    numba_funcify,
    numba_njit,
    register_funcify_default_op_cache_key,
)
from pytensor.link.numba.dispatch.random import numba_core_rv_funcify
from pytensor.tensor.basic import infer_static_shape
from pytensor.tensor.random.utils import normalize_size_param

# These are passed on under PyTensor's own names.
__all__ = [
    "infer_static_shape",  # finds the lengths in a symbolic shape that are constants
    "normalize_size_param",  # turns any spelling of a size into an input of a random Op
    "numba_njit",  # compiles with the options of PyTensor's own functions
]

# Decorators that take the class of an Op, and give PyTensor one version of it.
register_vectorize = _vectorize_node.register  # for inputs with batch axes
register_numba = numba_funcify.register  # for numba, compiled anew in each process
register_cached_numba = register_funcify_default_op_cache_key  # for numba, kept on disk
register_numba_sampler = numba_core_rv_funcify.register  # one draw of a random Op, for numba


def register_jax_sampler(op_class: type) -> Callable:
    """Return the decorator that gives a random Op its draws under JAX."""
    # This imports JAX, which is optional.
    from pytensor.link.jax.dispatch.random import jax_sample_fn

    return jax_sample_fn.register(op_class)
