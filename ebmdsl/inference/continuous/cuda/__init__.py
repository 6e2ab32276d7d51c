"""The CUDA kernels for real variables."""
