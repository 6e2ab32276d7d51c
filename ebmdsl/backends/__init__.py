"""The back ends (NumPy, C and CUDA): array operations, building and calling C, threads, and the device."""
