"""Data files: one reader or writer a module. `by_suffix.pieces` picks among them; see `piece.py`."""
