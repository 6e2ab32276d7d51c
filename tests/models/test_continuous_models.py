"""The bundled models with real outputs, and the Boltzmann machine. Their full runs are in benchmarks/continuous.py."""

import itertools

import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import ebmdsl
from tests.support.paths import MODELS

X = np.random.default_rng(0).uniform(-1, 1, (40, 1))
PARABOLA, FRESH = {"x": X, "y": X**2}, np.linspace(-0.9, 0.9, 19)[:, None]


def bundled(name, dtype="float32", **consts):
    one_round = ebmdsl.Inference(iterations=1)  # of refinement, which is most of a step's time
    return ebmdsl.compile(MODELS / f"{name}.ebm", dtype=dtype, threads=1, consts=consts, inference=one_round)


def answers(model, x):
    return np.array([answer["y"] for answer in model.predict({"x": x})])


def range_over_y(model):
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 11), repeat=2)))
    return np.ptp(model.energy({"x": grid[:, :1], "y": grid[:, 1:]}).reshape(11, 11), axis=1).mean()


def test_the_regressor_learns_under_the_energy_loss():
    model = bundled("regressor")
    model.fit(PARABOLA, epochs=250, batch_size=20, learning_rate=0.03)
    assert abs(answers(model, FRESH) - FRESH**2).mean() < 0.05
    assert range_over_y(model) > 1


def test_two_nets_collapse_under_the_energy_loss_as_check_warns():
    model = bundled("two_nets")
    assert ["collapse" in warning for warning in model.check("energy_loss()")] == [True]
    model.fit(PARABOLA, epochs=0)
    assert range_over_y(model) > 1
    with pytest.warns(ebmdsl.EbmWarning) as caught:
        model.fit(PARABOLA, loss="energy_loss()", epochs=200, batch_size=20, learning_rate=0.03)
    assert "collapse" in str(caught[0].message)
    assert range_over_y(model) < 0.1


@pytest.mark.filterwarnings("ignore:the loss .* is approximate")
@pytest.mark.parametrize(("loss", "least_range"), [(None, 0.3), ("nll()", 4)])
def test_two_nets_learn_under_a_loss_with_a_margin(loss, least_range):
    model = bundled("two_nets")
    assert model.check(loss) == []
    model.fit(PARABOLA, loss=loss, epochs=50, batch_size=20, learning_rate=0.05)
    assert abs(answers(model, FRESH) - FRESH**2).mean() < 0.1  # the best constant has 0.23
    assert range_over_y(model) > least_range  # square_square's grows slowly


@pytest.mark.filterwarnings("ignore:the loss .* is approximate")
def test_the_circle_has_two_answers_for_one_input():
    model, angles = bundled("circle"), np.linspace(0, 2 * np.pi, 30, endpoint=False)[:, None]
    model.fit({"x": 0.8 * np.cos(angles), "y": 0.8 * np.sin(angles)}, epochs=50, batch_size=15, learning_rate=0.05)
    for best, height in zip(model.nbest({"x": [[0], [0.48], [-0.48]]}, 2), [0.8, 0.64, 0.64], strict=True):
        assert sorted(answer["y"][0] for answer in best) == pytest.approx([-height, height], abs=0.08)


@pytest.mark.parametrize("decay", [0, 0.3])
def test_least_squares_equals_its_closed_form(decay):
    random, model = np.random.default_rng(1), bundled("least_squares", "float64", decay=decay)
    x = random.normal(size=(50, 3))
    y = x @ [1, -2, 0.5] + 3 + random.normal(size=50)
    model.fit({"x": x, "y": y}, tolerance=1e-12)
    design = np.column_stack([x, np.ones(50)])
    exact = np.linalg.solve(design.T @ design + 50 * decay * np.diag([1, 1, 1, 0]), design.T @ y)
    assert np.append(model.params["w"], model.params["b"]) == pytest.approx(exact, abs=1e-6)
    assert answers(model, x) == pytest.approx(design @ exact, abs=1e-5)


def test_kernel_regression_equals_its_closed_form():
    x, y = X[:15], np.sin(3 * X[:15, 0])
    model = bundled("kernel_regression", "float64", centres=x, width=0.3, decay=0.01)
    model.fit({"x": x, "y": y}, tolerance=1e-12)
    gram, across = (np.exp(-cdist(rows, x, "sqeuclidean") / (2 * 0.3**2)) for rows in (x, FRESH))
    assert answers(model, FRESH) == pytest.approx(across @ np.linalg.solve(gram + 0.15 * np.eye(15), y), abs=1e-4)


@pytest.mark.parametrize("persistent", [0, 1])
def test_a_boltzmann_machine_gains_likelihood(persistent):
    model = bundled("boltzmann", visible=6, hidden=3, persistent=persistent)
    v = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]] * 20)

    def log_likelihood():
        weights, a, b = (model.params[name].astype(float) for name in "Wab")
        rows = np.array([*v[:2], *itertools.product((0, 1), repeat=6)])
        scores = rows @ a + np.logaddexp(0, rows @ weights + b).sum(1)
        return scores[:2].mean() - logsumexp(scores[2:])

    assert log_likelihood() == pytest.approx(-np.log(64), abs=0.1)
    model.fit({"v": v}, epochs=100, batch_size=40, learning_rate=0.05)
    assert log_likelihood() > -2  # the most is -log 2
    assert model.probability({"v": v}, log=True).mean() == pytest.approx(log_likelihood(), abs=1e-4)


@pytest.mark.parametrize("shape", [(5, 7), (1, 4), (1, 1)])
def test_restoration_equals_the_sparse_solution(shape):
    noisy, lam = np.random.default_rng(2).uniform(0, 255, shape), 2.5
    down, across = (scipy.sparse.csr_array(np.diff(np.eye(length), axis=0)) for length in shape)
    matrix = scipy.sparse.identity(noisy.size) + lam * scipy.sparse.kronsum(across.T @ across, down.T @ down)
    (answer,) = bundled("restoration", "float64", lam=lam).predict([{"noisy": noisy}])
    assert answer.exact
    assert np.ravel(answer["clean"]) == pytest.approx(spsolve(matrix.tocsc(), noisy.ravel()), abs=1e-9)
