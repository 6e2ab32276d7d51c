"""Data in shards gives what the same data gives in memory."""

import errno
import gzip
import json
import os
import stat
import tempfile
import tracemalloc
import warnings

import numpy as np
import pytest

import ebmdsl
from ebmdsl.data.formats.conll import Tokens
from ebmdsl.distributed import shards, spill, store
from ebmdsl.inference.dense import by_sizes
from ebmdsl.runtime.objective import Objective
from tests.support.commands import run_ebmdsl
from tests.support.corpora import as_columns, assert_trained_alike, compiled, sentences, write_shards

SAMPLES = sentences(60)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_CHARACTERS", 300)
    monkeypatch.setattr(store, "SHARD_BYTES", 3000)
    monkeypatch.setattr(spill, "_LEAST_MAPPED_BYTES", 4000)


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "train", SAMPLES)


def both_ways(folder, samples=SAMPLES, keep=0, name="chunk", options=None, **fit):
    ours, theirs = compiled(name, **options or {}), compiled(name, **options or {})
    ours.fit(ours.stream(folder, keep=keep), **fit)
    theirs.fit(samples, **fit)
    return ours, theirs


@pytest.mark.parametrize(
    "fit",
    [
        {"epochs": 6, "valid": 0.25, "weights": np.arange(60) % 4},
        {"epochs": 2, "optimizer": "adam", "batch_size": 30, "valid": sentences(9, seed=1)},
        {"epochs": 2, "optimizer": "sgd", "learning_rate": 0.5, "batch_size": 7, "freeze": "A"},
        {"epochs": 2, "optimizer": "adagrad", "learning_rate": 0.1, "valid": 0.2, "seed": 3},
        {"epochs": 2, "loss": "perceptron()"},
        {"epochs": 2, "loss": "structured_hinge()", "optimizer": "bcfw", "batch_size": 9},
    ],
    ids=lambda fit: fit.get("optimizer", fit.get("loss", "lbfgs")),
)
def test_every_optimiser_ends_where_it_does_in_memory(folder, fit):
    ours, theirs = both_ways(folder, **fit)
    assert_trained_alike(ours, theirs)
    assert ours.vocabulary("f") == theirs.vocabulary("f") and ours.vocabulary("Tag") == theirs.vocabulary("Tag")


def test_threads_and_shards_kept_in_memory_change_nothing(folder, monkeypatch):
    monkeypatch.setattr("ebmdsl.runtime.blocking._THREAD_BYTES", 50)
    assert_trained_alike(*both_ways(folder, keep=0.1, options={"threads": 2}, epochs=4))


def test_a_device_streams_too(folder, cuda):
    assert_trained_alike(*both_ways(folder, options={"backend": "cuda", "dtype": "float32"}, epochs=2), 1e-4)


def test_named_features_and_their_values_are_merged(tmp_path):
    samples = [
        {
            "x": [{word: 1 + (n > 40), pos: 1} for word, pos in zip(own["word"], own["pos"], strict=True)],
            "y": own["tag"],
        }
        for n, own in enumerate(SAMPLES)
    ]
    folder = write_shards(tmp_path, samples, ".jsonl")
    ours, theirs = both_ways(folder, samples, name="crfsuite", options={"consts": {"c1": 0.01}}, epochs=4)
    assert_trained_alike(ours, theirs)
    assert ours.vocabulary("x") == theirs.vocabulary("x") and ours.history[0]["optimizer"] == "owlqn"
    assert ours.loss_and_grad(folder)[0] == pytest.approx(ours.history[-1]["objective"])


def test_persistent_chains_outlive_their_shard_and_a_pause(tmp_path):
    samples = [{"v": bits} for bits in np.random.default_rng(0).integers(2, size=(24, 4)).tolist()]
    folder = write_shards(tmp_path / "bits", samples, ".jsonl")
    options = {"backend": "numpy", "consts": {"visible": 4, "hidden": 2, "persistent": 1}}
    fit = {"epochs": 3, "batch_size": 12}
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):
        ours, theirs = both_ways(folder, samples, name="boltzmann", options=options, **fit)
        assert_trained_alike(ours, theirs)
        for stops in (True, False):
            again = compiled("boltzmann", **options)
            resuming = {"checkpoint": tmp_path / "c", "resume": not stops, "callback": lambda _, stops=stops: stops}
            again.fit(again.stream(folder, keep=0), **fit, **resuming)
    assert_trained_alike(again, theirs)


def test_large_samples_keep_their_matrices_when_a_shard_is_read_again(tmp_path, monkeypatch):
    plans, add_up = set(), Objective.add_up

    def recording(self, shards, *others):
        shards = list(shards)
        plans.update(block.plan.name for blocks in shards for block in blocks)
        return add_up(self, shards, *others)

    monkeypatch.setattr(by_sizes, "FEWEST_ENTRIES", 1)
    monkeypatch.setattr(Objective, "add_up", recording)
    samples = [{"s": bits} for bits in np.random.default_rng(0).integers(2, size=(6, 4)).tolist()]
    source = "size N\noutput s[N] : 2\nparam w\nfactor f for i in N, j in i: w * s[i] * s[j]\nloss pseudo_likelihood()"
    model = ebmdsl.compile(source=source, backend="numpy")
    model.fit(model.stream(write_shards(tmp_path, samples, ".jsonl"), keep=0), epochs=20)
    assert plans == {"dense"}


def test_a_run_resumes_however_its_data_is_held_but_not_on_other_data(folder, tmp_path):
    fit = {"epochs": 5, "valid": 0.2, "checkpoint": tmp_path / "c"}
    compiled().fit(SAMPLES, **fit, callback=lambda record: record["epoch"] == 2)
    with pytest.raises(ebmdsl.UsageError, match="differs from this one in its data"):
        compiled().fit(compiled().stream(write_shards(tmp_path / "other", SAMPLES[::-1])), **fit, resume=True)
    ours, theirs, epochs = compiled(), compiled(), []
    ours.fit(ours.stream(folder), **fit, resume=True, callback=epochs.append)
    theirs.fit(SAMPLES, epochs=5, valid=0.2)
    assert_trained_alike(ours, theirs)
    assert len(epochs) == 3


def test_each_piece_is_parsed_once_into_a_private_file_with_no_name(folder, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    packed, pack, modes = [], Tokens.pack, []
    monkeypatch.setattr(Tokens, "pack", lambda piece: packed.append(piece.start.at(0)) or pack(piece))

    def spills():
        links = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")}  # noqa: PTH208
        return [os.fstat(int(fd)) for fd, target in links.items() if target.startswith(str(scratch))]

    def look(record):
        modes.extend((stat.S_IMODE(own.st_mode), own.st_nlink) for own in spills())

    model = compiled()
    model.fit(model.stream(folder, keep=0), 0.2, optimizer="sgd", learning_rate=0.1, epochs=2, callback=look)
    assert len(packed) == len(set(packed)) > 4
    assert set(modes) == {(0o600, 0)} and not spills()


def test_a_full_disk_is_explained(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(ebmdsl.FileError, match=f"{os.strerror(errno.ENOSPC)}; set TMPDIR"):
        compiled().fit(compiled().stream(folder))


def test_paths_patterns_folders_and_lists_name_the_same_samples(folder, monkeypatch):
    (folder / "README.md").write_text("not data")
    (folder / ".hidden.txt").write_text("not data")
    model, names = compiled(), [folder / f"part-{number}.txt" for number in range(8, 12)]
    model.fit(SAMPLES, epochs=3)
    expected = model.predict(SAMPLES)
    for data in (folder, f"{folder}/part-*.txt", f"{folder.parent}/**/*.txt", names, model.stream(folder)):
        assert model.predict(data) == expected
    assert [answer for part in model.stream(folder) for answer in model.predict(part)] == expected
    assert model.read(folder).where(13) == f"{folder}/part-10.txt:{len(SAMPLES[12]['word']) + 2}: sample 1"
    weights = np.concatenate([part.weights for part in model.stream(folder, weights=np.arange(60))])
    assert weights.tolist() == list(range(60))
    monkeypatch.setattr(shards, "MOST_BYTES_IN_MEMORY", 100)
    monkeypatch.setattr(shards.Shards, "joined", None)
    assert model.predict(folder) == expected and compiled().fit(names[0], epochs=1)


def test_figures_add_up_over_shards(tmp_path):
    model, test = compiled(), sentences(40, seed=2)
    model.fit(SAMPLES, epochs=3)
    for sample in test[:8]:  # a whole shard with no labels
        sample["tag"] = [None] * len(sample["tag"])
    test[20]["tag"][0] = test[39]["tag"][0] = "B-NEW"
    found = []
    for data in (test, model.stream(write_shards(tmp_path, test, ".jsonl"))):
        with pytest.warns(ebmdsl.EbmWarning, match=r"is 'B-NEW', which the first training never met \(2 like") as seen:
            found.append(model.evaluate(data, per_label=True))
        assert len(seen) == 1
    assert found[1] == found[0] | {"loss": pytest.approx(found[0]["loss"])}


def test_a_warning_is_not_repeated_for_each_shard(tmp_path):
    write_shards(tmp_path, [sample | {"more": sample["pos"]} for sample in SAMPLES])
    with pytest.warns(ebmdsl.EbmWarning) as seen:
        compiled().fit(compiled().stream(tmp_path), epochs=0)
    assert ["there are 4 columns" in str(own.message) for own in seen] == [True, True]
    assert str(seen[1].message).startswith("2 more warnings like this one")


FORBIDDING = """
size T
input x[T] : real
output y[T] : 2
param w
factor f for t in T: w * x[t] * y[t]
factor never for t in T: inf if y[t-1] == 1 and y[t] == 1 else 0
loss nll()
regularizer w**2
"""


def test_the_checks_before_training_name_the_file_and_line(tmp_path):
    samples = [{"x": [n / 30, 1], "y": [n % 2, int(n in (17, 25))]} for n in range(30)]
    ours, theirs = (ebmdsl.compile(source=FORBIDDING, backend="numpy", dtype="float64") for _ in range(2))
    data = ours.stream(write_shards(tmp_path, samples, ".jsonl"))
    with pytest.raises(ebmdsl.ImpossibleError, match="part-11.jsonl:2: sample 1"):
        ours.fit(data)
    with pytest.warns(ebmdsl.EbmWarning, match="skipping 2 of 30 .* the first is .*part-11.jsonl:2: sample 1"):
        ours.fit(data, epochs=3, skip_impossible=True)
    theirs.fit([own for own in samples if own["y"] != [1, 1]], epochs=3)
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize(
    ("data", "fit", "message"),
    [
        ("train/*.csv", {}, r"train/\*.csv: no file matches"),
        (".", {}, "this folder has no data file"),
        (["train", "gone.txt"], {}, "gone.txt: cannot read it"),
        ("train/part-9.txt", {}, "part-9.txt: there are no samples to train on"),
        ("train", {"weights": [1, 2]}, "a list of 60 numbers"),
        ("train", {"weights": [0] * 60}, "part-8.txt and 3 more files: every sample has the weight 0"),
        ("train", {"weights": "w"}, "part-8.txt: there is no 'w' for the weights"),
        (SAMPLES, {}, "expected a file, a folder"),
    ],
)
def test_bad_shards_are_refused(folder, monkeypatch, data, fit, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(ebmdsl.EbmError, match=message):
        compiled().fit(compiled().stream(data), **fit)


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_CHARACTERS", 4000)
    monkeypatch.setattr("ebmdsl.files._CHUNK_BYTES", 4000)
    model, peaks = compiled(), []
    model.fit(SAMPLES, epochs=2)
    for copies in (4, 24):
        (tmp_path / "d.txt").write_text(as_columns(SAMPLES * copies))
        tracemalloc.start()
        count = sum(len(model.predict(part)) for part in model.stream(tmp_path / "d.txt"))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert count == 60 * copies
    assert peaks[1] < 1.5 * peaks[0]


def test_commands_take_several_files(folder, tmp_path):
    model = compiled()
    model.fit(SAMPLES, SAMPLES[:12], epochs=3)
    (tmp_path / "all.txt").write_text(as_columns(SAMPLES))
    line = (
        f"train {model.compilation.origin.name} --data train --keep 0 --valid train/*8.txt --epochs 3 --dtype float64"
    )
    run_ebmdsl(f"{line} -o m.safetensors", tmp_path)
    assert_trained_alike(ebmdsl.load(tmp_path / "m.safetensors"), model)
    several = "--data train/part-8.txt train/part-9.txt --data train/part-1*.txt"
    whole = run_ebmdsl("predict m.safetensors --data all.txt", tmp_path).stdout
    run_ebmdsl(f"predict m.safetensors {several} -o out.txt.gz", tmp_path)
    assert gzip.decompress((tmp_path / "out.txt.gz").read_bytes()).decode() == whole
    run_ebmdsl(f"predict m.safetensors {several} -o out.npz", tmp_path)
    with np.load(tmp_path / "out.npz") as arrays:
        assert arrays["tag"].tolist() == whole.split()[3::4]
        assert arrays["tag_lengths"].tolist() == [len(sample["tag"]) for sample in SAMPLES]
    figures = json.loads(run_ebmdsl(f"eval m.safetensors {several} --json", tmp_path).stdout)
    assert (figures["samples"], figures["f1"]) == (60, model.evaluate(SAMPLES)["f1"])
    (folder / "part-12.txt").write_text("one\n")
    assert "part-12.txt:1" in run_ebmdsl("predict m.safetensors --data train -o all.txt", tmp_path, 1).stderr
    assert (tmp_path / "all.txt").read_text() == as_columns(SAMPLES)
    assert (
        "one of the inputs" in run_ebmdsl("predict m.safetensors --data train -o train/part-8.txt", tmp_path, 2).stderr
    )


def test_tables_are_joined_under_one_header(tmp_path):
    (tmp_path / "m.ebm").write_text("input x : real\noutput y : 2\nfactor f: -x * y")
    for name, text in {"a": "x\n1\n-1\n", "b": "x\n2\n", "c": "id,x\n7,1\n"}.items():
        (tmp_path / f"{name}.csv").write_text(text)
    line = "predict m.ebm --backend numpy --data a.csv --data"
    assert run_ebmdsl(f"{line} b.csv", tmp_path).stdout.split() == ["x,predicted_y", "1,1", "-1,0", "2,1"]
    assert "c.csv: its columns are not those of a.csv" in run_ebmdsl(f"{line} c.csv", tmp_path, 1).stderr
