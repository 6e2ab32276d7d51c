"""Dependency trees in which no two arcs cross: Eisner's algorithm."""
