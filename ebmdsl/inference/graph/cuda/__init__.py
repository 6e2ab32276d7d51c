"""The CUDA kernels for general graphs."""
