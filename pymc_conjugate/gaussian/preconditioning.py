"""An affine change of coordinates that keeps the Gram matrix well conditioned.

Forming a Gram matrix squares the condition number, so large means and collinear columns cause
cancellation. Transforming the rows by an approximate Cholesky factor, and forming the Gram matrix
again, removes it. This is the idea of CholeskyQR2 and of its shifted variant.

Fukaya, T., Kannan, R., Nakatsukasa, Y., Yamamoto, Y. and Yanagisawa, Y. (2020). Shifted Cholesky QR
for computing the QR factorization of ill-conditioned matrices. SIAM J. Sci. Comput. 42(1).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy
from scipy.sparse import csr_array, eye_array

from pymc_conjugate.errors import PrecisionError
from pymc_conjugate.gaussian.elimination import plan_elimination
from pymc_conjugate.gaussian.factor import CholeskyFactor
from pymc_conjugate.gaussian.ordering import choose_ordering
from pymc_conjugate.gaussian.system import LinearSolution, LinearSystem
from pymc_conjugate.rounding import PRECONDITIONING_AMPLIFICATION, TARGET_AMPLIFICATION

_MAX_ITERATIONS = 4
# A coordinate is orthogonalised if its diagonal entry exceeds its pivot by more than this factor.
_MAX_PIVOT_RATIO = 100.0
# A column whose norm falls by this factor on orthogonalisation is linearly dependent on the others.
_RANK_TOLERANCE = 1e-13
_DIAGONAL_SHIFT = 1e-13
# An intercept's pivot ratio grows with the number of rows, and so does the cost of rebuilding them.
_LARGE_ENTRY_COUNT = 1_000_000
_SINGULAR_REASON = "its precision matrix is singular to working precision"


class RankDeficiencyError(PrecisionError):
    """The columns of a system are linearly dependent to working precision."""


class AffineTransform(NamedTuple):
    """The map ``shift + mixing @ coordinates``. ``mixing`` has determinant 1 or -1."""

    shift: np.ndarray
    mixing: csr_array

    def compose(self, inner: AffineTransform) -> AffineTransform:
        """Return the transform that applies ``inner`` and then this one."""
        return AffineTransform(self.shift + self.mixing @ inner.shift, self.mixing @ inner.mixing)

    def apply_inverse(self, values: np.ndarray) -> np.ndarray:
        """Return the coordinates that map to ``values``, of shape (coordinate, batch)."""
        return scipy.sparse.linalg.splu(self.mixing.tocsc()).solve(values - self.shift[:, None])


def precondition[S: LinearSystem](
    system: S,
    factorize: Callable[[S], LinearSolution],
    transform: Callable[[S, AffineTransform], S],
    floor: float,
) -> S:
    """Change coordinates until the error amplification at one point is acceptable.

    Parameters
    ----------
    system : LinearSystem
    factorize : callable
        Factors a system at that point.
    transform : callable
        Rebuilds a system from its rows, with the transform of new coordinates in place of its own.
    floor : float
        As in `LinearSolution.compute_error_amplification`.

    Raises
    ------
    RankDeficiencyError
        If the rows do not determine all coordinates.
    """
    identity, norm_bounds = eye_array(system.partition.output_count), None
    for _ in range(_MAX_ITERATIONS):
        solution = factorize(system)
        if not np.isfinite(solution.products).all():
            return system
        diagonal = (system.diagonal_map @ solution.products)[: system.partition.size, 0]
        # The norm that each column would have without cancellation.
        norm_bounds = np.sqrt(diagonal) if norm_bounds is None else norm_bounds
        if np.any(np.sqrt(diagonal) <= _RANK_TOLERANCE * norm_bounds):
            raise RankDeficiencyError(_SINGULAR_REASON)
        band_amplification = np.max(solution.estimate_band_amplification())
        keeps_band = bool(band_amplification <= PRECONDITIONING_AMPLIFICATION)
        target = max(TARGET_AMPLIFICATION, 2 * band_amplification if keeps_band else 0.0)
        if system.row_entry_count > _LARGE_ENTRY_COUNT and _has_accurate_residual(solution, floor):
            target = max(target, PRECONDITIONING_AMPLIFICATION)
        if solution.compute_error_amplification(floor)[0] <= target:
            return system
        shift, mixing = _compute_orthogonalization(solution, diagonal, keeps_band)
        norm_bounds = abs(mixing).T @ norm_bounds
        mixing = scipy.sparse.kron(mixing, identity, format="csr")
        system = transform(system, AffineTransform(shift, mixing))
    return system


def _has_accurate_residual(solution: LinearSolution, floor: float) -> bool:
    partition = solution.system.partition
    ratios = solution.compute_pivot_ratios(floor)[partition.size - partition.node_count :]
    return bool(np.all(ratios <= TARGET_AMPLIFICATION))


def _compute_orthogonalization(
    solution: LinearSolution, diagonal: np.ndarray, keeps_band: bool
) -> tuple[np.ndarray, csr_array]:
    """Return an approximate posterior mean, and a matrix that decorrelates collinear columns."""
    system = solution.system
    partition, (keys, entry_map, _) = system.partition, system.assembly
    # Every transform gives the same posterior, so a diagonal shift introduces no bias. It keeps
    # the matrix positive definite where rounding has made it singular.
    entries = entry_map @ solution.products
    entries[keys % (partition.node_count + 1) == 0] *= 1.0 + _DIAGONAL_SHIFT * np.sqrt(len(keys))
    identity, ordering = eye_array(len(keys), format="csr"), system.ordering
    if ordering.band and not keeps_band:
        ordering = choose_ordering(keys, partition.size, partition.node_count)
    plan = plan_elimination(keys, identity, ordering, partition)
    with np.errstate(all="ignore"):
        factor = CholeskyFactor(plan, entries)
    is_collinear = np.zeros(partition.size, dtype=bool)
    for nodes, pivots in factor.iterate_pivots(omits_band=True):
        is_collinear[nodes] = diagonal[nodes] > _MAX_PIVOT_RATIO * pivots[:, 0]
    mean = factor.compute_mean().ravel()
    if not np.isfinite(mean).all():
        raise PrecisionError(_SINGULAR_REASON)
    return mean, factor.build_decorrelation(is_collinear)
