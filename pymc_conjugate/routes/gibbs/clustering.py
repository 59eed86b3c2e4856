"""Initial labels for the auxiliary chains that search for a mixture's modes."""

import numpy as np
import scipy
from pytensor.graph.basic import Variable

from pymc_conjugate.graph.model_graph import ModelGraph

_SEED_CANDIDATE_COUNT = 3


def read_label_data(graph: ModelGraph, labels: Variable) -> np.ndarray | None:
    """The standardised observations of each label, as (label, column), or None if it has none."""
    shape, size = graph.get_shape(labels), graph.get_size(labels)
    columns = [
        np.reshape(graph.evaluate_constant(graph.observed[x]), (size, -1))
        for x in graph.sort_topologically(graph.children[labels])
        if x in graph.observed and graph.get_shape(x)[: len(shape)] == shape
    ]
    if not columns:
        return None
    data = np.hstack(columns, dtype=float)
    return (data - data.mean(axis=0)) / np.where(np.ptp(data, axis=0), data.std(axis=0), 1.0)


def _cluster_rows(data: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Up to ``count`` clusters by greedy k-means++ (Arthur and Vassilvitskii 2007).

    They are numbered in the order of their seeds' first column.
    """
    seeds = data[rng.integers(len(data), size=1)]
    squared_distances = ((data - seeds) ** 2).sum(axis=1)
    while len(seeds) < count and (total := squared_distances.sum()) > 0:
        candidates = rng.choice(data, _SEED_CANDIDATE_COUNT, p=squared_distances / total)
        updated = scipy.spatial.distance.cdist(candidates, data, "sqeuclidean")
        updated = np.minimum(updated, squared_distances)
        best = updated.sum(axis=1).argmin()
        seeds, squared_distances = np.vstack([seeds, candidates[best]]), updated[best]
    return scipy.cluster.vq.vq(data, seeds[np.argsort(seeds[:, 0])])[0]


def draw_partitions(
    data: np.ndarray, category_count: int, chain_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Labels with axes (chain, label) that occupy from 1 to ``category_count`` components."""
    counts = np.linspace(0.51, category_count + 0.49, chain_count).round().astype(int)
    partitions = []
    for index, count in enumerate(counts):
        components = rng.permutation(category_count)[:count]
        # Half of the chains keep the order of the data, for components with ordered priors.
        components = np.sort(components) if index % 2 else components
        partitions.append(components[_cluster_rows(data, count, rng)])
    return np.array(partitions)


def draw_split_merge_partitions(
    data: np.ndarray, log_weights: np.ndarray, chain_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Labels with axes (chain, label) in which one component is removed and another is split.

    ``log_weights`` has axes (category, label), and holds the labels' current log probabilities.
    The most redundant components are removed first (Ueda, Nakano, Ghahramani and Hinton 2000,
    Neural Computation 12(9)).
    """
    category_count, noisy_weights = (
        len(log_weights),
        log_weights + rng.gumbel(size=log_weights.shape),
    )
    second, first = np.argsort(noisy_weights, axis=0)[-2:]
    margins = np.diff(np.take_along_axis(noisy_weights, np.array([second, first]), 0), axis=0)[0]
    removal_order = np.argsort(np.bincount(first, margins, category_count))
    # Each split is scored by the variance that it explains, so a merged cluster is tried early.
    sizes = np.bincount(first, minlength=category_count)
    spreads = [
        size * data[first == k].var(axis=0).sum() if size else 0 for k, size in enumerate(sizes)
    ]
    split_order = np.argsort(spreads)[::-1]
    pairs = sorted(
        np.ndindex(category_count, category_count), key=lambda x: (x[0] + 1) * (x[1] + 1)
    )
    moves = [(removal_order[i], split_order[j]) for i, j in pairs]
    moves = [(removed, split) for removed, split in moves if removed != split]
    component_order = np.argsort(_compute_cluster_means(data, first, category_count))
    partitions = []
    for removed, split in np.resize(moves, (chain_count, 2)):
        labels = np.where(first == removed, second, first)
        if len(rows := np.flatnonzero(labels == split)):
            labels[rows[_cluster_rows(data[rows], 2, rng) == 1]] = removed
        # The components keep their order along the data, which their priors may require.
        ranks = _compute_cluster_means(data, labels, category_count).argsort().argsort()
        partitions.append(component_order[ranks][labels])
    return np.array(partitions)


def _compute_cluster_means(data: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The mean of the first column in each cluster, or zero in an empty one."""
    sizes = np.bincount(labels, minlength=count)
    return np.bincount(labels, data[:, 0], count) / np.maximum(sizes, 1)
