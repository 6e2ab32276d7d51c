"""`ebmdsl explain` and `ebmdsl inspect`."""

from typing import Annotated

import typer

from ebmdsl.cli import options
from ebmdsl.cli.results import report
from ebmdsl.runtime.inference.options import Inference

Top = Annotated[int, typer.Option(metavar="N", help="How many weights to list.")]


@options.with_inference
def explain(
    model: options.ReadyModel,
    inference: Inference,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    sample: options.Sample = 0,
    top: Top = 10,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Show one sample's energy by factor and by feature, for the prediction and the truth."""
    samples = options.Samples.of(paths, inputs, bind, columns)
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, None, inference))
    result = opened.explain(samples.read(opened), sample, top)
    report(as_json, result, str(result))


def inspect(
    model: options.AnyModel, top: Top = 10, settings: options.Set = None, as_json: options.Json = False
) -> None:
    """Show a trained file's source, settings, sizes and strongest weights."""
    result = options.open_model(model, settings, "numpy", None, None, Inference()).inspect(top)
    report(as_json, result, str(result))
