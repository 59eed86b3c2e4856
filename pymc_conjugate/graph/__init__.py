"""A read-only view of a PyMC model, and its evaluation without compilation."""
