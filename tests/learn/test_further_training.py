"""A second `fit`, and one from `start`, add the new labels and features, and keep the old ones with their weights."""

import itertools
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.commands import run_ebmdsl

TAGGER = """
domain Tag = auto
domain Shape = auto
size T
input word[T] : text
input shape_of[T] : Shape
input extra[T] : features
output tag[T] : Tag
features f[t in T] = {1, word[t], (word[t-1], word[t]), (word[t-1], word[t], shape_of[t])}
sparse param W[f, Tag]
param V[extra, Tag]
param S[Shape, Tag] = normal(0.1)
param A[Tag, Tag]
param scale = 1
factor emit for t in T: dot(f[t], W[:, tag[t]]) + dot(extra[t], V[:, tag[t]]) + scale * S[shape_of[t], tag[t]]
factor link for t in T: A[tag[t-1], tag[t]]
loss nll()
regularizer 1e-2 * (sqnorm(W) + sqnorm(V) + sqnorm(S) + sqnorm(A) + scale ** 2)
"""
AXES = {"W": ("f", "Tag"), "V": ("extra", "Tag"), "S": ("Shape", "Tag"), "A": ("Tag", "Tag")}


def sample(words, tags):
    words = words.split()
    return {"word": words, "shape_of": list(map(len, words)), "extra": [[w[0]] for w in words], "tag": list(tags)}


OLD = [sample("dogs bark", "NV"), sample("old dogs sleep", "JNV")]
NEW = [sample("a cat purrs", "DNV"), sample("a kitten", "DN")]


def tagger(source=TAGGER, **options):
    return ebmdsl.compile(source=source, dtype="float64", **options)


def trained(data=OLD, **options):
    model = tagger(**options)
    model.fit(data, epochs=5)
    return model


def weights(model, axes=AXES):
    """Every entry, by the names of its places."""
    found = {}
    for name, own in axes.items():
        names = [[*model.vocabulary(axis), "unseen"][:n] for axis, n in zip(own, model.params[name].shape, strict=True)]
        keys = ((name, *places) for places in itertools.product(*names))
        found |= zip(keys, np.ravel(model.params[name].tolist()).tolist(), strict=True)
    return found


def vocabularies(model):
    return [model.vocabulary(name) for name in ("Tag", "Shape", "extra", "f")]


def test_a_second_fit_adds_and_keeps(any_backend):
    model, at_once = trained(backend=any_backend), trained(OLD + NEW)
    before, energies = weights(model), model.energy(OLD)
    model.fit(NEW, epochs=0)
    assert vocabularies(model) == vocabularies(at_once)
    assert before.items() <= weights(model).items()
    assert_allclose(model.energy(OLD), energies)
    model.fit(OLD + NEW)
    assert model.evaluate(OLD + NEW)["accuracy"] == 1


SAMPLES = st.lists(
    st.tuples(st.sampled_from(["a", "b", "a|b", "b|a", "ccc"]), st.sampled_from("XYZ")), min_size=1, max_size=3
)
CORPORA = st.lists(
    SAMPLES.map(lambda pairs: sample(" ".join(w for w, _ in pairs), [t for _, t in pairs])), min_size=1, max_size=3
)
UNTRAINED = tagger()


@settings(max_examples=15)
@given(CORPORA, CORPORA)
def test_no_old_energy_changes(first, second):
    model, random = pickle.loads(pickle.dumps(UNTRAINED)), np.random.default_rng(0)
    model.fit(first, epochs=0)
    for name in model.params:
        pattern, values = model.params.stored(name)
        model.params.store(name, pattern, random.normal(size=values.shape))
    energies = model.energy(first)
    model.fit(second, epochs=0)
    assert_allclose(model.energy(first), energies)


def test_start_brings_its_labels_and_features(tmp_path):
    source, again = trained(), trained()
    source.save(tmp_path / "m.safetensors")
    again.fit(NEW, epochs=3)
    for start in (source, tmp_path / "m.safetensors"):
        model = tagger()
        model.fit(NEW, start=start, epochs=3)
        assert vocabularies(model) == vocabularies(again)
        assert weights(model) == pytest.approx(weights(again))
    assert source.vocabulary("Tag") == ["J", "N", "V"]


def test_start_may_have_other_templates_and_names():
    changed = TAGGER.replace("{1, word[t], (word[t-1], word[t]),", "{suffix(word[t], 1), (word[t-1], word[t]), 1,")
    source, model = trained(), tagger(changed.replace("Tag", "Label"))
    model.fit(NEW, start=source, epochs=0)
    ours, theirs = weights(model, {"W": ("f", "Label")}), weights(source, {"W": ("f", "Tag")})
    shared = {key: value for key, value in theirs.items() if not key[1].startswith("word[t]=")}
    assert {key: value for key, value in ours.items() if value} == {
        key: value for key, value in shared.items() if value
    }


def test_a_domain_whose_weights_start_lacks_is_not_inherited():
    body = (
        "domain L = auto\ninput x : real\noutput y : L\nparam w = 1\nparam {0}[L]\nfactor f: w * x * {0}[y]\nloss nll()"
    )
    source, model = ebmdsl.compile(source=body.format("head")), ebmdsl.compile(source=body.format("other"))
    source.fit([{"x": 1, "y": "a"}], epochs=0)
    model.fit([{"x": 1, "y": "b"}], start=source, epochs=0)
    assert model.vocabulary("L") == ["b"]


def test_a_number_written_as_text_is_no_new_label():
    model = ebmdsl.compile(source="domain L = auto\noutput y : L\nparam b[L]\nfactor f: b[y]\nloss nll()")
    model.fit([{"y": 1}, {"y": 3}], epochs=0)
    model.fit([{"y": "3"}, {"y": 2}], epochs=0)
    assert model.vocabulary("L") == [1, 2, 3]


SPANS = """
domain Kind = auto
size T
output y[T] : spans[Kind]
param w[Kind] = normal(1)
lattice cut for t in T + 1 from (0) to (T):
  arc (t-1)
  arc (t) -> (t+n+1) for n in 2, k in Kind emits k over t:t+n+1: (n + 1) * w[k]
loss nll()
"""
SEQUENCE = """
domain Kind = auto
size T
input x[T] : real
output y : sequence[Kind]
param w[Kind] = normal(1)
lattice read for t in T + 1 from (0) to (T):
  arc (t-1) for k in Kind emits k: x[t-1] * w[k]
loss nll()
"""
NET = """
domain Word = auto
domain Kind = auto
input x : Word
output y : Kind
net G = embedding(4) >> tanh >> dense(Kind)
factor f: G(x)[y]
loss nll()
"""


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (SPANS, {"y": ["B-m", "I-m", "O", "B-z"]}, {"y": ["B-a", "O"]}),
        (SEQUENCE, {"x": [1, 2], "y": ["m", "z"]}, {"x": [3], "y": ["a"]}),
        (NET, {"x": "old", "y": "m"}, {"x": "new", "y": "a"}),
    ],
    ids=["spans", "sequence", "net"],
)
def test_other_kinds_of_model_grow(source, old, new):
    model = ebmdsl.compile(source=source)
    model.fit([old], epochs=0, seed=1)
    labels, energy = model.vocabulary("Kind"), model.energy([old])
    model.fit([new], epochs=0, seed=2)
    assert model.vocabulary("Kind") == ["a", *labels]
    assert_allclose(model.energy([old]), energy, rtol=1e-6)
    assert np.isfinite(pickle.loads(pickle.dumps(model)).loss_and_grad([old, new])[0])


def test_streamed_data_grows_a_model_alike(tmp_path):
    for number, own in enumerate(NEW):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(own))
    ours, theirs = trained(), trained()
    ours.fit(ours.stream(tmp_path, keep=0), epochs=3)
    theirs.fit(NEW, epochs=3)
    assert weights(ours) == pytest.approx(weights(theirs))


def test_a_dataset_does_not_go_stale():
    model = trained()
    old, new = model.read(OLD), model.read(NEW)
    with pytest.warns(ebmdsl.EbmWarning, match="never met"):
        assert model.evaluate(new)["accuracy"] < 1
    model.predict(old)
    model.fit(new)
    assert model.evaluate(new)["accuracy"] == 1
    assert_allclose(model.energy(old), model.energy(OLD))
    prepared = new.prepared
    model.fit(new, epochs=0)
    assert new.prepared is prepared  # since it has nothing more to teach


def test_further_training_resumes_from_its_checkpoint(tmp_path):
    path, whole = tmp_path / "run.safetensors", trained()
    whole.fit(NEW, epochs=6)
    trained().fit(NEW, epochs=6, checkpoint=path, callback=lambda record: record["epoch"] == 3)
    stored = path.read_bytes()
    for model in (trained(), tagger(), ebmdsl.load(path)):
        path.write_bytes(stored)
        model.fit(NEW, epochs=6, checkpoint=path, resume=True)
        assert weights(model) == weights(whole)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_fit_that_fails_changes_nothing(tmp_path, is_trained):
    model, damaged = trained() if is_trained else tagger(), tmp_path / "run.safetensors"
    damaged.write_bytes(b"no checkpoint")
    misfit = ebmdsl.compile(source="output y : 2\nparam A[2]\nfactor f: A[y]")
    unlabelled = [NEW[0] | {"tag": [None] * 3}]
    params, before = model.params, pickle.dumps(model)
    for options in ({"start": misfit}, {"checkpoint": damaged, "resume": True}, {"valid": unlabelled}):
        with pytest.raises(ebmdsl.EbmError):
            model.fit(NEW, loss="softmax_margin()", seed=1, **options)
        assert pickle.dumps(model) == before and model.params is params


def test_the_command_trains_on(tmp_path):
    trained().save(tmp_path / "old.safetensors")
    (tmp_path / "m.ebm").write_text(TAGGER)
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, NEW)))
    for words in ("old.safetensors", "m.ebm --start old.safetensors"):
        run_ebmdsl(f"train {words} --data new.jsonl --epochs 2 -o new.safetensors", tmp_path)
        assert vocabularies(ebmdsl.load(tmp_path / "new.safetensors")) == vocabularies(trained(OLD + NEW))
