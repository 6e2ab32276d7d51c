"""Small data sets in several files, and a way to tell that two models were trained alike."""

import json

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import MODELS

TAGS = ["B-NP", "I-NP", "O", "B-VP"]


def sentences(count, seed=0):
    """Later ones bring words and a tag that earlier ones lack."""
    random, found = np.random.default_rng(seed), []
    for number in range(count):
        tags = random.integers(3 + (number > count // 2), size=random.integers(1, 7)).tolist()
        words = [f"w{(7 * tag + random.integers(9 + number // 4)) % 40}" for tag in tags]
        parts = [f"P{(tag + (random.random() < 0.3)) % 4}" for tag in tags]
        found.append({"word": words, "pos": parts, "tag": [TAGS[tag] for tag in tags]})
    return found


def as_columns(samples):
    return "\n".join("".join(f"{' '.join(row)}\n" for row in zip(*own.values(), strict=True)) for own in samples)


def write_shards(folder, samples, suffix=".txt", cuts=(0.2, 0.2, 0.55)):
    """Uneven ones, of which one is empty. Their order is not that of their names as text."""
    folder.mkdir(exist_ok=True)
    bounds = [0, *(round(cut * len(samples)) for cut in cuts), len(samples)]
    for number in range(len(bounds) - 1):
        own = samples[bounds[number] : bounds[number + 1]]
        text = as_columns(own) if suffix == ".txt" else "".join(json.dumps(sample) + "\n" for sample in own)
        (folder / f"part-{8 + number}{suffix}").write_text(text)
    return folder


def compiled(name="chunk", **options):
    return ebmdsl.compile(MODELS / f"{name}.ebm", **{"dtype": "float64", "threads": 1} | options)


def figures_of(history):
    return [{"objective": record["objective"], **record.get("valid", {})} for record in history]


def assert_trained_alike(ours, theirs, tolerance=1e-8):
    assert len(ours.history) == len(theirs.history)
    for own, other in zip(figures_of(ours.history), figures_of(theirs.history), strict=True):
        assert own == pytest.approx(other, rel=tolerance)
    for name in ours.params:
        (own, values), (other, expected) = ours.params.stored(name), theirs.params.stored(name)
        assert own.shape == other.shape and np.array_equal(own.keys, other.keys)
        np.testing.assert_allclose(values, expected, atol=100 * tolerance)
