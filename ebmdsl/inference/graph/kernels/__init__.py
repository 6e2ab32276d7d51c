"""Graphs of any shape: elimination and the sweeping methods, in C and NumPy."""
