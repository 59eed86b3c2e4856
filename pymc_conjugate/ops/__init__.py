"""Each posterior and marginal as a named PyTensor op.

A pair such as `NormalGamma` has ``normal_gamma_posterior`` and ``normal_gamma_log_marginal``.
Both take the pair's hyperparameters, then its data, with the same keywords and defaults.

>>> import pytensor.tensor as pt, pymc_conjugate as pmc
>>> alpha = pt.scalar("alpha")
>>> logp = pmc.ops.beta_binomial_log_marginal(alpha, 1.0, 2, n=10)
>>> print(logp.owner.op)
beta_binomial_log_marginal
"""

from pymc_conjugate.ops.catalogue import (
    build_pair_ops,
    condition_gaussian,
    linear_gaussian_marginal,
    marginalize_gaussian,
)
from pymc_conjugate.pairs import CATALOGUE

_PAIR_OPS = {name: op for pair_type in CATALOGUE for name, op in build_pair_ops(pair_type).items()}
globals().update(_PAIR_OPS)

__all__ = ["condition_gaussian", "linear_gaussian_marginal", "marginalize_gaussian"]
__all__ += sorted(_PAIR_OPS)
