"""Checking a lattice: its arcs, the output that it spells, and the tables that its energies come from."""
