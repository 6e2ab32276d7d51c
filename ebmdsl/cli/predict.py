"""`ebmdsl predict`."""

import sys
from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options, predictions
from ebmdsl.cli.results import output_option, report, require_output, table
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Option, flag
from ebmdsl.errors import warn


def predict(
    model: options.ReadyModel,
    output: Annotated[Path | None, output_option("FILE", "By default, standard output.")] = None,
    nbest: Annotated[int | None, Option("K", "Add the K best answers.")] = None,
    marginals: Annotated[bool, flag("--marginals", "Add each variable's probabilities.")] = False,
    clamp: options.Clamp = False,
    latents: options.Latents = "min",
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Write the best answer for each sample."""
    if output:
        require_output(output, model, *samples.files)
    opened = setup.open_ready(model, inference)
    writer = predictions.Writer.of(opened, samples, output, nbest is not None or marginals, as_json)
    piece = next(opened._pieces(samples.path, samples.reading)) if samples.path else None
    dataset = piece.pack() if piece else samples.read(opened)
    writer.require_fit(dataset)
    answers = opened.predict(dataset, clamp, latents)
    lists = None if nbest is None else opened.nbest(dataset, nbest, clamp)
    odds = opened.marginals(dataset, clamp=clamp) if marginals else None
    content = writer.as_bytes(piece, dataset, answers, lists, odds)
    if output:
        files.write_atomically(output, content)
    else:
        sys.stdout.buffer.write(content)
    if writer.format == "image":  # which has no room for these
        report(as_json, figures := {"output": str(output), **predictions.figures(answers[0])}, table(figures, 9))
    if caveat := predictions.caveat(answers):
        warn(caveat)
