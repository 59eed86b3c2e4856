"""`validate` as an assertion."""

import warnings
from typing import Any

from pymc_conjugate.testing.problem import Problem
from pymc_conjugate.validation import Report, validate


def assert_posterior_matches(idata: Any, reference: Any = None, **options: Any) -> Report:
    """Assert that the draws pass `validate`.

    After a pass, a warning lists any dependence between components that was not checked.

    Parameters
    ----------
    idata : DataTree, Dataset, or dict of arrays of shape (chain, draw, ...)
        The draws.
    reference : pm.Model, pair, Problem, or the result of `exact_posterior`, optional
        The model that was sampled, or its exact posterior. The default is the model in context.
    **options
        The keyword arguments of `validate`.

    Returns
    -------
    Report
        The report of the passing run.

    Raises
    ------
    AssertionError
        If the verdict is ``"fail"`` or ``"inconclusive"``. The message contains the report.

    Examples
    --------
    >>> import numpy as np, pymc_conjugate as pmc
    >>> draws = {"p": np.random.default_rng(1).beta(3, 9, (4, 1000))}
    >>> report = pmc.testing.assert_posterior_matches(draws, pmc.BetaBinomial(3, 9))
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    model = reference.model if isinstance(reference, Problem) else reference
    report = validate(idata, model, **options)
    if not report.passed:
        raise AssertionError(f"the draws do not pass against the exact posterior:\n{report}")
    if report.unchecked and options.get("var_names") is None:
        warnings.warn(f"the pass does not cover {'; '.join(report.unchecked)}", stacklevel=2)
    return report
