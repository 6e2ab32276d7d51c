"""Convolution and pooling, in C and NumPy."""
