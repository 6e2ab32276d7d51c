"""The CUDA kernels for chains."""
