"""Models whose latent is a path through a lattice."""
