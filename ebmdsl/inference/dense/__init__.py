"""Products of arrays of variables, as in a Boltzmann machine or a Potts model, which are kept as matrices."""
