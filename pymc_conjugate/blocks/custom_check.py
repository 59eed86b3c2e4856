"""Check a user's pair against its own PyMC distributions, on the data that it is given."""

from collections.abc import Mapping

import numpy as np

from pymc_conjugate.arrays import Array
from pymc_conjugate.blocks.custom import CustomDistribution
from pymc_conjugate.data.domains import require_condition
from pymc_conjugate.graph.unconstrained import UnconstrainedSpace

_MAX_ROWS = 32
# Unconstrained values of the unknown. Neither maps to 0, 1/2 or 1, where terms would vanish.
_UNCONSTRAINED_POINTS = np.array([[-0.7], [0.4]])


def check_against_pymc(
    distribution: CustomDistribution, name: str, value: Array, known: Mapping[str, Array]
) -> None:
    """Raise if any value is outside the support, or if Bayes' rule fails on a sample of them."""
    definition, prior, likelihood = (
        distribution.definition,
        distribution.definition.prior,
        distribution.definition.likelihood,
    )
    rows = np.broadcast(value, *known.values())
    if (
        prior is None
        or likelihood is None
        or not rows.size
        or not np.broadcast(*distribution.values).size
    ):
        return
    distribution = CustomDistribution(
        definition, tuple(np.ravel(x)[0] for x in distribution.values)
    )
    start = prior.make_context(vars(distribution.named_values), ())
    space = UnconstrainedSpace(prior.graph, [prior.rv], start.with_values({prior.rv: np.ones(1)}))
    theta = space.constrain(_UNCONSTRAINED_POINTS, start)[0][prior.rv]
    unknown = next(iter(likelihood.inputs))

    is_inside = likelihood.logp(np.asarray(value), {unknown: theta[0], **known}) > -np.inf
    if "float" not in likelihood.rv.dtype:
        is_inside = is_inside & (value == np.floor(value))
    require_condition(name, value, is_inside, f"in the support of this {likelihood.family}")

    indices = np.linspace(0, rows.size - 1, min(rows.size, _MAX_ROWS)).astype(int)
    value, *others = (
        np.broadcast_to(x, rows.shape).flat[indices] for x in (value, *known.values())
    )
    known, theta = dict(zip(known, others, strict=True)), theta[:, None]
    increments, base = definition.compute_row_statistics(value, known)
    posterior = distribution.add_statistics(increments)
    terms = [
        likelihood.logp(value, {unknown: theta, **known}),
        distribution.logp(theta),
        distribution.log_normalizer,
        -posterior.logp(theta),
        -posterior.log_normalizer,
        -base,
    ]
    # Terms as large as these may have cancelled inside any one of them.
    magnitude = sum(np.abs(x) for x in terms) + 40.0 * sum(
        np.abs(x) for x in (*posterior.values, value, *others)
    )
    with np.errstate(invalid="ignore"):
        error = np.abs(sum(terms))
    if not np.all(np.isfinite(error) & (error <= 1e-6 + 1e-13 * magnitude)):
        raise ValueError(
            f"{definition.name} does not match its own prior() and likelihood(): their log "
            f"densities differ from its by up to {np.max(error):.3g}. Check its statistic, "
            "log_base, log_normalizer and domains"
        )
