"""Optimisers, the training loop, and the figures of an evaluation."""
