"""Models composed at random from conjugate pieces and near misses: solved correctly, or refused."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_conjugate as pmc
from tests.pairs.cases import P
from tests.support.oracle import assert_solved

pytestmark = pytest.mark.usefixtures("disable_compilation")


class Composer:
    """Every expression has length 3. ``is_conjugate`` stays true until a near miss is picked."""

    def __init__(self, seed):
        self.rng, self.is_conjugate = np.random.default_rng(seed), True

    def choose_option(self, conjugate, misses=()):
        is_miss = bool(misses) and self.rng.uniform() < 0.1
        self.is_conjugate &= not is_miss
        choices = misses if is_miss else conjugate
        return choices[self.rng.integers(len(choices))]()

    def draw_positive(self):
        return self.rng.uniform(0.5, 2.0, size=3)

    def draw_counts(self):
        return self.rng.integers(1, 4, size=(2, 3))

    def draw_mask(self):
        return self.rng.permutation([0, 1, 1])

    def reindex(self, x):
        index = self.rng.integers(3, size=3)
        return self.choose_option(
            [lambda: x, lambda: x[::-1], lambda: x[index], lambda: pt.tile(x, 2)[2:5]]
        )

    def build_mean(self, latents, depth=2):
        if not latents:
            return self.rng.normal(size=3)
        if not depth:
            return self.reindex(latents[self.rng.integers(len(latents))])
        a, b = self.build_mean(latents, depth - 1), self.build_mean(latents, 0)
        return self.choose_option(
            [
                lambda: a - b / self.draw_positive(),
                lambda: a * self.draw_mask() + self.draw_positive(),
                lambda: self.rng.normal(size=(3, 3)) @ a / 2,
                lambda: a.cumsum() - b.mean(),
                lambda: pt.where(self.draw_mask(), a, b),
                lambda: a[1].set(b[0]),
            ],
            [lambda: a * b, lambda: pt.minimum(a, 1.0), lambda: abs(a)],
        )

    def declare_precision(self):
        size = int(self.rng.integers(1, 3))
        return self.choose_option(
            [
                lambda: pm.Gamma("g", 12, 9, shape=size)[-1],
                lambda: 1 / pm.InverseGamma("v", 12, 9),
            ],
            [lambda: pm.InverseGamma("v", 12, 9), lambda: pm.Gamma("g", 12, 9) + 0.5],
        )

    def declare_gaussian(self, name, latents, tau, **arguments):
        mean, weights = self.build_mean(latents), self.draw_positive()
        tau = self.choose_option([lambda: tau], [lambda: tau**2, lambda: pt.as_tensor(2.0)])
        return self.choose_option(
            [
                lambda: pm.Normal(name, mean, tau=weights * tau, **arguments),
                lambda: pm.Normal(name, mean, weights / pt.sqrt(tau), **arguments),
                lambda: pm.MvNormal(name, mean, P / tau, **arguments),
            ]
        )

    def declare_linear_model(self):
        tau, latents = self.choose_option([self.declare_precision, lambda: pt.as_tensor(1.5)]), []
        for name in "ab"[: self.rng.integers(1, 3)]:
            latents.append(
                self.choose_option(
                    [
                        lambda name=name: self.declare_gaussian(name, latents, tau),
                        lambda name=name: (
                            self.build_mean(latents) + pm.Normal(name, shape=3) / tau**0.5
                        ),
                        lambda name=name: pm.ZeroSumNormal(name, tau**-0.5, shape=3),
                    ]
                )
            )
        self.declare_gaussian("y", [sum(latents)], tau, observed=self.rng.normal(size=(2, 3)))

    def declare_binomial_model(self):
        p = pm.Beta("p", 3 * self.draw_positive(), 5)
        for name in "jk":
            a, mask = self.reindex(p), self.draw_mask()
            q = self.choose_option(
                [
                    lambda a=a: 1 - a,
                    lambda a=a, mask=mask: pt.where(mask, a, 0.3),
                    lambda a=a, mask=mask: mask * a + (1 - mask) * (1 - p),
                    lambda a=a, mask=mask: 1 - (mask * a + 0.4 * (1 - mask)),
                ],
                [lambda a=a: a / 2, lambda a=a: a * p, lambda a=a, m=mask: (a + m * p) / 2],
            )
            family = self.choose_option([lambda: pm.Binomial, lambda: pm.NegativeBinomial])
            family(name, n=4, p=self.reindex(q), observed=self.draw_counts())

    def declare_rate_model(self):
        g = pm.Gamma("g", 6 * self.draw_positive(), 5)
        for name in "jk":
            a, mask = self.reindex(g), self.draw_mask()
            rate = self.choose_option(
                [
                    lambda a=a: a * self.draw_positive() + a,
                    lambda a=a, mask=mask: mask * a + (1 - mask) * 2,
                    lambda a=a: pt.sqrt(a) ** 4 / a,
                    lambda a=a: pt.exp(pt.log(a) - self.draw_positive()),
                ],
                [lambda a=a, m=mask: a + m, lambda a=a: a + g, lambda a=a: a * g / g[0]],
            )
            family = self.choose_option([lambda: pm.Poisson, lambda: pm.Exponential])
            family(name, self.reindex(rate), observed=self.draw_counts())


@pytest.mark.parametrize("seed", range(60))
def test_solved_or_refused(seed):
    composer = Composer(seed)
    with pm.Model() as model:
        composer.choose_option(
            [
                *[composer.declare_linear_model] * 2,
                composer.declare_binomial_model,
                composer.declare_rate_model,
            ]
        )
    try:
        assert_solved(model)
    except pmc.NotConjugateError as error:
        # The structure has to refuse a near miss. The check against logp is only a fallback.
        assert not composer.is_conjugate and "did not match" not in str(error)
