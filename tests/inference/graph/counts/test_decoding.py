"""Decoding parity-check codes, however their checks are written."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.graph.counts.solver import CountSolver
from tests.support.codes import evidence_for, gallager_checks

pytestmark = pytest.mark.filterwarnings("ignore:.*(is|are) approximate")
CHECKS = gallager_checks(240)
MEMBERS = CHECKS.nonzero()[1].reshape(-1, 6)
HEAD = """
const H
const M = len(H)
const N = 240
input evidence[N] : real
input syndrome[M] : 2
output bit[N] : 2
factor channel: dot(evidence, bit)
"""
PLAIN = "forbid odd for m in M: sum(bit[n] for n in N if H[m, n]) % 2 != syndrome[m]"
WAYS = [
    (PLAIN, scipy.sparse.csr_array(CHECKS.astype(float))),
    ("forbid odd for m in M: (dot(H[m], bit) + syndrome[m]) & 1", CHECKS),
    ("let sums = H @ bit\nforbid odd for m in M: sums[m] % 2 != syndrome[m]", scipy.sparse.coo_matrix(CHECKS)),
    ("forbid odd for m in M: sum(bit[n] and H[m, n] for n in N) not in [syndrome[m] + 2 * k for k in 4]", CHECKS),
    ("forbid odd for m in M: sum(bit[H[m, k]] for k in 6) % 2 != syndrome[m]", MEMBERS),
    (
        "forbid odd for m in M: sum(bit[H[m, k]] for k in 8 if H[m, k] >= 0) % 2 != syndrome[m]",
        np.pad(MEMBERS, ((0, 0), (1, 1)), constant_values=-1),
    ),
    ("forbid odd for m in M: " + " ^ ".join(f"bit[H[m, {k}]]" for k in range(6)) + " ^ syndrome[m]", MEMBERS),
]
WORDS = np.random.default_rng(0).integers(2, size=(12, 240))


def received(deviation, words=WORDS):
    return {"evidence": evidence_for(words, deviation), "syndrome": words @ CHECKS.T % 2}


def decoder(rule=PLAIN, checks=CHECKS, **options):
    return ebmdsl.compile(source=HEAD + rule, consts={"H": checks}, **options)


@pytest.mark.parametrize(("rule", "checks"), WAYS, ids=range(len(WAYS)))
def test_each_way_of_writing_the_checks_is_decoded_as_a_code(rule, checks, monkeypatch):
    monkeypatch.setattr(CountSolver, "task", None)  # only the first sample may get running totals, to find its width
    model = decoder(rule, checks, inference=Inference(iterations=10**9))  # it ends only because every check holds
    found = model.predict(data := received(0.65), arrays=True)
    assert_array_equal(found["bit"], WORDS)
    assert found.converged.all() and not found.exact.any() and (found.bound < found.energy).all()
    assert found.energy == pytest.approx(model.energy(data | {"bit": WORDS}))
    assert "batch.constant('H')" not in model.compilation.source or checks.shape[1] < 240


def test_sum_product_decodes_and_stops_once_it_is_certain(backend):
    model = decoder(backend=backend, inference=Inference("loopy", iterations=10**9, tolerance=0))
    found = model.marginals(data := received(0.65, WORDS[:3]), arrays=True)
    assert found.converged.all() and abs(found["bit"][..., 1] - WORDS[:3]).max() < 1e-6
    value, _ = model.loss_and_grad(data, "softmin(E over all)")
    assert value == pytest.approx((data["evidence"] * WORDS[:3]).sum(1).mean(), abs=1e-3)


def test_cuda_decodes(cuda):
    assert_array_equal(decoder(backend="cuda").predict(received(0.65, WORDS[:2]), arrays=True)["bit"], WORDS[:2])


@pytest.mark.parametrize("scale", [1e-30, 1e35])
def test_min_sum_decodes_evidence_of_any_scale(scale, backend):
    data = received(0.65, WORDS[:3])
    found = decoder(backend=backend, inference="loopy").predict(
        data | {"evidence": scale * data["evidence"]}, arrays=True
    )
    assert_array_equal(found["bit"], WORDS[:3])


def test_the_runners_up_of_a_code_are_other_codewords(monkeypatch):
    monkeypatch.setattr(CountSolver, "task", None)
    data = received(0.65, WORDS[:2])
    for word, syndrome, answers in zip(WORDS, data["syndrome"], decoder().nbest(data, 3), strict=False):
        words = np.array([answer["bit"] for answer in answers])
        assert (words[0] == word).all() and len(np.unique(words, axis=0)) == 3
        assert (words @ CHECKS.T % 2 == syndrome).all() and not any(answer.exact for answer in answers)


def test_a_word_that_needs_no_correction_is_proven_best():
    assert all(answer.exact for answer in decoder().predict(received(0.1)))


def test_a_failure_still_gives_a_codeword_unless_polish_is_off():
    data = received(1.5)
    found = decoder().predict(data, arrays=True)
    assert_array_equal(found["bit"] @ CHECKS.T % 2, data["syndrome"])
    assert not found.converged.any() and found.energy == pytest.approx((data["evidence"] * found["bit"]).sum(1))
    with pytest.warns(ebmdsl.EbmWarning):
        assert (decoder(inference=Inference(polish=False)).predict(data, arrays=True).energy == np.inf).all()


def test_clamped_bits_fill_in_erasures_or_prove_a_contradiction(backend):
    model, is_erased = decoder(backend=backend, inference="loopy"), np.random.default_rng(1).random(240) < 0.3
    labels = [None if erased else bit for erased, bit in zip(is_erased, WORDS[0].tolist(), strict=True)]
    sample = {"evidence": np.zeros(240), "syndrome": CHECKS @ WORDS[0] % 2, "bit": labels}
    assert model.predict([sample], clamp=True)[0]["bit"] == WORDS[0].tolist()
    labels[is_erased.argmin()] ^= 1
    for query in (model.predict, model.marginals):
        with pytest.raises(ebmdsl.ImpossibleError, match="forbid 'odd'"):
            query([sample], clamp=True)


def test_checks_that_have_no_solution_are_an_error():
    data = received(0.65, WORDS[:1])
    data["syndrome"][0, 0] ^= 1  # each third of the checks adds up to the parity of all bits
    with pytest.raises(ebmdsl.ImpossibleError, match="every configuration is forbidden"):
        decoder().predict(data)


def test_hard_counts_fall_back_on_a_search():
    source = """
        const N = 14
        output y[N, N] : 2
        forbid rows for i in N: sum(y[i]) != i % 3 + 5
        forbid columns for j in N: sum(y[:, j]) != j % 3 + 5
    """
    (answer,) = ebmdsl.compile(source=source, inference=Inference("loopy", iterations=2)).predict([{}])
    for axis, line in itertools.product(range(2), range(14)):
        assert np.sum(answer["y"], axis)[line] == line % 3 + 5


def test_a_wide_code_is_sampled_but_refuses_contrastive_divergence():
    source = "const H\noutput bit[120] : 2\nforbid odd for m in 60: dot({}, bit) % 2 == 1"
    checks = (np.random.default_rng(0).random((60, 120)) < 0.1) * 1.0
    with pytest.raises(ebmdsl.PlanError, match=r"write int\(w\[t\]\)"):
        ebmdsl.compile(source=source.format("H[m]"), consts={"H": checks})
    model = ebmdsl.compile(source=source.format("int(H[m])"), consts={"H": checks})
    assert "sample: Markov chains that keep" in model.plan
    assert "samples): refused" in model.plan_for(loss="contrastive_divergence()")
    words = np.array([draw["bit"] for draw in model.sample([{}], 4)[0] if not draw.exact])
    assert len(np.unique(words, axis=0)) == 4 and not (words @ checks.T % 2).any()
