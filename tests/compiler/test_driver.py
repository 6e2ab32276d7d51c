"""The compiler's passes, and `ebmdsl compile --show`."""

import concurrent.futures
import dataclasses
import json
import re
import time

import pytest

import ebmdsl
from ebmdsl.compiler import driver
from ebmdsl.compiler.ir import fusion
from ebmdsl.compiler.ir.autodiff import differentiate, has_leaf_gradients
from ebmdsl.compiler.ir.verify import MalformedIRError
from ebmdsl.errors import ModelError, Source, UsageError
from ebmdsl.program.fused import Fused
from ebmdsl.program.native import c_form
from tests.support.commands import run_ebmdsl
from tests.support.paths import MODELS, ROOT

CHAIN = """size T
const scale = 2
input x[T] : real[3]
output y[T] : 2
param W[2, 3]
param A[2, 2]
factor unary for t in T: scale * W[y[t]] @ x[t]
factor link for t in T: A[y[t-1], y[t]]
loss nll()
"""


def show(source, name):
    return driver.show(driver.Job(Source("m.ebm", source), {}), name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parse", "line 7: Rule name=unary kind='factor'"),
        ("check", "factor 'link', line 8\n  for t in T\n  where "),
        ("recognise", "chain: covers the energy"),
        ("lower", ".W: real["),
        ("autodiff", "= cotangent(number=0)  @backward"),
        ("emit", "PROGRAM = Program("),
    ],
)
def test_a_pass_shows_what_the_one_before_lacks(name, expected):
    names = list(driver.PASSES)
    assert expected in show(CHAIN, name)
    assert all(expected not in show(CHAIN, earlier) for earlier in names[: names.index(name)])


@pytest.mark.parametrize(
    ("name", "before", "body", "expected"),
    [
        ("sizes", "autodiff", "sum(x[s] * x[t] for s in T)", "call(limits.require_rows"),
        ("precision", "sizes", "x[t]", ".x: real[t] = real("),
        ("placement", "precision", "V[t % 400, 0]", "= to_device("),
        ("slicing", "placement", "sum(exp(-sqnorm(V[i] - V[j])) for i in 400 for j in 400)", "= sliced("),
    ],
)
def test_passes_that_only_some_models_need(name, before, body, expected):
    source = f"size T\ninput x[T] : real\noutput y : 2\nparam V[400, 9]\nparam w[2]\nfactor f for t in T: w[y] * {body}"
    assert expected in show(source, name) and expected not in show(source, before)


@pytest.mark.parametrize("model", ["chunk", "ctc", "digits", "least_squares", "sudoku"])
def test_every_pass_prints_each_kind_of_model(model):
    source = (MODELS / f"{model}.ebm").read_text()
    for name in driver.PASSES:
        text = show(source, name)
        assert text and not re.search(r" at 0x|<Op\.|Span\(", text), name


def test_the_last_pass_is_the_program_that_runs():
    job = driver.Job(Source("<source>", CHAIN), {})
    assert driver.show(job, "emit") + "\n" == ebmdsl.compile(source=CHAIN, backend="numpy").compilation.source


def test_shared_parts_of_an_expression_are_printed_once():
    nested = "f(" * 12 + "w[y]" + ")" * 12
    assert len(show(f"output y : 2\nparam w[2]\nfn f(v) = sin(v) * cos(v)\nfactor g: {nested}", "check")) < 2000


def test_distinct_indices_and_axes_with_one_name_print_differently():
    source = "domain S = 3\noutput y : S\nparam A[S, S]\nfactor f: A[y, y]\nregularizer "
    assert "A[s, s#2], 2.0) for s#2 in 3) for s in 3)" in show(source + "sqnorm(A)", "check")
    assert "sum(A[s, s] for s in 3)" in show(source + "sum(A[s, s] for s in S)", "check")
    assert ".A: real[s, s#2] = param(A)" in show(source + "sqnorm(A)", "lower")
    assert "for s in 3\n  for s#2 in 3\n" in show(source + "sum(B)\nlet B = exp(A)", "check")


def test_passes_after_the_named_one_do_not_run():
    assert "body=nowhere" in show("output y : 2\nfactor f: nowhere", "parse")
    with pytest.raises(ModelError, match="unknown name 'nowhere'"):
        show("output y : 2\nfactor f: nowhere", "check")
    with pytest.raises(ModelError, match=r"m\.ebm:2"):
        show("output y : 2\nfactor f: 1 + )", "parse")


def test_an_unknown_name_lists_the_passes():
    with pytest.raises(UsageError) as caught:
        show(CHAIN, "optimise")
    assert [line.split()[0] for line in str(caught.value).splitlines()[1:]] == list(driver.PASSES)


def test_the_verifier_names_the_pass_that_broke_a_function(monkeypatch):
    def run(job, module):
        return module.mapped(lambda function: dataclasses.replace(function, fixed=function.values))

    monkeypatch.setitem(driver.PASSES, "precision", driver.PASSES["precision"]._replace(run=run))
    with pytest.raises(MalformedIRError, match="after the pass 'precision', in 'energy'"):
        ebmdsl.compile(source=CHAIN, backend="numpy")


@pytest.mark.parametrize(("body", "expected"), [("y * w", True), ("y * (w > 0)", False), ("y * 2", False)])
def test_lowering_knows_whether_autodiff_will_find_a_gradient(body, expected):
    job = driver.Job(Source("m.ebm", f"output y : 2\nparam w\nfactor f: {body}"), {})
    (energy,) = driver.PASSES["lower"].run(job, driver.front_end(job)).functions
    assert has_leaf_gradients(energy.body) == bool(differentiate(energy.body).leaf_gradients) == expected


def test_the_docs_list_every_pass():
    table = (ROOT / "docs" / "commands.md").read_text().split("| `--show` |")[1].split("\n\n")[0]
    listed = {name for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE) for name in re.findall(r"\w+", cell)}
    assert listed == set(driver.PASSES)


def test_the_command(tmp_path):
    (tmp_path / "m.ebm").write_text(CHAIN)
    ebmdsl.compile(tmp_path / "m.ebm", "numpy", consts={"scale": 7}).save(tmp_path / "m.safetensors")
    assert "5.0" in run_ebmdsl("compile m.ebm --show check --set scale=5", tmp_path).stdout
    result = json.loads(run_ebmdsl("compile m.safetensors --show check --json", tmp_path).stdout)
    assert result["pass"] == "check" and "7.0" in result["text"]
    assert "autodiff" in run_ebmdsl("compile m.ebm --show all", tmp_path, status=2).stderr
    for line in ("compile m.ebm", "compile m.ebm --show emit -o package"):
        assert "give either -o DIR" in run_ebmdsl(line, tmp_path, status=2).stderr
    assert not (tmp_path / "package").exists()


def test_check_counts_no_nests_for_a_function_too_large_to_fuse(monkeypatch):
    source = "size T\ninput x[T] : real\noutput y[T] : 3\nparam w[3]\nfactor f for t in T: tanh(w[y[t]] * x[t])"
    compilation = ebmdsl.compile(source=source).compilation
    assert compilation.summaries()[0].forward
    monkeypatch.setattr(fusion, "_MOST_TENSORS", 3)
    assert not compilation.summaries()[0].forward and "energy.c" not in compilation.fused_sources("c")


def test_threads_generate_the_native_form_once():
    fused, loads = Fused(None), []
    fused.load_native = lambda: loads.append(time.sleep(0.02)) or {"energy": "a reason"}

    def energy(batch):
        """Stands for a generated function."""

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(c_form, [fused.native(energy)] * 3)) == ["a reason"] * 3
    assert len(loads) == 1
