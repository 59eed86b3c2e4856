"""Group labels: several columns as one, unused categories, and the lookup of labels."""

import itertools
import math
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from pymc_conjugate.data.coerce import as_frame
from pymc_conjugate.data.labels import as_labels, factorize, get_categories, sort_labels
from pymc_conjugate.memory import require_memory


def factorize_groups(labels: Any) -> tuple[np.ndarray, pd.Index]:
    """`factorize`, with the unused categories of a categorical column among the labels."""
    codes, used = factorize(labels)
    if (categories := get_categories(labels)) is None or len(categories) == len(used):
        return codes, used
    categories = sort_labels(categories)
    return np.append(categories.get_indexer(used), -1)[codes], categories


def combine_label_columns(groups: Any) -> Any:
    """Convert a frame or a list of series to one categorical series of tuples.

    The categories are the observed combinations of the non-categorical columns, crossed with all
    categories of the others, so they do not depend on how rows are partitioned. A row with a
    missing value has a missing label. Any other argument is returned unchanged.
    """
    if isinstance(groups, list) and groups and isinstance(groups[0], pd.Series):
        if not all(isinstance(x, pd.Series) and x.index.equals(groups[0].index) for x in groups):
            raise ValueError("a list of label columns must hold series with the same index")
        groups = pd.concat(groups, axis=1, ignore_index=True)
    frame = as_frame(groups)
    if not isinstance(frame, nw.DataFrame) or len(frame.columns) < 2:
        return groups
    columns = list(frame.iter_columns())
    column_codes, levels = zip(*map(factorize_groups, columns), strict=True)
    is_complete = np.all([x >= 0 for x in column_codes], axis=0)
    crossed = [i for i, x in enumerate(columns) if get_categories(x) is not None]
    nested = [i for i in range(len(columns)) if i not in crossed]
    complete_codes = [x[is_complete] for x in column_codes]

    codes = np.zeros(is_complete.sum(), dtype=np.intp)
    combinations: Any = [()]
    if nested:
        codes, combinations = pd.MultiIndex.from_arrays(
            [complete_codes[i] for i in nested]
        ).factorize()
    lengths = [len(levels[i]) for i in crossed]
    count = len(combinations) * math.prod(lengths)
    require_memory(f"the labels of {count:,} groups", count, 16 + len(columns))
    for i in crossed:
        codes = codes * len(levels[i]) + complete_codes[i]
    values, order = [x.tolist() for x in levels], np.argsort(nested + crossed)
    crossed_positions = itertools.product(*map(range, lengths))
    positions = (x + y for x, y in itertools.product(combinations, crossed_positions))
    labels = [tuple(x[row[i]] for x, i in zip(values, order, strict=True)) for row in positions]
    all_codes = np.full(len(frame), -1)
    all_codes[is_complete] = codes
    categories = pd.Index(labels, dtype=object, tupleize_cols=False)
    return pd.Series(pd.Categorical.from_codes(all_codes, categories), nw.maybe_get_index(frame))


def find_positions(available: pd.Index, labels: Any) -> np.ndarray:
    """Return the position of each label in ``available``, in the shape of ``labels``."""
    if not available.is_unique:
        repeated = available[available.duplicated()].tolist()[0]
        raise ValueError(f"labels must be distinct to select by them, but {repeated!r} is repeated")
    available = available.to_flat_index()
    if len(available) and isinstance(available[0], tuple):
        if isinstance(labels, tuple):
            labels = np.fromiter([labels], dtype=object).reshape(())
        elif isinstance(labels, list) and all(isinstance(x, tuple) for x in labels):
            labels = np.fromiter(labels, dtype=object)
    codes, distinct = factorize(as_labels(combine_label_columns(labels)))
    if isinstance(available, pd.DatetimeIndex):
        distinct = pd.to_datetime(distinct)
        distinct = distinct if distinct.tz else distinct.tz_localize(available.tz)
    # A missing label has the code -1, which selects the appended element.
    positions = np.append(available.get_indexer(distinct), -1)[codes]
    if (positions < 0).any():
        raise KeyError(f"there is no group {[*distinct, None][codes[positions < 0][0]]!r}")
    return positions
