"""The CUDA kernels for lattices."""
