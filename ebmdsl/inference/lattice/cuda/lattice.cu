/* The kernels for lattices; see lattice.py. */
#include "lattice_passes.cuh"
#include "lattice_walks.cuh"
