"""Model comparison by evidence and by leave-one-out cross-validation."""
