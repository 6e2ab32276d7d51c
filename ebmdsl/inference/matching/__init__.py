"""Matchings, in which each item takes a column of its own: the assignment problem, and the permanent."""
