"""Pareto priors on the upper bound of a uniform distribution."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.families.base import ConjugateFamily, has_child, require_known_parameters
from pymc_conjugate.blocks.likelihood import ConjugacyRule, Likelihood
from pymc_conjugate.errors import ConjugacyError
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.pareto import Pareto
from pymc_conjugate.graph.model_graph import ModelGraph


class ParetoFamily(ConjugateFamily):
    distribution = Pareto
    parameterizations: ClassVar = {"Pareto": lambda alpha, m: (alpha, m)}
    rules: ClassVar = {
        "Uniform": ConjugacyRule(
            "upper", 1, lambda y, lower, upper: likelihoods.compute_uniform_statistics(y, upper)
        ),
    }
    requirement = "it may be indexed and multiplied, but not shifted"
    draw_bounds = (0.0, 1e300)

    def accepts_prior(self, graph: ModelGraph, rv: Variable, name: str) -> bool:
        # Most Pareto priors have other uses, for which a reason about bounds would mislead.
        return not graph.children[rv] or has_child(graph, rv, "Uniform")

    def check_conditions(
        self,
        likelihoods: Sequence[Likelihood],
        prior_parameters: Sequence[Mapping[str, Variable]],
        evaluate_prior: Callable[[], Any],
    ) -> None:
        for likelihood in likelihoods:
            require_known_parameters(likelihood, "lower")
            if np.any(likelihood.graph.evaluate_constant(likelihood.parameters["lower"]) != 0):
                raise ConjugacyError(f"the `lower` of {likelihood.description} is not zero")
