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
    format = predictions.output_format(samples.path, output, nbest is not None or marginals, as_json)
    if output:
        require_output(output, model, *samples.files)
    opened = setup.open_ready(model, inference)
    dataset, writer = samples.read(opened), predictions.Writer(format, opened, samples.path, samples.bind, output)
    writer.require_fit(dataset)
    answers = opened.predict(dataset, clamp, latents)
    lists = None if nbest is None else opened.nbest(dataset, nbest, clamp)
    content = writer.as_bytes(dataset, answers, lists, opened.marginals(dataset, clamp=clamp) if marginals else None)
    if output:
        files.write_atomically(output, content)
    else:
        sys.stdout.buffer.write(content)
    if format == "image":  # which has no room for these
        report(as_json, figures := {"output": str(output), **predictions.figures(answers[0])}, table(figures, 9))
    if caveat := predictions.caveat(answers):
        warn(caveat)
