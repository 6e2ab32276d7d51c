"""What no sample changes is solved once for each combination of sizes, with the results of solving every sample."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.errors import ImpossibleError
from ebmdsl.runtime import blocking
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_queries import BlockQueries
from tests.support.enumeration import randomise

CHAIN = "size T\noutput y[T] : 3\nparam A[3, 3]\nfactor link for t in T: A[y[t-1], y[t]]\n"
CHAINS = [{"y": y} for y in ([0, 1], [2, 2, 1], [1, 1], [0, 2, 1], [2], [0, 0], [1, None, 0], [1, 2])]
# A model with no input, its samples, and how many combinations of sizes they have.
CASES = {
    "chain": (CHAIN, CHAINS, 3),
    "graph": (
        "output y[4] : 2\nparam J[4, 4]\nfactor f for i in 4, j in i: J[i, j] * y[i] * y[j]",
        [{"y": y} for y in ([0, 1, 1, 0], [1, 1, 1, 0], [0, 0, 0, 1])],
        1,
    ),
    "real": (
        "output y : real[2]\nparam c[2]\nparam a\nfactor f: exp(a) * sqnorm(y - c)",
        [{"y": [0, 1]}, {"y": [2, -1]}],
        1,
    ),
    "tree": (
        "size T\noutput y[T] : tree\nparam w\nfactor f for m in T: w * abs(y[m] - m)",
        [{"y": y} for y in ([0, 1], [2, 0, 2], [2, 0], [0, 1, 2])],
        2,
    ),
    "lattice": (
        "output y : 2\nparam w[2, 2]\nlattice path for t in 3, s in 2:\n  start (0, s)\n  arc (t-1, s)\n"
        "  arc (t-1, 1-s): 1\n  node: w[y, s]\n  end (2, s)",
        [{"y": 0}, {"y": 1}, {"y": 1}],
        1,
    ),
}


@pytest.fixture
def solved(monkeypatch):
    """The number of samples in each block on which a loss has asked a query over all."""
    counts, answer = [], BlockQueries.answer

    def counting(self, query):
        counts.extend([self.block.batch.count] if query.over == "all" else [])
        return answer(self, query)

    monkeypatch.setattr(BlockQueries, "answer", counting)
    return counts


def assert_as_one_by_one(model, samples, loss):
    weights = np.arange(1.0, len(samples) + 1) / sum(range(len(samples) + 1))
    alone = [model.loss_and_grad([sample], loss) for sample in samples]
    value, gradients = model.loss_and_grad(model.read(samples, weights=weights), loss)
    assert_allclose(value, weights @ [each for each, _ in alone], rtol=1e-8)
    for name, gradient in gradients.items():
        assert_allclose(gradient, np.tensordot(weights, [each[name] for _, each in alone], 1), atol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_each_structure_has_one_partition_function_for_each_size(case, solved):
    source, samples, distinct = CASES[case]
    randomise(model := ebmdsl.compile(source=source, backend="numpy", dtype="float64"))
    for loss in ("nll()", "nll() ** 2 + perceptron() + entropy()"):
        assert_as_one_by_one(model, samples, loss)
    solved.clear()
    model.loss_and_grad(samples, "nll()")
    assert solved == [distinct]


@pytest.mark.parametrize("threads", [1, 3])
def test_blocks_and_threads_share_it(threads, any_backend, solved, monkeypatch):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(blocking, "_THREAD_BYTES", 1)
    randomise(model := ebmdsl.compile(source=CHAIN, backend=any_backend, dtype="float64", threads=threads))
    assert_as_one_by_one(model, CHAINS, "nll()")
    solved.clear()
    model.loss_and_grad(CHAINS, "nll()")
    assert sum(solved) == 3


@pytest.mark.parametrize("loss", ["softmax_margin()", "expected_cost()", "hinge()"])
def test_a_query_that_reads_labels_is_not_shared(loss):
    randomise(model := ebmdsl.compile(source=CHAIN, backend="numpy", dtype="float64"))
    assert_as_one_by_one(model, CHAINS, loss)


def test_a_size_with_no_configuration_names_its_first_sample():
    model = ebmdsl.compile(source=CHAIN + "forbid long for t in T: t == 2\nloss nll()", backend="numpy")
    with pytest.raises(ImpossibleError, match="sample 1: every configuration is forbidden"):
        model.loss_and_grad(CHAINS)


def test_estimates_of_which_only_some_converge(monkeypatch):
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 1)
    source = "size T\noutput y[T] : 2\nfactor f for i in T, j in i: 9 * sin(7 * i * j + j) * (y[i] == y[j])"
    inference = ebmdsl.Inference("ais", iterations=2, draws=8)
    model = ebmdsl.compile(source=source, backend="numpy", inference=inference)
    with pytest.warns(ebmdsl.EbmWarning, match="2 not known to have converged"):
        found = model.free_energy_estimate([{"T": 1}, {"T": 40}] * 2)
    assert_allclose(found[::2], [[-np.log(2), 0]] * 2, atol=1e-6)


def test_evaluate_predicts_each_size_once(monkeypatch):
    randomise(model := ebmdsl.compile(source=CHAIN, backend="numpy"))
    pairs = [pair for s in CHAINS for pair in zip(s["y"], model.predict([s])[0]["y"], strict=True) if None not in pair]
    counts, energy = [], Block.energy
    monkeypatch.setattr(Block, "energy", lambda self, *args: counts.append(self.batch.count) or energy(self, *args))
    assert model.evaluate(CHAINS)["accuracy"] == pytest.approx(np.mean([a == b for a, b in pairs]))
    assert counts == [3]


@pytest.mark.parametrize("case", CASES)
def test_queries_solve_each_size_once_and_give_each_sample_its_own_copy(case, monkeypatch):
    source, samples, distinct = CASES[case]
    randomise(model := ebmdsl.compile(source=source, backend="numpy", dtype="float64"))
    counts, energy = [], Block.energy
    monkeypatch.setattr(Block, "energy", lambda self, *args: counts.append(self.batch.count) or energy(self, *args))
    for query in (model.predict, model.free_energy, model.free_energy_bounds, model.marginals):
        expected = [query([sample])[0] for sample in samples]
        counts.clear()
        np.testing.assert_equal(list(query(samples)), expected)
        assert counts == [distinct]
    assert model.nbest(samples, 2) == [model.nbest([sample], 2)[0] for sample in samples]
    for query in (model.predict, model.marginals):
        arrays, listed = query(samples, arrays=True), query(samples)
        for padded, each in zip(arrays.padded("y"), listed, strict=True):
            assert_allclose(padded[tuple(map(slice, np.shape(each["y"])))], each["y"])
        assert len(arrays.starts("y")) - 1 == len(arrays.energy) == len(samples)
    assert not any(np.shares_memory(listed[0]["y"], other["y"]) for other in listed[1:])
