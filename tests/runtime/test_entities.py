"""The probabilities of spans, against a listing of all tag sequences."""

import collections
import itertools
import json

import numpy as np
import pytest
from seqeval.metrics.sequence_labeling import get_entities

import ebmdsl
from tests.support.commands import run_ebmdsl

BIO, BIOES = ["O", "B-A", "I-A", "B-Z", "I-Z"], ["O", "B-A", "I-A", "E-A", "S-A"]
LINKS = {
    "none": "",
    "first order": "factor link for t in T: A[y[t-1], y[t]]",
    "backwards, with gaps": "factor link for t in T where t != 1: A[y[t+1], y[t]]",
    "forbidding": "factor link for t in T: A[y[t-1], y[t]]\nforbid f for t in T: y[t-1] == 'O' and y[t] == 'I-A'",
    "skipping": "factor link for t in T: A[y[t-2], y[t]]",
    "latent": "latent z : 2\nfactor link for t in T: z * A[y[t-1], y[t]]",
}


def tagger(tags, links, backend="auto"):
    head = f"domain Tag = {{{str(tags)[1:-1]}}}\nsize T\ninput x[T, Tag] : real\noutput y[T] : Tag\n"
    source = f"{head}param A[Tag, Tag] = normal(1)\nfactor emit for t in T: x[t, y[t]] + 0 * A[y[t], y[t]]\n{links}"
    model = ebmdsl.compile(source=source, backend=backend, dtype="float64")
    model.params["A"] = np.random.default_rng(1).normal(size=(5, 5))
    return model


def check(model, samples, tags, is_possible=lambda sequence: True):
    found = model.predict(samples, spans=True)
    assert found == model.predict(samples) and sum(len(answer.spans) for answer in found) > 3
    for sample, answer in zip(samples, found, strict=True):
        assert [(kind, start, stop - 1) for start, stop, kind, _ in answer.spans] == get_entities(answer["y"])
        listed = [list(y) for y in itertools.product(tags, repeat=len(sample["x"])) if is_possible(y)]
        chances = collections.Counter()
        for y, chance in zip(listed, model.probability([sample | {"y": y} for y in listed]), strict=True):
            chances.update(dict.fromkeys(get_entities(y), chance))
        for start, stop, kind, chance in answer.spans:
            assert chance == pytest.approx(chances[kind, start, stop - 1], abs=1e-9)


@pytest.mark.parametrize("tags", [BIO, BIOES], ids=["BIO", "BIOES"])
@pytest.mark.parametrize("links", LINKS.values(), ids=LINKS)
def test_probabilities_are_sums_over_tag_sequences(tags, links, backend):
    random = np.random.default_rng(0)
    samples = [{"x": random.normal(size=(length, 5)) - [0, 0, 1, 0, 0]} for length in (4, 1, 4, 3, 4)]
    check(tagger(tags, links, backend), samples, tags)


def test_the_spans_of_a_lattice():
    source = """
    domain Kind = {A, Z}
    size T
    input x[T, Kind] : real
    output y[T] : spans[Kind]
    lattice cut for t in T + 1 from 0 to T:
      arc t-1: 0
      arc t-d-1 for d in 3, k in Kind emits k: x[t-1, k] - 0.5 * d
    """.replace("\n    ", "\n")
    random = np.random.default_rng(0)
    samples = [{"x": random.normal(size=(length, 2))} for length in (4, 1, 4, 3)]

    def is_well_formed(y):
        return all(tag[0] != "I" or before[2:] == tag[2:] for before, tag in zip(("O", *y), y, strict=False))

    check(ebmdsl.compile(source=source, dtype="float64"), samples, BIO, is_well_formed)


def test_samples_with_no_spans():
    model = tagger(BIO, LINKS["first order"])
    samples = [{"x": np.zeros((0, 5))}, {"x": [[-9, 0, 0, 0, 0]]}]
    assert [answer.spans for answer in model.predict(samples, spans=True)] == [[], []]
    assert model.predict([], spans=True) == []


def test_what_is_refused():
    with pytest.raises(ebmdsl.UsageError, match="labels are tags"):
        ebmdsl.compile(source="output y[2] : 3").predict([{}], spans=True)
    with pytest.raises(ebmdsl.UsageError, match="with clamp"):
        tagger(BIO, "").predict([], clamp=True, spans=True)


def test_the_command(tmp_path):
    (model := tagger(BIO, LINKS["first order"])).save(tmp_path / "m.safetensors")
    sample = {"x": [[0, -9, 0, 0, 0], [0, 0, -9, 0, 0]]}
    (tmp_path / "d.jsonl").write_text(json.dumps(sample))
    (span,) = json.loads(run_ebmdsl("predict m.safetensors --data d.jsonl --spans", tmp_path).stdout)["spans"]
    chance = model.predict([sample], spans=True)[0].spans[0].probability
    assert span == {"start": 0, "stop": 2, "kind": "A", "probability": pytest.approx(chance)}
