"""A small array language: lowering to it, and its derivatives."""
