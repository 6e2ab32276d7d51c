"""Choosing an algorithm from the structure of the graph, and saying why."""
