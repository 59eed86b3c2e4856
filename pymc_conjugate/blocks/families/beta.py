"""Beta priors on a probability. An exponent of -1 denotes the complement, ``1 - p``."""

from typing import Any, ClassVar

import numpy as np
import scipy
from pymc.distributions import transforms
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import NUMPY, Array, get_namespace
from pymc_conjugate.blocks.families.base import ConjugateFamily, has_bounds
from pymc_conjugate.blocks.likelihood import ConjugacyRule, Likelihood, Location
from pymc_conjugate.dependence import powers
from pymc_conjugate.formulas import counts, likelihoods
from pymc_conjugate.formulas.beta import Beta
from pymc_conjugate.formulas.special import sum_log_rising
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.context import EvaluationContext
from pymc_conjugate.graph.model_graph import ModelGraph


class BetaFamily(ConjugateFamily):
    distribution = Beta
    parameterizations: ClassVar = {
        "Beta": lambda alpha, beta: (alpha, beta),
        "Uniform": lambda lower, upper: (upper, upper),
    }
    rules: ClassVar = {
        "Bernoulli": ConjugacyRule(
            "p",
            1,
            lambda k, p: likelihoods.compute_bernoulli_statistics(k),
            lambda posterior, p: counts.build_beta_binomial(posterior, 1),
        ),
        "Binomial": ConjugacyRule(
            "p",
            1,
            lambda k, n, p: likelihoods.compute_binomial_statistics(k, n),
            lambda posterior, n, p: counts.build_beta_binomial(posterior, n),
        ),
        "Geometric": ConjugacyRule(
            "p",
            1,
            lambda k, p: likelihoods.compute_geometric_statistics(k),
            lambda posterior, p: counts.build_beta_geometric(posterior),
        ),
        "NegativeBinomial": ConjugacyRule(
            "p",
            1,
            lambda k, n, p: likelihoods.compute_negative_binomial_statistics(k, n),
            lambda posterior, n, p: counts.build_beta_negative_binomial(posterior, n),
        ),
    }
    requirement = "the probability has to be the variable itself, or one minus it"
    trace_rule = staticmethod(powers.apply_probability_rule)
    has_constant_factor = False
    allows_outside_rows = True
    draw_bounds = (5e-324, 1 - 2**-53)
    shape_parameters = ("alpha", "beta")
    kernel_transform = transforms.logodds
    interior_value = 0.5
    has_fixed_support = True

    def accepts_prior(self, graph: ModelGraph, rv: Variable, name: str) -> bool:
        return name != "Uniform" or has_bounds(graph, rv, 0.0, 1.0)

    def _find_wrong_exponent(self, location: Location, rule: ConjugacyRule) -> float | None:
        unsigned = location._replace(exponent=np.abs(location.exponent))
        return super()._find_wrong_exponent(unsigned, rule)

    def _compute_row_statistics(
        self, likelihood: Likelihood, point: EvaluationContext, arguments: dict[str, Array]
    ) -> Tally:
        rows = super()._compute_row_statistics(likelihood, point, arguments)
        if not np.any(is_complement := likelihood.location.exponent < 0):
            return rows
        first, second, constant = rows
        where = get_namespace(first, second).where
        return Tally(
            where(is_complement, second, first), where(is_complement, first, second), constant
        )

    def _evaluate_outside_kernel(
        self, rows: Tally, is_outside: np.ndarray, arguments: dict[str, Array]
    ) -> Array:
        p = get_namespace(arguments["p"]).where(is_outside, arguments["p"], 0.5)
        xp = get_namespace(rows.first, rows.second, p)
        return xp.xlogy(rows.first, p) + xp.xlogy(rows.second, 1.0 - p)

    def sum_log_marginals(self, prior: Any, statistics: Tally) -> Array:
        """A batch of priors that all elements share needs only each distinct count.

        Unlike `Beta.log_marginal`, that sum has no relative accuracy near zero.
        """
        (alpha, beta), (first, second, constant) = prior, statistics
        if not (
            get_namespace(prior, statistics) is NUMPY
            and alpha.shape[1] == beta.shape[1] == np.ndim(first) == np.ndim(second) == 1
            and max(len(alpha), len(beta)) > 1
        ):
            return super().sum_log_marginals(prior, statistics)
        first, second = np.broadcast_arrays(first, second)
        total = sum_log_rising(alpha, first) + sum_log_rising(beta, second)
        return total - sum_log_rising(alpha + beta, first + second) + constant * first.size

    def _compute_kernel_terms(
        self, prior: Any, posterior: Any, elements: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        complement = np.subtract(1.0, elements)
        normalizer = -scipy.special.betaln(prior.alpha, prior.beta)
        return normalizer, np.log(elements), np.log(complement, out=complement)

    def _select_rows(self, posterior: Any, location: Location) -> Beta:
        alpha, beta = super()._select_rows(posterior, location)
        is_complement = location.exponent < 0
        return Beta(np.where(is_complement, beta, alpha), np.where(is_complement, alpha, beta))
