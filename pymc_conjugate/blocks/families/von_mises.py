"""Von Mises priors on the mean direction of von Mises data with known concentration."""

from typing import ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.families.base import ConjugateFamily, has_bounds, has_child
from pymc_conjugate.blocks.likelihood import ConjugacyRule
from pymc_conjugate.dependence import powers
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.circular import VonMises
from pymc_conjugate.graph.model_graph import ModelGraph


class VonMisesFamily(ConjugateFamily):
    distribution = VonMises
    parameterizations: ClassVar = {
        "VonMises": lambda mu, kappa: (mu, kappa),
        "Uniform": lambda lower, upper: (0.0 * upper, 0.0 * upper),
    }
    rules: ClassVar = {
        "VonMises": ConjugacyRule(
            "mu",
            1,
            lambda angle, mu, kappa: likelihoods.compute_von_mises_statistics(angle, kappa),
            lambda posterior, mu, kappa: posterior.predictive(kappa),
        ),
    }
    requirement = "the direction has to be the variable itself"
    trace_rule = staticmethod(powers.apply_selection_rule)
    has_constant_factor = False

    def accepts_prior(self, graph: ModelGraph, rv: Variable, name: str) -> bool:
        return name != "Uniform" or (
            has_child(graph, rv, "VonMises") and has_bounds(graph, rv, -np.pi, np.pi)
        )
