"""What the commands may replace, and what a trained file or a package holds."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from tests.support.commands import run_ebmdsl, run_python

SOURCE = """const k = 1
input x : real
output y : 2
param w
factor f: k * w * y * log(x)
loss nll()
regularizer sqnorm(w)
"""
SAMPLES = [{"x": 2, "y": 1}, {"x": 0.5, "y": 0}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "private_name"
    (folder / "parts").mkdir(parents=True)
    data = "x,y\n2,1\n0.5,0\n"
    texts = {"m.ebm": SOURCE, "other.ebm": SOURCE, "source.txt": SOURCE, "k.json": "2", "w.dat": "1\n2\n"}
    for name, text in (texts | dict.fromkeys(["d.csv", "parts/a.csv", "e.evid", "run.partial.dat"], data)).items():
        (folder / name).write_text(text)
    model = ebmdsl.compile(folder / "m.ebm", "numpy")
    model.fit(folder / "d.csv", checkpoint=folder / "checkpoint")
    for name in ("m.safetensors", "old.safetensors", "no_suffix"):
        model.save(folder / name)
    (folder / "link.svg").symlink_to("other.ebm")
    (folder / "link.png").symlink_to("no_suffix")
    os.link(folder / "d.csv", folder / "hard.csv")
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("predict m.safetensors --data d.csv -o other.ebm", "a model's source"),
        ("predict m.safetensors --data d.csv -o old.safetensors", "a trained model"),
        ("predict m.safetensors --data d.csv -o no_suffix", "a trained model"),
        ("predict m.safetensors --data d.csv -o hard.csv", "one of the inputs"),
        ("predict m.safetensors --data parts -o parts/a.csv", "one of the inputs"),
        ("predict m.safetensors --data d.csv --set k=@k.json -o k.json", "one of the inputs"),
        ("export m.safetensors --data e.evid --format csv --clamp -o e", "one of the inputs"),
        ("export m.safetensors --data d.csv -o old.safetensors", "a trained model"),
        ("render m.ebm -o link.svg", "a model's source"),
        ("plot m.safetensors --data d.csv -o link.png", "a trained model"),
        ("plot m.ebm --data d.csv -o new.png --save old.safetensors", "a trained model"),
        ("plot m.ebm --data d.csv -o new.png --save parts/a.csv", "holds data"),
        ("train m.ebm --data d.csv -o other.ebm", "a model's source"),
        ("train source.txt --data d.csv -o source.txt", "one of the inputs"),
        ("train m.ebm --data d.csv --weights @w.dat -o w.dat", "one of the inputs"),
        ("train m.ebm --data run.partial.dat --format csv -o run.dat", "one of the inputs"),
    ],
)
def test_a_command_refuses_to_replace(folder, line, reason):
    before = contents(folder)
    assert reason in run_ebmdsl(f"{line} --backend numpy", folder, status=2).stderr
    assert contents(folder) == before


def test_python_refuses_the_same(folder):
    model, before, data = ebmdsl.load(folder / "m.safetensors", "numpy"), contents(folder), folder / "d.csv"
    for work in (
        lambda: model.save(folder / "m.ebm"),
        lambda: model.export(data, data),
        lambda: model.export(SAMPLES, folder / "old.safetensors"),
        lambda: model.fit(model.stream(folder / "parts"), checkpoint=folder / "parts/a.csv"),
    ):
        with pytest.raises(ebmdsl.UsageError):
            work()
    assert contents(folder) == before


def test_train_and_compile_replace_a_trained_file(folder, tmp_path):
    for line in (f"train {folder}/m.ebm --epochs 0", "train m.safetensors"):
        run_ebmdsl(f"{line} --data {folder}/d.csv -o m.safetensors --backend numpy", tmp_path)
    for model in (folder / "m.ebm", "m.safetensors"):
        run_ebmdsl(f"compile {model} -o package --backend numpy", tmp_path)
    assert ebmdsl.load(tmp_path / "package/model.safetensors").params["w"] < 0


def test_the_demo_keeps_files_that_were_changed(tmp_path):
    (tmp_path / "letters.ebm").write_text("# mine")
    assert "letters.ebm is kept" in run_ebmdsl("demo -o .", tmp_path).stderr
    assert (tmp_path / "letters.ebm").read_text() == "# mine" and (tmp_path / "test.jsonl").exists()


def test_what_is_shipped_names_the_source_and_not_its_folders(folder, tmp_path):
    model = ebmdsl.compile(folder / "m.ebm", "numpy")
    model.fit(
        folder / "d.csv", folder / "d.csv", "hinge()", start=folder / "m.safetensors", checkpoint=tmp_path / "run"
    )
    model.save(tmp_path / "m.safetensors")
    model.write_package(tmp_path / "package")
    assert not any(b"private_name" in content for content in [*contents(tmp_path).values(), pickle.dumps(model)])
    with pytest.raises(ebmdsl.EbmError, match=r"\(m.ebm:5\)"):
        ebmdsl.load(tmp_path / "m.safetensors").predict([{"x": -1}])
    script = "import package\ntry: package.predict([{'x': -1}])\nexcept Exception as error: print(error)"
    assert "(m.ebm:5)" in run_python("-c", script, cwd=tmp_path).stdout


def test_the_same_model_is_the_same_bytes(folder, tmp_path):
    (tmp_path / "m.ebm").write_text(SOURCE)
    run_ebmdsl(f"train m.ebm --data {folder}/d.csv -o again --backend numpy", tmp_path)
    ebmdsl.load(folder / "m.safetensors").save(tmp_path / "saved")
    paths = [folder / "m.safetensors", folder / "old.safetensors", tmp_path / "again", tmp_path / "saved"]
    assert len(set(map(Path.read_bytes, paths))) == 1


@settings(max_examples=200)
@given(st.randoms(use_true_random=False))
def test_a_changed_bit_is_found_or_changes_nothing(folder, tmp_path, random):
    content = bytearray(sound := (folder / "m.safetensors").read_bytes())
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    (tmp_path / "m").write_bytes(content)
    try:
        assert ebmdsl.load(tmp_path / "m", "numpy").engine.to_bytes() == sound
    except ebmdsl.FileError as error:
        assert isinstance(error, ebmdsl.DamagedFileError | ebmdsl.NewerFileError)


def test_the_checksum_is_of_the_content_and_not_of_its_layout(folder, tmp_path):
    with safetensors.safe_open(folder / "m.safetensors", "np") as file:
        metadata, tensors = file.metadata(), safetensors.numpy.load_file(folder / "m.safetensors")
    safetensors.numpy.save_file(tensors, tmp_path / "m", metadata)
    assert ebmdsl.load(tmp_path / "m").params["w"] == tensors["param/w"]
    safetensors.numpy.save_file(tensors | {"param/w": np.ones_like(tensors["param/w"])}, tmp_path / "m", metadata)
    with pytest.raises(ebmdsl.DamagedFileError, match="does not match its checksum"):
        ebmdsl.load(tmp_path / "m")
