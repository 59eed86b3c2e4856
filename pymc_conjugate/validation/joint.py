"""Test that whitened scores are mutually independent, which marginal tests cannot detect."""

import numpy as np
import scipy

from pymc_conjugate.blocks.normal_scores import convert_levels_to_scores
from pymc_conjugate.validation.checks import check_products
from pymc_conjugate.validation.results import CheckResults, LabelledValues, ResultSection

LOG_DENSITY_LABEL, SCORE_SUM_LABEL = "log density", "sum of scores"
# Up to this many components, every pair is tested. With more, each window of components is tested
# against itself and the previous window.
_MAX_ALL_PAIRS_COMPONENTS, _WINDOW_SIZE = 1000, 250
# Only the largest correlations get a full test. The others count towards the Bonferroni correction.
_MAX_TESTED_PAIRS = 30


def check_joint(results: CheckResults) -> None:
    """Test the log density, the sum and the pairwise correlations of the whitened scores."""
    if not results.whitened_scores:
        return
    parts = [*results.conditioning_scores, *results.whitened_scores]
    labels = [label for part in parts for label in part.labels]
    conditioning_count = sum(len(part.labels) for part in results.conditioning_scores)
    values = np.concatenate([part.values for part in parts], dtype="float32")
    if (whitened_count := len(labels) - conditioning_count) > 1:
        whitened = [part.values for part in results.whitened_scores]
        squares = sum(np.einsum("kcd,kcd->cd", x, x) for x in whitened)
        total = np.sum([x.sum(axis=0) for x in whitened], axis=0) / np.sqrt(whitened_count)
        scores = np.stack(
            [convert_levels_to_scores(scipy.special.chdtrc(whitened_count, squares)), total]
        )
        results.add_scores("joint", LabelledValues([LOG_DENSITY_LABEL, SCORE_SUM_LABEL], scores))
    if len(labels) > 1:
        results.sections.append(
            _check_correlations(LabelledValues(labels, values), conditioning_count)
        )
    if len(labels) > _MAX_ALL_PAIRS_COMPONENTS:
        results.unchecked.append(
            f"correlations between components whose indices differ by more than {_WINDOW_SIZE}"
        )


def _check_correlations(scores: LabelledValues, conditioning_count: int) -> ResultSection:
    """Test the largest correlations, except those among the first ``conditioning_count`` scores."""
    flat = scores.values.reshape(len(scores.values), -1)
    window_size = len(flat) if len(flat) <= _MAX_ALL_PAIRS_COMPONENTS else _WINDOW_SIZE
    candidates: list[tuple[float, int, int]] = []
    test_count = 0
    for start in range(conditioning_count, len(flat), window_size):
        window = np.arange(start, min(start + window_size, len(flat)))
        earlier = np.r_[
            :conditioning_count, max(start - window_size, conditioning_count) : window[-1]
        ]
        is_tested = earlier < window[:, None]
        magnitudes = np.abs(flat[start : start + window_size] @ flat[earlier].T)[is_tested]
        largest = np.argpartition(-magnitudes, min(_MAX_TESTED_PAIRS, len(magnitudes)) - 1)[
            :_MAX_TESTED_PAIRS
        ]
        row, column = (x[largest] for x in np.nonzero(is_tested))
        candidates += zip(-magnitudes[largest], earlier[column], window[row], strict=True)
        test_count += len(magnitudes)
    first, second = np.array(sorted(x[1:] for x in sorted(candidates)[:_MAX_TESTED_PAIRS])).T
    rows = check_products(scores.values[first].astype(float) * scores.values[second])
    labels = [
        f"corr({scores.labels[i]}, {scores.labels[j]})" for i, j in zip(first, second, strict=True)
    ]
    return ResultSection("correlation", rows.set_axis(labels), [None] * len(rows), test_count)
