"""Data files: one reader or writer a module. `by_suffix` picks among them."""
