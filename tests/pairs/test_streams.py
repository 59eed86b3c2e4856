"""Statistics, weights, groups, discounts, paths and files, for every pair.

The reference is the plain update, which tests/pairs checks against SciPy's densities.
"""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_conjugate as pmc
from pymc_conjugate.pairs.core import get_spec
from tests.pairs.cases import CASES, assert_close, every_batchable_case, every_case
from tests.pairs.test_contract import assert_same_pair, make_batch

few_examples = settings(derandomize=True, max_examples=4, deadline=None, database=None)
LABELS = np.array(["b", "a", "b", "c", "b", "b"])


def get_gaussian_data_kind(case):
    """The name of a Gaussian pair's only argument, and whether it is log-normal."""
    return "Normal" in case.name and (list(case.data), "LogNormal" in case.name)


def assert_member(batch, index, expected):
    for name, value in expected.hyperparameters.items():
        if not get_spec(type(expected)).hyperparameters[name].is_constant:
            assert_close(getattr(batch, name)[index], value)


@every_case
@few_examples
@given(
    order=st.permutations(range(6)),
    split_indices=st.lists(st.integers(0, 6), min_size=1, max_size=3),
)
def test_statistics_merge_in_any_order(case, order, split_indices):
    parts = np.split(np.array(order), sorted(split_indices))
    merged = sum(case.pair.statistics(**case.get_rows(part)) for part in parts)
    assert_same_pair(case.pair.update(merged), case.pair.update(**case.get_rows()))
    assert_close(case.pair.log_marginal(merged), case.pair.log_marginal(**case.get_rows()))


@every_case
def test_statistics_of_another_likelihood_are_rejected(case):
    statistics = case.pair.statistics(**case.get_rows())
    for other in CASES:
        # Gaussian pairs for the same data share their moments, and nothing else is shared.
        if get_gaussian_data_kind(case) and get_gaussian_data_kind(case) == get_gaussian_data_kind(
            other
        ):
            assert_same_pair(other.pair.update(statistics), other.pair.update(**case.get_rows()))
        elif other is not case:
            with pytest.raises(
                (TypeError, ValueError), match=r"statistics of .* are incompatible with"
            ):
                other.pair.update(statistics)
            with pytest.raises(
                (TypeError, ValueError), match=r"statistics of .* are incompatible with"
            ):
                statistics + other.pair.statistics(**other.get_rows())


@every_case
def test_single_observations_and_small_blocks(case, monkeypatch):
    expected, pair = case.pair.update(**case.get_rows()), case.pair
    for row in range(6):
        pair = pair.update(**{k: np.asarray(x, float)[()] for k, x in case.get_rows(row).items()})
    assert_same_pair(pair, expected)
    monkeypatch.setattr(case.pair_type, "_block_size", 1)
    many = case.get_rows(np.tile(np.arange(6), 200))
    assert_same_pair(case.pair.update(**many), case.pair.update(**case.get_rows(), weights=200))


@every_case
@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, np.float64])
def test_arrays_of_one_row_equal_one_batch(case, convert):
    pair = case.pair
    for row in range(6):
        arrays = {name: convert(np.asarray(x)[[row]]) for name, x in case.data.items()}
        pair = pair.update(**arrays, **case.shared)
    assert pair.batch_shape == ()
    assert_same_pair(pair, case.pair.update(**case.get_rows()))


@every_case
@few_examples
@given(weights=st.lists(st.integers(0, 3), min_size=6, max_size=6))
def test_weights_are_repeats(case, weights):
    repeated = case.get_rows(np.repeat(np.arange(6), weights))
    weighted = case.pair.statistics(**case.get_rows(), weights=weights)
    assert_close(case.pair.log_marginal(weighted), case.pair.log_marginal(**repeated))
    assert_same_pair(case.pair.update(weighted), case.pair.update(**repeated))


@every_case
def test_groups_are_separate_updates(case):
    start, weights = case.pair.update(**case.get_rows([0])), np.array([1, 2, 1, 3, 0, 2])
    first, second = (
        case.get_rows(rows) | {"groups": LABELS[rows], "weights": weights[rows]}
        for rows in ([0, 3], [1, 2, 4, 5])
    )
    grouped = start.update(**first).update(**second)
    evidence = start.log_marginal(start.statistics(**second) + start.statistics(**first))
    later = start.update(**first).log_marginal(**second)
    assert_close(evidence - later, np.r_[0, start.log_marginal(**first)])
    assert list(grouped.groups) == list(grouped.draw(2)["group"]) == ["a", "b", "c"]
    for index, label in enumerate("abc"):
        group_data = case.get_rows(np.repeat(np.arange(6), weights * (label == LABELS)))
        assert_member(grouped, index, start.update(**group_data))
        assert_same_pair(grouped.sel(label), start.update(**group_data))
        assert_close(evidence[index], start.log_marginal(**group_data))
        for name, sd in start.update(**group_data).sd.items():
            assert_close(grouped.sd[name].sel(group=label).values, sd.values)
    assert_member(grouped.sel(["c", "a", "c"]), 2, grouped.sel("c"))


@every_case
def test_a_discount_downweights_old_data(case):
    old, new = case.pair.update(**case.get_rows([0, 1, 2] * 4)), case.get_rows([3, 4, 5])
    if not case.supports_discount:
        with pytest.raises(ValueError, match="cannot be discounted"):
            old.update(**new, discount=0.25)
        assert_same_pair(old.update(**new, discount=0), case.pair.update(**new))
        return
    assert_same_pair(old.update(**new, discount=0.25), case.pair.update(**case.get_rows()))
    grouped = old.update(**case.get_rows([3] * 4), groups="x").update(
        **new, groups="y", discount=0.25
    )
    assert_same_pair(grouped.sel("x"), case.pair.update(**case.get_rows([0, 1, 2, 3])))
    assert_same_pair(grouped.sel("y"), case.pair.update(**case.get_rows()))


@every_case
@pytest.mark.parametrize("discount", [1.0, 0.7, 0.0])
def test_a_path_is_a_loop(case, discount):
    pair, order = case.pair.update(**case.get_rows([1])), [0, 1, 2, 3, 4, 5, 3, 0, 4, 1]
    if 0 < discount < 1 and not case.supports_discount:
        with pytest.raises(ValueError, match="cannot be discounted"):
            pair.path(**case.get_rows(order), discount=discount)
        return
    path = pair.path(**case.get_rows(order), discount=discount)
    for step, row in enumerate(order):
        pair = pair.update(**case.get_rows(slice(0)), discount=discount)
        assert_close(path.logp[step], pair.log_marginal(**case.get_rows(row)))
        pair = pair.update(**case.get_rows(row))
        assert_member(path.posteriors, step, pair)
    assert_same_pair(path.last, pair)


@every_batchable_case
def test_a_batch_accepts_paths_weights_and_missing_values(case):
    batch, members = make_batch(case)
    index = np.arange(6).reshape(2, 3)
    data, weights = case.get_rows(index), np.array([[1, 0, 2], [3, 1, 1]])
    path, weighted = batch.path(**data), batch.update(**data, weights=weights)
    observed = next(iter(data))
    data[observed] = np.array(data[observed], dtype=float)
    data[observed][0, 1] = np.nan
    assert_same_pair(
        batch.update(**data, weights=weights + (index == 1), nan_policy="omit"), weighted
    )
    for i, member in enumerate(members):
        assert_member(
            weighted, i, member.update(**case.get_rows(index[:, i].repeat(weights[:, i])))
        )
        assert_member(path.posteriors, (1, i), member.update(**case.get_rows(index[:, i])))
        assert_close(path.logp[:, i].sum(), member.log_marginal(**case.get_rows(index[:, i])))


@every_case
def test_missing_values(case):
    for name in case.data:
        data = case.get_rows() | {name: np.array(case.data[name], dtype=float)}
        data[name].reshape(6, -1)[[2, 4], -1] = np.nan
        with pytest.raises(ValueError, match=rf"{name}\[2\b.*first of 2 missing.*omit"):
            case.pair.update(**data)
        rest = case.pair.update(**case.get_rows([0, 1, 3, 5]))
        assert_same_pair(case.pair.update(**data, nan_policy="omit"), rest)
        path = case.pair.path(**data, nan_policy="omit")
        assert_same_pair(path.last, rest)
        assert_close(path.logp[[2, 4]], np.zeros(2))
        data[name][:] = np.nan
        assert_same_pair(rest.update(**data, nan_policy="omit"), rest)
        assert_same_pair(rest.update(**data, groups=LABELS, nan_policy="omit").sel("a"), rest)


@every_case
def test_files_and_pickles_are_exact(case, tmp_path):
    plain = case.pair.update(**case.get_rows())
    grouped = {"groups": LABELS}
    for pair, options in [
        (case.pair, {}),
        (case.pair.update(**case.get_rows(0)), {}),
        (plain, {}),
        (plain.update(**case.get_rows(), **grouped), grouped),
    ]:
        pair.save(tmp_path / "pair.json")
        assert pair.marginals
        for copy in (pmc.load(tmp_path / "pair.json"), pickle.loads(pickle.dumps(pair))):
            assert type(copy) is type(pair)
            np.testing.assert_equal(copy.hyperparameters, pair.hyperparameters)
            np.testing.assert_equal(
                copy.update(**case.get_rows(), **options).hyperparameters,
                pair.update(**case.get_rows(), **options).hyperparameters,
            )
