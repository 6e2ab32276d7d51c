"""Runners-up, bounds, search and draws from the factors of counts, on graphs with cycles: against exact inference."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.graph.counts import solver

pytestmark = pytest.mark.filterwarnings("ignore:.*(is|are) approximate")
HEAD = """
const H
input x[9] : real[3]
output y[9] : 3
output z : 2
output alone : 3
param w = 0.8
factor own for n in 9: w * x[n, y[n]]
factor other: x[0, alone] + x[1, z]
"""
H = np.array([list(map(int, row)) for row in ("111100001", "000111110", "010010101", "101001010")])
SUM = "sum(y[n] for n in 9 if H[m, n])"
RULES = {
    "hard": f"forbid f for m in 4: {SUM} != 3 + m % 2",
    "soft": f"factor f for m in 4: w * abs({SUM} - 2 - 3 * z)",
    "remainder": f"forbid f for m in 4: ({SUM} + m) % 3 == z",
    "weights": "forbid f for m in 4: abs(sum((4 - n) * y[n] for n in 9 if H[m, n])) > 2\nfactor g: y[8] * y[0] * z",
    "auxiliary": "forbid f for m in 2: sum(y[n] != y[n - 1] for n in 9 if n and H[m, n]) != 2",
}
SAMPLES = [{"x": x} for x in np.random.default_rng(0).normal(size=(3, 9, 3))]
LABELLED = [sample | {"y": [None, 1, {0, 2}, *[None] * 6]} for sample in SAMPLES]


def compiled(rule, inference, backend="c", head=HEAD):
    return ebmdsl.compile(source=head + rule, consts={"H": H}, dtype="float64", inference=inference, backend=backend)


@pytest.fixture
def too_wide(monkeypatch):
    """Call it to make elimination refuse, and running totals an error."""

    def refuse():
        monkeypatch.setattr(solver, "_without_plans", lambda solver, over, chosen: chosen)
        monkeypatch.delattr("ebmdsl.inference.graph.running_totals.RunningTotals.totals")

    return refuse


def energies(lists):
    return np.array([[answer.energy for answer in answers] for answers in lists])


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize("clamp", [False, True])
def test_answers_and_bounds_hold(rule, clamp, too_wide):
    exact, model = compiled(rule, "exact"), compiled(rule, "auto")
    ranked, free = energies(exact.nbest(LABELLED, 4, clamp)), exact.free_energy(LABELLED, 0.7, clamp)
    too_wide()
    for answer, least in zip(model.predict(LABELLED, clamp), ranked[:, 0], strict=True):
        assert answer.bound - 1e-9 <= least <= answer.energy + 1e-9
        assert answer.energy == pytest.approx(least, abs=1e-9 if answer.exact else 1)
    lists = model.nbest(LABELLED, 4, clamp)
    assert (energies(lists) >= ranked - 1e-9).all() and (energies(lists) - ranked).mean() < 0.1
    for sample, answers in zip(SAMPLES, lists, strict=True):
        assert len({str(dict(answer)) for answer in answers}) == 4
        assert_allclose(model.energy([sample | dict(answer) for answer in answers]), energies([answers])[0])
    lower, upper = model.free_energy_bounds(LABELLED, 0.7, clamp).T
    assert (np.diff([free - 4, lower, free, upper, ranked[:, 0] - 0.01], axis=0) > -1e-9).all()


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_c_takes_the_steps_of_the_reference(rule, too_wide):
    too_wide()
    native, reference = (compiled(rule, Inference(iterations=4), name) for name in ("c", "numpy"))
    (found,), (wanted,) = (model.predict(LABELLED[:1], True) for model in (native, reference))
    assert found == wanted and found.bound == pytest.approx(wanted.bound)
    assert_allclose(*(model.free_energy_bounds(LABELLED[:1], 0.7, True) for model in (native, reference)))
    native, reference = (compiled(rule, Inference("gibbs", 20, draws=2), name) for name in ("c", "numpy"))
    assert native.sample(LABELLED[:1], 4, clamp=True) == reference.sample(LABELLED[:1], 4, clamp=True)


@pytest.mark.parametrize("rule", [*RULES.values(), "forbid f: sum(y[n] for n in 9 if H[0, n]) != 3 + z"])
def test_draws_have_the_right_marginals(rule):
    (wanted,) = compiled(rule, "exact").marginals(LABELLED[:1], 0.7, True)
    (draws,) = compiled(rule, Inference("gibbs", 2000, draws=4)).sample(LABELLED[:1], 1000, 0.7, clamp=True)
    assert np.isfinite(energies([draws])).all() and draws[0].converged and draws[0].exact == ("[0, n]" in rule)
    for name, marginals in wanted.items():
        labels = np.array([draw[name] for draw in draws])
        assert_allclose(np.eye(np.shape(marginals)[-1])[labels].mean(0), marginals, atol=0.07)


@pytest.mark.parametrize("rule", [RULES["hard"], RULES["soft"]], ids=["hard", "soft"])
def test_the_best_wrong_answer_has_its_gradient(rule, too_wide):
    exact = compiled(rule, "exact")
    data = [
        sample | dict(answers[n])
        for n, (sample, answers) in enumerate(zip(SAMPLES, exact.nbest(SAMPLES, 3), strict=True))
    ]
    value, gradients = exact.loss_and_grad(data, "log_loss()")
    too_wide()
    found = compiled(rule, "auto").loss_and_grad(data, "log_loss()")
    assert_allclose([found[0], found[1]["w"]], [value, gradients["w"]])


def test_cuda_passes_the_messages_and_leaves_the_rest_to_the_host(cuda, too_wide):
    too_wide()
    models = [compiled(RULES["hard"], Inference(iterations=3), name) for name in ("cuda", "c")]
    assert_allclose(*(energies(model.nbest(SAMPLES[:1], 2)) for model in models))
    assert_allclose(*(energies(model.sample(SAMPLES[:1], 2)) for model in models))


def test_latents_are_summed_out_of_the_candidates(too_wide):
    head = HEAD.replace("output y", "latent y")
    wanted = compiled(RULES["soft"], "exact", head=head).nbest(SAMPLES, 9, latents="sum")
    too_wide()
    found = compiled(RULES["soft"], "auto", head=head).nbest(SAMPLES, 9, latents="sum")
    assert_allclose(energies(found), energies(wanted), atol=0.5)
    assert [answers[0] for answers in found] == [answers[0] for answers in wanted] and not found[0][0].exact


PIGEONS = """
const N
const I = [1, 1, 1, 1, 1]
output hole[N] : 4
forbid shared for k in 4: sum(hole[n] == k for n in N if I[n]) > 1
"""


def test_the_search_lists_every_answer_or_proves_that_there_is_none(backend, too_wide):
    too_wide()
    fitting, crowded = (
        ebmdsl.compile(source=PIGEONS, consts={"N": n}, backend=backend, inference=Inference(iterations=2))
        for n in (2, 5)
    )
    (answers,) = fitting.nbest([{}], 15)
    assert sorted(tuple(answer["hole"]) for answer in answers) == list(itertools.permutations(range(4), 2))
    for query in (crowded.predict, lambda data: crowded.sample(data, 1)):
        with pytest.raises(ebmdsl.ImpossibleError, match="every configuration is forbidden"):
            query([{}])


def test_narrow_samples_stay_exact_beside_wide_ones():
    source = """
        size M, N
        input members[M, 13] : N
        input x[N] : real
        output y[N] : 2
        factor own: dot(x, y)
        factor f for m in M: abs(sum(y[members[m, k]] for k in 13) - 4)
    """
    random = np.random.default_rng(0)
    sizes = (0, 0), (12, 30), (2, 20)
    samples = [{"members": random.integers(max(n, 1), size=(m, 13)), "x": random.normal(size=n)} for m, n in sizes]
    model, exact = (ebmdsl.compile(source=source, inference=Inference(memory=size), threads=1) for size in (1, 500))
    for query in (lambda each, data: each.nbest(data, 2), lambda each, data: each.sample(data, 2)):
        found = query(model, samples)
        assert [answers[0].exact for answers in found[::2]] == [True, True] and not found[1][1].exact
        assert_allclose(energies(found[2:]), energies(query(exact, [samples[0], *samples[::2]])[2:]), atol=1e-5)
    assert (np.diff(model.free_energy_bounds(samples)).ravel() > 0).tolist() == [False, True, False]
    assert [len(each) for each in ebmdsl.compile(source=source, inference="loopy").nbest(samples, 2)] == [1, 2, 2]


@pytest.mark.parametrize("memory", [0.02, 0.001])
def test_a_memory_too_small_for_elimination_still_gives_draws(memory):
    source = "input w[14] : 5\noutput y[14] : 2\nfactor near: 0.5 * abs(dot(w, y) - 9)\nforbid five: sum(y) != 5"
    model = ebmdsl.compile(source=source, inference=Inference(memory=memory))
    (draws,) = model.sample([{"w": 1 + np.arange(14) % 4}], 4)
    assert [sum(draw["y"]) for draw in draws] == [5] * 4
