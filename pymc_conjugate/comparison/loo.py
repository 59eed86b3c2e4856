"""Leave-one-out cross-validation, with the conjugate variables integrated out."""

from collections.abc import Mapping
from typing import Any

from pymc_conjugate.bambi_adapter import convert_to_pymc_draws
from pymc_conjugate.collapsed.data_check import require_same_data
from pymc_conjugate.collapsed.draw_reader import get_posterior_group
from pymc_conjugate.collapsed.partition import partition_model
from pymc_conjugate.comparison.loo_groups import read_groups
from pymc_conjugate.comparison.loo_result import build_elpd_data
from pymc_conjugate.comparison.loo_term import estimate_term
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.threads import limit_blas_threads


@limit_blas_threads()
def loo(
    idata: Any = None, model: Any = None, *, var_name: str | None = None, groups: Any = None
) -> Any:
    """Pointwise leave-one-out densities, with the conjugate variables integrated out.

    They are exact, with no draws and no refitting, if every variable is conjugate or can be
    enumerated. Otherwise they are exact given each draw of the other variables, and Pareto
    smoothing (Vehtari et al., 2024, "Pareto smoothed importance sampling") covers those alone. In
    a mixture, it is the labels that are summed out.

    Parameters
    ----------
    idata : DataTree, Dataset, or dict of arrays of shape (chain, draw, ...), optional
        Draws of the variables that have no closed form, from any sampler.
    model : pm.Model or bambi.Model, optional
        The default is the model in context.
    var_name : str, optional
        The observed variable to leave out from. The default is all of them, in order of name.
    groups : array_like, Series or DataArray, optional
        A label for each observation of one observed variable, or for each index of its first axis.
        Each group is left out as a whole, which measures the prediction of a new group. Its own
        effects are integrated out under their prior, and shared ones given the other groups.

    Returns
    -------
    ELPDData
        As from ``az.loo``, for ``az.compare``. ``pareto_k`` is None if the result is exact.
        It is infinite where leaving an observation out moves mass to values that no draw has.
        With ``groups``, the pointwise values have the dim ``group``, with the labels sorted.

    Raises
    ------
    ValueError
        If the data or the coordinate labels in ``idata`` differ from the model's.
    NotConjugateError
        If a group has its own parameter, and that cannot be integrated out.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model():
    ...     heads = pm.Bernoulli("heads", pm.Uniform("p"), observed=[1, 1, 0])
    ...     np.exp(pmc.loo().elpd_i.values).round(2)
    array([0.5 , 0.5 , 0.25])
    """
    if not (idata is None or isinstance(idata, Mapping)):
        raise TypeError(
            f"idata must be a DataTree, a Dataset or a dict of arrays, but is a "
            f"{type(idata).__name__}; without draws, write loo(model=model)"
        )
    graph, idata = ModelGraph(model), convert_to_pymc_draws(model, idata)
    observed = {rv.name: rv for rv in graph.observed}
    if var_name is not None and var_name not in observed:
        raise ValueError(
            f"var_name={var_name!r} is not an observed variable; those are {list(observed)}"
        )
    terms = [observed[name] for name in ([var_name] if var_name else sorted(observed))]
    if not (terms := [term for term in terms if graph.get_size(term)]):
        raise ValueError("the model has no observations to leave out")
    posterior = {} if idata is None else get_posterior_group(idata)
    partition = partition_model(graph)
    require_same_data(graph, idata)
    if groups is not None:
        term, *others = terms
        if others:
            raise ValueError(
                f"groups labels one observed variable, so var_name must be one of {list(observed)}"
            )
        index, labels = read_groups(graph, term, groups)
        estimate = estimate_term(partition, term, posterior, index)
        return build_elpd_data(graph, {term: estimate}, labels)
    estimates = {term: estimate_term(partition, term, posterior) for term in terms}
    return build_elpd_data(graph, estimates)
