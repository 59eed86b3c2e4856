"""Time the public functions other than a first call of `sample`, and print Markdown tables.

    python -m benchmarks.interfaces [TABLE ...] [--cases NAME ...] [--jobs N]

The tables `startup` and `kalman` time new processes. Any other figure follows one untimed
call, and is the best of five unless it takes over half a second.
"""

import argparse
import ast
import gc
import importlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

import pymc_conjugate as pmc
from benchmarks.field import FIELD
from benchmarks.pair_models import PAIR_MODELS, Data, build_pair_model
from benchmarks.run import (
    CHAINS,
    LAZY_IMPORTS,
    QUIET,
    compute_min_ess,
    format_ratio,
    print_header,
    print_row,
)
from benchmarks.workloads import WORKLOADS
from pymc_conjugate.ops.catalogue import to_snake_case

LARGE_ROW_COUNT = 1_000_000
OPTIONS = argparse.Namespace()


def time_call(function, *arguments, **keywords):
    started = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - started, result


def measure_best_time(function, *arguments, **keywords):
    function(*arguments, **keywords)
    if (first_seconds := time_call(function, *arguments, **keywords)[0]) > 0.5:
        return first_seconds
    number = int(np.clip(0.02 / first_seconds, 1, 10_000))
    return min(timeit.repeat(lambda: function(*arguments, **keywords), number=number)) / number


def format_duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def benchmark_imports():
    code = (
        "import time; a = time.perf_counter(); import pymc; b = time.perf_counter(); "
        "import pymc_conjugate; print(b - a, time.perf_counter() - b)"
    )
    # An installed package has its bytecode.
    env = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", code]
    runs = [subprocess.check_output(command, env=env).split() for _ in range(7)]
    print_header("import pymc", "then import pymc_conjugate")
    print_row(*map(format_duration, np.median(np.array(runs, dtype=float), axis=0)))


def _compile_gradient(model):
    """Return logp and its gradient as nutpie calls them, without PyTensor's 3 µs wrapper."""
    point, wrapper = model.initial_point(), model.logp_dlogp_function(ravel_inputs=True)
    wrapper.set_extra_values(point)
    function = wrapper._pytensor_function
    vector = np.concatenate([np.ravel(point[x.name]) for x in model.continuous_value_vars])
    return partial(function.vm.jit_fn, vector, *(x.get_value() for x in function.get_shared()))


def time_gradients(name, row_count):
    """Return the best time of `observe` and of the plain model, which alternate to share noise."""
    data = Data(row_count)
    functions = [_compile_gradient(build_pair_model(name, data, x)) for x in (False, True)]
    call_count, repeat_count = (200, 100) if row_count < 1000 else (1, 5)
    times = [[timeit.timeit(f, number=call_count) for f in functions] for _ in range(repeat_count)]
    return (np.min(times, axis=0) / call_count).tolist()


def _select_cases(names):
    return [name for name in names if not OPTIONS.cases or name in OPTIONS.cases]


def _print_comparison(*labels, seconds, reference_seconds):
    durations = map(format_duration, (seconds, reference_seconds))
    print_row(*labels, *durations, format_ratio(reference_seconds / seconds))


def benchmark_observe():
    print_header("pair, a million rows", "`observe`: logp and gradient", "plain PyMC", "ratio")
    names = "BetaBinomial", "GammaPoisson", "NormalGamma", "NormalWishart", "LinearRegression"
    for name in _select_cases(names):
        seconds, reference = time_gradients(name, LARGE_ROW_COUNT)
        _print_comparison(name, seconds=seconds, reference_seconds=reference)


def time_first_sample(name, row_count, is_plain):
    """Time building and sampling a model, with `collapse` or `observe` unless ``is_plain``."""
    if name in PAIR_MODELS:
        data = Data(row_count)
        started = time.perf_counter()
        model = build_pair_model(name, data, is_plain)
    else:
        model = WORKLOADS[name][1]()
        started = time.perf_counter()
        model = model if is_plain else pmc.collapse(model)
    pm.sample(model=model, chains=CHAINS, random_seed=1, **QUIET)
    return time.perf_counter() - started


def _run_in_fork(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(function, *arguments).result()


def _time_trivial_compilation():
    with pm.Model() as model:
        pm.Normal("x")
    return time_call(importlib.import_module("nutpie").compile_pymc_model, model)[0]


def _time_empty_and_warm(name, is_plain):
    for path in (pytensor.config.base_compiledir / "numba").iterdir():
        path.unlink()
    return [_run_in_fork(time_first_sample, name, 1000, is_plain) for _ in range(2)]


def time_cases_in_forks(names):
    """Return pairs of times by case and column. Call it in a process with its own compile cache.

    Any new process spends seconds on numba's start-up in its first compilation, whatever the model.
    This process does that once, and its time is added to that of each fork.
    """
    for module in LAZY_IMPORTS:
        importlib.import_module(module)
    _run_in_fork(_time_trivial_compilation)
    startup_seconds = _time_trivial_compilation() - _time_trivial_compilation()
    gc.freeze()
    results = {}
    for name in names:
        empty, warm = np.add(_time_empty_and_warm(name, False), startup_seconds).tolist()
        results[name] = columns = {}
        if name in PAIR_MODELS:
            for _ in range(2):
                large = _run_in_fork(time_first_sample, name, LARGE_ROW_COUNT, False)
            columns["rows"] = large + startup_seconds, warm
        plain_empty, plain_warm = np.add(_time_empty_and_warm(name, True), startup_seconds).tolist()
        columns |= {"empty": (empty, plain_empty), "warm": (warm, plain_warm)}
        if name in PAIR_MODELS:
            columns["gradient"] = _run_in_fork(time_gradients, name, 10)
        print(name, columns, file=sys.stderr)
    return results


def _run_in_new_process(cache_directory, function, *arguments):
    call = f"{function.__name__}{arguments!r}"
    code = f"from benchmarks import interfaces; print(); print(repr(interfaces.{call}))"
    env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache_directory}"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    return ast.literal_eval(output.splitlines()[-1])


def _map_in_new_processes(function, arguments, repeat_count=1):
    """Call ``function`` in ``repeat_count`` processes per argument, which share an empty cache."""

    def run_with_new_cache(argument):
        with TemporaryDirectory() as directory:
            return [_run_in_new_process(directory, function, argument) for _ in range(repeat_count)]

    with ThreadPoolExecutor(OPTIONS.jobs) as executor:
        return list(executor.map(run_with_new_cache, arguments))


def benchmark_startup():
    """Print each time, its reference, and the first as a multiple of the second."""
    titles = {
        "warm": "`pm.sample`, warm cache / plain model",
        "empty": "empty cache / plain model",
        "rows": "a million rows / a thousand",
        "gradient": "logp and gradient on 10 rows / plain model",
    }
    names, results = _select_cases([*PAIR_MODELS, "radon"]), {}
    shares = [names[i :: OPTIONS.jobs] for i in range(min(OPTIONS.jobs, len(names)))]
    for (result,) in _map_in_new_processes(time_cases_in_forks, shares):
        results |= result

    def format_cell(seconds, reference):
        durations = " / ".join(map(format_duration, (seconds, reference)))
        return f"{durations} = {seconds / reference:.2f}"

    print_header("`observe` or `collapse`", *titles.values())
    for name in names:
        columns = results[name]
        print_row(name, *(format_cell(*columns[key]) if key in columns else "" for key in titles))


def time_kalman_filter(is_plain):
    """Return the compile time and the time of one gradient, for a smooth trend of 200 steps."""
    y = np.random.default_rng(0).normal(size=(200, 1)).cumsum(axis=0)
    transition, design = np.array([[1.0, 1.0], [0.0, 1.0]]), np.array([[1.0, 0.0]])

    def step_with_ops(y, mu, cov, state_cov, noise_cov):
        mu, cov = pmc.ops.linear_gaussian_marginal(mu, cov, A=transition, noise_cov=state_cov)
        data = {"y": y, "A": design, "noise_cov": noise_cov}
        logp = pmc.ops.linear_gaussian_log_marginal(mu, cov, **data)
        return *pmc.ops.linear_gaussian_posterior(mu, cov, **data), logp

    def step_by_hand(y, mu, cov, state_cov, noise_cov):
        mu, cov = transition @ mu, transition @ cov @ transition.T + pt.diag(state_cov)
        cross_cov = cov @ design[0]
        error, variance = y[0] - design[0] @ mu, design[0] @ cross_cov + noise_cov
        gain, logp = cross_cov / variance, -(pt.log(2 * np.pi * variance) + error**2 / variance) / 2
        return mu + gain * error, cov - pt.outer(gain, cross_cov), logp

    started, variances = time.perf_counter(), pt.tensor(shape=(2,))
    *_, logps = pytensor.scan(
        step_by_hand if is_plain else step_with_ops,
        sequences=[pt.constant(y)],
        outputs_info=[pt.constant(np.zeros(2)), pt.constant(100 * np.eye(2)), None],
        non_sequences=[variances[0] * np.array([0.0, 1.0]), variances[1]],
        return_updates=False,
    )
    function = pytensor.function([variances], [logps.sum(), pt.grad(logps.sum(), variances)])
    function(point := np.array([0.1, 1.0]))
    return time.perf_counter() - started, measure_best_time(function, point)


def benchmark_kalman():
    print_header("Kalman filter", "ops", "by hand", "ratio")
    results = _map_in_new_processes(time_kalman_filter, [False, True], repeat_count=2)
    runs = [[empty[0], *warm] for empty, warm in results]
    labels = "compile, empty cache", "compile, warm cache", "logp and gradient"
    for label, seconds, reference in zip(labels, *runs, strict=True):
        _print_comparison(label, seconds=seconds, reference_seconds=reference)


def benchmark_models():
    calls = "explain", "sample", "collapse", "recover", "validate", "loo", "log_evidence"
    print_header("model", *(f"`{name}`" for name in calls))
    builders = {name: WORKLOADS[name][1] for name in ("michelson", "diamonds_conjugate", "radon")}
    builders |= {
        f"{name} x {copies}": lambda name=name, copies=copies: FIELD[name](copies)
        for name in ("bambi_slopes", "seizures")
        for copies in (1, 10)
    }
    for name, build in builders.items():
        model = build()
        idata = pmc.sample(model=model, chains=CHAINS, random_seed=1, **QUIET)
        sampled = idata.posterior.dataset[sorted(pmc.explain(model).sampled)]
        partial = type(idata).from_dict(
            {"posterior": sampled.assign_coords(idata.posterior.coords)}
        )
        seconds = [
            measure_best_time(pmc.explain, model),
            measure_best_time(pmc.sample, model=model, chains=CHAINS, **QUIET),
            measure_best_time(pmc.collapse, model),
            measure_best_time(pmc.recover, partial, model),
            measure_best_time(pmc.validate, idata, model),
            measure_best_time(pmc.loo, idata, model),
            measure_best_time(pmc.log_evidence, model),
        ]
        print_row(name, *map(format_duration, seconds))


def benchmark_samplers():
    """Time nutpie on both forms of each model, including compilation with a warm cache."""

    def measure_nutpie(model):
        options = {"model": model, "chains": CHAINS, "random_seed": 1, **QUIET}
        pm.sample(2, tune=5, **options)
        seconds, idata = time_call(pm.sample, **options)
        return seconds, compute_min_ess(idata, model)

    model_pairs = {}
    for name in "radon", "nile", "melanoma":
        model = WORKLOADS[name][1]()
        model_pairs[f"`collapse`, {name}"] = pmc.collapse(model), model
    for name in "NormalGamma", "LinearRegression":
        models = [build_pair_model(name, Data(20_000), is_plain) for is_plain in (False, True)]
        model_pairs[f"`observe`, {name}, 20,000 rows"] = models
    print_header("under nutpie", "time, ESS", "plain model: time, ESS", "ratio")
    for name, model_pair in model_pairs.items():
        (a, pmc_result), (b, plain_result) = runs = [*map(measure_nutpie, model_pair)]
        cells = (f"{format_duration(seconds)}, {ess:,.0f}" for seconds, ess in runs)
        print_row(name, *cells, format_ratio(pmc_result / a / (plain_result / b)))


def _load_cases():
    """The test suite has a small example of every pair."""
    cases = runpy.run_path(str(Path(__file__).parents[1] / "tests/pairs/cases.py"))["CASES"]
    return [case for case in cases if not case.variant]


def benchmark_pairs():
    calls = "`update`", "`log_marginal`"
    columns = [f"{call}, {size}" for call in calls for size in ("few rows", "a million")]
    print_header("pair", *columns, "`predictive` mean", "4,000 draws")
    for case in _load_cases():
        pair, small_data = case.pair, case.get_rows()
        large_data = (
            case.get_rows(np.arange(LARGE_ROW_COUNT) % len(case.observed))
            if case.supports_discount
            else None
        )
        post, known = pair.update(**small_data), case.get_known_arguments(0)
        functions = lambda data, x=pair: x.update(**data).hyperparameters, pair.log_marginal
        seconds = [
            measure_best_time(functions[0], small_data),
            large_data and measure_best_time(functions[0], large_data),
            measure_best_time(functions[1], **small_data),
            large_data and measure_best_time(functions[1], **large_data),
            measure_best_time(lambda x=post, known=known: x.predictive(**known).mean),
            measure_best_time(post.draw, 4000),
        ]
        print_row(case.name, *(format_duration(x) if x else "" for x in seconds))


def benchmark_ops():
    print_header("op", "compile", "value and gradient")
    for case in _load_cases():
        inputs, values = case.make_tensors()
        for suffix in "_posterior", "_log_marginal":
            op = getattr(pmc.ops, to_snake_case(case.pair_type) + suffix)
            result = op(**inputs, **case.get_rows())
            total = sum(x.sum() for x in (result if isinstance(result, tuple) else [result]))
            outputs = [total, *pt.grad(total, [*inputs.values()], disconnected_inputs="ignore")]
            options = {"on_unused_input": "ignore", "trust_input": True}
            building, function = time_call(
                pytensor.function, [*inputs.values()], outputs, **options
            )
            compiling = building + time_call(function, *values)[0]
            print_row(
                op.__name__,
                format_duration(compiling),
                format_duration(measure_best_time(function, *values)),
            )


TABLES = {
    "imports": benchmark_imports,
    "observe": benchmark_observe,
    "startup": benchmark_startup,
    "kalman": benchmark_kalman,
    "models": benchmark_models,
    "samplers": benchmark_samplers,
    "pairs": benchmark_pairs,
    "ops": benchmark_ops,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="*", choices=TABLES)
    parser.add_argument("--cases", nargs="+", help="rows of observe and startup")
    parser.add_argument("--jobs", type=int, default=1, help="processes of startup and kalman")
    parser.parse_args(namespace=OPTIONS)
    for table in OPTIONS.tables or TABLES:
        TABLES[table]()
