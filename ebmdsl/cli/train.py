"""`ebmdsl train`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import ebmdsl
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report, require_output, table
from ebmdsl.learn.settings import OPTIMIZERS
from ebmdsl.learn.stochastic import SCHEDULES
from ebmdsl.runtime.inference.options import Inference


@options.with_inference
def train(
    model: options.AnyModel,
    output: Annotated[Path, output_option("FILE", "The trained file, such as m.safetensors.")],
    inference: Inference,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    valid: Annotated[
        str | None, typer.Option(metavar="FILE|SHARE", help="Data to validate on, or a share to hold out.")
    ] = None,
    loss: options.Loss = None,
    optimizer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(OPTIMIZERS)}; by default, one that suits the loss."),
    ] = None,
    epochs: options.Epochs = None,
    patience: options.Patience = None,
    weights: options.Weights = None,
    start: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Copy the parameters that this trained file shares.")
    ] = None,
    freeze: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A parameter to leave as it is.")] = None,
    learning_rate: Annotated[float | None, typer.Option(metavar="X", help="By default found by trial.")] = None,
    rate_schedule: Annotated[str | None, typer.Option(metavar="NAME", help=f"One of {', '.join(SCHEDULES)}.")] = None,
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="The samples in a minibatch.")] = None,
    average: Annotated[bool | None, typer.Option(help="Keep the mean of the steps' parameters.")] = None,
    stop_at: Annotated[
        float | None, typer.Option(metavar="X", help="The relative gain or duality gap at which lbfgs or bcfw stops.")
    ] = None,
    skip_impossible: Annotated[
        bool, typer.Option("--skip-impossible", help="Leave out samples whose labels are forbidden, and count them.")
    ] = False,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train a model, and save it."""
    samples = options.Samples.of(paths, inputs, bind, columns)
    require_output(output, *samples.files, None if options.is_trained(model) else model, Path(valid) if valid else None)
    opened = options.open_model(model, settings, backend, dtype, threads, inference)
    training, held_out = samples.read(opened, weights), samples.validation(opened, valid)
    history: list[dict[str, Any]] = []
    tuning: dict[str, Any] = {"patience": patience, "start": start, "freeze": freeze or (), "tolerance": stop_at}
    tuning |= {
        "learning_rate": learning_rate,
        "rate_schedule": rate_schedule,
        "batch_size": batch_size,
        "average": average,
        "skip_impossible": skip_impossible,
    }
    try:
        opened.fit(training, held_out, loss, optimizer, epochs, seed, **tuning, progress=True, callback=history.append)
    except (ebmdsl.NumericError, KeyboardInterrupt):
        if history:  # under another name, since the output may be an earlier run's finished model
            partial = output.with_name(f"{output.stem}.partial{output.suffix}")
            opened.save(partial)
            print(f"saved the parameters of epoch {len(history)} in {partial}", file=sys.stderr)
        raise
    opened.save(output)
    last = next((record for record in history if record.get("kept")), history[-1] if history else {})
    result = {"output": str(output), "epochs": len(history), **{key: last.get(key) for key in ("objective", "seconds")}}
    result |= {key: last[key] for key in ("optimizer", "gap") if key in last} | (
        {"kept": last["epoch"]} if "kept" in last else {}
    )
    validation = {f"valid {name}": value for name, value in last.get("valid", {}).items()}
    report(as_json, result | {"valid": last.get("valid"), "history": history}, table(result | validation))
