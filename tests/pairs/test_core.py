"""The internal interface of a pair is hidden from users, and survives pickling."""

import pickle

from scipy import stats

import pymc_conjugate as pmc
from pymc_conjugate.pairs.core import PairInterface
from tests.pairs.cases import assert_close


def test_internal_members_are_not_public_members_of_a_pair():
    internal_names = {x for x in dir(PairInterface) if not x.startswith("_")}
    assert not internal_names & set(dir(pmc.BetaBinomial(1, 1)))


def test_pickles_keep_the_keys_of_version_1():
    fields = pmc.GammaPoisson.jeffreys().update(3).update([1, 2], groups=["a", "b"]).__getstate__()
    assert fields.keys() == {"_given", "_layout", "batch_shape", "_seen", "_common", "_improper"}
    assert (fields["batch_shape"], fields["_improper"]) == ((2,), "jeffreys")
    assert fields["_given"].values == {"alpha": 0.5, "beta": 0}
    assert fields["_common"].sums.first == 3
    assert list(fields["_seen"].groups) == ["a", "b"]


def test_a_predictive_pickles_with_its_interface():
    predictive = pickle.loads(pickle.dumps(pmc.BetaBinomial(1, 1).update(3, n=8).predictive(n=10)))
    assert_close(predictive.logp(4), stats.betabinom(10, 4, 6).logpmf(4))
