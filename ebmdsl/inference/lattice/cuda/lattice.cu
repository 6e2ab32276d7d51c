/* Inference on lattices: the unit that lattice.py launches, with the forward and backward passes and the traceback of
 * paths. lattice_sample.cuh defines a lattice and its layout. */
#include "lattice_passes.cuh"
#include "lattice_traceback.cuh"
