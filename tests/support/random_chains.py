"""Random batches of chains, in the form that the kernels take."""

import numpy as np

from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains, Windows

SETS = ["all", "truth", "wrong"]


def random_chains(seed, lengths, labels, dtype, scale=1.0, forbidden=0.0, tables=2, missing=0.3, order=1):
    random = np.random.default_rng(seed)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)

    def energies(*shape):
        return np.where(random.random(shape) < forbidden, np.inf, random.normal(0, scale, shape)).astype(dtype)

    def tables_at(skipped):
        """With one table, it leads into all but the first few positions of each sample."""
        at = random.integers(NO_LINK if tables != 1 else 0, tables, starts[-1]).astype(np.int32)
        at[np.arange(starts[-1]) - np.repeat(starts[:-1], lengths) < (skipped if tables == 1 else 1)] = NO_LINK
        return at

    link_at = tables_at(1)
    labelled = np.where(random.random(starts[-1]) < missing, -1, random.integers(labels, size=starts[-1]))
    unary, links = energies(starts[-1], labels), energies(tables, labels, labels)
    windows = Windows(energies(tables, *[labels] * (order + 1)), tables_at(order)) if order > 1 else None
    return Chains(starts, unary, links, link_at, labelled.astype(np.int32), windows)
