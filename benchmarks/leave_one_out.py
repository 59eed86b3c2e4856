"""Time `pmc.loo` beside `pm.compute_log_likelihood` and `az.loo`, on the same draws.

python -m benchmarks.leave_one_out
python -m benchmarks.leave_one_out --model bambi_crossed --copies 100
"""

import argparse
import time

import arviz as az
import pymc as pm

import pymc_conjugate as pmc
from benchmarks.field import FIELD


def run_arviz_loo(idata, model):
    return az.loo(pm.compute_log_likelihood(idata.copy(), model=model, progressbar=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=FIELD, default="bambi_slopes")
    parser.add_argument("--copies", type=int, default=10)
    parser.add_argument("--draws", type=int, default=1000, help="per chain, of 4 chains")
    options = parser.parse_args()
    model = FIELD[options.model](options.copies)
    idata = pmc.sample(options.draws, model=model, chains=4, random_seed=1, quiet=True)
    print("| method | rows | seconds | CPU seconds | elpd |\n|---|---|---|---|---|")
    methods = {"`pmc.loo`": pmc.loo, "`pm.compute_log_likelihood` and `az.loo`": run_arviz_loo}
    for name, compute_loo in methods.items():
        start, cpu_start = time.perf_counter(), time.process_time()
        result = compute_loo(idata, model)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        print(
            f"| {name} | {result.n_data_points:,} | {seconds:.1f} | {cpu_seconds:.1f} "
            f"| {result.elpd:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
