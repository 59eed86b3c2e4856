"""Bayes factors and posterior probabilities of models of the same data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy

from pymc_conjugate.bambi_adapter import is_bambi_model
from pymc_conjugate.comparison.evidence import log_evidence
from pymc_conjugate.errors import ImproperError, NotConjugateError
from pymc_conjugate.graph.measures import MEASURE_DESCRIPTIONS, MIXED, UNKNOWN, classify_values
from pymc_conjugate.graph.model_graph import ModelGraph
from pymc_conjugate.graph.normalization import describe_mixed_measure, get_observed_values
from pymc_conjugate.internals import BaseModel, get_random_generator


def compare_evidence(
    models: Mapping[str, Any],
    *,
    prior: Mapping[str, float] | None = None,
    draws: int = 20_000,
    random_seed: Any = None,
) -> pd.DataFrame:
    """Rank models of the same data by their marginal likelihoods.

    Parameters
    ----------
    models : dict
        PyMC models by name.
    prior : dict, optional
        Each model's prior weight. The default is equal weights.
    draws, random_seed
        As in `log_evidence`, for models whose evidence is an estimate.

    Returns
    -------
    DataFrame
        One row per model, the most probable first: ``log_evidence``, its standard error ``se``,
        the ``log_bayes_factor`` and ``bayes_factor`` against the first row, and the model's
        ``prior`` and posterior ``probability``. The columns ``log_bayes_factor_se``,
        ``bayes_factor_se`` and ``probability_se`` are Monte Carlo standard errors.

    Raises
    ------
    ValueError
        If the models do not observe the same data, or one gives a value a probability where
        another gives it a density.

    Examples
    --------
    >>> import pymc as pm, pymc_conjugate as pmc
    >>> with pm.Model() as fair:
    ...     k = pm.Binomial("k", 10, 0.5, observed=2)
    >>> with pm.Model() as bent:
    ...     k = pm.Binomial("k", 10, pm.Uniform("p"), observed=2)
    >>> pmc.compare_evidence({"fair": fair, "bent": bent})["probability"].round(2).to_dict()
    {'bent': 0.67, 'fair': 0.33}
    """
    if not isinstance(models, Mapping) or not all(
        isinstance(x, BaseModel) or is_bambi_model(x) for x in models.values()
    ):
        raise TypeError("models must be a dict from names to PyMC or Bambi models")
    if not models:
        raise ValueError("there are no models to compare")
    weights = _normalize_prior_weights(list(models), prior)
    (first, expected), *others = ((name, _read_observations(name, x)) for name, x in models.items())
    for name, data in others:
        if difference := _describe_difference(expected, data):
            raise ValueError(
                f"{first!r} and {name!r} are not models of the same data: {difference}"
            )

    rng, evidences = get_random_generator(random_seed), []
    for name, model in models.items():
        try:
            evidences.append(log_evidence(model, draws=draws, random_seed=rng))
        except (ImproperError, NotConjugateError) as error:
            raise type(error)(f"in model {name!r}, {error}") from None
    log_evidences = np.array(evidences)
    with np.errstate(divide="ignore", over="ignore"):
        joint = log_evidences + np.log(weights)
        if not np.isfinite(joint.max()):
            raise ValueError(f"no model gives the data a finite log evidence: {log_evidences}")
        best, probability = int(joint.argmax()), scipy.special.softmax(joint)
        log_factor, se = (
            log_evidences - log_evidences[best],
            np.array([evidence.se for evidence in evidences]),
        )
        log_factor_se, probability_se = _compute_standard_errors(se, probability, best)
        columns = {
            "log_evidence": log_evidences,
            "se": se,
            "log_bayes_factor": log_factor,
            "bayes_factor": np.exp(log_factor),
            "prior": weights,
            "probability": probability,
            "log_bayes_factor_se": log_factor_se,
            "bayes_factor_se": np.exp(log_factor + np.log(log_factor_se)),
            "probability_se": probability_se,
        }
    return pd.DataFrame(columns, index=list(models)).iloc[np.argsort(-joint, kind="stable")]


def _normalize_prior_weights(names: list[str], prior: Mapping[str, float] | None) -> np.ndarray:
    by_name = dict.fromkeys(names, 1.0) if prior is None else dict(prior)
    if set(by_name) != set(names):
        raise ValueError(f"prior must have a weight for each of {names}, but has {list(by_name)}")
    weights = np.array([by_name[name] for name in names], dtype=float)
    if not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ValueError(f"prior weights must be finite, not negative and not all zero: {by_name}")
    return weights / weights.sum()


def _compute_standard_errors(
    se: np.ndarray, probability: np.ndarray, best: int
) -> tuple[np.ndarray, np.ndarray]:
    """The errors of the log Bayes factors against ``best``, and of the probabilities.

    The estimates are independent. The second result uses the delta method.
    """
    factor_se = np.where(np.arange(len(se)) == best, 0.0, np.hypot(se, se[best]))
    jacobian = -np.outer(probability, probability)
    np.fill_diagonal(jacobian, 0.0)
    # Each row sums to zero. This keeps the precision that 1 - probability would lose.
    np.fill_diagonal(jacobian, -jacobian.sum(axis=1))
    return factor_se, np.hypot.reduce(np.abs(jacobian * se), axis=1)


def _read_observations(name: str, model: Any) -> dict[str, np.ndarray]:
    """For each observed variable, one record per value with its base measure."""
    graph = ModelGraph(model)
    if graph.potentials:
        raise ValueError(
            f"model {name!r} has the Potential `{graph.potentials[0].name}`, which may hold other "
            "data or leave the density unnormalised, so its evidence cannot be compared"
        )
    if not graph.observed:
        raise ValueError(f"model {name!r} has no observed data")
    observations = {}
    for rv in graph.observed:
        values = get_observed_values(graph, rv)
        measures = classify_values(graph, rv, values)
        if np.any(measures == MIXED):
            raise ImproperError(f"in model {name!r}, {describe_mixed_measure(rv)}")
        if np.any(measures == UNKNOWN):
            raise ValueError(
                f"in model {name!r}, it cannot be determined which values of `{rv.name}` have a "
                "probability and which a density, so its evidence cannot be compared"
            )
        records = np.empty(values.size, dtype=[("value", float), ("measure", "int8")])
        records["value"], records["measure"] = values.ravel(), measures.ravel()
        observations[rv.name] = records
    return observations


def _describe_difference(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> str:
    """How two sets of observations differ. They may be renamed, or split up another way."""
    one, other = (_sort_records(np.concatenate(list(x.values()))) for x in (first, second))
    if len(one) != len(other):
        return f"they have {len(one):,} and {len(other):,} observed values"
    if not np.array_equal(one["value"], other["value"]):
        return "their observed values differ"
    for x, y in [(one, other), *_match_variables(first, second)]:
        # Any two binary outcomes with as many ones hold the same values, so order has to count.
        if not np.array_equal(x["value"], y["value"]):
            return "they hold the same values in another order"
        if len(mismatches := np.flatnonzero(x["measure"] != y["measure"])):
            (value, measure), (_, other_measure) = x[mismatches[0]], y[mismatches[0]]
            return (
                f"for the value {value:g}, the first gives {MEASURE_DESCRIPTIONS[measure]} and the "
                f"second {MEASURE_DESCRIPTIONS[other_measure]}"
            )
    return ""


def _sort_records(records: np.ndarray) -> np.ndarray:
    return records[np.lexsort((records["measure"], records["value"]))]


def _match_variables(
    first: dict[str, np.ndarray], second: dict[str, np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Pairs of variables that stand for the same rows, by their names or else by their values."""
    renamed = defaultdict(list)
    for name, y in second.items():
        if name not in first:
            renamed[np.sort(y["value"] + 0.0).tobytes()].append(y)
    for name, x in first.items():
        if name in second:
            if len(x) == len(second[name]):
                yield x, second[name]
        elif candidates := renamed.get(np.sort(x["value"] + 0.0).tobytes()):
            yield x, next((y for y in candidates if np.array_equal(x, y)), candidates[0])
