"""Each optimiser against its textbook form or another's optimum; and the options of a run."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.learn.stochastic import SCHEDULES
from tests.support.commands import run_ebmdsl
from tests.support.training import CLASSIFIER, DENSE, RADIAL, TAGGER, blobs, sentences

LINEAR = CLASSIFIER.replace(" = normal(0.1)", "")


def trained(source, data, backend="c", **options):
    model = ebmdsl.compile(source=source, dtype="float64", backend=backend)
    return model, model.fit(data, **options)


@pytest.mark.parametrize("source", [TAGGER, DENSE], ids=["sparse", "dense"])
def test_the_averaged_perceptron_is_collinss(source, backend):
    data = sentences(12)
    found, history = trained(source, data, backend, loss="perceptron()", batch_size=1, epochs=3)
    model, _ = trained(source.replace("0.01", "0"), data, epochs=0)
    random, sums = np.random.default_rng(0), dict.fromkeys(model.params, 0)
    order = random.permutation(12)
    for number in np.concatenate([order[random.permutation(12)] for _ in range(3)]):
        for name, gradient in model.loss_and_grad([data[number]], "perceptron()")[1].items():
            model.params[name] = model.params[name] - gradient
            sums[name] += model.params[name]
    assert history[-1]["optimizer"] == "perceptron"
    for name, total in sums.items():
        assert_allclose(found.params[name], total / 36, atol=1e-12)


@pytest.mark.parametrize(
    "source", [TAGGER, DENSE, TAGGER + "regularizer 0.01 * sum(A) ** 2"], ids=["sparse", "dense", "tied"]
)
@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer": name} for name in ("sgd", "adagrad", "adam")),
        {"optimizer": "sgd", "average": True},
        {"optimizer": "sgd", "rate_schedule": "inverse"},
    ],
    ids=str,
)
def test_stochastic_steps_reach_the_optimum(source, options):
    (_, best), (_, found) = trained(source, sentences()), trained(source, sentences(), epochs=25, **options)
    assert 0 < found[-1]["objective"] - best[-1]["objective"] < 0.02 * best[-1]["objective"]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_schedule_sets_each_steps_rate(schedule):
    source = "output y : 1\nparam w\nfactor f: 0\nloss w"
    model, _ = trained(source, [{"y": 0}], optimizer="sgd", learning_rate=2, epochs=4, rate_schedule=schedule)
    sums = {"linear": 2.5, "cosine": 2.5, "inverse": 25 / 12, "inverse_sqrt": 2.784457, "constant": 4}
    assert model.params["w"] == pytest.approx(-2 * sums[schedule])


def test_a_sparse_adam_step_moves_only_the_features_that_are_present():
    source, data = DENSE.replace("0.01", "0"), [{"f": [[name]], "y": [0]} for name in "abcdefgh"]
    model, _ = trained(
        source, data, optimizer="adam", learning_rate=0.1, batch_size=1, epochs=1, rate_schedule="constant"
    )
    steps = np.arange(1, 9)  # with dense updates, momentum would move the early features again and again
    once = 0.1 * 0.1 / 0.001**0.5 * np.sqrt(1 - 0.999**steps) / (1 - 0.9**steps)
    assert_allclose(np.sort(-model.params["W"][0]), np.sort(once), rtol=1e-5)


@pytest.mark.parametrize("source", [TAGGER, DENSE], ids=["sparse", "dense"])
def test_owlqn_gives_true_zeros_at_the_optimum(source):
    model, history = trained(source + "regularizer 0.03 * l1norm(W)", sentences(), tolerance=1e-10)
    weights, slopes = model.params["W"], model.loss_and_grad(sentences())[1]["W"]
    assert history[-1]["optimizer"] == "owlqn" and 0.5 < (weights == 0).mean() < 0.97 and model.params["A"].all()
    assert abs(slopes[weights != 0]).max() < 1e-4 and abs(slopes[weights == 0]).max() < 0.03 + 1e-6


@pytest.mark.parametrize(
    ("source", "data", "options"),
    [
        (TAGGER, sentences(20), {}),
        (TAGGER, sentences(20), {"batch_size": 5, "weights": np.arange(20)}),
        (LINEAR.replace("1e-3", "0.05"), blobs(40), {}),
        (LINEAR.replace("1e-3", "0.05"), blobs(40), {"freeze": "b"}),
    ],
    ids=["chain", "weighted", "free bias", "frozen bias"],
)
def test_frank_wolfe_stops_on_a_gap_that_bounds_its_error(source, data, options):
    model, history = trained(source, data, loss="structured_hinge()", optimizer="bcfw", **options)
    options.pop("batch_size", None)
    smooth, _ = trained(source, data, loss="softmax_margin(300)", tolerance=1e-9, **options)
    found, near = (
        m.loss_and_grad(m.read(data, weights=options.get("weights")), "structured_hinge()")[0] for m in (model, smooth)
    )
    assert found == pytest.approx(history[-1]["objective"]) and history[-1]["gap"] <= 1e-3 * found
    assert found - history[-1]["gap"] <= near < 1.02 * found


RING = """
input x[4] : real[2]
output y[4] : 2
param W[2, 2]
param tie
factor own for i in 4: dot(W[y[i]], x[i])
factor link for i in 4: tie * (y[i] != y[(i + 1) % 4])
regularizer 0.01 * (sqnorm(W) + tie ** 2)
"""
RINGS = {"x": blobs(40)["x"].reshape(10, 4, 2), "y": blobs(40)["y"].reshape(10, 4) % 2}


@pytest.mark.parametrize(
    ("source", "data"), [(LINEAR, blobs(40)), (TAGGER, sentences(20)), (RING, RINGS)], ids=["flat", "chain", "graph"]
)
def test_the_default_for_a_linear_hinge_ends_at_its_optimum(source, data, backend):
    last = trained(source, data, backend, loss="structured_hinge()")[1][-1]
    assert last["optimizer"] == "bcfw" and last["gap"] <= 1e-3 * last["objective"]


@pytest.mark.parametrize("loss", ["(hinge() + 2 * structured_hinge()) / 3", "-min(offending - right - 1, 0)"])
def test_any_form_of_a_hinge_gets_the_dual(loss):
    assert trained(CLASSIFIER, blobs(20), loss=loss, callback=lambda record: True)[1][-1]["optimizer"] == "bcfw"


@pytest.mark.parametrize("optimizer", [None, "bcfw"])
@pytest.mark.parametrize(
    ("loss", "shift"),
    [("hinge() - 1", 1), ("max(right - offending + 0.5, -0.5)", 0.5), ("structured_hinge(cost = bonus)", 0.5)],
)
def test_a_hinge_that_can_be_negative_reaches_its_optimum(loss, shift, optimizer, backend):
    source = LINEAR + "cost bonus: (y != truth.y) - 0.5"
    optimum = trained(source, blobs(20), loss="hinge()", tolerance=1e-5, optimizer="bcfw")[1][-1]["objective"] - shift
    last = trained(source, blobs(20), backend, loss=loss, optimizer=optimizer)[1][-1]
    assert last["optimizer"] == "bcfw" and last["objective"] == pytest.approx(optimum, rel=2e-3)


def test_adam_takes_over_from_a_default_dual_that_gets_nowhere():
    data = blobs(30) | {"y": np.arange(30) % 2}
    _, history = trained(
        LINEAR.replace("3", "2").replace("1e-2", "1e-6"), data, loss="hinge()", callback=lambda r: r["epoch"] > 61
    )
    assert [record["optimizer"] for record in history[59:61]] == ["bcfw", "adam"]


@pytest.mark.parametrize(
    ("source", "loss", "optimizer", "reason"),
    [
        (LINEAR, "hinge()", "lbfgs", r"the loss hinge\(\) has kinks.*; adam does"),
        (LINEAR, "perceptron()", "owlqn", "has kinks.*; perceptron does"),
        (
            LINEAR,
            "nll()",
            "perceptron",
            r"its updates are those of the loss perceptron\(\), not of nll\(\); lbfgs does",
        ),
        (LINEAR, "mce()", "bcfw", "the dual of a hinge"),
        (LINEAR, "-hinge()", "bcfw", "the dual of a hinge"),
        (RADIAL, "hinge()", "bcfw", r"factor 'f' \(<source>:6\) is not linear in the parameters"),
        (LINEAR + "latent z : 2", "hinge()", "bcfw", "with latents a hinge is not convex"),
        (LINEAR + "regularizer l1norm(b)", "hinge()", "bcfw", "a regularizer of sqnorm terms alone"),
    ],
)
def test_an_optimiser_that_does_not_fit_is_refused_with_the_reason(source, loss, optimizer, reason):
    with pytest.raises(ebmdsl.UsageError, match=f"{optimizer} does not fit: .*{reason}"):
        trained(source, blobs(), loss=loss, optimizer=optimizer)


def test_a_weight_counts_as_copies_of_its_sample(tmp_path):
    data, counts = sentences(4), [2, 0, 1, 3]
    model, _ = trained(TAGGER, data)
    records = [sample | {"y": sample["y"].tolist(), "w": count} for sample, count in zip(data, counts, strict=True)]
    (tmp_path / "d.jsonl").write_text("\n".join(map(json.dumps, records)))
    copies = [sample for sample, count in zip(data, counts, strict=True) for _ in range(count)]
    value, gradients = model.loss_and_grad(copies)
    for weighted in (model.read(data, weights=counts), model.read(tmp_path / "d.jsonl", weights="w")):
        assert model.loss_and_grad(weighted)[0] == pytest.approx(value)
        assert_allclose(model.loss_and_grad(weighted)[1]["W"], gradients["W"], atol=1e-12)
        assert model.evaluate(weighted)["loss"] == pytest.approx(model.evaluate(copies)["loss"])
    for weights, message in (
        ([1, -1, 1, 1], "sample 1: its weight is -1"),
        ([1], "4 numbers"),
        ([0] * 4, "weight 0"),
        ("v", "there is no 'v'"),
    ):
        with pytest.raises(ebmdsl.DataError, match=message):
            model.fit(data, weights=weights)


@pytest.mark.parametrize(
    "options", [{}, {"optimizer": "adagrad", "epochs": 2}, {"loss": "perceptron()", "epochs": 2}], ids=str
)
@pytest.mark.parametrize("frozen", ["A", "W"])
def test_frozen_parameters_stay(options, frozen):
    model, _ = trained(TAGGER, sentences(), epochs=2)
    before = {name: value.copy() for name, value in model.params.items()}
    model.fit(sentences(seed=1), freeze=[frozen], **options)
    assert [name for name, value in model.params.items() if (value == before[name]).all()] == [frozen]


def test_early_stopping_keeps_the_best_epoch():
    model, history = trained(TAGGER.replace("0.01", "1e-6"), sentences(10), valid=sentences(seed=1), patience=3)
    (kept,) = (record for record in history if record.get("kept"))
    assert kept["epoch"] == len(history) - 3 and model.evaluate(sentences(seed=1)) == kept["valid"]
    assert kept["valid"]["accuracy"] == max(record["valid"]["accuracy"] for record in history)
    with pytest.raises(ebmdsl.UsageError, match="needs validation data"):
        model.fit(sentences(), patience=3)


def test_a_warm_start_copies_by_the_names_of_features(tmp_path):
    first, _ = trained(TAGGER, sentences())
    first.save(tmp_path / "first.safetensors")
    for source in (TAGGER, TAGGER.replace("sparse ", "")):
        second, _ = trained(
            source + "param extra = 5", sentences(8, seed=1), epochs=0, start=tmp_path / "first.safetensors"
        )
        rows = dict(zip(first.vocabulary("f"), first.params["W"], strict=True))
        assert_allclose(second.params["W"], [rows.get(name, np.zeros(3)) for name in second.vocabulary("f")])
        assert (second.params["A"] == first.params["A"]).all() and second.params["extra"] == 5
    with pytest.raises(ebmdsl.UsageError, match=r"there 'W' has shape \[\d+, 3\], not \[3, 2\]"):
        trained(LINEAR, blobs(), start=first)


@pytest.mark.parametrize(
    ("loss", "optimizer"), [("nll()", "lbfgs"), ("nll()", "adam"), ("perceptron()", None), ("hinge()", "bcfw")]
)
def test_a_seed_repeats_a_run_exactly(loss, optimizer):
    def run():
        model = ebmdsl.compile(source=TAGGER.replace("[3, 3]", "[3, 3] = normal(1)"), threads=2)
        model.fit(sentences(), valid=0.2, loss=loss, optimizer=optimizer, epochs=3, seed=7)
        return model.params["W"].tobytes()

    assert run() == run()


def test_the_commands_train_and_compare(tmp_path):
    (tmp_path / "m.ebm").write_text(LINEAR)
    np.savez(tmp_path / "d.npz", **blobs(60), importance=np.arange(60))
    line = "compare m.ebm --data d.npz --valid 0.3 --loss nll() --loss perceptron() --loss log(right-1e9) --epochs 5"
    table = [row.split() for row in run_ebmdsl(line, cwd=tmp_path).stdout.splitlines()]
    assert table[0] == ["loss", "optimizer", "epochs", "seconds", "accuracy", "exact_match", "error"]
    assert (
        [row[1] for row in table[1:3]] == ["lbfgs", "perceptron"] and float(table[2][4]) > 0.9 and table[3][-1] == "NaN"
    )
    line = "train m.ebm --data d.npz --valid 0.3 --patience 2 --weights importance --freeze b -o m.safetensors --json"
    result = json.loads(run_ebmdsl(f"{line} --optimizer sgd --average --rate-schedule cosine", cwd=tmp_path).stdout)
    assert result["kept"] <= result["epochs"] and not ebmdsl.load(tmp_path / "m.safetensors").params["b"].any()
