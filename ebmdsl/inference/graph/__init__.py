"""Inference on general factor graphs: which method a sample gets, and the loops that drive the kernels."""
