"""`ebmdsl demo`: read words from noisy letter images, with and without links between letters."""

import string
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

import ebmdsl
from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.data.formats import jsonl
from ebmdsl.errors import FileError, warn
from ebmdsl.runtime.arguments import valid_integer

# The letters a to z. Each is five rows of three pixels, and a row is an octal digit.
_GLYPHS = (
    "25755 65656 34443 65556 74647 74644 34553 55755 72227 11152 55655 44447 57755 "
    "65555 25552 65644 25573 65655 34216 72222 55557 55552 55775 55255 55222 71247"
)
# The words that samples are drawn from.
_WORDS = (
    "energy model factor graph chain label letter margin learning training inference gradient sample weight "
    "minimum question answer network pattern picture machine vision speech writing reading thinking function "
    "surface contrast quickly jumping puzzle example between through together nothing morning evening country"
)
_FLIP_PROBABILITY = 0.12
_TRAINING_WORDS, _TEST_WORDS = 400, 300


def make_words(count: int, random: np.random.Generator) -> list[dict[str, Any]]:
    """Samples for the model `letters`: random words, as 5 x 3 images of their letters with some pixels flipped."""
    pixels = [[int(row) >> bit & 1 for row in glyph for bit in (2, 1, 0)] for glyph in _GLYPHS.split()]
    images = dict(zip(string.ascii_lowercase, pixels, strict=True))
    samples = []
    for word in random.choice(_WORDS.split(), count).tolist():
        clean = np.array([images[letter] for letter in word])
        noisy = clean ^ (random.random(clean.shape) < _FLIP_PROBABILITY)
        samples.append({"image": noisy.tolist(), "letter": list(word)})
    return samples


def demo(
    folder: Annotated[Path, output_option("DIR", "Where the model, its data and its diagram go.")] = Path(
        "ebmdsl-demo"
    ),
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train, evaluate and draw a bundled model; needs no files."""
    random = np.random.default_rng(valid_integer("seed", seed, 0))
    training, test = make_words(_TRAINING_WORDS, random), make_words(_TEST_WORDS, random)
    source = files.bundled("models/letters.ebm")
    plain, linked = (ebmdsl.compile(source, backend, dtype or "float32", threads, {"links": links}) for links in (0, 1))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"{folder}: cannot make this folder: {error.strerror}") from None
    for model in (plain, linked):
        model.fit(training, epochs=60, seed=seed, progress=True)
    contents = {source.name: source.read_bytes(), "letters.safetensors": linked.engine.to_bytes()}
    contents |= {"train.jsonl": jsonl.write(training).encode(), "test.jsonl": jsonl.write(test).encode()}
    for name, content in contents.items():
        if not (path := folder / name).exists():
            files.write_atomically(path, content)
        elif files.read_bytes(path) != content:
            warn(f"{path} is kept as it was, though it differs from this run's; remove it, or name another folder")
    diagram = linked.render(folder / "letters.svg")
    without, with_links = plain.evaluate(test), linked.evaluate(test)
    lines = [
        f"Trained on {len(training)} words of noisy letter images, on the {linked.backend} back end.",
        *_example(test, plain.predict(test), linked.predict(test)),
        "",
        f"On {len(test)} new images   letters right   words right",
        f"  without links     {without['accuracy']:13.1%}   {without['exact_match']:11.1%}",
        f"  with links        {with_links['accuracy']:13.1%}   {with_links['exact_match']:11.1%}",
        "",
        f"The model, its data and its diagram, {Path(diagram).name}, are in {folder}. Next, try:",
        f"  ebmdsl check {folder / source.name}",
        f"  ebmdsl eval {folder / 'letters.safetensors'} --data {folder / 'test.jsonl'}",
    ]
    report(as_json, {"without_links": without, "with_links": with_links, "diagram": str(diagram)}, "\n".join(lines))


def _example(samples: Sequence[Any], plain: Sequence[Any], linked: Sequence[Any]) -> list[str]:
    """Lines that show the first word that only the model with links, or pairwise factors, reads correctly."""
    corrected = (
        (sample, wrong)
        for sample, wrong, right in zip(samples, plain, linked, strict=True)
        if wrong["letter"] != right["letter"] == sample["letter"]
    )
    if (first := next(corrected, None)) is None:
        return []
    sample, wrong = first
    rows = np.array([" ", "#"])[np.reshape(sample["image"], (-1, 5, 3)).swapaxes(0, 1)]
    lines = ["", *(" " * 20 + "  ".join(map("".join, row)).rstrip() for row in rows)]
    for title, answer in (("without links", wrong), ("with links", sample)):
        lines.append(f"  {title:<18} {'    '.join(answer['letter'])}")
    return lines
