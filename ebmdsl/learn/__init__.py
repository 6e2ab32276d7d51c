"""Training and evaluation: the optimisers, the loop around them, the metrics, and the warnings about a loss.

`Model.fit` starts in `fitting.py`, which prepares a run, and goes on in `train.py`.
"""
