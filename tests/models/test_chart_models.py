"""The bundled models that align, transduce, parse and fold, against plain recurrences and on made-up data."""

import functools
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.paths import MODELS

RESIDUES = list("ARNDCQEGHILKMFPSTWYV")


def compiled(name, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, threads=1)


def gotoh(a, b, is_local):
    """The least energy of an alignment, with the bundled models' starting parameters."""
    match, delete, insert = np.full((3, len(a) + 1, len(b) + 1), np.inf)
    match[0, 0] = np.inf if is_local else 0
    for i, j in np.ndindex(match.shape):
        if i and j:
            before = min(match[i - 1, j - 1], delete[i - 1, j - 1], insert[i - 1, j - 1], 0 if is_local else np.inf)
            match[i, j] = before + (-5 if a[i - 1] == b[j - 1] else 2)
        if i:
            delete[i, j] = min(match[i - 1, j] + 11, delete[i - 1, j] + 1, insert[i - 1, j] + 11)
        if j:
            insert[i, j] = min(match[i, j - 1] + 11, delete[i, j - 1] + 11, insert[i, j - 1] + 1)
    return match.min() if is_local else min(match[-1, -1], delete[-1, -1], insert[-1, -1])


def relatives(random, length=12):
    """A protein, and a copy that has lost two residues in a row and in which each K has become an R."""
    a, cut = random.choice(RESIDUES[:12], length).tolist(), random.integers(2, length - 4)
    b = ["R" if residue == "K" else residue for residue in a[:cut] + a[cut + 2 :]]
    return {"a": a, "b": b, "partner": [*range(1, cut + 1), 0, 0, *range(cut + 1, length - 1)]}


def test_global_alignment_learns_from_given_alignments():
    random, model = np.random.default_rng(0), compiled("global_alignment")
    pairs = [relatives(random) for _ in range(20)]
    assert [answer.energy for answer in model.predict(pairs[:5])] == [gotoh(p["a"], p["b"], False) for p in pairs[:5]]
    model.params["substitute"] = np.zeros((20, 20))
    model.fit(pairs, epochs=15)
    assert model.params["substitute"][RESIDUES.index("K")].argmin() == RESIDUES.index("R")
    assert model.evaluate([relatives(random) for _ in range(10)])["f1"] > 0.9


def test_local_alignment_finds_the_shared_part():
    random, model = np.random.default_rng(0), compiled("local_alignment")
    pairs = [relatives(random, 14) for _ in range(5)]
    assert [answer.energy for answer in model.predict(pairs)] == [gotoh(p["a"], p["b"], True) for p in pairs]
    (answer,) = model.predict([{"a": list("WWHEAGYY"), "b": list("PHEAGC")}])
    assert answer["partner"] == [0, 0, 2, 3, 4, 5, 0, 0] and answer["alignment"][0] == [2, 1, "match"]


def test_rnnt_sums_over_all_alignments():
    logits, target = np.random.default_rng(0).normal(size=(4, 3, 5)), [3, 1]
    probabilities, total = np.exp(logits) / np.exp(logits).sum(2, keepdims=True), 0
    for frames in itertools.combinations_with_replacement(range(4), 2):
        blanks = [probabilities[t, sum(frame <= t for frame in frames), 0] for t in range(4)]
        total += math.prod([*blanks, *(probabilities[t, u, target[u]] for u, t in enumerate(frames))])
    loss, gradient = compiled("rnnt", symbols=5).loss_and_grad([{"logits": logits, "target": target}], inputs="logits")
    assert_allclose(loss, -math.log(total), rtol=1e-5)
    assert_allclose(gradient["logits"].sum(-1), 0, atol=1e-6)


def test_g2p_learns_silent_letters_and_double_sounds():
    sounds = {"a": ["AE"], "t": ["T"], "x": ["K", "S"], "h": []}
    words = [list(letters) for letters in itertools.product(sounds, repeat=3) if set(letters) != {"h"}]
    samples = [{"letter": word, "phones": [phone for letter in word for phone in sounds[letter]]} for word in words]
    model = compiled("g2p", decay=0.01)
    model.fit(samples[::2] + samples[1::6], epochs=25)
    assert model.predict([{"letter": list("thatx")}])[0]["phones"] == ["T", "AE", "T", "K", "S"]


def parsed_sentence(random):
    """A subject, a verb and an object, where each noun may have an adjective."""
    subject, thing = (["the", *["big"] * random.integers(2), str(random.choice(["dog", "cat"]))] for _ in range(2))
    words = [*subject, "saw", *thing]
    label = np.full((len(words), len(words)), "none")
    label[0, -1], label[0, len(subject) - 1], label[len(subject), -1], label[-len(thing), -1] = "S", "NP", "VP", "NP"
    return {"word": words, "label": label.tolist()}


@pytest.mark.parametrize("loss", ["nll()", "structured_hinge()"])
def test_cky_learns_phrases(loss):
    random, model = np.random.default_rng(0), compiled("cky")
    model.fit([parsed_sentence(random) for _ in range(12)], loss=loss, epochs=12)
    assert model.evaluate([parsed_sentence(random) for _ in range(6)])["f1"] == 1


def test_grammar_learns_a_language_from_its_sentences():
    model, sentences = compiled("grammar", symbols=4), [{"word": ["a"] * n + ["b"] * n} for n in (1, 1, 1, 2, 2, 3)]
    model.fit(sentences, epochs=60)
    strings = [{"word": list(letters)} for n in (1, 2, 3, 4) for letters in itertools.product("ab", repeat=n)]
    probabilities = dict(zip(("".join(s["word"]) for s in strings), np.exp(-model.free_energy(strings)), strict=True))
    assert sum(probabilities.values()) < 1 and sorted(probabilities, key=probabilities.get)[-2:] == ["aabb", "ab"]


def test_rna_folds_as_nussinov_does():
    random, model = np.random.default_rng(0), compiled("rna")
    bases, pairing = random.choice(list("ACGU"), 30).tolist(), model.params["pairing"]

    @functools.cache
    def least(i, j):
        inside = range(i + 4, j)
        energies = (pairing["ACGU".index(bases[i]), "ACGU".index(bases[k])] for k in inside)
        paired = [energy + least(i + 1, k) + least(k + 1, j) for k, energy in zip(inside, energies, strict=True)]
        return min([least(i + 1, j), *paired]) if i < j else 0

    answer, hairpin = model.predict([{"base": bases}, {"base": list("GGGAAAACCC")}])
    assert answer.energy == least(0, 30) and np.take(answer["mate"], answer["mate"]).tolist() == list(range(30))
    assert hairpin["mate"] == [9, 8, 7, 3, 4, 5, 6, 2, 1, 0]
    (marginals,) = model.marginals([{"base": bases}])
    assert_allclose(marginals["mate"], marginals["mate"].T, atol=1e-6)
