"""Store a pair as JSON: its initial prior, its labels and the statistics of its data."""

import json
import os
import uuid
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pymc_conjugate.data.dims import list_batch_axes
from pymc_conjugate.data.statistics import Statistics, copy_read_only
from pymc_conjugate.formulas.reduction import Reduction
from pymc_conjugate.formulas.statistics import MixedRows, Rows, SufficientStatistics
from pymc_conjugate.pairs import noninformative
from pymc_conjugate.pairs.core import PairCore, PairInterface, get_spec
from pymc_conjugate.pairs.label_format import read_index, write_index

FORMAT, VERSION = "pymc-conjugate pair", 1
# The errors that NumPy, pandas and the constructors raise for content of the wrong type or value.
_CONTENT_ERRORS = (
    TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RuntimeError,
)  # fmt: skip


def save_pair(pair: PairInterface, path: str | os.PathLike[str]) -> None:
    """Write a pair atomically, after checking that it can be read back. See `Pair.save`."""
    if pair.state.improper_name is None:
        pair.require_numeric()
    prior = (
        pair.state.prior_arguments.values
        if pair.state.improper_name is None
        else noninformative.get_prior_arguments(pair)
    )
    content = {
        "format": FORMAT,
        "version": VERSION,
        "pair": type(pair.instance).__name__,
        "prior": {name: _write_array(x) for name, x in prior.items()},
        "labels": {axis: write_index(x) for axis, x in pair.state.metadata.labels.items()},
        "seen": _write_statistics(pair.state.statistics),
        "common": _write_statistics(pair.state.ungrouped_statistics),
    }
    if pair.state.improper_name is not None:
        content["improper"] = {
            "name": pair.state.improper_name,
            "shape": list(pair.state.prior_arguments.shape),
        }
    if pair.state.prior_metadata.dims:
        content["dims"] = {str(dim): axis for dim, axis in pair.state.prior_metadata.dims.items()}
    try:
        text = json.dumps(content, allow_nan=False)
        _require_same_labels(pair, _read_pair(json.loads(text), PairCore))
    except _CONTENT_ERRORS as error:
        raise ValueError(f"this pair is not saved, as it could not be loaded: {error}") from None
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("x", encoding="utf-8") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _require_same_labels(pair: PairInterface, loaded: PairInterface) -> None:
    original, restored = (
        {**x.state.metadata.labels, "groups": x.state.groups} for x in (pair, loaded)
    )
    for axis, index in original.items():
        if index is not None and not index.astype(object).equals(restored[axis].astype(object)):
            raise ValueError(f"the labels {index} would be read as {restored[axis]}")


def _build_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in items).items() if count > 1]:
        raise ValueError(f"an object has the key {repeated[0]!r} twice")
    return dict(items)


def load_pair[P: PairCore](path: str | os.PathLike[str], base_type: type[P]) -> P:
    """Read and validate a pair whose class derives from ``base_type``. See `load`."""
    try:
        content = json.loads(Path(path).read_bytes(), object_pairs_hook=_build_object)
    except RecursionError:
        raise ValueError(f"{path} is not a saved pair: its JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON: {error}") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is JSON, but not a saved pair")
    version: Any = content.get("version")
    if type(version) not in (int, float) or version % 1:
        raise ValueError(f"{path} is damaged: its version is {version!r}, not an integer")
    if version != VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, but this pymc_conjugate reads version "
            f"{VERSION}; a newer file needs a newer pymc_conjugate"
        )
    try:
        return _read_pair(content, base_type).instance
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks {error}") from None
    except _CONTENT_ERRORS as error:
        raise ValueError(f"{path} cannot be loaded: {error}") from None


def _read_pair(content: dict[str, Any], base_type: type) -> PairInterface:
    prior = {name: _read_array(x) for name, x in content["prior"].items()}
    pair_type = _find_subclass(base_type, content["pair"])
    if (improper := content.get("improper")) is None:
        pair = PairInterface(pair_type(**prior))
        if missing := pair.state.prior_arguments.values.keys() - prior.keys():
            raise KeyError(min(missing))
    else:
        if (name := improper["name"]) not in ("flat", "jeffreys"):
            raise ValueError(f'its improper prior must be "flat" or "jeffreys", but is {name!r}')
        declared = get_spec(pair_type).hyperparameters
        arguments = {k: x if k in declared or x % 1 else int(x) for k, x in prior.items()}
        pair = PairInterface(
            noninformative.construct_prior(pair_type, name, _read_shape(improper), arguments)
        )
    labels = {axis: read_index(x) for axis, x in content["labels"].items()}
    pair = pair.with_state(
        pair.state.with_prior_metadata(labels=labels, dims=content.get("dims", {}))
    )
    statistics, ungrouped = (_read_statistics(pair, content[key]) for key in ("seen", "common"))
    if ungrouped is not None and (
        statistics is None or statistics.groups is None or ungrouped.layout.shape
    ):
        raise ValueError("'common' must be the statistics that all groups of 'seen' share")
    if statistics is not None:
        pair = pair.with_state(pair.state.with_statistics(statistics, ungrouped))
    _check_axes(pair)
    with np.errstate(all="ignore"):
        for name, value in (
            pair.instance.hyperparameters if np.all(pair.instance.is_proper) else {}
        ).items():
            # A valid matrix can be numerically singular, so only its finiteness is checked.
            if (domain := pair.spec.hyperparameters[name].argument.domain).core < 2:
                domain.validate(name, value)
    return pair


def _check_axes(pair: PairInterface) -> None:
    batch_shape = pair.state.batch_shape
    sizes = pair.state.sizes | dict(
        zip(list_batch_axes(len(batch_shape)), batch_shape, strict=True)
    )
    if (
        unknown := {*pair.state.prior_metadata.labels, *pair.state.prior_metadata.dims.values()}
        - sizes.keys()
    ):
        raise ValueError(f"it names the axis {unknown.pop()!r}, but the pair has {list(sizes)}")
    for axis, index in pair.state.prior_metadata.labels.items():
        if len(index) != sizes[axis]:
            raise ValueError(f"it has {len(index)} labels for an axis of length {sizes[axis]}")


def _find_subclass(base: type, name: str) -> Any:
    """Find the most recently defined subclass of this name, which may be a user-defined pair."""
    subclass, queue = None, [base]
    for candidate in queue:
        queue.extend(candidate.__subclasses__())
        subclass = candidate if candidate.__name__ == name else subclass
    if subclass is None:
        raise ValueError(f"no class {name!r} is defined; import the code that defines it first")
    return subclass


def _write_statistics(statistics: Statistics | None) -> dict[str, Any] | None:
    if statistics is None:
        return None
    sums, groups = statistics.sums, statistics.groups
    return {
        "type": type(sums).__name__,
        "shape": [int(n) for n in statistics.layout.shape],
        "groups": None if groups is None else write_index(groups),
        "fields": {name: _write_array(getattr(sums, name)) for name in sums.__match_args__},
    }


def _read_statistics(pair: PairInterface, content: dict[str, Any] | None) -> Statistics | None:
    if content is None:
        return None
    shape, empty = _read_shape(content), _reduce_no_data(pair)
    if isinstance(empty, Rows) and content["type"] == MixedRows.__name__:
        empty = MixedRows.from_rows(empty)
    if content["type"] != (expected := type(empty).__name__):
        raise ValueError(f"its statistics must be of type {expected!r}, not {content['type']!r}")
    groups = None if content["groups"] is None else read_index(content["groups"])
    names: tuple[str, ...] = empty.__match_args__
    sums = type(empty)(*(_read_array(content["fields"][name]) for name in names))
    # An axis that is empty without data holds the rows of an R factor, and has any length.
    row_count = None
    for name, x, template in zip(names, sums, empty, strict=True):
        core = np.shape(template)
        if name == "raw_design":
            row_count = None
        if row_count is None and core[:1] == (0,) and x.ndim > len(shape):
            row_count = x.shape[len(shape)]
        if x.shape != (expected_shape := (*shape, *(n or row_count or 0 for n in core))):
            raise ValueError(
                f"the statistic {name!r} must have shape {expected_shape}, but has {x.shape}"
            )
    sums.check_domain()
    if groups is not None and (shape != groups.shape or not groups.is_unique or groups.hasnans):
        raise ValueError(f"it needs one distinct label for each of its {shape} groups")
    return Statistics(replace(pair.state.prior_metadata, shape=shape, groups=groups), sums)


def _reduce_no_data(pair: PairInterface) -> SufficientStatistics:
    """Compute the statistics of zero rows, which have the type and core shapes of the pair's."""
    sizes = pair.state.sizes
    # Optional arguments are alternatives to each other.
    optional_names = [
        name for name, argument in pair.spec.data_arguments.items() if argument.default is None
    ]
    data = {
        name: np.ones(
            () if argument.allows_shorthand else (0, *(sizes.get(x, 1) for x in argument.core))
        )
        for name, argument in pair.spec.data_arguments.items()
        if name not in optional_names[1:]
    }
    return pair.reduce_data(Reduction.from_broadcast((0,), ()), data)


def _read_shape(content: dict[str, Any]) -> tuple[int, ...]:
    shape = content["shape"]
    if not isinstance(shape, list) or not all(
        type(n) in (int, float) and n >= 0 and n % 1 == 0 for n in shape
    ):
        raise ValueError(f"a shape must be a list of lengths, but one is {shape!r:.60}")
    return tuple(map(int, shape))


def _write_array(x: Any) -> dict[str, Any]:
    return {"shape": list(np.shape(x)), "values": np.ravel(x).tolist()}


def _read_array(content: dict[str, Any]) -> np.ndarray:
    values = content["values"]
    is_numeric = isinstance(values, list) and set(map(type, values)) <= {int, float}
    if not is_numeric or not np.isfinite(array := np.array(values, dtype=float)).all():
        raise ValueError("it holds values that are not finite numbers")
    return copy_read_only(array.reshape(_read_shape(content)))
