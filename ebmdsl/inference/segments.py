"""Spans as BIO tags, and as segments. The tag 0 is O, and kind k has B at 1 + 2k and I at 2 + 2k.

A *segment* is a run of tokens that an arc of a lattice covers. It has a first token, which is counted through all
samples; a length; and a kind, which is -1 if its tokens are tagged O.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.layout import Layout


def wrong_tags(layout: Layout, name: str, labels: Array) -> Array:
    """[tokens, tags]: 1 for each tag that differs from these labels, which are by position.

    An I that continues nothing counts as a B, as in the CoNLL scorer. After a missing tag, an I stays.
    """
    positions, lengths = layout.positions[name], layout.batch.data.counts(layout.fields[name].shape)
    labels, before = labels.copy(), np.roll(tags := labels[positions], 1)
    before[ops.firsts(lengths)[lengths > 0]] = 0
    labels[positions] -= (tags > 0) & (tags % 2 == 0) & (before >= 0) & (before != tags) & (before != tags - 1)
    return np.asarray((~layout.agreeing(positions, layout.widths[name], labels)).astype(np.int32))


def tags_along(firsts: Array, lengths: Array, kinds: Array) -> tuple[Array, Array, Array]:
    """For each token of some segments: its number, its tag, and its segment."""
    owners, offsets = ops.segment_ids(lengths), ops.ordinals(lengths)
    return firsts[owners] + offsets, np.where(kinds[owners] < 0, 0, 2 * kinds[owners] + 1 + (offsets > 0)), owners


def sums_of_all_kinds(by_tag: Array, firsts: Array, lengths: Array) -> Array:
    """[..., kinds + 1]: for a run of tokens and each kind from -1 on, the sum of its tags' entries in `by_tag`.

    That is [tokens, tags]. A run that leaves the tokens gets any number.
    """
    of_first = np.concatenate([by_tag[:, :1], by_tag[:, 1::2]], 1)
    before = np.zeros((len(by_tag) + 1, of_first.shape[1]), by_tag.dtype)
    np.cumsum(by_tag[:, ::2], 0, out=before[1:])
    heads = np.concatenate([of_first - before[1:], before[:1]])
    return np.asarray(heads.take(firsts, 0, mode="clip") + before.take(firsts + lengths, 0, mode="clip"))


def tag_marginals(probabilities: Array, firsts: Array, lengths: Array, kinds: Array, shape: tuple[int, int]) -> Array:
    """[tokens, tags], from the probabilities of some segments."""
    tokens, tags, owners = tags_along(firsts, lengths, kinds)
    return ops.scatter_add(probabilities[owners], shape, tokens, tags)
