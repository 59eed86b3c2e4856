"""Compare the minimum bulk ESS per second of ``pmc.sample`` with that of other samplers.

    python -m benchmarks.run exact wells

Every run is the first call in a new process, with 4 chains of 1,000 draws. The time excludes
imports and building the model. It includes compilation, after a short untimed run has filled the
caches on disk. Both samplers run with all cores, with the default BLAS threads and without
convergence checks. benchmarks/jags.py describes how JAGS is timed.

Processes are forked from a server that has done the imports. A fork adds a few milliseconds of page
faults to the call, so a short run is timed in a spawned process instead.
"""

import argparse
import gc
import importlib.util
import json
import multiprocessing
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm

import pymc_conjugate as pmc
from benchmarks import jags
from benchmarks.assorted import ASSORTED
from benchmarks.field import FALLBACK, FIELD
from benchmarks.workloads import WORKLOADS

MODELS = WORKLOADS | {name: ("field", partial(build, 1)) for name, build in FIELD.items()}
MODELS |= {name: ("assorted", build) for name, build in ASSORTED.items()}
MODELS |= {name: ("fallback", build) for name, build in FALLBACK.items()}
CONJUGATE_KINDS = "exact", "collapsed", "crossed", "mixture"
CHAINS = 4
TIMEOUT_SECONDS = 240
MIN_FORKED_SECONDS = 0.2
LARGE_GAIN = 5
OURS = "pmc"
JAGS_WITH_STARTUP = "jags with start-up"
QUIET = {"quiet": True, "compute_convergence_checks": False, "cores": os.cpu_count()}
PEERS = {"nutpie": bool(importlib.util.find_spec("nutpie")), "jags": jags.is_installed()}
LAZY_IMPORTS = [
    "numba",
    *["nutpie"] * PEERS["nutpie"],
    "arviz_stats",
    "pytensor.link.numba.dispatch",
] + [f"scipy.{name}" for name in ("linalg", "optimize", "sparse.linalg", "special", "stats")]

# Each maps a workload's name, its model and the arguments of pm.sample to a DataTree.
SAMPLERS = {
    OURS: lambda name, model, **arguments: pmc.sample(model=model, **arguments),
    "nutpie": lambda name, model, **arguments: pm.sample(
        model=model, nuts_sampler=None if model.discrete_value_vars else "nutpie", **arguments
    ),
}


def run_in_subprocess(function, *arguments, start_method="spawn", **options):
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context(start_method)) as pool:
        return pool.submit(function, *arguments, **options).result()


def compute_min_ess(idata, model):
    """Return the minimum ESS over the non-constant elements of the continuous free variables."""
    names = [rv.name for rv in model.free_RVs if "float" in rv.dtype]
    draws = idata.posterior.to_dataset()[names]
    ess = az.ess(draws, method="bulk")
    sd = draws.std(("chain", "draw"))
    # A variable that is entirely constant is stuck, but ArviZ would give it the full ESS.
    return min(
        float(ess[name].where(sd[name] > 0).min()) if sd[name].any() else 0.0 for name in names
    )


def measure_sampler(name, sampler, **arguments):
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    # A child process passes its start method on. PyMC's workers must start as they do for users.
    multiprocessing.set_start_method(None, force=True)
    kind, build = MODELS[name]
    model = build()
    gc.collect()  # Otherwise the imports trigger a full collection during the timed call.
    signal.alarm(TIMEOUT_SECONDS)  # Ends this process, even inside compiled code.
    started = time.perf_counter()
    idata = SAMPLERS[sampler](name, model, chains=CHAINS, **QUIET, **arguments)
    seconds = time.perf_counter() - started
    signal.alarm(0)
    statistics = idata.children.get("sample_stats", {})
    return {
        "workload": name,
        "kind": kind,
        "sampler": sampler,
        "route": idata.posterior.attrs.get("conjugate_route", "pymc") if sampler == OURS else None,
        "seconds": seconds,
        "ess": compute_min_ess(idata, model),
        "divergences": int(statistics["diverging"].sum()) if "diverging" in statistics else 0,
        **arguments,
    }


def measure_jags(name, draws, random_seed):
    seconds, seconds_with_startup, values = jags.run_program(name, CHAINS, draws, random_seed)
    ess = min(float(az.ess(values[..., element])) for element in range(values.shape[-1]))
    return {
        "workload": name,
        "sampler": "jags",
        "seconds": seconds,
        "seconds_with_startup": seconds_with_startup,
        "ess": ess,
        "divergences": 0,
    }


def warm_and_measure(name, sampler, options):
    if sampler == "jags":
        result = measure_jags(name, options.draws, options.seed) if name in jags.PROGRAMS else None
    else:
        measure = partial(run_in_subprocess, measure_sampler, name, sampler)
        warmup = measure(start_method="forkserver", draws=2, tune=5, random_seed=options.seed)
        start_method = "forkserver" if warmup["seconds"] > MIN_FORKED_SECONDS else "spawn"
        result = measure(start_method=start_method, draws=options.draws, random_seed=options.seed)
    with options.output.open("a") as file:
        print(json.dumps(result), file=file)
    return result


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row("---", *["---:"] * (len(cells) - 1))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("selected", nargs="*", help="workloads or kinds; the default is all")
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results.jsonl"))
    options = parser.parse_args()
    known = {*MODELS, *(kind for kind, _ in MODELS.values())}
    if unknown := set(options.selected) - known:
        parser.error(f"unknown {sorted(unknown)}; choose from {sorted(known)}")
    return options


def format_run(run):
    diverged = f" ({run['divergences']} div.)" if run["divergences"] else ""
    return f"{run['seconds']:.3g} s, {run['ess']:,.0f}{diverged}"


def format_ratio(ratio):
    return f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2f}"


def compare_with_peer(name, peer, pmc_run, options):
    """Return the cells of ``peer``, and our ratio for each of its times. Both may be empty."""
    try:
        run = warm_and_measure(name, peer, options)
    except BrokenProcessPool:
        return {peer: f"no result in {TIMEOUT_SECONDS} s"}, {}
    if run is None:
        return {}, {}
    runs = {peer: run}
    if peer == "jags":
        runs[JAGS_WITH_STARTUP] = run | {"seconds": run["seconds_with_startup"]}
    speed = pmc_run["ess"] / pmc_run["seconds"]
    return (
        {column: format_run(x) for column, x in runs.items()},
        {column: np.divide(speed, x["ess"] / x["seconds"]) for column, x in runs.items()},
    )


def print_summary(ratios, columns):
    """``ratios`` maps the name of each model to its ratio in each column that has one."""
    groups = {kind: [kind] for kind in dict.fromkeys(MODELS[name][0] for name in ratios)}
    groups |= {"all conjugate": CONJUGATE_KINDS, "all": list(groups)}
    statistics = "geometric mean", f"gain {LARGE_GAIN}x"
    print_header("models", *(f"{column}: {x}" for column in columns for x in statistics))
    for group, kinds in groups.items():
        members, cells = [x for name, x in ratios.items() if MODELS[name][0] in kinds], []
        for column in columns:
            if values := [x[column] for x in members if column in x]:
                count = sum(x >= LARGE_GAIN for x in values)
                share = f"{count} of {len(values)} ({count / len(values):.0%})"
                cells += [format_ratio(np.exp(np.log(values).mean())), share]
            else:
                cells += ["", ""]
        if any(cells):
            print_row(group, *cells)


def main():
    options, ratios = parse_options(), {}
    multiprocessing.set_forkserver_preload(["__main__", *LAZY_IMPORTS])
    peers = [peer for peer in PEERS if peer in options.peers and PEERS[peer]]
    for peer in set(options.peers) - set(peers):
        print(f"Skipping {peer}, which is not installed.")
    columns = [*peers, JAGS_WITH_STARTUP] if "jags" in peers else peers
    print_header(
        "workload", "route", f"{OURS}: time, ESS", *(x for c in columns for x in (c, "ratio"))
    )
    for name, (kind, _) in MODELS.items():
        if options.selected and {name, kind}.isdisjoint(options.selected):
            continue
        pmc_run, cells, ratios[name] = warm_and_measure(name, OURS, options), {}, {}
        for peer in peers:
            peer_cells, peer_ratios = compare_with_peer(name, peer, pmc_run, options)
            cells |= peer_cells
            ratios[name] |= peer_ratios
        texts = {column: format_ratio(x) for column, x in ratios[name].items()}
        row = (x.get(column, "") for column in columns for x in (cells, texts))
        print_row(name, pmc_run["route"], format_run(pmc_run), *row)
    print_summary(ratios, columns)


if __name__ == "__main__":
    main()
