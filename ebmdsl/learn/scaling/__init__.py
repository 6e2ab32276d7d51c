"""Coordinates for the parameters in which the data's columns look standardised."""
