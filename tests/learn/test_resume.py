"""Checkpoints: a run that is cut off and resumed ends exactly where an unbroken one does."""

import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import ebmdsl
from ebmdsl import files
from ebmdsl.learn import checkpoint, optimisers, stochastic
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT
from tests.support.training import CLASSIFIER, TAGGER, assert_resumes, assert_same, blobs, sentences

SVM = """
domain Sign = {-1, +1}
input x : real[3]
output y : Sign
param w[3]
param b
factor score: -y * (dot(w, x) + b) / 2
loss hinge(m = 1)
regularizer 1e-4 * sqnorm(w)
"""
MACHINE = """
output v[3] : 2
latent h[2] : 2
param W[3, 2] = normal(0.1)
factor pairs: -(v @ W @ h)
loss contrastive_divergence(1, 1)
"""
DENSITY = "output y : real\nparam m\nfactor pull: (y - m) ** 4\nloss contrastive_divergence(2, 1)"
_RANDOM = np.random.default_rng(0)
POINTS = {"x": (_x := _RANDOM.normal(size=(30, 3))), "y": np.where(_x[:, 0] + _RANDOM.normal(size=30) > 0, 1, -1)}
RUNS = {
    "lbfgs": (TAGGER, sentences(), {}),
    "owlqn": (TAGGER + "regularizer 0.01 * l1norm(W)", sentences(), {"freeze": "A"}),
    "adam": (TAGGER, sentences(), {"optimizer": "adam", "epochs": 6, "average": True}),
    "adagrad": (SVM, POINTS, {"optimizer": "adagrad", "epochs": 6}),
    "patience": (TAGGER, sentences(), {"optimizer": "sgd", "valid": 0.3, "patience": 5, "learning_rate": 3}),
    "perceptron": (TAGGER, sentences(), {"loss": "perceptron()", "epochs": 6}),
    "bcfw": (TAGGER, sentences(12), {"loss": "structured_hinge()", "optimizer": "bcfw", "epochs": 6}),
    "gibbs": (MACHINE, {"v": _RANDOM.integers(2, size=(12, 3))}, {"epochs": 6}),
    "langevin": (DENSITY, {"y": _RANDOM.normal(size=8)}, {"epochs": 6, "batch_size": 8}),
}


@pytest.fixture
def every_epoch(monkeypatch):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_where_an_unbroken_one_does(name, path, every_epoch):
    assert_resumes(*RUNS[name], path)


@pytest.mark.parametrize("epoch", [3, 5])
def test_a_run_resumes_at_and_after_a_change_of_optimiser(epoch, path, every_epoch, monkeypatch):
    monkeypatch.setattr(optimisers, "_DUAL_TRIAL_EPOCHS", 2)
    monkeypatch.setattr(optimisers, "_MAX_EPOCHS", 5)
    monkeypatch.setattr(stochastic, "_TRIAL_STEPS", 2)
    history = assert_resumes(SVM, POINTS, {}, path, epoch)
    assert [record["optimizer"] for record in history] == ["bcfw"] * 2 + ["adam"] * 5


@pytest.mark.parametrize("optimizer", ["lbfgs", "adam"])
def test_a_run_on_a_device_resumes(optimizer, path, every_epoch, cuda):
    options = {"loss": "nll()", "optimizer": optimizer, "epochs": 3}
    options |= {"learning_rate": 0.1, "batch_size": 30} if optimizer == "adam" else {}
    assert_resumes(SVM, POINTS, options, path, 2, "cuda")


@pytest.mark.parametrize(("optimizer", "options"), [("bcfw", {"optimizer": "bcfw"}), ("adam", {})])
def test_an_older_checkpoint_of_a_hinge_goes_on_with_its_optimiser(optimizer, options, path):
    """One has dense planes, and the other is from when adam was the default."""
    path.write_bytes((ROOT / f"tests/stored/hinge.{optimizer}.checkpoint.safetensors").read_bytes())
    fit = {"data": blobs(12), "loss": "structured_hinge()"}
    history = ebmdsl.compile(source=CLASSIFIER).fit(**fit, **options, checkpoint=path, resume=True)
    optimum = ebmdsl.compile(source=CLASSIFIER).fit(**fit)[-1]["objective"]
    assert {record["optimizer"] for record in history} == {optimizer}
    assert history[-1]["objective"] == pytest.approx(optimum, abs=2e-3 * optimum if options else 2e-3)


def paused(path, epoch=2):
    model = ebmdsl.compile(source=TAGGER)
    model.fit(sentences(), checkpoint=path, callback=lambda record: record["epoch"] == epoch)
    return model


def test_a_model_that_a_callback_stopped_goes_on(path):
    model, unbroken = paused(path), ebmdsl.compile(source=TAGGER)
    unbroken.fit(sentences())
    model.fit(sentences(), checkpoint=path, resume=True)
    assert_same(model, unbroken)


@pytest.mark.parametrize(
    ("source", "data", "options", "what"),
    [
        (TAGGER, sentences(seed=1), {}, "data"),
        (TAGGER, sentences(), {"weights": [2] + [1] * 39}, "data"),
        (TAGGER, sentences(), {"seed": 1, "loss": "nll(2)"}, "seed and loss"),
        (TAGGER.replace("0.01", "0.1"), sentences(), {}, "source"),
    ],
)
def test_another_run_is_not_resumed(source, data, options, what, path):
    paused(path)
    with pytest.raises(ebmdsl.UsageError, match=f"differs from this one in its {what};"):
        ebmdsl.compile(source=source).fit(data, **options, checkpoint=path, resume=True)


def test_a_fresh_run_spares_an_unfinished_one(path):
    paused(path)
    before = path.read_bytes()
    with pytest.warns(ebmdsl.EbmWarning, match="holds an unfinished run"):
        paused(path, 1)
    assert path.with_name("run.old.safetensors").read_bytes() == before != path.read_bytes()


def test_resuming_nothing_starts_afresh_and_says_so(path):
    with pytest.warns(ebmdsl.EbmWarning, match="starts from the beginning"):
        assert len(ebmdsl.compile(source=TAGGER).fit(sentences(), epochs=2, checkpoint=path, resume=True)) == 2
    with pytest.raises(ebmdsl.UsageError, match="name the checkpoint"):
        ebmdsl.compile(source=TAGGER).fit(sentences(), resume=True)
    with pytest.raises(ebmdsl.FileError, match="no folder"):
        ebmdsl.compile(source=TAGGER).fit(sentences(), checkpoint=path / "x", callback=pytest.fail)


@pytest.mark.parametrize("is_forged", [False, True])
def test_a_damaged_checkpoint_is_refused(is_forged, path):
    paused(path)
    with safetensors.safe_open(path, "np") as stored:
        metadata, intact = stored.metadata(), safetensors.numpy.load_file(path)
    for name in (name for name in intact if name.startswith("resume/") and name != "resume/checksum"):
        tensors = intact | {name: np.ascontiguousarray(intact[name][..., 1:])}
        tensors |= {"resume/checksum": checkpoint._checksum(tensors)} if is_forged else {}
        path.write_bytes(safetensors.numpy.save(tensors, metadata))
        with pytest.raises(ebmdsl.DamagedFileError, match="this checkpoint is damaged"):
            ebmdsl.compile(source=TAGGER).fit(sentences(), checkpoint=path, resume=True)


def test_on_a_full_disk_the_last_good_file_stands(path, every_epoch):
    model, before = paused(path), path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.warns(ebmdsl.EbmWarning, match="any earlier one stands"):
            assert len(model.fit(sentences(), checkpoint=path, resume=True)) > 2
        with pytest.raises(ebmdsl.FileError, match="cannot write it"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_file_being_written_is_hidden_and_keeps_its_mode(path):
    path.write_bytes(b"old")
    path.chmod(0o640)
    with files.atomic_writer(path, replaces_trained=True) as write:
        write(b"new" * 10000)
        assert list(path.parent.glob("[!.]*")) == [path] and path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"new" * 10000 and path.stat().st_mode & 0o777 == 0o640


def test_the_command_resumes_after_it_was_killed(tmp_path):
    (tmp_path / "m.ebm").write_text(TAGGER)
    rows = [json.dumps({"f": sample["f"], "y": sample["y"].tolist()}) for sample in sentences(8)]
    (tmp_path / "d.jsonl").write_text("\n".join(rows))
    line = "train m.ebm --data d.jsonl --optimizer adam --learning-rate 0.1 --epochs 60 -o "
    # It hangs in the 30th epoch, so that the kill falls in mid-run however fast the machine is.
    script = """if True:
        import time
        from ebmdsl.cli.main import main
        from ebmdsl.learn import checkpoint, watch
        checkpoint.Checkpoint.is_due = True
        watch.Flatness.check = lambda self, epoch, *_, **__: epoch == 30 and (print(flush=True), time.sleep(99))
        main()
    """
    command = [sys.executable, "-c", script, *line.split(), "m.safetensors"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    assert len(ebmdsl.load(tmp_path / "m.partial.safetensors").history) == 29
    assert "warning" not in run_ebmdsl(line + "m.safetensors --resume", tmp_path).stderr
    run_ebmdsl(line + "unbroken.safetensors", tmp_path)
    assert_same(ebmdsl.load(tmp_path / "m.safetensors"), ebmdsl.load(tmp_path / "unbroken.safetensors"))
    assert sorted(own.name for own in tmp_path.iterdir()) == [
        "d.jsonl",
        "m.ebm",
        "m.safetensors",
        "unbroken.safetensors",
    ]


@pytest.mark.parametrize("is_checkpoint", [False, True])
def test_train_spares_a_model_that_has_its_checkpoints_name(tmp_path, is_checkpoint):
    (tmp_path / "m.ebm").write_text("output y : 2\nparam b[2]\nfactor f: b[y]\nloss nll()\nregularizer sqnorm(b)")
    (tmp_path / "d.jsonl").write_text('{"y": 0}\n{"y": 0}\n{"y": 1}\n')
    model, path = ebmdsl.compile(tmp_path / "m.ebm", backend="numpy"), tmp_path / "m.partial.safetensors"
    model.fit(tmp_path / "d.jsonl", epochs=1, checkpoint=path if is_checkpoint else None)
    if not is_checkpoint:
        model.save(path)
    before = path.read_bytes()
    for start in [path.name, f"m.ebm --start {path.name}", *([] if is_checkpoint else ["m.ebm"])]:
        result = run_ebmdsl(f"train {start} --data d.jsonl -o m.safetensors", tmp_path, status=2)
        assert "rename it" in result.stderr and path.read_bytes() == before
