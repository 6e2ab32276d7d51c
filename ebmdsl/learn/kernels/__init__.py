"""The optimisers' inner loops in C. Each has a reference in NumPy, in the folder above."""
