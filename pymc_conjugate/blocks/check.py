"""Check a block against PyMC's own log density before it is used."""

import numpy as np

from pymc_conjugate.arrays import Array, ArrayOrFloat, Shape
from pymc_conjugate.blocks.base import Block, format_names
from pymc_conjugate.errors import OUTSIDE_DOMAIN, DomainError, InferenceError, PrecisionError
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.reference import compute_reference_logp
from pymc_conjugate.rounding import MAX_AMPLIFICATION

CHECK_POINT_COUNT = 3
_ABSOLUTE_TOLERANCE, _RELATIVE_TOLERANCE, _ROUNDING_TOLERANCE = 1e-6, 1e-9, 1e-14


class _InteriorRandom(Random):
    """Draws that avoid the boundary of the support, where densities are infinite."""

    def gamma(self, shape: ArrayOrFloat, size: Shape) -> Array:
        return super().gamma(shape + 1.0, size)

    def beta(self, alpha: ArrayOrFloat, beta: ArrayOrFloat, size: Shape) -> Array:
        return np.clip(super().beta(alpha + 1.0, beta + 1.0, size), 1e-15, 1 - 1e-15)

    def dirichlet(self, a: Array, size: Shape) -> Array:
        return super().dirichlet(a + 1.0, size)


def _make_domain_error(block: Block) -> InferenceError:
    return DomainError(f"among {format_names(block.terms)}, {OUTSIDE_DOMAIN}")


def check_block(block: Block, point: EvaluationContext, rng: np.random.Generator) -> None:
    """Raise unless marginal times conditional is the model's density at some random points."""
    with np.errstate(all="ignore"):
        conditional = block.condition_on(point)
        if not block.parents and conditional.error_amplification[0] > MAX_AMPLIFICATION:
            raise PrecisionError("its precision matrix is singular to working precision")
        try:
            point = point.with_values(conditional.draw(_InteriorRandom(rng), CHECK_POINT_COUNT))
        except ValueError:
            raise _make_domain_error(block) from None
        actual = conditional.log_marginal + conditional.logp(point)
        amplified = conditional.error_amplification * (1.0 + np.abs(actual))
    # Rewriting is slow, and is needed only where the graph as written overflows or cancels.
    for rewrite in False, True:
        expected, magnitude, cancellation = compute_reference_logp(
            block.graph, block.terms, point.values, rewrite=rewrite
        )
        is_possible = np.isfinite(np.broadcast_to(expected, CHECK_POINT_COUNT))
        tolerance = (
            _ABSOLUTE_TOLERANCE
            + _RELATIVE_TOLERANCE * magnitude
            + _ROUNDING_TOLERANCE * (cancellation + amplified)
        )
        with np.errstate(invalid="ignore"):
            is_close = (np.abs(actual - expected) <= tolerance) & np.isfinite(tolerance)
        if is_possible.any() and np.all(is_close | ~is_possible):
            return
    if not is_possible.any():
        raise _make_domain_error(block)
    raise PrecisionError("its closed form did not match PyMC's log density, so it is not used")
