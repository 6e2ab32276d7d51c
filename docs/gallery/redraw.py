"""Writes docs/gallery.md, its pictures and docs/ocr.svg. `make gallery` runs it; it needs no data files."""

import itertools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import ebmdsl
from ebmdsl.cli.demo import make_words

FOLDER = Path(__file__).resolve().parent
MODELS = FOLDER.parents[1] / "models"
COLUMNS = 3
PUZZLE = "53..7.... 6..195... .98....6. 8...6...3 4..8.3..1 7...2...6 .6....28. ...419..5 ....8..79"


def model(name: str, **consts: Any) -> ebmdsl.Model:
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, threads=1)


def views() -> Iterator[tuple[str, str, ebmdsl.Model, dict[str, Any]]]:
    """A heading, the options of `ebmdsl render`, the model, and the same options for Python."""
    random = np.random.default_rng(0)
    letters = model("letters")
    letters.fit(make_words(300, random), epochs=40)
    word = [own for own in make_words(200, random) if len(own["letter"]) == 5][2:3]
    yield "A chain, unrolled", "--size T=4 --legend", model("hmm"), {"sizes": {"T": 4}, "legend": True}
    yield "An answer, with marginals and energies", "--data FILE", letters, {"data": word}
    yield "The dark theme", "--data FILE --theme dark", letters, {"data": word, "theme": "dark"}
    figure19 = model("figure19")
    figure19.params["D"] = random.normal(size=(2, 3))
    options = {"view": "trellis", "data": [{"x": [1, -0.5]}]}
    yield "The trellis of the tutorial's figure 19", "--view trellis --data FILE", figure19, options
    yield "A junction tree", "--view junction", model("parity_code"), {"view": "junction"}
    options = {"data": [{"noisy": random.normal(size=(40, 60))}], "start": {"H": 20, "W": 30}, "limit": 3}
    yield "Part of a grid", "--data FILE --start H=20 --start W=30 --limit 3", model("restoration"), options
    clues = [[None if digit == "." else int(digit) for digit in row] for row in PUZZLE.split()]
    options = {"data": [{"cell": clues}], "clamp": True}
    yield "A graph too dense to draw whole", "--data FILE --clamp", model("sudoku"), options
    options = {"data": [{"a": np.c_[[0, 1, 2, 3, 2, 1, 0]], "b": np.c_[[0.2, 2.1, 2.8, 0.5]]}]}
    yield "A lattice with its best path", "--set dimensions=1 --data FILE", model("warp", dimensions=1), options
    options = {"data": [{"base": "GGAAACCAGAAAC"}], "answer": True}
    yield "A chart's best derivation", "--data FILE --answer", model("rna"), options
    words = {"form": ["the", "old", "dog", "chased", "a", "cat"], "upos": ["DET", "ADJ", "NOUN", "VERB", "DET", "NOUN"]}
    words |= {"head": [3, 3, 4, 0, 6, 4], "deprel": ["det", "amod", "nsubj", "root", "det", "obj"]}
    (parser := model("parser")).fit([words], epochs=3)
    yield "A dependency tree", "--data FILE", parser, {"data": [words]}


def named_views() -> Iterator[tuple[str, str, str, str, dict[str, Any]]]:
    """A picture's name, a heading, the options of `ebmdsl render`, a model's name, and the same options for Python."""
    options: dict[str, Any] = {"view": "directed", "math": True}
    yield "directed", "A directed graph", "--view directed --math", "hmm", options
    yield "undirected", "An undirected graph", "--view undirected", "denoise", {"view": "undirected"}
    flags = r"--size T=4 --math --label 'emit=$\phi$' --label 'link=$\psi$' --hide title --hide caption"
    options = {"sizes": {"T": 4}, "math": True, "labels": {"emit": r"$\phi$", "link": r"$\psi$"}}
    yield "math", "Mathematics", flags, "ocr", options | {"hide": ["title", "caption"]}
    yield "layers", "Two layers", "--view unrolled --limit 6", "boltzmann", {"view": "unrolled", "limit": 6}
    yield "tanner", "A Tanner graph", "--view unrolled", "parity_code", {"view": "unrolled"}
    for name in ("regressor", "siamese", "two_nets", "digits", "reader", "hybrid"):
        yield (
            f"architecture_{name}",
            f"The architecture of {name}",
            "--view architecture",
            name,
            {"view": "architecture"},
        )


def main() -> None:
    warnings.simplefilter("ignore", ebmdsl.EbmWarning)
    if Path(model("ocr").render(FOLDER.parent / "ocr.svg")).suffix != ".svg":
        (FOLDER.parent / "ocr.dot").unlink()
        raise SystemExit('the gallery needs Graphviz: pip install ".[draw]"')
    for old in FOLDER.glob("*.svg"):
        old.unlink()
    lines = [
        "# Gallery",
        "",
        "`make gallery` writes this page and its pictures. [Diagrams](diagrams.md) explains them.",
    ]
    pictures = [(f"view_{number}", *view) for number, view in enumerate(views(), 1)]
    pictures += [
        (picture, heading, flags, model(name), options) for picture, heading, flags, name, options in named_views()
    ]
    for picture, heading, flags, drawn, options in pictures:
        drawn.render(FOLDER / f"{picture}.svg", **options)
        lines += ["", f"## {heading}", "", f"[{drawn.name}](../models/{drawn.name}.ebm), with `{flags}`:"]
        lines += ["", f"![{heading}](gallery/{picture}.svg)"]
    cells = []
    for path in sorted(MODELS.glob("*.ebm")):
        model(path.stem).render(FOLDER / f"{path.stem}.svg")
        cells.append(f"[![{path.stem}](gallery/{path.stem}.svg)](../models/{path.name})")
    lines += ["", "## Every bundled model", "", "Each picture leads to its source.", ""]
    lines += ["|" + " |" * COLUMNS, "|" + ":-:|" * COLUMNS]
    lines += [f"| {' | '.join(row)} |" for row in itertools.zip_longest(*[iter(cells)] * COLUMNS, fillvalue="")]
    (FOLDER.parent / "gallery.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
