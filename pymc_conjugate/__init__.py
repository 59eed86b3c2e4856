"""Closed-form conjugate posteriors for PyMC."""

from pymc_conjugate import distributions, ops, pairs, testing
from pymc_conjugate.collapsed.collapse import collapse
from pymc_conjugate.collapsed.exact import exact_posterior
from pymc_conjugate.collapsed.recover import recover
from pymc_conjugate.comparison.evidence import log_evidence
from pymc_conjugate.comparison.evidence_table import compare_evidence
from pymc_conjugate.comparison.loo import loo
from pymc_conjugate.distributions import InverseWishart
from pymc_conjugate.errors import ImproperError, NotConjugateError
from pymc_conjugate.estimation.robbins_monro import RobbinsMonro
from pymc_conjugate.exponential_family import ExponentialFamily, register_pair, unregister_pair
from pymc_conjugate.pairs import *  # noqa: F403
from pymc_conjugate.routes.gibbs.step import ConjugateStep
from pymc_conjugate.routes.sample import sample
from pymc_conjugate.routes.selection import explain
from pymc_conjugate.validation import validate

__version__ = "0.1.0"

__all__ = [
    "ConjugateStep",
    "ExponentialFamily",
    "ImproperError",
    "InverseWishart",
    "NotConjugateError",
    "RobbinsMonro",
    "collapse",
    "compare_evidence",
    "distributions",
    "exact_posterior",
    "explain",
    "log_evidence",
    "loo",
    "ops",
    "recover",
    "register_pair",
    "sample",
    "testing",
    "unregister_pair",
    "validate",
]
__all__ += pairs.__all__
