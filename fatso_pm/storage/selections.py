"""A `Selection` as plain values. Most of its draws are zeros, so they are kept sparse."""

from scipy import sparse

from fatso_pm.results import Selection
from fatso_pm.results.settling import Draws
from fatso_pm.storage.documents import Plain, read_matrix, write_matrix
from fatso_pm.storage.problems import read_problem, write_problem


def write_selection(found: Selection) -> Plain:
    """Return the draws, with their problem."""
    chains, draws, p = found.draws.beta.shape
    return {
        "problem": write_problem(found.problem),
        "shape": [chains, draws, p],
        "beta": write_matrix(sparse.csr_array(found.draws.beta.reshape(-1, p))),
        "scalars": found.draws.scalars,
        "sweeps_per_draw": found.draws.sweeps_per_draw,
        "rate": found.rate,
        "kept_by": found.kept_by,
    }


def read_selection(plain: Plain) -> Selection:
    """Invert `write_selection`."""
    beta = read_matrix(plain["beta"]).toarray().reshape(plain["shape"])
    draws = Draws(beta, plain["scalars"], plain["sweeps_per_draw"])
    return Selection(read_problem(plain["problem"]), draws, plain["rate"], plain["kept_by"])
