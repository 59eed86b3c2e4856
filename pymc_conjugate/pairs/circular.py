"""The conjugate pair for the mean direction of von Mises data."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pymc_conjugate.arrays import Array, Shape
from pymc_conjugate.data.arguments import Argument
from pymc_conjugate.data.domains import NON_NEGATIVE, POSITIVE, REAL
from pymc_conjugate.formulas import likelihoods
from pymc_conjugate.formulas.circular import VonMises
from pymc_conjugate.formulas.marginal import Marginal
from pymc_conjugate.formulas.random import Random
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.special import wrap_angle
from pymc_conjugate.formulas.statistics import Resultant
from pymc_conjugate.pairs.base import Pair
from pymc_conjugate.pairs.core import Hyperparameter


class VonMisesVonMises(Pair):
    r"""``mu ~ VonMises(mu, kappa)`` and ``angles ~ VonMises(mu, noise_kappa)`` (PRML 2.3.8).

    Data: ``update(angles)``, in radians, modulo ``2 * pi``. Draws lie from -pi to pi.
    ``mean`` and ``sd`` are the circular ones. Quantiles and intervals run from ``mean - pi`` to
    ``mean + pi``, so an interval around the mean is contiguous even if it crosses pi.

    Parameters
    ----------
    mu, kappa : array of shape (...)
        The prior's mean direction and concentration. ``kappa=0`` is uniform on the circle.
    noise_kappa : array of shape (...)
        The known concentration of one observation.

    Notes
    -----
    With :math:`y` for ``angles`` and :math:`\kappa_y` for ``noise_kappa``:

    .. math::

        C &= \kappa \cos \mu + \kappa_y \sum_i \cos y_i \\
        S &= \kappa \sin \mu + \kappa_y \sum_i \sin y_i \\
        \mu' &= \operatorname{atan2}(S, C) \\
        \kappa' &= \sqrt{C^2 + S^2} \\
        p(y) &= \frac{I_0(\kappa')}{I_0(\kappa)} \big(2 \pi I_0(\kappa_y)\big)^{-N}

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.VonMisesVonMises(0, 0, noise_kappa=4).update([3.0, -3.1])
    VonMisesVonMises(mu=3.09159, kappa=7.96647, noise_kappa=4)
    """

    mu = Hyperparameter(REAL, attribute="mu")
    kappa = Hyperparameter(NON_NEGATIVE, attribute="kappa")
    noise_kappa = Hyperparameter(POSITIVE)
    _variables: ClassVar = {"mu": ""}
    _data_arguments: ClassVar = {"angles": Argument(REAL)}
    _flat: ClassVar = {"mu": 0, "kappa": 0}
    _jeffreys = _flat

    def __init__(self, mu: Any, kappa: Any, noise_kappa: Any) -> None:
        super().__init__(mu=mu, kappa=kappa, noise_kappa=noise_kappa)

    def _constrain_prior(
        self, values: dict[str, Array], sizes: Mapping[str, Any]
    ) -> dict[str, Array]:
        return values | {"mu": wrap_angle(values["mu"])}

    def _build_prior(self, mu: Array, kappa: Array, noise_kappa: Array) -> VonMises:
        return VonMises(mu, kappa)

    def _reduce_data(self, reduction: Reduction, angles: Array) -> Resultant:
        """Sum unit vectors, so that the statistics do not depend on ``noise_kappa``."""
        return Resultant(1.0, angles).reduce(reduction)

    def _convert_statistics(self, statistics: Resultant) -> Resultant:
        length, direction, constant = statistics.scale_weights(self.noise_kappa)
        # For unit vectors, `constant` is the length of the resultant minus the count.
        n = statistics.first - statistics.constant
        log_normalizer = likelihoods.compute_von_mises_statistics(0.0, self.noise_kappa).constant
        return Resultant(length, direction, constant + n * log_normalizer)

    def _simulate_data(self, random: Random, size: Shape, mu: Array) -> Array:
        return random.von_mises(mu, self.noise_kappa, size)

    def _build_predictive(self) -> Marginal:
        return self._distribution.predictive(self.noise_kappa)
