"""Markov networks as UAI text."""

import numpy as np

import ebmdsl


def network(tmp_path, text, name="m.uai", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ebmdsl.load_network(tmp_path / name, **options)


def spin_glass(side, seed=0):
    """On a torus."""
    random, cells = np.random.default_rng(seed), np.arange(side * side).reshape(side, side)
    pairs = [pair for axis in (0, 1) for pair in zip(cells.flat, np.roll(cells, 1, axis).flat, strict=True)]
    tables = [f"4 {w} {1 / w} {1 / w} {w}" for w in np.exp(random.normal(size=len(pairs)))]
    scopes = [f"2 {a} {b}" for a, b in pairs]
    return "\n".join(["MARKOV", str(cells.size), "2 " * cells.size, str(len(pairs)), *scopes, *tables])
