"""Distributions that PyMC lacks."""

from pymc_conjugate.distributions import posterior_predictive  # noqa: F401 (registers a rewrite)
from pymc_conjugate.distributions.joint import NormalGamma, NormalWishart
from pymc_conjugate.distributions.wishart import InverseWishart, Wishart

__all__ = ["InverseWishart", "NormalGamma", "NormalWishart", "Wishart"]
