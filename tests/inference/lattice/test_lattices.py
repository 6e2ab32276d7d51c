"""Small lattices against a listing of all their paths."""

import collections
import functools
import math

import numpy as np
import pytest

import ebmdsl
from ebmdsl.inference.lattice import shared_pass
from tests.support.lattice_listing import CASES
from tests.support.paths import ROOT

every_case = pytest.mark.parametrize("name", CASES)
both_backends = pytest.mark.parametrize("backend", ["c", "numpy"])


@functools.cache
def compiled(name, backend="c"):
    case, random = CASES[name], np.random.default_rng(1)
    model = ebmdsl.compile(source=case.source, consts=case.consts, backend=backend, dtype="float64")
    for key in model.params:
        model.params[key] = random.normal(size=model.params[key].shape) * 0.7
    return model


def listed(name, params=None):
    params = params or dict(compiled(name).params)
    return [(sample, list(CASES[name].paths(params, sample))) for sample in CASES[name].samples]


def mistakes(outputs, sample):
    given = {key: sample[key] for key in outputs if key in sample}
    if "chunk" in given:
        return sum(tag not in (None, own) for tag, own in zip(given["chunk"], outputs["chunk"], strict=True))
    return sum((list(value) if key == "text" else value) != outputs[key] for key, value in given.items())


def softmin(energies, beta=1.0):
    least = min(energies, default=math.inf)
    return (
        least
        if math.inf in (beta, least)
        else least - math.log(np.exp(beta * (least - np.array(energies))).sum()) / beta
    )


def losses(sample, paths):
    truth, wrong = ([e for e, outputs, _ in paths if bool(mistakes(outputs, sample)) == side] for side in (False, True))
    every, less_cost = truth + wrong, [e - mistakes(outputs, sample) for e, outputs, _ in paths]
    right, offending = min(truth), min(wrong, default=math.inf)
    chances = np.exp(0.5 * (softmin(every, 0.5) - np.array([energy for energy, _, _ in paths])))
    return {
        "energy_loss()": right,
        "free_energy_loss(0.5)": softmin(truth, 0.5),
        "perceptron()": right - min(every),
        "hinge(3)": max(0, 3 + right - offending),
        "log_loss()": np.logaddexp(0, right - offending),
        "lvq2(20)": min(1, max(0, (right / offending - 1) / 20)),
        "mce()": 1 / (1 + math.exp(offending - right)),
        "square_square(4)": right**2 + max(0, 4 - offending) ** 2,
        "square_exp()": right**2 + math.exp(-offending),
        "exponential()": math.exp(right - offending),
        "nll(2)": softmin(truth, 2) - softmin(every, 2),
        "mee()": 1 - math.exp(softmin(every) - softmin(truth)),
        "softplus(softmin(E over truth) - softmin(E over wrong))": np.logaddexp(0, softmin(truth) - softmin(wrong)),
        "entropy(0.5)": -chances @ np.log(chances),
        "mean(E over truth)": np.exp(softmin(truth) - np.array(truth)) @ truth,
        "expected_cost(beta = 0.5)": chances @ [mistakes(outputs, sample) for _, outputs, _ in paths],
        "structured_hinge()": right - min(less_cost),
        "softmax_margin()": softmin(truth) - softmin(less_cost),
    }


def mean_losses(name, params=None):
    each = [losses(*pair) for pair in listed(name, params)]
    has_hamming = "sequence" not in CASES[name].source
    texts = list(each[0])[: None if has_hamming else -3]
    if "param mean" in CASES[name].source:  # which hides the built-in, though not from the prelude
        texts.remove("mean(E over truth)")
    return {text: np.mean([own[text] for own in each]) for text in texts}


@every_case
@both_backends
def test_every_loss_and_its_gradient(name, backend):
    model, random = compiled(name, backend), np.random.default_rng(2)
    direction = {key: random.normal(size=value.shape) for key, value in model.params.items()}
    ahead, behind = (
        mean_losses(name, {key: model.params[key] + step * own for key, own in direction.items()})
        for step in (1e-6, -1e-6)
    )
    data = model.read(CASES[name].samples)
    for text, expected in mean_losses(name).items():
        value, gradient = model.loss_and_grad(data, text)
        assert value == pytest.approx(expected, rel=1e-9), text
        slope = sum((gradient[key] * own).sum() for key, own in direction.items())
        assert slope == pytest.approx((ahead[text] - behind[text]) / 2e-6, rel=1e-5, abs=1e-6), text


def by_outputs(paths, beta):
    groups = collections.defaultdict(list)
    for energy, outputs, _ in paths:
        groups[repr(outputs)].append(energy)
    return {key: softmin(energies, beta) for key, energies in groups.items()}


def outputs_of(answer, paths):
    return repr({key: answer[key] for key in paths[0][1]})


def as_written(name, states):
    states = [(t, "NV"[k]) for t, k in states] if name == "chunks" else states
    return [list(state) if isinstance(state, tuple) else state for state in states]


@every_case
@both_backends
def test_best_paths_and_distinct_outputs(name, backend):
    model, samples = compiled(name, backend), CASES[name].samples
    found = zip(model.predict(samples), model.predict(samples, clamp=True), model.nbest(samples, 6), strict=True)
    for (sample, paths), (best, clamped, ranks) in zip(listed(name), found, strict=True):
        for answer, allowed in ((best, paths), (clamped, [p for p in paths if not mistakes(p[1], sample)])):
            energy, outputs, states = min(allowed, key=lambda path: path[0])
            assert answer.energy == pytest.approx(energy) and answer.exact
            assert outputs.items() <= answer.items() and answer["path"] == as_written(name, states)
        least = by_outputs(paths, math.inf)
        assert [own.energy for own in ranks] == pytest.approx(sorted(least.values())[:6])
        assert [own.energy for own in ranks] == pytest.approx([least.pop(outputs_of(own, paths)) for own in ranks])


@every_case
def test_summing_the_paths_out(name):
    for (_, paths), answer in zip(
        listed(name), compiled(name).predict(CASES[name].samples, latents="sum"), strict=True
    ):
        summed = by_outputs(paths, 1)
        assert answer.energy == pytest.approx(summed[outputs_of(answer, paths)])
        assert answer.exact == (len(summed) < 9)
        assert answer.energy == pytest.approx(min(summed.values())) or not answer.exact


@every_case
@both_backends
def test_marginals_of_states_arcs_and_outputs(name, backend):
    model, samples = compiled(name, backend), CASES[name].samples
    for (_, paths), found, arcs in zip(
        listed(name), model.marginals(samples, 0.7), model.arcs(samples, 0.7), strict=True
    ):
        total, expected = softmin([path[0] for path in paths], 0.7), {k: np.zeros_like(v) for k, v in found.items()}
        moves = collections.Counter()
        for energy, outputs, states in paths:
            chance = math.exp(0.7 * (total - energy))
            places = [tuple(np.atleast_1d(state).tolist()) for state in states]
            for place, before in zip(places, [(-1,) * len(places[0]), *places], strict=False):
                expected["path"][place] += chance
                moves[before, place] += chance
            if "word" in outputs:
                expected["word"]["abc".index(outputs["word"])] += chance
            for token, tag in enumerate(outputs.get("chunk", ())):
                expected["chunk"][token, model.vocabulary("tags(Kind)").index(tag)] += chance
        for key in {"path", "word", "chunk"} & found.keys():
            np.testing.assert_allclose(found[key], expected[key], atol=1e-9)
        for source, target, chance in zip(
            arcs.sources.tolist(), arcs.targets.tolist(), arcs.probabilities, strict=True
        ):
            moves[tuple(source), tuple(target)] -= chance * (target[0] >= 0)
        assert max(map(abs, moves.values())) < 1e-9
        assert arcs.energies[arcs.is_best].sum() == pytest.approx(min(path[0] for path in paths))


@every_case
def test_draws_follow_the_distribution(name):
    draws = compiled(name).sample(CASES[name].samples, 3000, beta=0.8, seed=3)
    for (_, paths), own in zip(listed(name), draws, strict=True):
        counts, total = collections.Counter(outputs_of(a, paths) for a in own), softmin([p[0] for p in paths], 0.8)
        for key, energy in by_outputs(paths, 0.8).items():
            assert counts.pop(key, 0) / 3000 == pytest.approx(math.exp(0.8 * (total - energy)), abs=0.035)
        assert not counts
        assert min(abs(own[0].energy - path[0]) for path in paths) < 1e-9


WARPS = {
    "plain": "arc (t-1, s)\n  arc (t-1, s-1)\n  arc (t, s-1)",
    "priced": "arc (t-1, s): 0.5\n  arc (t-1, s-1): -1\n  arc (t, s-1): s / 8\n  node: inf if s == 40 else s / 4",
    "skipping": "arc (t-1, s-1)\n  arc (t-2, s-1): 1\n  arc (t-1, s-2): 2\n  arc (t-3, s)",
    "far back": "arc (t-1, s-1)\n  arc (t-4, s)\n  arc (t, s-1)",
}


@pytest.mark.parametrize("arcs", WARPS.values(), ids=WARPS)
def test_least_energies_on_bands_are_those_of_the_best_paths(arcs, dtype):
    """The sizes vary, and some samples have no path."""
    source = f"""
size T, S
input a[T] : real[3]
input b[S] : real[3]
lattice l for t in T, s in S from (0, 0) to (T-1, S-1):
  node: sqnorm(a[t] - b[s])
  {arcs}
"""
    random = np.random.default_rng(0)
    lengths = [*random.integers(1, 30, (70, 2)), *random.integers([300, 36], [400, 44], (9, 2))]
    data = [{"a": random.normal(size=(t, 3)), "b": random.normal(size=(s, 3))} for t, s in lengths]
    model = ebmdsl.compile(source=source, dtype=dtype, backend="c", threads=1)
    found, alone = model.energy(data), np.concatenate([model.energy([sample]) for sample in data])
    np.testing.assert_allclose(found, alone, rtol=1e-6 if dtype == "float32" else 1e-13)
    possible = [sample for sample, energy in zip(data, found, strict=True) if energy < np.inf]
    np.testing.assert_allclose([own.energy for own in model.predict(possible)], found[found < np.inf], rtol=1e-6)
    assert len(possible) > 20


def test_threads_that_share_a_pass_change_no_result(monkeypatch):
    monkeypatch.setattr(shared_pass, "_THREAD_CELLS", 1)
    random = np.random.default_rng(0)
    data = [{"logits": random.normal(size=(n, 4)), "text": random.integers(1, 4, n // 3)} for n in (9, 3, 30, 12, 7)]
    path = ROOT / "models/ctc.ebm"
    (value, gradients), (shared, its_gradients) = (
        ebmdsl.compile(path, threads=threads, consts={"symbols": 4}).loss_and_grad(data, inputs="logits")
        for threads in (1, 3)
    )
    assert shared == value and (its_gradients["logits"] == gradients["logits"]).all()
