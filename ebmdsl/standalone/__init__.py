"""Writing a trained model as a C library that needs only the C standard library; see `export.py`."""
