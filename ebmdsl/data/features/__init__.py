"""Sparse features: their vocabularies, and looking the data's features up in those."""
