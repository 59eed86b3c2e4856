"""`map_in_threads`, its generators, and the scan for BLAS libraries."""

import threading

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from threadpoolctl import threadpool_info

import pymc_conjugate as pmc
from pymc_conjugate import threads
from pymc_conjugate.collapsed import conditional_draws, density
from pymc_conjugate.threads import limit_cores, map_in_threads, run_serially, spawn_generators

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("cores", [1, 2, 5])
@pytest.mark.parametrize("item_count", [0, 1, 3, 40])
def test_results_are_in_order(cores, item_count):
    with limit_cores(cores):
        actual = list(map_in_threads(str, iter(range(item_count))))
    assert actual == list(map(str, range(item_count)))


@pytest.mark.parametrize("cores", [1, 3])
def test_thread_count_equals_cores_in_nested_calls(cores):
    barrier = threading.Barrier(cores, timeout=TIMEOUT_SECONDS)

    def collect_thread_ids(_):
        barrier.wait()
        return set(map_in_threads(lambda _: threading.get_ident(), range(4)))

    with limit_cores(cores):
        assert len(set().union(*map_in_threads(collect_thread_ids, range(3 * cores)))) == cores


def test_calls_inherit_errstate():
    with limit_cores(2), np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        list(map_in_threads(np.log, np.zeros(4)))


def test_interrupt_cancels_pending_calls_and_joins_threads():
    started, thread_count = [], threading.active_count()

    def consume_results():
        for _ in map_in_threads(started.append, range(1000)):
            raise KeyboardInterrupt

    with limit_cores(2), pytest.raises(KeyboardInterrupt):
        consume_results()
    assert len(started) <= 5
    assert threading.active_count() == thread_count


def test_generators_are_distinct_and_depend_on_the_parent_state():
    def draw_from_children(rng):
        generators = spawn_generators(rng)
        return [next(generators).random() for _ in range(3)]

    rng = np.random.default_rng(0)
    first, second = draw_from_children(rng), draw_from_children(rng)
    assert len({*first, *second}) == 6
    assert draw_from_children(np.random.default_rng(0)) == first


def test_filtered_scan_finds_every_blas_library():
    threads._find_blas_libraries.cache_clear()
    actual = {x["filepath"] for x in threads._find_blas_libraries().info()}
    assert actual == {x["filepath"] for x in threadpool_info() if x["user_api"] == "blas"}


def test_serial_section_starts_no_threads():
    with limit_cores(2), run_serially():
        thread_ids = set(map_in_threads(lambda _: threading.get_ident(), range(4)))
    assert thread_ids == {threading.get_ident()}


def test_draws_do_not_depend_on_cores(monkeypatch):
    """The Blockwise op has no batched kernel, and reuses its storage in every call."""
    monkeypatch.setattr(conditional_draws, "_CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(density, "_MAX_CHUNK_SIZE", 200)
    with pm.Model() as model:
        mean, concentration = pm.Beta("mean", 2, 2), pm.Exponential("concentration", 0.1)
        p = pm.Beta("p", mean * concentration, (1 - mean) * concentration, shape=(3, 2, 2))
        pm.Binomial("k", 20, p, observed=np.arange(12).reshape(3, 2, 2))
        pm.Deterministic("determinant", pt.linalg.det(p))
    first, second = (
        pmc.sample(200, model=model, chains=4, cores=cores, random_seed=0, quiet=True)
        for cores in (1, 4)
    )
    assert first.posterior.attrs["conjugate_route"] == "independence"
    for group in "posterior", "sample_stats":
        xr.testing.assert_equal(first[group].to_dataset(), second[group].to_dataset())
    assert np.unique(second.posterior["p"]).size == second.posterior["p"].size
    np.testing.assert_allclose(
        second.posterior["determinant"], np.linalg.det(second.posterior["p"]), atol=1e-14
    )
