"""Random batches of chains, in the form that the kernels take."""

import numpy as np

from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains

SETS = ["all", "truth", "wrong"]


def random_chains(seed, lengths, labels, dtype, scale=1.0, forbidden=0.0, tables=2, missing=0.3):
    random = np.random.default_rng(seed)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)

    def energies(*shape):
        return np.where(random.random(shape) < forbidden, np.inf, random.normal(0, scale, shape)).astype(dtype)

    link_at = random.integers(NO_LINK if tables != 1 else 0, tables, starts[-1]).astype(np.int32)
    link_at[starts[:-1][np.diff(starts) > 0]] = NO_LINK
    labelled = np.where(random.random(starts[-1]) < missing, -1, random.integers(labels, size=starts[-1]))
    return Chains(
        starts, energies(starts[-1], labels), energies(tables, labels, labels), link_at, labelled.astype(np.int32)
    )
