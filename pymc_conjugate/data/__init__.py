"""Conversion of users' data containers to validated float64 arrays."""
