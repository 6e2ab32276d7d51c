"""The examples in the manual run: models compile, and each page's Python and shell blocks run in order."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ebmdsl
from tests.support.commands import run_python
from tests.support.paths import ROOT

PAGES = {"README.md": ROOT / "README.md"} | {
    path.relative_to(ROOT / "docs").as_posix(): path for path in sorted(ROOT.glob("docs/**/*.md"))
}


def blocks_in(path, language):
    return re.findall(f"^```{language}\n(.*?)^```", path.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def blocks(language):
    found = {name: blocks_in(path, language) for name, path in PAGES.items()}
    return [pytest.param(texts, id=name) for name, texts in found.items() if texts]


@pytest.mark.parametrize("sources", blocks("ebm"))
def test_models_compile(sources):
    assert all("Plan: " in ebmdsl.compile(source=source).plan for source in sources)


@pytest.mark.parametrize("programs", blocks("python"))
def test_python_runs(programs, tmp_path):
    assert run_python("-W", "error", "-c", "".join(programs), cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("scripts", blocks("sh"))
def test_commands_run(scripts, tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", "".join(scripts)], cwd=tmp_path, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_the_worked_examples_extend_the_compiler(tmp_path):
    diffs, checks = (blocks_in(PAGES["internals/extending.md"], language) for language in ("diff", "py"))
    for folder in ("ebmdsl", "grammars"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for name, hunk in re.findall(r"^--- (.+)\n((?:(?!--- ).*\n)+)", "".join(diffs), re.MULTILINE):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != mark) for mark in "+-")
        if not old:  # a new file
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch(exist_ok=False)
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert text.count(old) == 1, name
        (tmp_path / name).write_text(text.replace(old, new), encoding="utf-8")
    assert len(checks) == 4
    run_python("-c", "import math, ebmdsl\n" + "".join(checks), cwd=tmp_path)
    # The new operation has no C form, so generated loops must leave it to NumPy.
    run_python("-c", "import math, ebmdsl\n" + checks[0], cwd=tmp_path, EBMDSL_GENERATE="always")


def prose(path):
    return re.sub(r"^```.*?^```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(path):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(path):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_shows_the_bundled_model():
    assert (ROOT / "models/ocr.ebm").read_text() in PAGES["README.md"].read_text(encoding="utf-8")


def test_the_table_of_the_tutorial_has_every_model():
    text = PAGES["paper.md"].read_text(encoding="utf-8")
    assert [path.name for path in ROOT.glob("models/*.ebm") if f"/{path.name})" not in text] == []
