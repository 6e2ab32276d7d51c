"""From text to a tree of frozen dataclasses with spans."""
