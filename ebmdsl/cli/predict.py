"""`ebmdsl predict`: write the best answers, a chunk of the data at a time."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options, predictions
from ebmdsl.cli.output import Part, write_parts
from ebmdsl.cli.results import output_option, report, table
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Option, flag
from ebmdsl.data.formats.chunk import FileChunk
from ebmdsl.distributed.one_pass import map_chunks
from ebmdsl.distributed.shards import Packable
from ebmdsl.errors import warn


def predict(
    model: options.ReadyModel,
    output: Annotated[Path | None, output_option("FILE", "By default, standard output.")] = None,
    nbest: Annotated[int | None, Option("K", "Add the K best answers.")] = None,
    marginals: Annotated[bool, flag("--marginals", "Add each variable's probabilities.")] = False,
    spans: Annotated[bool, flag("--spans", "Add the spans of the tags, each with its probability.")] = False,
    clamp: options.Clamp = False,
    *,
    samples: Samples,
    scheduler: options.Scheduler = None,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Write the best answer for each sample."""
    if output:
        files.require_writable(output, [model, *samples.files, *setup.files])
    opened = setup.open_ready(model, inference)
    writer = predictions.Writer.of(opened, samples, output, nbest is not None or marginals or spans, as_json)
    data = samples.stream(opened) if samples.paths and writer.format != "image" else samples.read(opened)
    work, summary = functools.partial(_answer, writer, clamp, nbest, marginals, spans), predictions.Summary()

    def parts() -> Iterator[Part]:
        for part, part_summary in map_chunks(opened, data, work, scheduler):
            summary.add(part_summary)
            yield part

    with files.atomic_writer(output) if output else contextlib.nullcontext(sys.stdout.buffer.write) as write:
        write_parts(parts(), writer.format, output.name if output else None, write)
    if writer.format == "image":  # an image cannot hold the energy, so it is printed
        report(as_json, figures := {"output": str(output), **(summary.first or {})}, table(figures, 9))
    if summary.caveat:
        warn(summary.caveat)


def _answer(
    writer: predictions.Writer, clamp: bool, nbest: int | None, marginals: bool, spans: bool, piece: Packable
) -> tuple[Part, predictions.Summary]:
    """Predict and encode one chunk of the data. This may run on a Dask worker."""
    model, dataset = writer.model, piece.pack()
    writer.require_fit(dataset)
    answers = model.predict(dataset, clamp, spans=spans)
    nbest_lists = None if nbest is None else model.nbest(dataset, nbest, clamp)
    probabilities = model.marginals(dataset, clamp=clamp) if marginals else None
    part = writer.as_part(piece if isinstance(piece, FileChunk) else None, dataset, answers, nbest_lists, probabilities)
    return part, predictions.Summary.of(answers)
