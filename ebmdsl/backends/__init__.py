"""The algorithms: in C (`*.h`, bound by `native`) and in NumPy (`reference`)."""
