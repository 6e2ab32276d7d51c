"""Strings of touching digits, and an over-segmentation that sees only their pixels."""

import numpy as np

HEIGHT = 28
INK = 128  # a pixel at least this dark counts in touching
BEND = 0.3  # what a cut pays for a step sideways, where a black pixel costs 1
WIDEST = 22  # of a piece's ink, in pixels
MOST_SEGMENTS = 5  # in a piece


def touching(digits):
    """One picture, in which each digit has slid left until its ink meets the ink before it."""
    picture, left = np.zeros((HEIGHT, HEIGHT * len(digits)), np.uint8), 0
    for place, digit in enumerate(digits):
        if place:
            ends = np.where(picture >= INK, np.arange(picture.shape[1]), -HEIGHT).max(1)
            starts = np.where(digit >= INK, np.arange(HEIGHT), picture.shape[1]).min(1)
            left = max(left, (ends - starts).max() + 1)
        np.maximum(picture[:, left : left + HEIGHT], digit, out=picture[:, left : left + HEIGHT])
    columns = np.flatnonzero(picture.any(0))
    return picture[:, columns[0] : columns[-1] + 1]


def _cheapest_paths(ink):
    """From the first row to each pixel of the last: the ink crossed, and the column in each row."""
    columns, cost, origins = np.arange(ink.shape[1]), ink[0], []
    for row in ink[1:]:
        padded = np.concatenate([[np.inf], cost + BEND, [np.inf]])
        choices = np.array([cost, padded[:-2], padded[2:]])
        origins.append(columns + np.array([0, -1, 1])[choices.argmin(0)])
        cost = choices.min(0) + row
    paths = [columns]
    for origin in reversed(origins):
        paths.append(origin[paths[-1]])
    return cost, np.array(paths[::-1])


def cuts(picture):
    """[cut, row] columns, from the left edge to the right: top-down paths that cross less ink than their neighbours."""
    ink, middle, width = picture / 255, HEIGHT // 2, picture.shape[1]
    (above, upper), (below, lower) = _cheapest_paths(ink[: middle + 1]), _cheapest_paths(ink[middle:][::-1])
    cost, paths = above + below - ink[middle], np.concatenate([upper, lower[-2::-1]]).T
    inner = 3 + np.argsort(cost[3:-3], kind="stable")
    dips, kept = inner[cost[inner] <= np.minimum(cost[inner - 1], cost[inner + 1])], []
    # A blot of ink can hide a boundary, so wide gaps between the dips get cuts too.
    for candidates, apart in ((dips, 3), (inner, 4)):
        for column in candidates.tolist():
            if all(abs(column - other) >= apart for other in kept):
                kept.append(column)
    # Sorting each row keeps the cuts from crossing, so every path through the lattice holds each pixel once.
    return np.sort([np.zeros(HEIGHT, int), *paths[kept], np.full(HEIGHT, width)], axis=0)


def _centred(piece):
    """At half the size, with its centre of mass in the middle column."""
    weights = piece.sum(0) + 1e-9
    left = round(weights @ np.arange(len(weights)) / weights.sum() + 0.5)
    padded = np.zeros((HEIGHT, len(weights) + HEIGHT), np.uint16)
    padded[:, HEIGHT // 2 : -HEIGHT // 2] = piece
    window = padded[:, left : left + HEIGHT]
    return (window.reshape(HEIGHT // 2, 2, HEIGHT // 2, 2).sum((1, 3)) // 4).astype(np.uint8)


def segmentation_graph(picture):
    """The inputs of reader.ebm: each run of neighbouring segments that is narrow enough to be one digit."""
    right_of = np.arange(picture.shape[1]) >= cuts(picture)[:, :, None]
    pieces, spans = [], []
    for first in range(len(right_of) - 1):
        for last in range(first + 1, min(first + MOST_SEGMENTS + 1, len(right_of))):
            piece = picture * (right_of[first] & ~right_of[last])
            columns = np.flatnonzero((piece >= INK).any(0))
            if last > first + 1 and len(columns) and columns[-1] - columns[0] >= WIDEST:
                break
            pieces.append(_centred(piece))
            spans.append((first, last))
    return {"piece": np.array(pieces), "span": np.array(spans), "C": len(right_of)}


def written(words, images, labels, count, random):
    """Pictures of words drawn at random, each with its text. Nothing tells where a digit lies."""
    of_digit = {str(digit): images[labels == digit] for digit in range(10)}
    for word in random.choice(words, count).tolist():
        yield touching([of_digit[digit][random.integers(len(of_digit[digit]))] for digit in word]), word
