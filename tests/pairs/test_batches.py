"""Selection, concatenation and grouping, against pairs that are updated one member at a time."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats

import pymc_conjugate as pmc
from tests.pairs.cases import PYTHON_MODE, every_batchable_case

VISITS = pd.DataFrame(
    {"country": ["se", "no", "se", "se", "no"], "arm": list("BABAA"), "k": [1, 0, 1, 0, 1]}
)
COIN = pmc.BetaBernoulli(1, 1)


def assert_same_moments(actual, expected):
    for name, marginal in expected.marginals.items():
        assert_allclose(actual.marginals[name].mean, marginal.mean, rtol=1e-8, atol=1e-12)
        assert_allclose(actual.marginals[name].sd, marginal.sd, rtol=1e-8)


def reload(pair, directory):
    pair.save(directory / "pair.json")
    return pmc.load(directory / "pair.json")


@every_batchable_case
def test_labelled_priors_are_updated_by_groups(case, tmp_path):
    scaled = {
        name: x if name in case.integer_names else 1.1 * np.asarray(x)
        for name, x in case.hyperparameters.items()
    }
    priors = {"z": case.pair, "a": case.pair_type(**scaled), "unused": case.pair}
    labels = np.resize(["a", "z"], len(case.observed))
    batch = pmc.concat_pairs(priors)
    posterior = reload(batch.update(**case.get_rows(), groups=labels), tmp_path)
    evidence = batch.log_marginal(**case.get_rows(), groups=labels)
    assert list(posterior.groups) == list(priors)
    assert_same_moments(posterior[-1], case.pair)
    for position, label in enumerate(["z", "a"]):
        rows = case.get_rows(labels == label)
        expected = priors[label].update(**rows)
        assert_same_moments(posterior.sel(label), expected)
        assert_same_moments(pmc.concat_pairs([case.pair, expected])[1], expected)
        assert_allclose(evidence[position], priors[label].log_marginal(**rows))


@every_batchable_case
def test_one_row_updates_only_its_member(case):
    batch = pmc.concat_pairs({"a": case.pair, "b": case.pair.update(**case.get_rows(0))})
    # A lone vector of LinearGaussian holds one row per element.
    row = slice(1, 2) if case.pair_type is pmc.LinearGaussian else 1
    posterior = batch.update(**case.get_rows(row), groups="b")
    assert_same_moments(posterior[0], case.pair)
    assert_same_moments(posterior[1], case.pair.update(**case.get_rows(slice(2))))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.slices(4) | st.integers(-4, 3) | st.permutations(range(4)), st.slices(3))
def test_indexing_follows_numpy(rows, columns):
    alpha, k = np.arange(1.0, 13).reshape(4, 3), np.arange(3)
    posterior = pmc.GammaPoisson(alpha, [1, 2, 3]).update(k)
    assert_allclose(posterior[rows, columns].alpha, (alpha + k)[rows, columns])


def test_selection_keeps_labels(tmp_path):
    post = COIN.update([1]).update([1, 0, 1, 1], groups=list("abca"))
    for pair in [post.sel(["c", "a"]), post[::-2], pmc.concat_pairs([post[2:], post[:1]])]:
        assert reload(pair, tmp_path).mean["p"].to_series().to_dict() == {"c": 0.75, "a": 0.8}
        assert pair.mean["p"].dims == ("group",)
        assert_allclose(pair.update([0, 1]).alpha, [3, 5])
        assert_allclose(pair.update([1], groups=["a"]).alpha, [3, 5])
    with pytest.raises(TypeError, match="use sel"):
        post["a"]
    with pytest.raises(ValueError, match="distinct"):
        pmc.concat_pairs([post, post])
    with pytest.raises(ValueError, match="no group 'c' in this batch"):
        post[:2].update([1], groups=["c"])


def test_a_column_selects_one_member_per_row():
    post = pmc.GammaPoisson(1, 1).update([1, 3, 5], groups=[0, 1, 2])
    new = pd.DataFrame({"group": [2, 0, 1], "exposure": [1.0, 10.0, 100.0]})
    assert_allclose(post.sel(new["group"]).predictive(new["exposure"]).mean, [3, 10, 200])


def test_path_has_the_row_labels():
    path = pmc.GammaPoisson(1, 1).path(pd.Series([3, 0, 4], index=[1990, 1991, 1992]))
    assert path.sel(1991).alpha == path[1].alpha == path.posteriors.sel(1991).alpha == 4
    assert list(path.sel(slice(1991, 1992)).posteriors.groups) == [1991, 1992]
    assert path[:2].last.update(4).alpha == path.last.alpha == 8
    assert_allclose(path[1:].logp, stats.nbinom([4, 4], [2 / 3, 3 / 4]).logpmf([0, 4]))


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.from_pandas, pa.table, lambda x: dd.from_pandas(x, 2)]
)
def test_groups_of_several_columns(convert, tmp_path):
    frame, columns = convert(VISITS), ["country", "arm"]
    groups = frame.select(columns) if hasattr(frame, "select") else frame[columns]
    post = reload(COIN.update(frame["k"], groups=groups, progressbar=False), tmp_path)
    expected = VISITS.groupby(columns)["k"].sum() + 1
    assert dict(zip(post.groups, post.alpha, strict=True)) == expected.to_dict()
    assert post.sel(("se", "B")).alpha == 3
    assert_allclose(post.sel([("se", "B"), ("no", "A")]).alpha, [3, 2])
    assert_allclose(post.sel(VISITS[columns]).alpha, [3, 2, 3, 1, 2])
    assert_allclose(post.update(VISITS["k"], groups=VISITS[columns]).alpha, 2 * expected - 1)


def test_unused_categories_keep_the_prior():
    arm = VISITS["arm"].astype(pd.CategoricalDtype(["C", "B", "A"]))
    for groups in [arm, arm.array, pl.Series(list(arm), dtype=pl.Enum(["C", "B", "A"]))]:
        assert_allclose(COIN.update(VISITS["k"], groups=groups).alpha, [2, 3, 1])
    post = COIN.update(VISITS["k"], groups=[arm, VISITS["country"]])
    assert list(post.groups) == list(itertools.product("ABC", ["no", "se"]))
    assert_allclose(post.alpha, [2, 1, 1, 3, 1, 1])


def test_observe_with_unused_categories_and_labelled_priors():
    groups = pd.Categorical(["b", "c"], categories=list("abc"))
    with pm.Model():
        pmc.GammaPoisson(1, 1e-3).observe("y", [0, 5000], groups=groups)
        replicates = pm.sample_posterior_predictive(
            [{}] * 5,
            progressbar=False,
            return_inferencedata=False,
            random_seed=0,
            compile_kwargs={"mode": PYTHON_MODE},
        )["y"].reshape(-1, 2)
        prior = pmc.GammaPoisson(pd.Series({"c": 2.0, "b": 3.0}), 1)
        potential = prior.observe("z", [1, 4], groups=groups)
    assert_allclose(
        potential.eval(mode=PYTHON_MODE), stats.nbinom([3, 2], 0.5).logpmf([1, 4]).sum()
    )
    assert (replicates[:, 0] < 50).all()
    assert (abs(replicates[:, 1] - 5000) < 600).all()


def test_change_point_recursion_matches_enumeration():
    y, hazard, prior = np.array([0.1, -0.3, 4.0, 4.2]), 0.2, pmc.NormalGamma(0, 0.1, 2, 1)
    runs, log_weights = pmc.concat_pairs([prior]), np.zeros(1)
    for value in y:
        log_weights = log_weights + runs.log_marginal(value)
        total = special.logsumexp(log_weights)
        log_weights = np.append(total + np.log(hazard), log_weights + np.log1p(-hazard))
        runs = pmc.concat_pairs([prior, runs.update(value)])

    def compute_segment_logp(x):
        return stats.multivariate_t(0 * x, (np.eye(len(x)) + 10) / 2, df=4).logpdf(x)

    terms = [
        stats.bernoulli(hazard).logpmf(changes).sum()
        + sum(map(compute_segment_logp, np.split(y, np.flatnonzero(changes) + 1)))
        for changes in itertools.product([0, 1], repeat=3)
    ]
    assert_allclose(total, special.logsumexp(terms))


def test_summaries_replace_the_data():
    frame = pd.DataFrame(np.random.default_rng(0).normal(5, 2, (30, 2)), columns=["x", "y"])
    scalar, x = pmc.NormalGamma(0, 1, 2, 1), frame["x"]
    assert_same_moments(scalar.update(pmc.make_statistics(30, x.mean(), x.std())), scalar.update(x))
    vector = pmc.NormalWishart(pd.Series({"y": 0.0, "x": 1.0}), 1, 6, np.eye(2))
    summary = pmc.make_statistics(30, frame.mean(), cov=frame.cov().iloc[::-1])
    assert_same_moments(vector.update(summary), vector.update(frame))
    labels = np.resize(["b", "a", "c"], 30)
    table = x.groupby(labels, sort=False).agg(["size", "mean", "std"])
    summary = pmc.make_statistics(table["size"], table["mean"], table["std"], groups=table.index)
    assert_same_moments(scalar.update(summary), scalar.update(x, groups=labels))
    for arguments, message in [
        ({"n": 0, "mean": 0, "sd": 1}, "n must"),
        ({"n": 5, "mean": 0, "sd": -1}, "sd must"),
        ({"n": 5, "mean": [0, 0], "cov": [[1, 2], [2, 1]]}, "cov must"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmc.make_statistics(**arguments)
