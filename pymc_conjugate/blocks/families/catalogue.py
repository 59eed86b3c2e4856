"""The list of conjugate families, and the lookup of a variable's prior in it."""

from typing import NamedTuple

from pytensor.graph.basic import Variable

from pymc_conjugate.blocks.families.base import ConjugateFamily, HyperparameterFunction
from pymc_conjugate.blocks.families.beta import BetaFamily
from pymc_conjugate.blocks.families.dirichlet import DirichletFamily
from pymc_conjugate.blocks.families.gamma import GammaFamily, InverseGammaFamily
from pymc_conjugate.blocks.families.pareto import ParetoFamily
from pymc_conjugate.blocks.families.population import PopulationFamily
from pymc_conjugate.blocks.families.von_mises import VonMisesFamily
from pymc_conjugate.blocks.families.wishart import InverseWishartFamily, WishartFamily
from pymc_conjugate.graph.families import get_family
from pymc_conjugate.graph.model_graph import ModelGraph

CONJUGATE_FAMILIES: tuple[ConjugateFamily, ...] = (
    BetaFamily(),
    DirichletFamily(),
    GammaFamily(),
    InverseGammaFamily(),
    WishartFamily(),
    InverseWishartFamily(),
    ParetoFamily(),
    VonMisesFamily(),
    PopulationFamily(),
)


class Prior(NamedTuple):
    """A variable's family, and the map from its PyMC parameters to the family's hyperparameters."""

    family: ConjugateFamily
    compute_hyperparameters: HyperparameterFunction


def read_prior(graph: ModelGraph, rv: Variable) -> Prior | None:
    """Return the prior of ``rv``, or None if it is in no conjugate family."""
    name, parameters = get_family(graph, rv)
    for family in CONJUGATE_FAMILIES if parameters is not None else ():
        if name in family.parameterizations and family.accepts_prior(graph, rv, name):
            return Prior(family, family.parameterizations[name])
    return None
