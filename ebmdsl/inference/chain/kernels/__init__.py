"""Chains: the C, and its NumPy reference."""
