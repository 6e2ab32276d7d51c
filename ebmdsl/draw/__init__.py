"""Diagrams of models and networks (`render.py`), and plots of energy surfaces and learning curves (`plot.py`).

A view, such as `plates.py` or `trellis.py`, lays a diagram out as a `Scene`; `dot.py` and `tikz.py` write it.
"""
