"""Writing a model out: Python for its tables and their derivatives, and the package around it."""
