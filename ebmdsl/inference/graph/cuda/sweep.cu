/* The kernels of `CudaSweeper`, for rows of EBM_WIDTH labels. */
#include "sweep_dual.cuh"
#include "sweep_gibbs.cuh"
#include "sweep_masses.cuh"
