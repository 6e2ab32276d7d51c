"""The command line."""

import gzip
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import ebmdsl
from tests.support.commands import run_ebmdsl
from tests.support.paths import MODELS

TEXT = "-DOCSTART- -X- O\n\nThe DT B-NP\ncat NN I-NP\nsat VB B-VP\n\n# SYM O\ndogs NN B-NP\n"
PICK = "const bias = [0, 0]\nconst k = 1\ninput x : real[2]\noutput energy : 2\nfactor f: k * x[energy] + bias[energy]"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "chunk.ebm").write_bytes((MODELS / "chunk.ebm").read_bytes())
    (folder / "d.txt").write_text(TEXT)
    (folder / "pick.ebm").write_text(PICK)
    (folder / "bad.ebm").write_text("output y : 2\nfactor f: z\nfactor g: y[0]")
    (folder / "p.jsonl").write_text('{"x": [1, 2]}\n{"x": [4, 3], "energy": 0}\n')
    result = run_ebmdsl("train chunk.ebm --data d.txt --valid d.txt -o m.safetensors --json", cwd=folder)
    assert json.loads(result.stdout)["valid"]["f1"] == 1 and "valid f1 1.0000" in result.stderr
    return folder


def test_eval(folder):
    figures = json.loads(run_ebmdsl("eval m.safetensors --data d.txt --json --backend numpy", cwd=folder).stdout)
    assert figures.pop("labels")["tag"]["B-NP"]["support"] == 2 and figures.pop("spans")["tag"]["NP"]["f1"] == 1
    quality = {"accuracy": 1, "exact_match": 1, "f1": 1, "strict_f1": 1}
    assert figures.pop("outputs") == {"tag": {"labelled": 5, "skipped": 0, **quality}}
    assert figures == {"samples": 2, **quality, "loss": pytest.approx(0, abs=0.01)}


def test_predict_adds_a_column_to_a_column_file(folder):
    lines = run_ebmdsl("predict m.safetensors --data d.txt", cwd=folder).stdout.splitlines()
    assert lines == [line and f"{line} {line.split()[-1]}" for line in TEXT.splitlines()]


def test_predict_writes_other_formats(folder):
    run_ebmdsl("predict m.safetensors --data d.txt -o out.npz", cwd=folder)
    with np.load(folder / "out.npz") as arrays:
        assert list(arrays["tag_lengths"]) == [3, 2] and list(arrays["tag"][2:4]) == ["B-VP", "O"]
    run_ebmdsl("predict m.safetensors --data d.txt --nbest 2 --marginals -o out.jsonl.gz", cwd=folder)
    record = json.loads(gzip.decompress((folder / "out.jsonl.gz").read_bytes()).splitlines()[1])
    assert record["tag"] == record["nbest"][0]["tag"] == ["O", "B-NP"] != record["nbest"][1]["tag"]
    assert np.shape(record["marginals"]["tag"]) == (2, 4) and record["exact"]


def test_a_model_with_nothing_to_learn_takes_constants_and_clamps(folder):
    np.save(folder / "bias.npy", [0.5, 0])
    output = run_ebmdsl("predict pick.ebm --data p.jsonl --set bias=@bias.npy --set k=-2 --clamp", cwd=folder).stdout
    assert [(r["energy"], r["_energy"]) for r in map(json.loads, output.splitlines())] == [(1, -4), (0, -7.5)]


def test_a_model_with_no_input_needs_no_data(tmp_path):
    (tmp_path / "m.ebm").write_text("output y : 3\nfactor f: (y - 1) * (y - 1)")
    assert json.loads(run_ebmdsl("predict m.ebm", cwd=tmp_path).stdout) == {"y": 1, "energy": 0, "exact": True}
    run_ebmdsl("explain m.ebm", cwd=tmp_path)
    run_ebmdsl("export m.ebm -o m.uai", cwd=tmp_path)
    assert (tmp_path / "m.uai").read_text().split()[:3] == ["MARKOV", "1", "3"]
    assert "give either --data" in run_ebmdsl("eval m.ebm", cwd=tmp_path, status=2).stderr


def test_check(folder):
    assert run_ebmdsl("check m.safetensors", cwd=folder).stdout == f"{ebmdsl.load(folder / 'm.safetensors').plan}\n"
    assert "Plan: single variables, exact" in run_ebmdsl("check pick.ebm", cwd=folder).stdout
    result = run_ebmdsl("check bad.ebm --json", cwd=folder, status=1)
    assert [error["line"] for error in json.loads(result.stdout)["errors"]] == [2, 3]
    assert "bad.ebm:2:11: error: unknown name 'z'" in result.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("check none.ebm", 1, "none.ebm: cannot read it: No such file"),
        ("predict chunk.ebm --data d.txt", 1, "has parameters to learn"),
        ("eval m.safetensors --data p.jsonl", 1, "p.jsonl:1: sample 0: no 'word'"),
        ("train chunk.ebm --data d.txt -o no/m.safetensors", 1, "there is no folder no"),
        ("train pick.ebm --data p.jsonl -o x", 1, "nothing to train"),
        ("compile pick.ebm -o . --backend cuda", 1, "this folder holds other files"),
        ("train chunk.ebm --data d.txt -o d.txt", 2, "is one of the inputs"),
        ("train chunk.ebm --data d.txt", 2, "Missing option"),
        ("eval m.safetensors --data d.txt --data none.txt", 1, "none.txt: cannot read it"),
        ("predict pick.ebm", 2, "give either --data"),
        ("predic pick.ebm", 2, "Did you mean 'predict'"),
        ("check pick.ebm --set kk=1", 2, "did you mean 'k'"),
        ("render pick.ebm -o m.gif", 2, "ends in .svg"),
    ],
)
def test_faults_have_a_message_and_a_status(folder, line, status, message):
    assert message in run_ebmdsl(line, cwd=folder, status=status).stderr


def test_an_interrupted_run_keeps_its_parameters_and_leaves_nothing_else(folder, tmp_path):
    line = f"-m ebmdsl train chunk.ebm --data d.txt --optimizer sgd --epochs 100000000 -o {tmp_path / 'm.safetensors'}"
    with subprocess.Popen(
        [sys.executable, *line.split()],
        cwd=folder,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        first = process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read() and " left" in first
    assert process.returncode and [path.name for path in tmp_path.iterdir()] == ["m.partial.safetensors"]
    assert ebmdsl.load(tmp_path / "m.partial.safetensors").evaluate(folder / "d.txt")["accuracy"] == 1


def test_check_takes_several_files_after_one_option(tmp_path):
    (tmp_path / "m.ebm").write_text("input x : real\noutput y : 2\nfactor f: x * y")
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text('{"x": 1}')
    assert "Plan:" in run_ebmdsl("check m.ebm --backend numpy --data a.jsonl b.jsonl", tmp_path).stdout
