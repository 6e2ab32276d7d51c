"""Any factor graph of discrete variables: which method a sample gets, and the loops that drive the kernels."""
