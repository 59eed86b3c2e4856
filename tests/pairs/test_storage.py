"""The saved format."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pymc_conjugate as pmc
from tests.pairs.cases import assert_close

SAMPLE_PATH = Path(__file__).parents[1] / "fixtures" / "regression_v1.json"
X = pd.DataFrame({"one": 1.0, "größe": [0.5, 1.5, 2.0, 4.0]})
y = np.array([1.0, 2.5, 2.0, 5.5])


def build_sample_pair():
    """The pair in the sample file."""
    start = pmc.LinearRegression([0, 0], 0.1, 2, 1).update(y[:1], X[:1])
    return start.update(y[1:], X[1:], groups=["north", "south", "north"])


def test_the_version_1_sample_loads():
    pair, rows = pmc.load(SAMPLE_PATH), X.values[[0, 1, 3]]
    exact = np.linalg.solve(0.1 * np.eye(2) + rows.T @ rows, rows.T @ y[[0, 1, 3]])
    assert_close(pair.sel("north").mu, exact)
    pd.testing.assert_frame_equal(pair.summary(), build_sample_pair().summary())
    assert "coefficients[south, größe]" in pair.summary().index


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[1, 2]", "not a saved pair"),
        (lambda text: '{"a":' * 300_000, "nested too deeply"),
        (lambda text: text.replace('"common"', '"seen"'), "'seen' twice"),
        (lambda text: json.dumps(json.loads(text) | {"version": 2}), "version 2.*newer"),
        (lambda text: json.dumps(json.loads(text) | {"version": "1"}), "not an integer"),
        (lambda text: text.replace("LinearRegression", "Other"), "no class 'Other'"),
        (lambda text: text.replace('"seen"', '"unseen"'), "lacks 'seen'"),
        (lambda text: text.replace('"south"', '"north"'), "distinct label"),
        (lambda text: text.replace('"one", ', ""), "1 labels"),
        (lambda text: text.replace("[0.1]", "[-0.1]"), "precision must be positive"),
        (lambda text: text.replace("[0.1]", "[null]"), "not finite numbers"),
    ],
)
def test_invalid_files(corrupt, message, tmp_path):
    (tmp_path / "bad.json").write_text(corrupt(SAMPLE_PATH.read_text()))
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        pmc.load(tmp_path / "bad.json")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    pmc.BetaBinomial(2, 3).save(tmp_path / "pair.json")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*pair\.json"):
        build_sample_pair().save(tmp_path / "pair.json")
    assert [file.name for file in tmp_path.iterdir()] == ["pair.json"]
    assert pmc.load(tmp_path / "pair.json").beta == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor(encoding, tmp_path):
    text = json.dumps(
        json.loads(SAMPLE_PATH.read_text()), indent=2, ensure_ascii=False, sort_keys=True
    )
    (tmp_path / "pair.json").write_text(text, encoding=encoding, newline="\r\n")
    pd.testing.assert_frame_equal(
        pmc.load(tmp_path / "pair.json").summary(), build_sample_pair().summary()
    )


def test_bins_as_group_labels(tmp_path):
    bins = pd.cut([1, 2, 7], [0, 5, 10])
    pmc.GammaPoisson(1, 1).update([1, 2, 4], groups=bins).save(tmp_path / "pair.json")
    assert_close(pmc.load(tmp_path / "pair.json").update([1, 2, 4], groups=bins).alpha, [7, 9])


@pytest.mark.parametrize(
    ("name", "keys", "value", "message"),
    [
        ("GammaPoisson", "seen.fields.first.values", [-1], "'first' must not be negative"),
        ("GammaPoisson", "seen.fields.first.values", [10**400], "too large"),
        ("GammaPoisson", "seen.fields.first.shape", [1], r"'first' must have shape \(\)"),
        ("GammaPoisson", "seen.fields.first.shape", [-1], "list of lengths"),
        ("GammaPoisson", "seen.type", "Largest", "of type 'Tally'"),
        ("GammaPoisson", "labels", {"k": {"dtype": None, "values": []}}, "axis 'k'"),
        ("GammaPoisson-grouped", "seen.groups.values", ["a", "b", None], "distinct label"),
        ("GammaPoisson-grouped", "seen.groups.values", ["a", "b", []], "not a label"),
        ("GammaPoisson-grouped", "seen", None, "'common' must be"),
        ("GammaPoisson-flat", "improper.name", "data", "flat"),
        ("NormalGamma", "seen.fields.scatter.values", [-0.1], "'scatter' must not be negative"),
        ("NormalWishart", "seen.fields.scatter.values", [1, 2, 2, 1], "semidefinite"),
        ("NormalWishart", "seen.fields.scatter.values", [1, 0.5, 0, 1], "symmetric"),
        ("LinearRegression", "seen.fields.n.values", [-1], "'n' must not be negative"),
        ("LinearRegression", "seen.fields.target.shape", [2, 2], "'target' must have shape"),
    ],
)
def test_load_names_the_invalid_field(name, keys, value, message, tmp_path):
    content = parent = json.loads((SAMPLE_PATH.parent / "v1" / f"{name}.json").read_bytes())
    *parent_keys, last_key = keys.split(".")
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = value
    (tmp_path / "bad.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=rf"bad\.json.*{message}"):
        pmc.load(tmp_path / "bad.json")


@pytest.mark.parametrize("value", [0.0, 0.1, 1e12 + 0.1])
def test_constant_data_can_be_saved(value, tmp_path):
    """Their scatter is zero only to within rounding."""
    data, weights = np.full((3000, 2), value), np.linspace(0.1, 1, 3000)
    for prior in (pmc.NormalGamma([0, 0], 1, 2, 1), pmc.NormalWishart([0, 0], 1, 3, np.eye(2))):
        row_weights = weights[:, None] if prior.batch_shape else weights
        posterior = prior.update(data).update(data[:7]).update(data, weights=row_weights)
        posterior.save(tmp_path / "pair.json")
        assert_close(pmc.load(tmp_path / "pair.json").mu, posterior.mu)
