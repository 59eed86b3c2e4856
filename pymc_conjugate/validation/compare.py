"""Compare draws with a model or a closed form."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_conjugate.bambi_adapter import convert_to_pymc_draws, is_bambi_model
from pymc_conjugate.collapsed.data_check import require_same_data
from pymc_conjugate.collapsed.draw_reader import build_templates, get_posterior_group, read_draws
from pymc_conjugate.collapsed.exact import ExactPosterior
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.display.closed_form import ClosedForm
from pymc_conjugate.errors import NotConjugateError
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.internals import BaseModel
from pymc_conjugate.threads import limit_blas_threads
from pymc_conjugate.validation.closed_form import check_closed_form
from pymc_conjugate.validation.joint import check_joint
from pymc_conjugate.validation.model import check_model, select_with_dependencies
from pymc_conjugate.validation.reference import ModelReference
from pymc_conjugate.validation.report import Report
from pymc_conjugate.validation.results import CheckResults

# ArviZ splits each chain in two, and needs two draws in each half.
_MIN_DRAWS = 4


@limit_blas_threads()
def validate(
    idata: Any,
    reference: Any = None,
    *,
    var_names: str | Sequence[str] | None = None,
    names: Mapping[str, str] | None = None,
    false_alarm_rate: float = 0.01,
    min_ess: float = 400,
    random_seed: Any = 0,
) -> Report:
    """Test a sampler's draws against the exact posterior.

    The mean, sd, 5% and 95% quantiles and ECDF of every component are compared in units of Monte
    Carlo standard error, and the joint distribution is tested too. The tests use normal scores, so
    they are valid for skewed posteriors and for those without a variance.

    In a model with no closed form, each conjugate variable is compared with its exact conditional
    given the rest of the same draw. The other discrete variables are enumerated. Up to 30 other
    continuous dimensions are compared with an importance-sampled marginal, and more are tested by
    the Stein identities. The report names the reference of each variable. If a variable has none,
    the verdict is at best inconclusive, and the report says why.

    Parameters
    ----------
    idata : DataTree, Dataset, or dict of arrays of shape (chain, draw, ...)
        The draws.
    reference : pm.Model, pair, or the result of `exact_posterior`, optional
        The model that was sampled, or its exact posterior. The default is the model in context.
    var_names : str or list of str, optional
        The reference's variables to check. The default is all free variables. If a variable is
        checked conditionally on others, those are checked too, since its marginal depends on them.
    names : dict, optional
        Maps a variable's name in the reference to its name in the draws, where they differ.
    false_alarm_rate : float
        The probability that a correct sampler fails, for the report as a whole.
    min_ess : float
        The effective sample size that every component needs for a pass.
    random_seed : int or Generator
        The seed for tie-breaking, the quadrature and any exact draws.

    Returns
    -------
    Report
        The verdict, with one row of statistics per component.

    Raises
    ------
    NotConjugateError
        If no part of the model can be checked.
    ValueError
        If the data or the coordinate labels in ``idata`` differ from the model's.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
    >>> post = pmc.BetaBinomial(1, 1).update(2, n=10)
    >>> rng = np.random.default_rng(1)
    >>> pmc.validate({"share": rng.beta(3, 9, (4, 1000))}, post, names={"p": "share"}).verdict
    'pass'
    >>> with pm.Model() as model:
    ...     k = pm.Binomial("k", 10, pm.Uniform("p"), observed=2)
    >>> pmc.validate({"p": rng.beta(2, 8, (4, 1000))}, model).verdict
    'fail'
    """
    if not 0 < false_alarm_rate < 1:
        raise ValueError(f"false_alarm_rate must be between 0 and 1, but is {false_alarm_rate}")
    if not min_ess >= 0:
        raise ValueError(f"min_ess must be 0 or more, but is {min_ess}")
    idata = convert_to_pymc_draws(reference, idata)
    group, names, resolved_reference = (
        get_posterior_group(idata),
        dict(names or {}),
        _resolve_reference(reference),
    )
    # An exact posterior keeps the data and labels that it was built with.
    coords = reference._coords if isinstance(reference, ExactPosterior) else None
    if isinstance(resolved_reference, ModelReference):
        graph = resolved_reference.partition.graph
        templates = build_templates(graph, graph.free, coords)
    else:
        templates = resolved_reference.mean
        default_indexes = [
            dim
            for dim, index in templates.indexes.items()
            if list(index) == list(range(len(index)))
        ]
        templates = templates.drop_vars(default_indexes)
    selected_names = (
        [var_names] if isinstance(var_names, str) else list(var_names or map(str, templates))
    )
    for name in (*names, *selected_names):
        if name not in templates:
            raise KeyError(f"the reference has no free variable {name!r}, only {list(templates)}")
    if not any(templates[name].size for name in selected_names):
        raise ValueError("the reference has no components to check")

    if isinstance(resolved_reference, ModelReference):
        variables = select_with_dependencies(resolved_reference.partition, selected_names)
        require_same_data(graph, idata, variables, coords)
        selected_names = [rv.name for rv in variables]
    draws = read_draws(
        group, [templates[name] for name in selected_names if templates[name].size], names
    )
    draws = {name: x.astype(float, copy=False) for name, x in draws.items()}
    chain_count, draw_count = next(iter(draws.values())).shape[:2]
    if not chain_count or draw_count < _MIN_DRAWS:
        raise ValueError(
            f"idata has {chain_count} chains of {draw_count} draws; "
            f"a chain of at least {_MIN_DRAWS} draws is required"
        )

    # Use a child stream, so that our random numbers are independent of draws with the same seed.
    results = CheckResults(
        np.random.default_rng(np.random.default_rng(random_seed).integers(2**63))
    )
    if isinstance(resolved_reference, ModelReference):
        check_model(results, draws, resolved_reference)
    else:
        check_closed_form(results, draws, resolved_reference)
    check_joint(results)
    if not results.sections:
        reasons = "".join(f"\n  {reason}" for reason in results.unchecked)
        raise NotConjugateError(f"nothing in this model can be checked; see explain:{reasons}")
    return Report._from_results(
        results, [str(x.name) for x in draws.values()], false_alarm_rate, min_ess
    )


def _resolve_reference(reference: Any) -> ModelReference | ClosedForm:
    if isinstance(reference, ExactPosterior):
        return ModelReference(reference.partition)
    if isinstance(reference, ClosedForm | ModelReference):
        return reference
    if reference is None or isinstance(reference, BaseModel) or is_bambi_model(reference):
        return ModelReference(partition_model(ModelGraph(reference)))
    raise TypeError(
        "reference must be a PyMC model or an exact posterior, such as a pair, but is a "
        f"{type(reference).__name__}"
    )
