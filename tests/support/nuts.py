"""One NUTS run over many small models, since compiling dominates the cost."""

import pymc as pm


def sample_combined_model(cases, draws):
    """Each case ends with a function that declares its model, which nests under its name."""
    with pm.Model():
        for family, (*_, build) in cases.items():
            with pm.Model(family):
                build()
        return pm.sample(
            draws,
            chains=2,
            cores=1,
            nuts_sampler="nutpie",
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
        )
