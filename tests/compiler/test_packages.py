"""What gets shipped: compiled packages, the wheel, and the build cache."""

import json
import re
import shutil
import zipfile
from pathlib import Path

import pytest

import ebmdsl
from ebmdsl import files
from tests.support.commands import run_ebmdsl, run_python
from tests.support.paths import ROOT, STORED

RUNTIME = ["backends", "data", "errors", "files", "inference", "own_code", "pickles", "program", "runtime"]
USE_PACKAGE = """
import json, pickle, sys
sys.modules["lark"] = None
import tagger
samples = json.load(open(sys.argv[1], encoding="utf-8"))["samples"]
copy = pickle.loads(pickle.dumps(tagger.model))
assert copy.predict(samples) == tagger.load(backend="numpy").predict(samples)
folders = {name.split(".")[1] for name in sys.modules if name.startswith("ebmdsl.")}
parts = {part for name in sys.modules if name.startswith("ebmdsl.") for part in name.split(".")}
assert not parts & {"formats", "describe", "recognise"}
print(json.dumps([tagger.predict(samples), tagger.loss_and_grad(samples)[0], sorted(folders)]))
"""
SUM = "input x : real\noutput y : 2\nparam w = 1\nfactor f: y * w * x\nloss nll()"
DESCRIBE_PACKAGE = """
import json, sys, package
model, answer = package.model, package.predict([{"x": 1}])[0]
options = [model.backend, model.params["w"].dtype.name, model.inference.method, model.inference.iterations]
print(json.dumps([answer["y"], answer.energy, options, "package.program" in sys.modules]))
"""
DESCRIBED = [1, -3, ["numpy", "float64", "loopy", 7]]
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
    assert found == [expected["predict"], objective, RUNTIME]
    assert "gradient.add('A', d_link * 2.0)" in (tmp_path / "tagger/program.py").read_text(encoding="utf-8")


def test_a_package_runs_the_very_code_that_it_holds(tmp_path):
    source = "size H, W\ninput x[H, W] : real\noutput y[H, W] : 2\n"
    source += "factor seen for i in H, j in W: 1.25 * x[i, j] * y[i, j]\n"
    source += "factor alike for i in H, j in W: y[i, j] != y[i+1, j]\n"
    source += "factor level for i in H, j in W: y[i, j] != y[i, j+1]\n"
    ebmdsl.compile(source=source).write_package(tmp_path / "grid")
    program = "import grid; print(grid.predict([{'x': [[-1, -1], [-1, -1]]}])[0].energy)"
    assert float(run_python("-c", program, cwd=tmp_path).stdout) == -5
    for unit in (tmp_path / "grid/energy.c", tmp_path / "grid/energy_native.c"):
        loops = unit.read_text()
        assert "seen for i in H, j in W: 1.25 * x[i, j] * y[i, j]" in loops
        unit.write_text(loops.replace("(real)1.25", "(real)2.5"))
    assert float(run_python("-c", program, cwd=tmp_path).stdout) == -10


def test_a_package_that_lacks_its_c_says_so_and_still_runs_on_numpy(tmp_path):
    ebmdsl.compile(source=SUM).write_package(tmp_path / "bare")
    for path in (tmp_path / "bare").glob("*.c"):
        path.unlink()
    program = """
import bare, ebmdsl
samples = [{"x": -1, "y": 1}]
assert bare.load(backend="numpy").predict(samples) == [{"y": 1}]
for query in (bare.predict, bare.loss_and_grad, lambda data: bare.nbest(data, 2)):
    try:
        query(samples)
    except ebmdsl.FileError as error:
        print(error)
"""
    messages = run_python("-c", program, cwd=tmp_path).stdout
    assert len(re.findall(r"bare/\w+\.c: cannot read it: .* ship its \.c and \.cu files", messages)) == 3


@pytest.fixture
def package(tmp_path):
    inference = ebmdsl.Inference("loopy", iterations=7)
    model = ebmdsl.compile(source=SUM, backend="numpy", dtype="float64", inference=inference)
    model.params["w"] = -3
    model.write_package(tmp_path / "package")
    return tmp_path / "package"


@pytest.fixture
def other_ebmdsl(tmp_path):
    """A folder for the import path, with a copy of this ebmdsl."""
    for folder in ("ebmdsl", "grammars"):
        shutil.copytree(ROOT / folder, tmp_path / "site" / folder)
    return tmp_path / "site"


def described(package, site=ROOT):
    """The package's answer and options, and whether it ran its own program."""
    return json.loads(run_python("-c", DESCRIBE_PACKAGE, cwd=package.parent, PYTHONPATH=str(site)).stdout)


def test_a_package_runs_its_program_with_the_same_code_and_is_rebuilt_with_other_code(package, other_ebmdsl):
    assert described(package, other_ebmdsl) == [*DESCRIBED, True]
    run_python("-c", "import package, pickle; pickle.dump(package.model, open('p', 'wb'))", cwd=package.parent)
    # The version number stays, but a name that the package's program imports is gone.
    for path in (other_ebmdsl / "ebmdsl").rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        if (renamed := re.sub(r"\b(open_package|Templates)\b", r"\1_renamed", text)) != text:
            path.write_text(renamed, encoding="utf-8")
    shutil.rmtree(package / "__pycache__", ignore_errors=True)
    before = {path: path.read_bytes() for path in package.iterdir()}
    package.chmod(0o555)
    try:
        assert described(package, other_ebmdsl) == [*DESCRIBED, False]
    finally:
        package.chmod(0o755)
    assert {path: path.read_bytes() for path in package.iterdir() if path.is_file()} == before
    script = "import pickle; print(pickle.load(open('p', 'rb')).predict([{'x': 1}])[0].energy)"
    assert run_python("-c", script, cwd=package.parent, PYTHONPATH=str(other_ebmdsl)).stdout == "-3.0\n"


def test_a_package_is_rebuilt_with_public_names_alone(package):
    """Here `ebmdsl` has no modules inside it, and no fingerprint, like a version from before there was one."""
    script = """if True:
        import sys, types, ebmdsl
        model = ebmdsl.load("package/model.safetensors", "numpy")
        calls, public = [], types.ModuleType("ebmdsl")
        public.Inference, public.load = ebmdsl.Inference, lambda path, **options: calls.append(options) or model
        for name in [name for name in sys.modules if name.partition(".")[0] == "ebmdsl"]:
            del sys.modules[name]
        sys.modules["ebmdsl"] = public
        import package
        assert package.model is model and calls[0]["inference"].iterations == 7
    """
    run_python("-c", script, cwd=package.parent)


def test_a_package_whose_rewriting_is_cut_off_runs_no_stale_program(package, monkeypatch):
    def write_all_but_the_trained_file(path, content):
        if path.suffix == ".safetensors":
            raise KeyboardInterrupt
        write(path, content)

    write, model = files.write_atomically, ebmdsl.compile(source=SUM.replace("y * w", "2 * y * w"), backend="numpy")
    monkeypatch.setattr(files, "write_atomically", write_all_but_the_trained_file)
    with pytest.raises(KeyboardInterrupt):
        model.write_package(package)
    assert described(package)[:2] == DESCRIBED[:2]


def test_compiling_its_trained_file_upgrades_a_package_that_no_longer_imports(package):
    first_line = (package / "__init__.py").read_text().partition("\n")[0]
    (package / "__init__.py").write_text(f'{first_line}"""\nfrom ebmdsl.runtime import open_package\n')
    options = "--backend numpy --inference loopy --iterations 7"
    run_ebmdsl(f"compile package/model.safetensors -o package {options}", cwd=package.parent)
    assert described(package) == [*DESCRIBED, True]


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
    about = run_python("-c", "import ebmdsl; print(ebmdsl.__file__, ebmdsl.fingerprint())", **options).stdout
    assert str(tmp_path) in about and about.split()[-1] == ebmdsl.fingerprint()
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
