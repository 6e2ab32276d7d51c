"""Samples: reading, checking, packing and numbering them."""
