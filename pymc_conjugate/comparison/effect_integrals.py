"""Leave-out densities with a few Gaussian effects integrated out, given the rest of each draw.

The density is the ratio of two integrals over the effects, with and without the left-out rows. Each
uses a shifted lattice rule (Cranley and Patterson 1976, SIAM Journal on Numerical Analysis 13(6)),
mapped to a Gaussian approximation of its integrand.

The first lattice is shifted to contain the draw itself, which makes the reciprocal of its estimate
unbiased. The second has a random shift. So the importance weight, the reciprocal of the density, is
unbiased for any number of nodes. Quadrature error only adds to its variance, which Pareto k
diagnoses. A fixed Gauss-Hermite rule would be biased where the likelihood is sharp, with no sign.
"""

from functools import cache

import numpy as np
import scipy
from scipy.sparse import csr_array

from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.chunking import iterate_chunks
from pymc_conjugate.comparison.effect_rows import EffectRows, RowValues, Sites
from pymc_conjugate.formulas import linalg
from pymc_conjugate.formulas.scatter import build_scatter_matrix
from pymc_conjugate.formulas.special import LOG_2PI
from pymc_conjugate.gaussian.rows import multiply_scalar_factors
from pymc_conjugate.graph.context import EvaluationContext

# Primes, for one effect, two effects, and so on.
_NODE_COUNTS = 11, 23, 37, 67
# The nodes follow a logistic distribution, with heavier tails than the Gaussian approximation.
_LOGISTIC_SCALE = 0.75
_FITTING_ROUNDS, _DAMPING = 20, 0.7
_CHUNK_ELEMENTS = 1 << 17


@cache
def _build_lattice(dimension: int) -> np.ndarray:
    """Return the Korobov lattice with the least worst-case error, with shape (node, dimension)."""
    count = _NODE_COUNTS[min(dimension, len(_NODE_COUNTS)) - 1]
    generators = np.array([[pow(a, k, count) for k in range(dimension)] for a in range(1, count)])
    lattices = np.arange(count)[:, None] * generators[:, None] % count / count
    errors = (1 + 2 * (lattices**2 - lattices + 1 / 6)).prod(axis=2).mean(axis=1)
    return lattices[errors.round(12).argmin()]


class EffectIntegrals:
    """The densities of some *units*, each of which is an observation or a group of them.

    Parameters
    ----------
    rows : EffectRows
    coordinates : ndarray of shape (unit, dimension)
        The effects that are integrated out for each unit.
    row_units : ndarray of shape (row,)
        The unit in which each row is left out, or -1.
    sample : EvaluationContext
        A few draws, at which the Gaussian approximations are fitted.

    Attributes
    ----------
    has_failed : ndarray of shape (unit,)
        Whether a density was not finite at some draw. It was then replaced by 0.
    """

    def __init__(
        self,
        rows: EffectRows,
        coordinates: np.ndarray,
        row_units: np.ndarray,
        sample: EvaluationContext,
    ) -> None:
        (count, dimension), (left_out,) = coordinates.shape, np.nonzero(row_units >= 0)
        incidence, size = rows.compute_incidence(), rows.design.coordinate_count
        indices = coordinates.ravel(), np.arange(count).repeat(dimension)
        involved = incidence @ csr_array((np.ones(coordinates.size), indices), (size, count))
        involved += csr_array(
            (np.ones(len(left_out)), (left_out, row_units[left_out])), involved.shape
        )
        row, unit = involved.nonzero()
        # The integrals with all rows come first, then those without the left-out rows.
        is_kept = row_units[row] != unit
        row, integral = np.append(row, row[is_kept]), np.append(unit, unit[is_kept] + count)
        order = np.argsort(row, kind="stable")
        self._rows, self._integral = rows.take(row[order]), integral[order]
        self._sum = build_scatter_matrix(self._integral, 2 * count)
        likelihood_integrals = self._integral[: self._rows.likelihood_count]
        self._is_gaussian = np.bincount(likelihood_integrals, minlength=2 * count) == 0
        self._loading_map = self._rows.build_loading_map(coordinates[self._integral % count])
        self._lattice, self._rng = _build_lattice(dimension), np.random.default_rng(0)
        self._sites = self._fit_sites(self._rows.evaluate(sample))
        self.has_failed = np.zeros(count, dtype=bool)

    def _compute_loadings(self, values: RowValues) -> np.ndarray:
        """Return each row's coefficients on its effects, with shape (row, dimension, draw)."""
        factors = multiply_scalar_factors(values.scalar_factors, self._rows.features.factor_indices)
        loadings = np.asarray(self._loading_map @ factors)
        return loadings.reshape(len(self._integral), -1, loadings.shape[1])

    def _sum_rows(self, x: np.ndarray) -> np.ndarray:
        """Sum the first axis by integral, and move the last axis, the draw, to second place."""
        return np.moveaxis((self._sum @ x.reshape(len(x), -1)).reshape(-1, *x.shape[1:]), -1, 1)

    def _approximate(
        self, sites: Sites, expressions: np.ndarray, loadings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Change variables to scores that are standard normal under ``sites``.

        Returns the expressions at zero scores, their coefficients on the scores, the scores of the
        draw with shape (integral, dimension, draw), and the log Jacobian.
        """
        weighted = sites.precision[..., None] * loadings
        precision = np.stack(
            [self._sum_rows(weighted * x[:, None]) for x in loadings.swapaxes(0, 1)], -1
        )
        slopes = sites.slope - sites.precision * (expressions - sites.centre)
        gradient = self._sum_rows(loadings * slopes[:, None])
        factor = linalg.cholesky(precision)
        inverse = linalg.solve_lower(
            factor, np.broadcast_to(np.eye(factor.shape[-1]), factor.shape)
        )
        scores = -np.einsum("ubij,ubj->uib", inverse, gradient)
        coefficients = np.zeros((*loadings.shape[:2], expressions.shape[1]))
        for axis, column in enumerate(np.ascontiguousarray(inverse.transpose(3, 0, 2, 1))):
            coefficients += column[self._integral] * loadings[:, axis, None]
        centre = expressions - (coefficients * scores[self._integral]).sum(axis=1)
        return centre, coefficients, scores, -linalg.log_det(factor)

    def _fit_sites(self, values: RowValues) -> Sites:
        """Move each site to its row's distribution under the integrand, by damped Newton steps."""
        expressions, _, parameters = values
        loadings = self._compute_loadings(values)
        centre, sd = expressions.mean(axis=1, keepdims=True), expressions.std(axis=1, keepdims=True)
        step = np.zeros_like(centre)
        for _ in range(_FITTING_ROUNDS):
            sites = self._rows.fit_sites(centre, sd, parameters)
            means, coefficients, _, _ = self._approximate(sites, expressions, loadings)
            variance = means.var(axis=1) + (coefficients**2).sum(axis=1).mean(axis=1)
            sd = np.sqrt(sd * np.sqrt(np.nan_to_num(variance[:, None])))
            proposed = _DAMPING * np.nan_to_num(means.mean(axis=1, keepdims=True) - centre)
            # The trust region grows while the steps keep their direction.
            radius = sd + 2 * np.abs(step) * (step * proposed > 0)
            step = np.clip(proposed, -radius, radius)
            centre = centre + step
        return self._rows.fit_sites(centre, sd, parameters)

    def __call__(self, point: EvaluationContext) -> PointwiseDensities:
        """Return the left-out densities in both fields, since fitted ones need no integral."""
        chunks = iterate_chunks(len(point), max(_CHUNK_ELEMENTS / len(self._integral), 4))
        parts = [self._integrate(self._rows.evaluate(point.take(x))) for x in chunks]
        logp = np.subtract(*np.split(np.hstack(parts), 2)).T
        self.has_failed |= ~np.isfinite(logp).all(axis=0)
        return PointwiseDensities(*[np.where(np.isfinite(logp), logp, 0.0)] * 2)

    def _integrate(self, values: RowValues) -> np.ndarray:
        """Return the log of each integral, with shape (integral, draw)."""
        centre, coefficients, first_scores, log_jacobian = self._approximate(
            self._sites, values.expressions, self._compute_loadings(values)
        )
        first_node, count = first_scores / _LOGISTIC_SCALE, len(self.has_failed)
        first_node[count:] = self._rng.logistic(size=first_node[count:].shape)
        shift, (node_count, dimension) = scipy.special.expit(first_node), self._lattice.shape
        terms = np.empty((node_count, 2 * count, centre.shape[1]))
        for index, offset in enumerate(self._lattice):
            uniform = shift + offset[:, None]
            uniform -= uniform >= 1
            # In the far tail, the draw's own node cannot be recovered from `uniform`.
            complement = 1 - uniform if index else scipy.special.expit(-first_node)
            scores = _LOGISTIC_SCALE * (np.log(uniform / complement) if index else first_node)
            expressions = centre + np.einsum("rib,rib->rb", coefficients, scores[self._integral])
            terms[index] = self._sum @ self._rows.compute_logp(expressions, values.parameters)
            terms[index] -= np.log((uniform if index else shift) * complement).sum(axis=1)
        maximum = terms.max(axis=0)
        estimate = maximum + np.log(
            np.exp(terms - maximum).mean(axis=0) * _LOGISTIC_SCALE**dimension
        )
        exact = (dimension * LOG_2PI - self._sum @ centre**2) / 2
        return log_jacobian + np.where(self._is_gaussian[:, None], exact, estimate)
