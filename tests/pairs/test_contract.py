"""The contract that every pair satisfies for numeric arrays."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import to_hex

from pymc_conjugate.pairs import CATALOGUE, BetaBinomial
from tests.pairs.cases import (
    CASES,
    assert_close,
    assert_mean,
    draw_unknowns,
    every_batchable_case,
    every_case,
    to_dense_matrix,
)

DRAWS = 20_000
FACTORS = (1.0, 1.3, 2.1)


def assert_same_pair(actual, expected):
    assert type(actual) is type(expected)
    for name in expected.hyperparameters:
        assert_close(getattr(actual, name), getattr(expected, name))


def make_batch(case, shape=(3,)):
    members = [case.scale_hyperparameters(factor) for factor in FACTORS]
    stacked = {
        name: np.stack([member[name] for member in members]) for name in case.hyperparameters
    }
    batch = case.pair_type(**{k: x.reshape(shape + x.shape[1:]) for k, x in stacked.items()})
    return batch, [case.pair_type(**member) for member in members]


def test_every_pair_has_a_case():
    assert {case.pair_type for case in CASES} == set(CATALOGUE)


@every_case
def test_prior_times_likelihood_is_posterior_times_marginal(case):
    posterior, marginal = (
        case.pair.update(**case.get_rows()),
        case.pair.log_marginal(**case.get_rows()),
    )
    for seed in range(4):
        point = draw_unknowns(posterior, seed)
        log_prior = case.log_prior(case.hyperparameters, point)
        log_posterior = case.log_prior(posterior.hyperparameters, point)
        assert_close(log_posterior + marginal, log_prior + case.log_likelihood(point))
        assert_close(case.pair.logp(*point), log_prior)
        assert_close(posterior.logp(*point), log_posterior)


@every_case
@settings(derandomize=True, max_examples=6, deadline=None, database=None)
@given(
    order=st.permutations(range(6)),
    split_indices=st.lists(st.integers(0, 6), min_size=1, max_size=3),
)
def test_sequential_is_batch(case, order, split_indices):
    chained = rebuilt = case.pair
    evidence = 0.0
    for row_indices in np.split(np.array(order), sorted(split_indices)):
        evidence += chained.log_marginal(**case.get_rows(row_indices))
        chained = chained.update(**case.get_rows(row_indices))
        rebuilt = case.pair_type(**rebuilt.update(**case.get_rows(row_indices)).hyperparameters)
    assert_same_pair(chained, case.pair.update(**case.get_rows()))
    assert_same_pair(rebuilt, chained)
    assert_close(evidence, case.pair.log_marginal(**case.get_rows()))


@every_batchable_case
@pytest.mark.parametrize(
    ("shape", "index", "member_rows"),
    [
        ((3,), [[0, 1, 2], [3, 4, 5]], [[0, 3], [1, 4], [2, 5]]),
        ((3,), [0, 1, 2], [0, 1, 2]),
        ((3,), 3, [3, 3, 3]),
        ((3,), [[0], [4]], [[0, 4]] * 3),
        ((3, 1), [[0, 1], [2, 3], [4, 5]], [[0, 1], [2, 3], [4, 5]]),
        ((3, 1), [0, 1, 3, 5], [[0, 1, 3, 5]] * 3),
    ],
)
def test_batched_is_loop(case, shape, index, member_rows):
    batch, members = make_batch(case, shape)
    data = case.get_rows(np.array(index))
    posterior, marginal = batch.update(**data), batch.log_marginal(**data)
    assert marginal.shape == posterior.batch_shape == shape
    for position, member, rows in zip(np.ndindex(shape), members, member_rows, strict=True):
        member_posterior = member.update(**case.get_rows(rows))
        assert_close(marginal[position], member.log_marginal(**case.get_rows(rows)))
        for name, value in member_posterior.hyperparameters.items():
            assert_close(getattr(posterior, name)[position], value)
        for name, distribution in member_posterior.marginals.items():
            assert_close(posterior.marginals[name].mean[position], distribution.mean)
            assert_close(posterior.marginals[name].sd[position], distribution.sd)


@every_case
def test_one_batched_hyperparameter_is_enough(case):
    for name, value in case.hyperparameters.items():
        if (case.variant, name) == ("-wide", "cov"):
            continue
        batch = case.pair_type(**case.hyperparameters | {name: np.stack([value, value])})
        posterior = batch.update(**case.get_rows(np.arange(6)[:, None]))
        member_posterior = case.pair.update(**case.get_rows())
        for variable, draws in posterior.draw(5, random_seed=0).items():
            assert_close(posterior.sd[variable].values[1], member_posterior.sd[variable].values)
            assert draws.shape == (1, 5, 2, *member_posterior.mean[variable].shape)
            assert not np.array_equal(draws[0, :, 0], draws[0, :, 1])
        new, single = (
            posterior.predictive(**case.get_known_arguments(0)),
            member_posterior.predictive(**case.get_known_arguments(0)),
        )
        assert_close(new.sd[1], single.sd)
        assert_close(new.quantile([0.3, 0.8])[:, 1], single.quantile([0.3, 0.8]))
        assert_close(new.logp(case.observed[0])[1], single.logp(case.observed[0]))
        assert new.draw(5).shape == (5, 2, *case.observed.shape[1:])


@every_case
def test_no_data_returns_the_prior(case):
    lists = {name: [] for name in case.data} | case.shared
    for empty_data in (case.get_rows(slice(0)), lists):
        posterior = case.pair.update(**empty_data)
        assert_close(case.pair.log_marginal(**empty_data), 0.0)
        for name, value in case.hyperparameters.items():
            actual = getattr(posterior, name)
            assert_close(
                actual, to_dense_matrix(value, len(actual)) if np.ndim(actual) == 2 else value
            )
        assert_same_pair(posterior.update(**case.get_rows()), case.pair.update(**case.get_rows()))


@every_batchable_case
def test_no_data_returns_a_batch_of_priors(case):
    batch, _ = make_batch(case)
    assert_same_pair(batch.update(**case.get_rows(slice(0))), batch)
    assert_close(batch.log_marginal(**case.get_rows(slice(0))), np.zeros(3))


@every_case
def test_draws_match_moments_and_summary(case):
    posterior = case.pair.update(**case.get_rows())
    for name, variable in posterior.draw(DRAWS // 2, chains=2, random_seed=1).items():
        assert variable.dims[:2] == ("chain", "draw")
        draws = variable.values.reshape(DRAWS, -1)
        table = posterior.summary(name, ci_prob=0.8)
        assert_close(table["mean"], posterior.mean[name].values.ravel())
        case.assert_moments(draws, table["mean"].values, table["sd"].values)
        draws = case.unwrap_angles(draws, table["mean"].values)
        assert_mean(draws < table["eti80_lb"].values, np.full(len(table), 0.1))
        assert_mean(draws < table["eti80_ub"].values, np.full(len(table), 0.9))


@every_batchable_case
def test_batched_draws_match_moments(case):
    batch, _ = make_batch(case)
    for name, draws in batch.draw(DRAWS, random_seed=2).items():
        case.assert_moments(draws.values[0], batch.mean[name].values, batch.sd[name].values)
    new = batch.predictive(**case.get_known_arguments(np.array([[0], [3]])))
    case.assert_predicted(new.draw(DRAWS, random_seed=3), new)


@every_case
def test_predictive_matches_its_draws(case):
    new = case.pair.update(**case.get_rows()).predictive(**case.get_known_arguments([0, 3]))
    draws = new.draw(DRAWS, random_seed=4)
    case.assert_predicted(draws, new)
    draws = case.unwrap_angles(draws, new.mean)
    for level in (0.2, 0.6):
        point = new.quantile(level)
        assert_mean(draws <= point, new.cdf(point))
        assert np.all(new.cdf(point) >= level - 1e-9)
        assert np.all(new.cdf(point - 1e-6) < level)


@every_case
def test_predictive_logp_is_a_ratio_of_evidences(case):
    def compute_evidence(index):
        return case.pair.log_marginal(**case.get_rows(index))

    posterior = case.pair.update(**case.get_rows([0, 1, 2]))
    new, values = posterior.predictive(**case.get_known_arguments([3, 4])), case.observed[[3, 4]]
    pointwise = np.array([compute_evidence([0, 1, 2, row]) for row in (3, 4)]) - compute_evidence(
        [0, 1, 2]
    )
    assert_close(new.logp(values, pointwise=True), pointwise)
    if len(case.data) == 1:
        assert_close(new.logp(values), pointwise)
    else:
        joint = compute_evidence([0, 1, 2, 3, 4]) - compute_evidence([0, 1, 2])
        assert_close(new.logp(values), joint)
        assert_close(new.logp(np.stack([values] * 3)), np.full(3, joint))


@every_case
def test_predictive_density_matches_scipy(case):
    new, value = case.pair.predictive(**case.get_known_arguments(0)), case.observed[0]
    distribution = new.to_scipy()
    if hasattr(distribution, "logpdf"):
        assert_close(new.logp(value), np.sum(distribution.logpdf(value)))
    elif not value.ndim:
        assert_close(new.logp(value), distribution.logpmf(value))
    else:
        matches = (new.draw(DRAWS, random_seed=5) == value).all(axis=-1)
        assert_mean(matches, np.exp(new.logp(value)))


@every_case
def test_a_pair_is_immutable_and_pickles(case):
    hyperparameters = case.scale_hyperparameters(1.0)
    pair = case.pair_type(**hyperparameters)
    for name, value in hyperparameters.items():
        value *= 2
        with pytest.raises(AttributeError, match="immutable"):
            setattr(pair, name, value)
    data = {name: np.array(x, dtype=float) for name, x in case.get_rows([0]).items()}
    posterior = pair.update(**data)
    for value in data.values():
        value *= 2
    assert_same_pair(pair, case.pair)
    assert_same_pair(pickle.loads(pickle.dumps(posterior)), case.pair.update(**case.get_rows([0])))
    assert repr(posterior).startswith(case.pair_type.__name__ + "(")


@every_case
def test_plot_shows_each_elements_density(case):
    posterior = case.pair.update(**case.get_rows())
    figure = posterior.plot()
    for panel, (name, mean) in zip(figure.axes, posterior.mean.items(), strict=True):
        assert panel.get_title() == name
        assert len(panel.lines) + len(panel.patches) == mean.size
        x, density = panel.lines[0].get_data()
        assert np.trapezoid(density, x) == pytest.approx(1, abs=0.03)
    plt.close(figure)


def test_plot_distinguishes_more_curves_than_the_colour_cycle_has():
    with plt.rc_context({"axes.prop_cycle": plt.cycler(color=["red", "green", "blue"])}):
        figure = BetaBinomial(np.arange(1, 11), 2).plot()
        styles = {(to_hex(x.get_color()), x.get_linestyle()) for x in figure.axes[0].lines}
    plt.close(figure)
    assert len(styles) == 10
