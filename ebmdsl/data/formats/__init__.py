"""Data files, with a module for each format. `by_suffix` chooses among them, and `chunk` has what they share."""
