"""One interface to NumPy's and PyTensor's random generators, so that formulas serve both."""

from typing import Any

import numpy as np
import pytensor.tensor as pt

from pymc_conjugate.arrays import Array, ArrayOrFloat, Shape, append_axes, get_namespace, get_shape
from pymc_conjugate.formulas.special import wrap_angle


class Random:
    """Draws from a NumPy generator. ``size`` is the full shape, without any event axis."""

    def __init__(self, rng: Any) -> None:
        self.rng = rng

    def _draw(
        self, name: str, *parameters: ArrayOrFloat, size: Shape, **named: ArrayOrFloat
    ) -> Array:
        return np.asarray(getattr(self.rng, name)(*parameters, size=size, **named))

    def to_integer(self, n: ArrayOrFloat) -> Array:
        return np.asarray(n).astype("int64")

    def normal(self, size: Shape) -> Array:
        return np.asarray(self.rng.standard_normal(size))

    def uniform(self, size: Shape) -> Array:
        """Uniform on (0, 1], so that its log is finite."""
        return 1.0 - self._draw("uniform", 0.0, 1.0, size=size)

    def gamma(self, shape: ArrayOrFloat, size: Shape) -> Array:
        return self._draw("gamma", shape, scale=1.0, size=size)

    def beta(self, alpha: ArrayOrFloat, beta: ArrayOrFloat, size: Shape) -> Array:
        return self._draw("beta", alpha, beta, size=size)

    def poisson(self, mean: ArrayOrFloat, size: Shape) -> Array:
        return self._draw("poisson", mean, size=size)

    def binomial(self, n: ArrayOrFloat, p: ArrayOrFloat, size: Shape) -> Array:
        return self._draw("binomial", self.to_integer(n), p, size=size)

    def negative_binomial(self, n: ArrayOrFloat, p: ArrayOrFloat, size: Shape) -> Array:
        """Draw failure counts. The Poisson mean is capped at 1e18 to avoid integer overflow."""
        gamma = self.gamma(n, size)
        xp = get_namespace(gamma, p)
        return self.poisson(xp.minimum(gamma * (1.0 - p) / xp.maximum(p, 1e-200), 1e18), size)

    def exponential(self, size: Shape) -> Array:
        uniform = self.uniform(size)
        return -get_namespace(uniform).log(uniform)

    def von_mises(self, mu: ArrayOrFloat, kappa: ArrayOrFloat, size: Shape) -> Array:
        return wrap_angle(mu + self._draw("vonmises", 0.0, kappa, size=size))

    def multinomial(self, n: ArrayOrFloat, p: ArrayOrFloat, size: Shape) -> Array:
        return self._draw("multinomial", self.to_integer(n), p, size=size)

    def categorical(self, p: Array, size: Shape) -> Array:
        cumulative = p.cumsum(axis=-1)
        return (cumulative < append_axes(self.uniform(size), 1) * cumulative[..., -1:]).sum(axis=-1)

    def dirichlet(self, a: Array, size: Shape) -> Array:
        # Gamma draws underflow to zero at tiny shapes, and would normalise to NaN. Their logs
        # do not: Gamma(a) is Gamma(a + 1) * U ** (1 / a).
        size = (*size, get_shape(a)[-1])
        gamma, uniform = self.gamma(a + 1.0, size), self.uniform(size)
        xp = get_namespace(gamma)
        log_gamma = xp.log(gamma) + xp.log(uniform) / a
        weights = xp.exp(log_gamma - log_gamma.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)


class SymbolicRandom(Random):
    """The same draws as graph nodes. ``rng`` is the generator's state after the last one."""

    def _draw(
        self, name: str, *parameters: ArrayOrFloat, size: Shape, **named: ArrayOrFloat
    ) -> Array:
        self.rng, draw = getattr(pt.random, name)(
            *parameters, size=size, rng=self.rng, return_next_rng=True, **named
        )
        return draw

    def to_integer(self, n: ArrayOrFloat) -> Array:
        return pt.cast(n, "int64")

    def normal(self, size: Shape) -> Array:
        return self._draw("normal", 0.0, 1.0, size=size)
