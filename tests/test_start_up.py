"""What keeps a start quick: programs come from the cache, and modules are imported when they are used."""

import importlib.util
import json
import shutil

import numpy as np
import pytest

import ebmdsl
from ebmdsl import own_code
from ebmdsl.compiler.semantics import checker
from ebmdsl.learn import advice
from tests.support.commands import run_python
from tests.support.paths import ROOT

PICK = "const bias = [0, 1]\noutput y : 2\nfactor f: bias[y]"
# Modules and packages that predicting with a chain must not import.
NOT_FOR_PREDICTING = [
    *("lark", "rich", "scipy", "PIL", "graphviz", "numpy.random", "numpy.polynomial"),
    *("dask", "distributed", "subprocess", "concurrent.futures", "difflib", "ebmdsl.backends.layers"),
    *(f"ebmdsl.{name}" for name in ("learn", "explain", "draw", "network", "cli.train", "cli.completion")),
    *(f"ebmdsl.compiler.{name}" for name in ("driver", "printing", "operations", "ir", "codegen")),
    *("ebmdsl.compiler.syntax", "ebmdsl.compiler.semantics.checker"),
    *(f"ebmdsl.inference.{name}" for name in ("continuous", "graph", "lattice", "importance")),
    *(f"ebmdsl.inference.{name}" for name in ("describe", "probes", "recognition", "report", "synthetic")),
    *(f"ebmdsl.inference.chain.{name}" for name in ("describe", "recognise", "kernels.reference", "cuda")),
    *("ebmdsl.runtime.native", "ebmdsl.program.lattice", "ebmdsl.program.recurrence"),
    *("ebmdsl.runtime.objective", "ebmdsl.backends.reference", "ebmdsl.backends.cuda.kernels"),
    *(f"ebmdsl.data.formats.{name}" for name in ("table", "npz", "conllu", "crfsuite", "uai", "image")),
]


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """The sources that the compiler has checked, starting from an empty cache."""
    monkeypatch.setenv("EBMDSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(own_code, "_IMPORTED_AT", 2**63)  # a developer may save a file while the tests run
    names, check_model = [], checker.check_model
    monkeypatch.setattr(checker, "check_model", lambda *given: names.append(given[0].name) or check_model(*given))
    return names


def best(path, **options):
    (answer,) = ebmdsl.compile(path, "numpy", **options).predict([{}])
    return answer["y"], answer.energy


def test_a_warm_predict_imports_neither_the_compiler_nor_other_plans(tmp_path):
    (tmp_path / "d.txt").write_text("The DT B-NP\ncat NN I-NP\nsat VB B-VP\n")
    model = ebmdsl.compile(ROOT / "models/chunk.ebm")
    model.fit(tmp_path / "d.txt", epochs=5)
    model.save(tmp_path / "m.safetensors")
    program = """if True:
        import atexit, json, sys
        atexit.register(lambda: json.dump(list(sys.modules), sys.stderr))
        from ebmdsl.cli.main import main
        main()
    """
    for _ in ("perhaps cold", "warm"):
        result = run_python("-c", program, "predict", "m.safetensors", "--data", "d.txt", cwd=tmp_path)
        assert result.stdout.split()[3::4] == ["B-NP", "I-NP", "B-VP"]
    imported = json.loads(result.stderr)
    assert "ebmdsl.inference.chain.solver" in imported
    assert [name for name in NOT_FOR_PREDICTING if name in imported] == []


def test_the_modules_that_predicting_must_not_import_exist():
    """One that had been moved would no longer be forbidden."""
    assert [name for name in NOT_FOR_PREDICTING if importlib.util.find_spec(name) is None] == []


def test_a_program_is_reused_only_for_the_same_source_constants_and_options(tmp_path, checks):
    (path := tmp_path / "m.ebm").write_text(PICK)
    for _ in range(2):
        assert best(path) == (0, 0)
        assert best(path, consts={"bias": [3, 2]}) == (1, 2)
        assert best(path, consts={"bias": [2, 3]}) == (0, 2)
        assert best(path, consts={"bias": np.array([2, 3]).view(float)}) == (0, 0)  # the same bytes
        assert best(path, inference=ebmdsl.Inference("importance", draws=1)) == (0, 0)
        assert len(checks) == 5
    assert ebmdsl.compile(shutil.copy(path, tmp_path / "other.ebm"), "numpy").name == "other"
    path.write_text(PICK.replace("0, 1", "5, 4"))
    assert best(path) == (1, 4)


def test_advice_on_a_new_model_is_kept_for_each_loss_and_set_of_free_parameters(tmp_path, checks, monkeypatch):
    (path := tmp_path / "m.ebm").write_text("output y : 2\nparam w[2] = normal(1)\nparam b\nfactor f: w[y] + b ** 2")
    runs, findings = [], advice._findings
    monkeypatch.setattr(advice, "_findings", lambda *arguments: runs.append(1) or findings(*arguments))
    for seed in range(2):
        with pytest.warns(ebmdsl.EbmWarning, match="unbounded below in 'w'"):
            ebmdsl.compile(path, "numpy").fit([{"y": 0}], None, "energy_loss()", "sgd", 1, seed, learning_rate=0.1)
    assert len(runs) == 1
    (model := ebmdsl.compile(path, "numpy")).fit([{"y": 0}], loss="nll()", epochs=1)
    model.fit([{"y": 1}], loss="nll()", epochs=1)  # its parameters are no longer new
    ebmdsl.compile(path, "numpy").fit([{"y": 0}], loss="nll()", epochs=1, freeze="b")
    assert len(runs) == 4


def test_a_model_from_the_cache_warns_plans_and_trains_as_a_fresh_one(tmp_path, checks):
    text = "output y : 2\nparam w[2]\nfactor f: w[y] + (y == 5)\nloss nll()"
    (path := tmp_path / "m.ebm").write_text(text)
    seen = []
    for expected in (1, 0):
        checks.clear()
        with pytest.warns(ebmdsl.EbmWarning) as caught:
            model = ebmdsl.compile(path, "numpy")
        assert len(checks) == expected
        model.fit([{"y": 0}, {"y": 0}, {"y": 1}], loss="2 * nll()", epochs=3)
        seen.append(([str(own.message) for own in caught], str(model.plan), model.params["w"].tolist()))
    assert seen[0] == seen[1] and "m.ebm:3" in seen[0][0][0]


def test_a_damaged_entry_is_made_again(tmp_path, checks):
    (path := tmp_path / "m.ebm").write_text(PICK)
    best(path)
    (entry,) = (tmp_path / "cache").glob("*.program")
    entry.write_bytes(entry.read_bytes().replace(b"ENERGY", b"ENERGI"))
    assert best(path) == best(path) == (0, 0) and len(checks) == 2


def test_a_process_whose_code_has_changed_since_it_started_keeps_nothing(tmp_path, checks, monkeypatch):
    monkeypatch.setattr(own_code, "_IMPORTED_AT", 0)
    (path := tmp_path / "m.ebm").write_text(PICK)
    assert best(path) == (0, 0) and not list(tmp_path.glob("cache/*.program"))


def test_an_edited_compiler_gets_no_stale_program(tmp_path):
    for folder in ("ebmdsl", "grammars"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "m.ebm").write_text(PICK)
    program = "import ebmdsl; print(ebmdsl.compile('m.ebm', 'numpy').compilation.source)"
    options = {"cwd": tmp_path, "EBMDSL_CACHE": str(tmp_path / "cache")}
    assert "Generated by" in run_python("-c", program, **options).stdout
    assert list(tmp_path.glob("cache/*.program"))
    writer = tmp_path / "ebmdsl/compiler/codegen/module.py"
    writer.write_text(writer.read_text().replace("Generated by", "Rewritten by"))
    assert "Rewritten by" in run_python("-c", program, **options).stdout
