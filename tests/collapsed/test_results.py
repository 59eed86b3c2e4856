"""`build_dataset` against PyMC's conversion of the same arrays."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from pymc.backends.arviz import dict_to_dataset

from pymc_conjugate.collapsed.results import SAMPLE_DIMS, build_dataset

LABELS = {
    "strings": ["b", "a", "é"],
    "integers": [5, 3, 4],
    "floats": [0.5, 1.5, 2.5],
    "booleans": [True, False, True],
    "dates": pd.date_range("2020-01-01", periods=3, tz="UTC"),
    "datetime64": np.arange("2020-01", "2020-04", dtype="datetime64[M]"),
    "objects": ["a", None, 2],
}


@pytest.mark.parametrize("index_origin", [0, 1])
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_dataset_is_that_of_pymc(labels, index_origin):
    dims = {"a": ["label"], "b": [None, "label", None], "c": ["unlabelled"]}
    with pm.Model(coords={"label": labels}) as model:
        model.add_coord("unlabelled", length=2)
    shapes = {"a": (3,), "b": (2, 3, 4), "c": (2,), "d": (), "e": (0, 2)}
    arrays = {name: np.random.default_rng(0).random((2, 5, *x)) for name, x in shapes.items()}
    with az.rc_context({"data.index_origin": index_origin}):
        actual = build_dataset(model, arrays, SAMPLE_DIMS, dims=dims)
        expected = dict_to_dataset(
            arrays, coords={"label": np.array(model.coords["label"])}, dims=dims
        )
    xr.testing.assert_identical(actual.drop_attrs(), expected.drop_attrs())
    assert actual.attrs.keys() > expected.attrs.keys()
    for dim in expected.coords:
        assert actual[dim].dtype == expected[dim].dtype
        assert str(actual.indexes[dim].dtype) == str(expected.indexes[dim].dtype)
    assert actual["a"].sizes == (actual["a"] - expected["a"]).sizes


def test_labels_of_the_wrong_length_are_dropped_with_a_warning():
    model = pm.Model(coords={"label": ["a", "b", "c"]})
    with pytest.warns(UserWarning, match="Incompatible coordinate length"):
        dataset = build_dataset(model, {"x": np.zeros(2)}, (), dims={"x": ["label"]})
    assert dataset["label"].to_numpy().tolist() == [0, 1]
