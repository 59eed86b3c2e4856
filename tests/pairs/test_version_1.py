"""Files and pickles that commit b23330d wrote give the results that they gave there."""

import json
import pickle
from pathlib import Path

import pytest

import pymc_conjugate as pmc
from pymc_conjugate.pairs import CATALOGUE
from tests.fixtures.write_v1 import record_results
from tests.pairs.cases import assert_close

pytestmark = pytest.mark.usefixtures("disable_compilation")

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1"
RECORDS = list(map(json.loads, (FIXTURE_DIRECTORY / "expected.jsonl").read_bytes().splitlines()))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["name"])
def test_file_and_pickle_give_recorded_results(record):
    path = FIXTURE_DIRECTORY / record["name"]
    unpickled, statistics = pickle.loads(path.with_suffix(".pickle").read_bytes())
    expected = record["results"]
    for pair in (unpickled, pmc.load(path.with_suffix(".json"))):
        data = {key: pair.groups if x is None else x for key, x in record["data"].items()}
        actual = record_results(pair, data, statistics)
        assert actual.keys() == expected.keys()
        assert actual["labels"] == expected["labels"]
        assert_close(actual.get("log_marginal", 0), expected.get("log_marginal", 0))
        # Unpickled statistics also merge with new ones.
        merged = pair.update(statistics + pair.statistics(**data)).hyperparameters
        for name, value in expected["merged"].items():
            assert_close(merged[name], value)
        for stage in {"hyperparameters", "updated", "merged"} & expected.keys():
            assert actual[stage].keys() == expected[stage].keys()
            for name, value in expected[stage].items():
                assert_close(actual[stage][name], value)


def test_fixtures_cover_the_pairs_of_version_1():
    names = {record["name"] for record in RECORDS}
    assert len(names & {pair_type.__name__ for pair_type in CATALOGUE}) == 32
