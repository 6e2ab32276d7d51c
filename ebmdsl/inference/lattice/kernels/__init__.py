"""Paths through lattices: the interface, its NumPy reference and its C."""
