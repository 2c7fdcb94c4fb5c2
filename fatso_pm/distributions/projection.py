"""The softened projection as a PyTensor Op."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph.basic import Apply
from pytensor.graph.op import Op

from fatso_pm.compiling import KERNEL_VERSION
from fatso_pm.distributions.pytensor_private import numba_njit, register_cached_numba
from fatso_pm.linalg import add_multiple
from fatso_pm.transforms.projection import soft_projection


class SoftProjection(Op):
    """Computes `soft_projection`. Only its first two outputs are differentiable.

    They depend on ``G`` through ``Q = G G'`` alone, so the gradient goes to ``Q``.
    """

    __props__ = ()
    gufunc_signature = "(m,d),(m,m),(m)->(m),(),(m),(m),(m,m),()"

    def make_node(self, G: Any, Q: Any, w: Any) -> Apply:
        inputs = [pt.as_tensor(value).astype("float64") for value in (G, Q, w)]
        kinds = [pt.dvector, pt.dscalar, pt.dvector, pt.dvector, pt.dmatrix, pt.dscalar]
        return Apply(self, inputs, [kind() for kind in kinds])

    def perform(self, node: Apply, inputs: list, outputs: list) -> None:
        *results, F, sign = soft_projection(*(np.array(value, order="C") for value in inputs))
        results += [np.pad(F, ((0, F.shape[1] - len(F)), (0, 0))), sign]
        for output, result in zip(outputs, results, strict=True):
            output[0] = np.asarray(result)

    def infer_shape(self, *args: Any) -> list:
        m = args[-1][2]
        return [m, (), m, m, m + m, ()]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list:
        push, _, gradient, diagonal, F, sign = outputs
        in_push, in_log_det = cotangents[:2]
        in_w, in_gram = pt.zeros_like(inputs[2]), pt.zeros_like(inputs[1])
        if not isinstance(in_push.type, DisconnectedType):
            in_w -= diagonal * in_push + sign * pt.dot(pt.dot(F, in_push), F)
        if not isinstance(in_log_det.type, DisconnectedType):
            in_w += in_log_det * gradient
            in_gram -= in_log_det * (pt.diag(diagonal) + sign * F.T @ F)
        # A change in Q acts on the push as a change of dQ @ push in w would.
        return [pt.zeros_like(inputs[0]), in_gram + pt.outer(in_w, push), in_w]


@register_cached_numba(SoftProjection)
def _numba_projection(op: SoftProjection, node: Apply, **kwargs: Any) -> tuple[Any, int]:
    @numba_njit
    def project(G: np.ndarray, Q: np.ndarray, w: np.ndarray) -> tuple:
        push, log_det, gradient, diagonal, F, sign = soft_projection(G.copy(), Q.copy(), w.copy())
        square = np.zeros((len(w), len(w)))
        for i in range(len(F)):
            add_multiple(square[i], 1.0, F[i], len(w))
        return push, np.asarray(log_det), gradient, diagonal, square, np.asarray(sign)

    return project, KERNEL_VERSION


def project(G: Any, Q: Any, w: Any) -> tuple[Any, Any]:
    """Return the push of each row and the log Jacobian, for slacks ``w`` on the last axis."""
    op = SoftProjection() if w.ndim == 1 else pt.blockwise.Blockwise(SoftProjection())
    return op(G, Q, w)[:2]
