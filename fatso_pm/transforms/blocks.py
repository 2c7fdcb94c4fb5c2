"""The inverse and the determinant of a matrix that falls apart into blocks."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components


def inverse_and_log_det(matrix: Any) -> tuple[Any, float]:
    """Return the inverse, sparse if the matrix is, and the log of the determinant's size."""
    if not sparse.issparse(matrix):
        return np.linalg.inv(matrix), float(np.linalg.slogdet(matrix).logabsdet)
    _, component = connected_components(matrix, directed=False)
    sizes = np.bincount(component)
    alone = np.flatnonzero(sizes[component] == 1)
    diagonal, matrix = matrix.diagonal()[alone], matrix.tocsr()
    order, blocks = [alone], [sparse.diags_array(1 / diagonal)]
    log_det = np.log(np.abs(diagonal)).sum()
    for number in np.flatnonzero(sizes > 1):
        own = np.flatnonzero(component == number)
        inverse, block_log_det = inverse_and_log_det(matrix[own][:, own].toarray())
        order.append(own)
        blocks.append(sparse.coo_array(inverse))
        log_det += block_log_det
    back = np.argsort(np.concatenate(order))
    return sparse.block_diag(blocks, format="csr")[back][:, back], float(log_det)
