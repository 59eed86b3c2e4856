"""One class per conjugate pair."""

from pymc_conjugate.data.statistics import Statistics
from pymc_conjugate.data.summaries import make_statistics
from pymc_conjugate.pairs.base import Pair, load
from pymc_conjugate.pairs.batches import concat_pairs
from pymc_conjugate.pairs.bounds import ParetoUniform
from pymc_conjugate.pairs.circular import VonMisesVonMises
from pymc_conjugate.pairs.linear import LinearGaussian
from pymc_conjugate.pairs.lognormal import GammaLogNormal, NormalGammaLogNormal, NormalLogNormal
from pymc_conjugate.pairs.multivariate import (
    InverseWishartMvNormal,
    MvNormalMvNormal,
    NormalInverseWishart,
    NormalWishart,
    WishartMvNormal,
)
from pymc_conjugate.pairs.normal import (
    GammaNormal,
    InverseGammaNormal,
    NormalGamma,
    NormalInverseGamma,
    NormalNormal,
)
from pymc_conjugate.pairs.partition import condition_gaussian, marginalize_gaussian
from pymc_conjugate.pairs.population import BetaBinomialHyperGeometric
from pymc_conjugate.pairs.predictive import Predictive
from pymc_conjugate.pairs.probabilities import (
    BetaBernoulli,
    BetaBinomial,
    BetaGeometric,
    BetaNegativeBinomial,
    DirichletCategorical,
    DirichletMultinomial,
)
from pymc_conjugate.pairs.rates import (
    GammaExponential,
    GammaGamma,
    GammaInverseGamma,
    GammaPareto,
    GammaPoisson,
    InverseGammaLaplace,
    InverseGammaWeibull,
)
from pymc_conjugate.pairs.regression import LinearRegression, MultivariateRegression

__all__ = [
    "BetaBernoulli",
    "BetaBinomial",
    "BetaBinomialHyperGeometric",
    "BetaGeometric",
    "BetaNegativeBinomial",
    "DirichletCategorical",
    "DirichletMultinomial",
    "GammaExponential",
    "GammaGamma",
    "GammaInverseGamma",
    "GammaLogNormal",
    "GammaNormal",
    "GammaPareto",
    "GammaPoisson",
    "InverseGammaLaplace",
    "InverseGammaNormal",
    "InverseGammaWeibull",
    "InverseWishartMvNormal",
    "LinearGaussian",
    "LinearRegression",
    "MultivariateRegression",
    "MvNormalMvNormal",
    "NormalGamma",
    "NormalGammaLogNormal",
    "NormalInverseGamma",
    "NormalInverseWishart",
    "NormalLogNormal",
    "NormalNormal",
    "NormalWishart",
    "Pair",
    "ParetoUniform",
    "Predictive",
    "Statistics",
    "VonMisesVonMises",
    "WishartMvNormal",
    "concat_pairs",
    "condition_gaussian",
    "load",
    "make_statistics",
    "marginalize_gaussian",
]

CATALOGUE: tuple[type[Pair], ...] = tuple(
    member
    for member in map(globals().get, __all__)
    if isinstance(member, type) and issubclass(member, Pair) and member is not Pair
)
"""Every built-in pair class. The ops and the manual's catalogue are generated from it."""
