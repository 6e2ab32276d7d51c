"""docs/standalone.md, from the trained file to its C program and its web page; and that library on other platforms."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ebmdsl
from tests.support.paths import ROOT
from tests.support.platforms import MACOS, WINDOWS, cross_build
from tests.support.standalone import WARNINGS, run

# The features of test_platforms.py, so that zig need not build its C library for WebAssembly a second time.
WASM_FLAGS = "-O0 -fno-sanitize=undefined -mexception-handling -Wall -Wextra -Werror"
# What the page's script needs of a browser.
BROWSER = """
import { readFile } from "node:fs/promises";
const elements = { text: { value: VALUE }, entities: {} };
globalThis.document = { getElementById: (id) => elements[id] };
globalThis.fetch = async (path) => new Response(await readFile(path));
await import("./page.mjs");
console.log(elements.entities.textContent);
elements.text.value = "", elements.text.oninput();
"""


def blocks(language):
    return re.findall(f"^```{language}\n(.*?)^```", (ROOT / "docs/standalone.md").read_text("utf-8"), re.DOTALL | re.M)


def shell(script, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def roughly(text):
    """With one digit of each probability, since the rest depend on where training stops."""
    return re.sub(r"(0\.\d)\d+", r"\1", text)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shell(*blocks("sh"), folder := tmp_path_factory.mktemp("manual"))
    return folder


def run_commands(folder, wasm_flags=""):
    for name, language in [("main.c", "c"), ("tagger.mjs", "js")]:
        (folder / name).write_text(*blocks(language), "utf-8")
    (folder / "lib/tagger.wasm").unlink(missing_ok=True)
    for block in blocks("console"):
        commands, printed = "".join(re.findall(r"^\$ (.*\n)", block, re.M)), re.sub(r"(?m)^\$ .*\n", "", block)
        assert roughly(shell(commands.replace(" ZIG=", f" {wasm_flags} ZIG="), folder)) == roughly(printed)


def test_the_commands_print_what_the_page_shows(folder):
    run_commands(folder, f"CFLAGS='{WASM_FLAGS}'")
    assert b"tagger_spans" in (folder / "lib/tagger.wasm").read_bytes()


@pytest.mark.platforms
def test_the_web_page_tags_text(folder):
    run_commands(folder)
    (page,) = blocks("html")
    (script,), (value,) = (
        re.findall(r'<script type="module">(.*)</script>', page, re.S),
        re.findall('value=(".*")', page),
    )
    (folder / "page.mjs").write_text(script, "utf-8")
    (folder / "browser.mjs").write_text(BROWSER.replace("VALUE", value), "utf-8")
    words = value.strip('"').split()
    (answer,) = ebmdsl.load(folder / "tagger.safetensors", "numpy").predict([{"word": words}], spans=True)
    wanted = [f"{kind} {chance:.2f} {' '.join(words[start:stop])}" for start, stop, kind, chance in answer.spans]
    assert len(wanted) == 2 and run(["node", "browser.mjs"], folder).splitlines() == wanted


@pytest.mark.parametrize(("target", "flags"), [(WINDOWS, ["-march=x86_64_v3"]), (MACOS, [])])
def test_the_library_and_its_example_link_for_other_platforms(folder, target, flags):
    sources = [folder / "lib/tagger.c", folder / "lib/tagger_example.c"]
    assert b"cut short or damaged" in cross_build(target, sources, folder / "program", "-O0", *WARNINGS, *flags)
