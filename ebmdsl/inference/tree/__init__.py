"""Dependency trees whose arcs may cross: Chu-Liu-Edmonds, and the matrix-tree theorem."""
