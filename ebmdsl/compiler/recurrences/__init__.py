"""Compiling the rules of a lattice or a chart to a recurrence, and that to C and CUDA."""
