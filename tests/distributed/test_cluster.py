"""Training and predicting on a Dask cluster of processes, which listens on 127.0.0.1 alone."""

import json
import socket
import time

import numpy as np
import pytest

import ebmdsl
from ebmdsl.distributed import worker
from tests.support.commands import run_ebmdsl
from tests.support.corpora import as_columns, assert_trained_alike, compiled, sentences, write_shards
from tests.support.paths import MODELS

distributed = pytest.importorskip("distributed")  # `make test-gpu` collects this file without it
psutil = pytest.importorskip("psutil")

SAMPLES = sentences(60)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    options |= {"n_workers": 2, "threads_per_worker": 1, "local_directory": str(tmp_path_factory.mktemp("dask"))}
    with (
        distributed.LocalCluster(**options, processes=True, silence_logs=50) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "train", SAMPLES)


def processes(client):
    return [psutil.Process(nanny.pid) for nanny in client.cluster.workers.values()]


def test_the_objective_is_that_of_one_process_and_only_parameters_travel(client, folder, monkeypatch):
    requests, submit = [], client.submit
    monkeypatch.setattr(client, "submit", lambda *given, **named: requests.extend(given[2:]) or submit(*given, **named))
    ours, theirs, fit = compiled(dtype="float32"), compiled(dtype="float32"), {"epochs": 8, "weights": np.arange(60)}
    ours.fit(folder, 0.2, **fit, cluster=client, callback=lambda record: requests.append(record["epoch"]))
    theirs.fit(SAMPLES, 0.2, **fit)
    assert_trained_alike(ours, theirs, 1e-5)
    assert ours.vocabulary("f") == theirs.vocabulary("f")
    starts = [own.setup for own in requests if isinstance(own, worker.Request) and own.setup]
    assert len(starts) == 2 and not any(b"B-NP" in own for own in starts)
    later = [own for own in requests[requests.index(1) :] if isinstance(own, worker.Request)]
    parameter_bytes = sum(ours.params.stored(name)[1].nbytes for name in ours.params)
    assert not any(own.log for own in later) and max(len(own.step) for own in later) < parameter_bytes + 1000
    listening = [own for process in (psutil.Process(), *processes(client)) for own in process.net_connections()]
    assert {own.laddr.ip for own in listening if own.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_further_training_adds_the_labels_and_features_that_workers_meet(client, tmp_path):
    ours, theirs = compiled(), compiled()
    for model in (ours, theirs):
        model.fit(SAMPLES[:20], epochs=2)
    ours.fit(write_shards(tmp_path / "more", SAMPLES[40:]), epochs=2, cluster=client)
    theirs.fit(SAMPLES[40:], epochs=2)
    assert_trained_alike(ours, theirs)
    assert "B-VP" in ours.vocabulary("Tag") and ours.vocabulary("f") == theirs.vocabulary("f")


@pytest.mark.parametrize(
    "fit",
    [
        {"optimizer": "adam", "learning_rate": 0.1, "batch_size": 20, "valid": sentences(5, seed=1)},
        {"loss": "structured_hinge()", "optimizer": "bcfw", "batch_size": 30},
    ],
    ids=["adam", "bcfw"],
)
def test_steps_on_minibatches_are_those_of_one_process(client, fit):
    ours, theirs = compiled(), compiled()
    ours.fit(SAMPLES, epochs=2, **fit, cluster=client)
    theirs.fit(SAMPLES, epochs=2, **fit)
    assert_trained_alike(ours, theirs)


def test_workers_share_one_large_file_to_predict_and_evaluate(client, tmp_path):
    model, test = compiled(), sentences(500, seed=3)
    model.fit(SAMPLES, epochs=3)
    (tmp_path / "big.txt").write_text(as_columns(test))
    assert len(model.stream(tmp_path / "big.txt").shares(2)) == 2
    answers, expected = model.predict(tmp_path / "big.txt", cluster=client), model.predict(test)
    assert answers == expected and [own.energy for own in answers] == pytest.approx([own.energy for own in expected])
    assert model.evaluate(tmp_path / "big.txt", cluster=client) == pytest.approx(model.evaluate(test))
    assert model.predict([], cluster=client) == []


def test_faults_and_warnings_come_back_from_the_workers(client, folder):
    (folder / "part-12.txt").write_text("a b O extra\n")
    with pytest.warns(ebmdsl.EbmWarning, match="part-12.txt:1: there are 4 columns"):
        compiled().fit(folder, epochs=0, cluster=client)
    (folder / "part-12.txt").write_text("a b O\nc d\n")
    with pytest.raises(ebmdsl.DataError, match="part-12.txt:2: this line has 2 columns"):
        compiled().fit(folder, cluster=client)


def test_commands_take_a_scheduler(client, folder, tmp_path):
    model, where = compiled(), f"--data train --scheduler {client.scheduler.address}"
    model.fit(SAMPLES, epochs=3)
    run_ebmdsl(f"train {MODELS}/chunk.ebm {where} --epochs 3 --dtype float64 -o m.safetensors", tmp_path)
    assert_trained_alike(ebmdsl.load(tmp_path / "m.safetensors"), model)
    lines = run_ebmdsl(f"predict m.safetensors {where} --json", tmp_path).stdout.splitlines()
    assert [json.loads(line)["tag"] for line in lines] == [answer["tag"] for answer in model.predict(SAMPLES)]


def test_a_cluster_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setattr("ebmdsl.distributed.cluster.CONNECTING_SECONDS", 0.2)
    with socket.socket() as closed:  # bound, so that the port is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(ebmdsl.BackendError, match="cannot reach the Dask scheduler at tcp://127.0.0.1"):
            compiled().fit(SAMPLES, cluster=f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(ebmdsl.UsageError, match="cluster is a Dask client"):
        compiled().fit(SAMPLES, cluster=2)


def test_a_worker_killed_in_mid_run_changes_no_digit(client, folder):
    victim, results = processes(client)[0], []

    def kill(record):
        if record["epoch"] == 2:
            victim.kill()

    for callback in (None, kill):
        model = compiled(dtype="float32")
        model.fit(folder, 0.2, epochs=5, cluster=client, callback=callback)
        results.append(model)
    assert not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE
    assert results[0].history == results[1].history and len(results[1].history) == 5
    assert all(np.array_equal(results[0].params[name], results[1].params[name]) for name in model.params)
    deadline = time.monotonic() + 30
    while client.who_has() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not client.who_has(), "the workers still hold their shards"
