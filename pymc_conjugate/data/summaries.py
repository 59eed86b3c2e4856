"""Sufficient statistics from a published summary of Gaussian data."""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_conjugate.arrays import append_axes, is_symbolic
from pymc_conjugate.data.arguments import Argument, require_exactly_one, validate_arguments
from pymc_conjugate.data.domains import NON_NEGATIVE, REAL, Domain
from pymc_conjugate.data.groups import combine_label_columns
from pymc_conjugate.data.labels import (
    align_arguments,
    as_labels,
    drop_unmatched_batch_labels,
    factorize,
)
from pymc_conjugate.data.statistics import Layout, Statistics, freeze_statistics
from pymc_conjugate.formulas import members
from pymc_conjugate.formulas.statistics import Moments, VectorMoments

_SAMPLE_SIZE = Domain("finite and at least 1", lambda n: (n >= 1) & (n < np.inf))


def make_statistics(
    n: Any, mean: Any, sd: Any = None, *, cov: Any = None, groups: Any = None
) -> Statistics:
    """Construct the statistics of Gaussian data from their size, mean and sd or covariance.

    Parameters
    ----------
    n : array_like of shape (...)
        The number of observations.
    mean : array_like of shape (...) or (..., d)
        The sample mean: a vector if ``cov`` is a matrix.
    sd : array_like of shape (...), optional
        The sample standard deviation, with the divisor ``n - 1``. It is not the standard error.
    cov : array_like of shape (..., d, d), optional
        The sample covariance, with the divisor ``n - 1``. Give exactly one of ``sd`` and ``cov``.
    groups : array_like of labels, optional
        A distinct label for each summary. Without it, leading axes match the pair's batch.

    Returns
    -------
    Statistics
        Every pair for Gaussian data of the same shape accepts them in place of the data.

    Examples
    --------
    >>> import pymc_conjugate as pmc
    >>> pmc.NormalGamma.jeffreys().update(pmc.make_statistics(n=9, mean=5, sd=2))
    NormalGamma(mu=5, kappa=9, alpha=4, beta=16)
    """
    arguments = {"n": n, "mean": mean, **require_exactly_one(sd=sd, cov=cov)}
    core = int(cov is not None and len(getattr(cov, "shape", None) or np.shape(cov)) > 0)
    declared = {
        "n": Argument(_SAMPLE_SIZE),
        "mean": Argument(REAL, "d" * core),
        "sd": Argument(NON_NEGATIVE),
        "cov": Argument(REAL, "dd") if core else Argument(NON_NEGATIVE),
    }
    aligned = align_arguments(declared, arguments, {})
    values, shape, sizes = validate_arguments(declared, aligned.values)
    if is_symbolic(*values.values()):
        raise TypeError("make_statistics needs numeric arrays, but got tensors")
    count = np.broadcast_to(values["n"], shape)
    centre = np.broadcast_to(values["mean"], (*shape, *sizes.values()))
    covariance = values["sd"] ** 2 if cov is None else values["cov"]
    scatter = append_axes(count - 1.0, 2 * core) * covariance
    moments = (VectorMoments if core else Moments)(count, centre, np.zeros(centre.shape), scatter)
    try:
        moments.check_domain()
    except ValueError:
        raise ValueError("cov must be symmetric positive semidefinite") from None
    kind = "Gaussian vectors" if core else "Gaussian scalars"
    labels = drop_unmatched_batch_labels(aligned.labels, shape)
    layout = Layout(kind, sizes, labels, shape, dims=aligned.dims)
    if groups is not None:
        codes, distinct = factorize(as_labels(combine_label_columns(groups)))
        if codes.shape != shape or shape != distinct.shape:
            raise ValueError(
                f"groups must have one distinct label for each summary, but the summaries have "
                f"shape {shape} and there are {len(distinct)} distinct labels"
            )
        moments = members.select_members(moments, np.argsort(codes))
        layout = replace(
            layout, labels=drop_unmatched_batch_labels(labels, ()), groups=distinct, dims={}
        )
    return Statistics(layout, freeze_statistics(moments, shape))
