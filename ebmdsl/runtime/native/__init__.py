"""A block's prediction, or its loss and gradient, in one call into C."""
