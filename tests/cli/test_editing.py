"""What helps in writing a model: highlighting, completion, `ebmdsl new`, and notebook cells."""

import json
import os
import re
import subprocess
import sysconfig

import pytest
from IPython.core.interactiveshell import InteractiveShell
from pygments.lexers import get_lexer_by_name
from pygments.token import Error, Keyword, Name, Operator

import ebmdsl
from tests.support.commands import run_ebmdsl, run_python
from tests.support.paths import ROOT

GRAMMAR = (ROOT / "grammars/ebm.lark").read_text(encoding="utf-8")
KEYWORDS = {
    word for found in re.findall(r": /\(?([a-z|]+)\)?\\b/$", GRAMMAR, re.MULTILINE) for word in found.split("|")
}
RULES = json.loads((ROOT / "grammars/ebm.tmLanguage.json").read_text())["patterns"]
RUN_NOTEBOOK = """
import sys, nbclient, nbformat
nbformat.write(nbclient.execute(nbformat.read(sys.argv[1], 4), cwd=".", timeout=300), "ran.ipynb")
"""


def tokens(text):
    return list(get_lexer_by_name("ebm").get_tokens(text))


def test_both_highlighters_know_just_the_keywords_of_the_grammar():
    from ebmdsl import highlight

    assert {*highlight.STATEMENTS, *highlight.CONNECTIVES, *highlight.LOGIC} == KEYWORDS
    keyword_rules = [rule["match"] for rule in RULES if "keyword" in json.dumps(rule)]
    assert {
        word for match in keyword_rules for word in re.findall(r"(?<!\\)\b[a-z]{2,}", re.sub(r"\\[a-z]", " ", match))
    } == KEYWORDS
    for word in KEYWORDS:
        kind, text = tokens(f"{word} x")[0]
        assert text == word and (kind in Keyword or kind in Operator.Word)
        assert any((found := re.match(match, f"{word} x")) and found[1] == word for match in keyword_rules)


def test_every_model_is_highlighted_without_errors():
    for path in ROOT.glob("models/*.ebm"):
        assert [text for kind, text in tokens(path.read_text(encoding="utf-8")) if kind in Error] == [], path
    assert (Name, "size") in tokens("factor f: size * 2") and (Name, "modèle") in tokens("let modèle = 1")


@pytest.mark.parametrize(
    ("typed", "offered"), [("insp", "inspect"), ("new a --from sud", "sudoku"), ("check --backend cu", "cuda")]
)
def test_the_shell_completes_commands_and_values(typed, offered, tmp_path):
    shell = {
        "_EBMDSL_COMPLETE": "bash_complete",
        "COMP_WORDS": f"ebmdsl {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert run_ebmdsl("", cwd=tmp_path, **shell).stdout.split() == [f"plain,{offered}"]


def test_installed_completion_works_in_bash(tmp_path):
    (tmp_path / ".bashrc").write_text("KEPT=yes")
    script = """
        ebmdsl --install-completion >&2 && ebmdsl --install-completion >&2 && source ~/.bashrc
        compopt() { echo files; }
        ask() { COMP_WORDS=(ebmdsl "$@") COMP_CWORD=$# COMPREPLY=(); _ebmdsl_completion ebmdsl; echo ${COMPREPLY[@]}; }
        echo $KEPT; ask predict --latents s; ask compare --valid a
    """
    places = {"HOME": str(tmp_path), "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    result = subprocess.run(["bash", "-c", script], env=os.environ | places, capture_output=True)
    assert result.stdout.split() == [b"yes", b"sum", b"files"], result.stderr
    assert (tmp_path / ".bashrc").read_text().count("source") == 1


def test_new_copies_a_bundled_model_under_a_new_name(tmp_path):
    run_ebmdsl("new my-reader --from ocr", cwd=tmp_path)
    model = ebmdsl.compile(tmp_path / "my-reader.ebm")
    assert (model.name, list(model.params)) == ("my_reader", ["W", "b", "A"])
    assert "is there already" in run_ebmdsl("new my-reader --from hmm", cwd=tmp_path, status=1).stderr
    assert "Handwritten words" in run_ebmdsl("new other", cwd=tmp_path, status=2).stderr


def test_a_cell_defines_a_model_that_shows_as_its_diagram(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell()
    shell.extension_manager.load_extension("ebmdsl")
    shell.user_ns["k"] = 3
    shown = shell.run_cell_magic("ebm", "coin consts={'sides': k}", "const sides = 2\noutput y : sides\nfactor f: y\n")
    assert shown is shell.user_ns["coin"] and shown.marginals([{}])[0]["y"].shape == (3,)
    assert "<svg" in shown._repr_svg_()
    shell.run_cell_magic("ebm", "", "model die\noutput y : 6\n")
    assert shell.user_ns["die"].name == "die"
    assert not shell.run_cell("%%ebm\noutput y : 6\nfactor f: z\n").success
    printed = capsys.readouterr().out
    assert "unknown name 'z'" in printed and "Traceback" not in printed
    shell.history_manager.end_session()


def test_the_tutorial_notebook_runs(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    run_python("-c", RUN_NOTEBOOK, ROOT / "examples/tutorial.ipynb", cwd=tmp_path)
    cells = json.loads((tmp_path / "ran.ipynb").read_text(encoding="utf-8"))["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    kinds, text = [kind for output in outputs for kind in output.get("data", {})], json.dumps(outputs)
    assert (kinds.count("image/svg+xml"), kinds.count("image/png")) == (8, 1)
    assert "lets this model collapse" in text and "16 factor evaluations" in text and "places found: 1.0" in text
    assert float(re.search(r"rose from [\d.]+ to ([\d.]+)", text)[1]) > 0.3
