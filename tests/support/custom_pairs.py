"""User-defined pairs. The version 1 pickles refer to `WaldShape` in this module."""

from typing import ClassVar

import numpy as np
import pymc as pm

import pymc_conjugate as pmc


class GammaPrior(pmc.ExponentialFamily):
    domains: ClassVar = {"alpha": "positive", "beta": "positive"}

    @staticmethod
    def log_normalizer(xp, alpha, beta):
        return xp.gammaln(alpha) - alpha * xp.log(beta)


class MinimalWaldShape(GammaPrior):
    """The required methods only, with no PyMC distributions."""

    @staticmethod
    def statistic(xp, x, mu, w=1):
        return {"alpha": 0.5, "beta": w * (x - mu) ** 2 / (2 * mu**2 * x)}

    @staticmethod
    def log_base(xp, x, mu, w=1):
        return 0.5 * xp.log(w / (2 * np.pi * x**3))


class WaldShape(MinimalWaldShape):
    @staticmethod
    def prior(alpha, beta):
        return pm.Gamma.dist(alpha, beta)

    @staticmethod
    def likelihood(lam, mu, w):
        return pm.Wald.dist(mu, lam * w)
