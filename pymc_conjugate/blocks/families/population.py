"""Beta-binomial priors on the number of successes in a population sampled without replacement."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.arrays import Array
from pymc_conjugate.blocks.base import PointwiseDensities
from pymc_conjugate.blocks.families.base import ConjugateFamily, has_child, require_known_parameters
from pymc_conjugate.blocks.likelihood import ConjugacyRule, Likelihood
from pymc_conjugate.blocks.normal_scores import WhitenedScores, convert_levels_to_scores
from pymc_conjugate.dependence import powers
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.population import Population
from pymc_conjugate.formulas.statistics import Tally
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.memory import require_memory


def _convert_discrete_uniform(lower: Array, upper: Array) -> tuple[Array, ...]:
    one = np.ones([1] * upper.ndim)
    return one, one, upper - lower, lower


class PopulationFamily(ConjugateFamily):
    distribution = Population
    parameterizations: ClassVar = {
        "BetaBinomial": lambda n, alpha, beta: (alpha, beta, n, np.zeros([1] * n.ndim)),
        "ShiftedBetaBinomial": lambda alpha, beta, N, found: (alpha, beta, N, found),
        "DiscreteUniform": _convert_discrete_uniform,
    }
    rules: ClassVar = {
        "HyperGeometric": ConjugacyRule(
            "k", 1, lambda x, N, k, n: likelihoods.compute_binomial_statistics(x, n)
        ),
    }
    requirement = "the number of successes has to be the variable itself"
    core_ndims = (0, 0, 0, 0)
    trace_rule = staticmethod(powers.apply_selection_rule)
    has_constant_factor = False

    def accepts_prior(self, graph: ModelGraph, rv: Variable, name: str) -> bool:
        # Most of these priors have other uses, such as a change point.
        return not graph.children[rv] or has_child(graph, rv, "HyperGeometric")

    def check_conditions(
        self,
        likelihoods: Sequence[Likelihood],
        prior_parameters: Sequence[Mapping[str, Variable]],
        evaluate_prior: Callable[[], Any],
    ) -> None:
        if not likelihoods:
            return
        graph, element_count = likelihoods[0].graph, likelihoods[0].location.element_count
        bounds = [
            x
            for parameters in prior_parameters
            for name, x in parameters.items()
            if name not in ("alpha", "beta")
        ]
        if graph.get_parents(*bounds):
            raise ConjugacyError("the size of its population has to be known")
        prior, sample_counts = evaluate_prior(), np.zeros(element_count)
        N, offset = (np.broadcast_to(x, (1, element_count))[0] for x in (prior.N, prior.found))
        for likelihood in likelihoods:
            require_known_parameters(likelihood, "N", "n")
            description, index = likelihood.description, likelihood.location.index
            if not likelihood.has_constant_index:
                raise ConjugacyError(f"it enters {description} by an index that is itself unknown")
            size, n = (graph.evaluate_constant(likelihood.parameters[x]) for x in ("N", "n"))
            if np.any((N[index] != size) | (offset[index] != 0)):
                raise ConjugacyError(f"its prior does not run from 0 to the `N` of {description}")
            if np.any(n > N[index]):
                raise ConjugacyError(f"the `n` of {description} is above its `N`")
            np.add.at(sample_counts, np.broadcast_to(index, likelihood.location.shape), 1)
            if sample_counts.max() > 1:
                raise ConjugacyError(
                    f"{description} samples its population again with the items put back; only "
                    "one sample of each population is conjugate"
                )

    def whiten(
        self, distribution: Any, rng: np.random.Generator, draws: np.ndarray
    ) -> WhitenedScores:
        """The randomised probability integral transform."""
        (marginal,) = distribution.marginals()
        lower, upper = marginal.cdf(draws - 1), marginal.cdf(draws)
        scores = convert_levels_to_scores(lower + (upper - lower) * rng.random(lower.shape))
        return WhitenedScores(scores, outside=distribution.logp(draws) == -np.inf)

    def _compute_densities(self, without: Any, rows: Tally) -> PointwiseDensities:
        """The fitted density is of a new sample from the whole population, by enumeration."""
        max_count, size = int(without.N.max()), np.broadcast(*without, *rows).size
        require_memory(f"the successes among {max_count:,} items", 8, size, max_count)
        k, n = np.arange(max_count + 1.0)[:, None, None], rows.first + rows.second
        logp = scipy.stats.hypergeom.logpmf(rows.first, without.N, np.minimum(k, without.N), n)
        fitted = scipy.special.logsumexp(without.update(rows).logp(k) + logp, axis=0)
        return PointwiseDensities(without.log_marginal(rows), fitted)
