"""A Gaussian approximation of the latent variables, with one Gaussian site for each row."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from pymc_conjugate.collapsed.latent.model import Hyperparameters, LatentModel
from pymc_conjugate.gaussian.elimination import SystemPartition
from pymc_conjugate.gaussian.sparse import build_csr
from pymc_conjugate.gaussian.system import LinearSolution, LinearSystem


class Sites(NamedTuple):
    """The functions ``-precision * (predictor - target) ** 2 / 2``. Fields have shape (row, 1)."""

    precision: np.ndarray
    target: np.ndarray

    def compute_logp(self, predictor: np.ndarray) -> np.ndarray:
        return -0.5 * self.precision * (predictor - self.target) ** 2

    def compute_slope(self, predictor: np.ndarray) -> np.ndarray:
        return self.precision * (self.target - predictor)


class Marginals(NamedTuple):
    """Each row's predictor under the approximation. Fields have shape (row, 1)."""

    mean: np.ndarray
    sd: np.ndarray


class Quadrature(NamedTuple):
    """A Gauss-Hermite rule for the standard normal distribution."""

    nodes: np.ndarray
    log_weights: np.ndarray


def build_quadrature(node_count: int) -> Quadrature:
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return Quadrature(nodes, np.log(weights / weights.sum()))


_QUADRATURE, _COARSE_QUADRATURE = build_quadrature(9), build_quadrature(3)


class Approximation:
    """The model with ``sites`` in place of its row densities, which is linear-Gaussian.

    The sites do not depend on the hyperparameters, so their Gram matrix is computed once.
    """

    def __init__(self, model: LatentModel, sites: Sites) -> None:
        self.model, self.sites = model, sites
        matrix, coordinate, factor_indices = model.predictor
        # Feature 0 is the constant.
        indptr = np.arange(model.row_count + 1)
        targets = build_csr(sites.target[:, 0], np.zeros(model.row_count), indptr, len(coordinate))
        site_rows = csr_array(diags_array(np.sqrt(sites.precision[:, 0])) @ (matrix - targets))
        partition = SystemPartition(np.zeros(model.size, dtype=int))
        matrices = [*model.gaussian_rows, site_rows]
        self.system = LinearSystem(matrices, coordinate, factor_indices, partition)

    def solve(self, hyperparameters: Hyperparameters) -> LinearSolution:
        return self.system.factorize(hyperparameters.scalar_factors)

    def compute_marginals(self, hyperparameters: Hyperparameters) -> Marginals:
        """Return the predictor's marginals at a single point."""
        solution, predictor = self.solve(hyperparameters), self.model.predictor
        mean = predictor.evaluate(solution.compute_mean()[:, 0], hyperparameters.scalar_factors)
        loadings = predictor.compute_loadings(hyperparameters.scalar_factors, 1, self.model.size)
        sd = np.sqrt(solution.factor.compute_variances(loadings))[:, None]
        # A row that involves no latent variable still needs a nonzero step for differences.
        return Marginals(mean, np.where(sd == 0, 1e-3 * (1 + np.abs(mean)), sd))

    def compute_residuals(self, predictor: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return each row's log density minus its site. It is -inf where it is undefined."""
        logp = self.model.compute_row_densities(predictor, parameters)
        return np.fmax(logp - self.sites.compute_logp(predictor), -np.inf)

    def integrate_rows(
        self, marginals: Marginals, parameters: np.ndarray, quadrature: Quadrature = _QUADRATURE
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Make each row's site exact in turn, and return arrays of shape (row, batch).

        They are the log mean ratio of density to site, and the mean and the variance of the
        standardised predictor.
        """
        (mean, sd), (nodes, log_weights) = marginals, quadrature
        shape = len(mean), len(nodes), max(mean.shape[1], parameters.shape[1])
        # The nodes join the batch axis, so that the row programs run once.
        predictor = np.broadcast_to(mean[:, None] + (sd * nodes)[..., None], shape)
        parameters = np.broadcast_to(parameters[:, None], (len(parameters), *shape[1:]))
        logp = self.compute_residuals(
            *(x.reshape(len(x), shape[1] * shape[2]) for x in (predictor, parameters))
        )
        logp = logp.reshape(shape).transpose(1, 0, 2).copy()
        peak = logp.max(axis=0)
        logp -= peak
        powers = np.exp(log_weights) * nodes ** np.arange(3)[:, None]
        total, first, second = np.tensordot(powers, np.exp(logp, out=logp), 1)
        return peak + np.log(total), first / total, second / total - (first / total) ** 2

    def compute_log_correction(self, marginals: Marginals, parameters: np.ndarray) -> np.ndarray:
        """Return the sum over rows of the log mean ratio of density to site, for each point."""
        return self.integrate_rows(marginals, parameters, _COARSE_QUADRATURE)[0].sum(axis=0)
