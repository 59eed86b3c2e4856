"""Rewrite a model so that its arrays and observations are in ``pm.Data`` containers."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.variable import TensorConstant


def move_data_to_containers(original):
    """An equal model. As in users' models, the containers have no static lengths."""
    model, copies = pm.Model(coords=original.coords), {}

    def add_container(constant):
        container = pm.Data(f"data_{len(model.data_vars)}", constant.data, model=model)
        return pt.specify_broadcastable(container, *np.flatnonzero(constant.broadcastable).tolist())

    for x in original.data_vars:
        model.register_data_var(x)
    outputs = [*original.basic_RVs, *original.potentials, *original.deterministics]
    # Short integer vectors are shapes, which PyMC needs as constants to infer dimensions.
    for x in ancestors(outputs):
        if isinstance(x, TensorConstant) and x.data.size > (1 if "float" in x.dtype else 3):
            copies[x] = add_container(x)
    for node in toposort(outputs):
        if any(x in copies for x in node.inputs):
            clone = node.op.make_node(*(copies.get(x, x) for x in node.inputs))
            for old, new in zip(node.outputs, clone.outputs, strict=True):
                copies[old], new.name = new, old.name
    for x in original.named_vars.values():
        copy, dims = copies.get(x, x), original.named_vars_to_dims.get(x.name)
        if x in original.free_RVs:
            options = {"initval": original.rvs_to_initial_values[x], "dims": dims}
            model.register_rv(
                copy, x.name, default_transform=original.rvs_to_transforms[x], **options
            )
        elif x in original.observed_RVs:
            observed = original.rvs_to_values[x]
            if isinstance(observed, TensorConstant):
                observed = add_container(observed)
            model.register_rv(copy, x.name, observed=observed, dims=dims)
        elif x in original.potentials:
            pm.Potential(x.name, copy, model=model)
        elif x in original.deterministics:
            pm.Deterministic(x.name, copy, model=model, dims=dims)
    return model
