"""The latent route against NUTS; benchmarks/nuts_agreement.py has longer runs and more priors."""

import numpy as np

from benchmarks.nuts_agreement import compute_z_limit, compute_z_scores, sample_latent, sample_nuts


def agrees(actual, expected):
    scores = np.concatenate(list(compute_z_scores(actual, expected).values()))
    return np.abs(scores).max() < compute_z_limit(10 * len(scores))


def test_random_walk_has_the_means_and_standard_deviations_of_nuts():
    expected = sample_nuts(["random_walk"], 1000, seed=0)[0]["random_walk"]
    actual = sample_latent("random_walk", 1000, seed=0)
    assert agrees(actual, expected)
    assert not agrees(1.15 * actual, expected)
