"""What gets shipped: compiled packages, the wheel, and the build cache."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

import ebmdsl
from tests.support.commands import run_ebmdsl, run_python
from tests.support.paths import ROOT, STORED

USE_PACKAGE = """
import json, pickle, sys
sys.modules["lark"] = None
import tagger
samples = json.load(open(sys.argv[1], encoding="utf-8"))["samples"]
copy = pickle.loads(pickle.dumps(tagger.model))
assert copy.predict(samples) == tagger.load(backend="numpy").predict(samples)
folders = {name.split(".")[1] for name in sys.modules if name.startswith("ebmdsl.")}
print(json.dumps([tagger.predict(samples), tagger.loss_and_grad(samples)[0], sorted(folders)]))
"""
USE_BACKEND = """
import ebmdsl
for _ in range(2):
    model = ebmdsl.compile(source="output y : 2\\nfactor f: -y")
print(model.backend, model.predict([{}])[0]["y"])
"""


def test_a_compiled_package_needs_no_source_and_no_compiler(tmp_path):
    trained = Path(shutil.copy(STORED / "version1.safetensors", tmp_path))
    expected = json.loads((STORED / "version1.json").read_text(encoding="utf-8"))
    objective = ebmdsl.load(trained).loss_and_grad(expected["samples"])[0]
    for _ in range(2):
        run_ebmdsl(f"compile {trained.name} -o tagger", cwd=tmp_path)
    trained.unlink()
    found = json.loads(run_python("-c", USE_PACKAGE, STORED / "version1.json", cwd=tmp_path).stdout)
    assert found == [expected["predict"], objective, ["errors", "files", "kernels", "own_code", "runtime"]]
    assert "gradient.add('A', d_link * 2.0)" in (tmp_path / "tagger/program.py").read_text(encoding="utf-8")
    assert "int ebm_chain_forward(" in (tmp_path / "tagger/chain.c").read_text()


def test_a_package_does_not_overwrite_other_files(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/__init__.py").write_text("x = 1")
    model = ebmdsl.compile(ROOT / "models/ocr.ebm")
    with pytest.raises(ebmdsl.FileError, match="holds other files"):
        model.write_package(tmp_path / "mine")
    assert (tmp_path / "mine/__init__.py").read_text() == "x = 1"


def test_the_wheel_runs_the_demo_in_an_empty_folder_with_no_compiler(tmp_path):
    run_python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    (tmp_path / "empty").mkdir()
    options = {"cwd": tmp_path / "empty", "PYTHONPATH": str(tmp_path / "site"), "CC": "no-such-compiler"}
    assert str(tmp_path) in run_python("-c", "import ebmdsl; print(ebmdsl.__file__)", **options).stdout
    result = run_ebmdsl("demo --json", **options)
    figures = json.loads(result.stdout)
    assert figures["with_links"]["accuracy"] > figures["without_links"]["accuracy"] + 0.1
    assert result.stderr.count("NumPy back end") == 1 and (tmp_path / "empty" / figures["diagram"]).exists()


def test_a_compiler_that_fails_means_numpy_unless_c_was_asked_for(tmp_path):
    result = run_python("-c", USE_BACKEND, cwd=tmp_path, CC="false")
    assert result.stdout == "numpy 1\n" and result.stderr.count("the C compiler 'false' failed; install gcc") == 1
    line = f"compile {ROOT / 'models/ocr.ebm'} -o m --backend c"
    assert "failed" in run_ebmdsl(line, cwd=tmp_path, status=1, CC="false").stderr


def test_the_build_cache_is_reused_and_mended(tmp_path):
    def entries():
        assert run_python("-c", USE_BACKEND, cwd=tmp_path, EBMDSL_CACHE="cache").stdout == "c 1\n"
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").iterdir()}

    built = entries()
    assert len(built) == 3 and entries() == built
    damaged = [min(built, key=lambda path: path.stat().st_size), *(path for path in built if path.suffix == ".lalr")]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:2000])
    assert entries().keys() == built.keys() and all(path.stat().st_size > 2000 for path in damaged)
