"""The `ebmdsl` command. Results go to standard output, and progress, warnings and errors to standard error."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import ebmdsl
from ebmdsl import files
from ebmdsl.cli import options, predictions
from ebmdsl.cli.compare import compare
from ebmdsl.cli.solve import solve
from ebmdsl.errors import Diagnostic, EbmError, EbmWarning, ModelError, UsageError, warn
from ebmdsl.learn import gradient_check
from ebmdsl.learn.settings import OPTIMIZERS
from ebmdsl.learn.stochastic import SCHEDULES
from ebmdsl.plan.describe import Plan
from ebmdsl.runtime.inference.options import Inference

app = typer.Typer(
    help="Compile, train and draw energy-based models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _output(metavar: str, help: str) -> Any:
    return typer.Option("-o", "--output", metavar=metavar, help=help)


def _report(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    print(json.dumps(result) if as_json else text)


def _table(figures: Mapping[str, Any], digits: int = 6) -> str:
    shown = {name: f"{value:.{digits}g}" if isinstance(value, float) else value for name, value in figures.items()}
    return "\n".join(f"{name:<18}{value}" for name, value in shown.items() if value is not None)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ebmdsl {ebmdsl.__version__}")
        raise typer.Exit


@app.callback()
def _before_any(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(
    output: Annotated[Path, _output("DIR", "Where the model, its data and its diagram go.")] = Path("ebmdsl-demo"),
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train, evaluate and draw a bundled model; needs no files."""
    from ebmdsl.cli.demo import run_demo

    _report(as_json, *run_demo(output, backend, dtype or "float32", threads, seed))


@app.command()
@options.with_inference
def check(
    model: options.AnyModel,
    inference: Inference,
    loss: options.Loss = None,
    gradients: Annotated[
        bool, typer.Option("--gradients", help="Test the derived gradients against finite differences.")
    ] = False,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Report errors and warnings, and the inference plan in plain words; with data, the plan for those samples."""
    try:
        with warnings.catch_warnings(action="ignore", category=EbmWarning):  # the plan holds them
            opened = options.open_model(model, settings, backend, dtype, None, inference)
    except ModelError as error:
        if as_json:
            print(json.dumps({"ok": False, "errors": list(map(_as_record, error.diagnostics)), "warnings": []}))
        raise
    data = options.Samples.of(paths, inputs, bind, columns).read(opened) if paths or inputs else None
    text = plan = opened.plan_for(data, loss)
    found = list(map(_as_record, opened._warnings(loss)))
    result = {"ok": True, "errors": [], "warnings": found, "model": opened.name, "plan": plan}
    if gradients:
        errors = result["gradients"] = opened.check_gradients(data, loss)
        verdicts = {
            name: f"{e:.1e}  {'ok' if e < gradient_check.TOLERANCE else 'DIFFERS'}" for name, e in errors.items()
        }
        result["ok"] = all(error < gradient_check.TOLERANCE for error in errors.values())
        text = Plan(
            f"{plan}\n\nGradients: the relative error against finite differences\n{_table(verdicts) or 'no parameters'}"
        )
    _report(as_json, result, text)
    if not result["ok"]:
        raise typer.Exit(1)


def _as_record(diagnostic: Diagnostic) -> dict[str, Any]:
    span = diagnostic.span
    place = {"file": span.source.name, "line": span.line, "column": span.column} if span else {}
    return {**place, "message": diagnostic.message, "hint": diagnostic.hint}


@app.command()
@options.with_inference
def compile(
    model: options.AnyModel,
    output: Annotated[Path, _output("DIR", "The package's folder; its name is what you import.")],
    inference: Inference,
    settings: options.Set = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write an importable package that runs without the compiler."""
    options.open_model(model, settings, backend, dtype, threads, inference).write_package(output)
    _report(as_json, {"output": str(output)}, f"wrote the package {output}")


@app.command()
def render(
    model: options.AnyModel,
    output: Annotated[Path | None, _output("FILE", "An .svg, .png, .pdf or .dot file; by default MODEL.svg.")] = None,
    settings: options.Set = None,
    as_json: options.Json = False,
) -> None:
    """Draw the factor graph."""
    from ebmdsl.draw.render import render

    written = render(options.open_graph(model, settings), output or Path(f"{model.stem}.svg"))
    _report(as_json, {"output": str(written)}, f"wrote {written}")


@app.command()
@options.with_inference
def train(
    model: options.AnyModel,
    output: Annotated[Path, _output("FILE", "The trained file, such as m.safetensors.")],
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
    _require_output(
        output, *samples.files, None if options.is_trained(model) else model, Path(valid) if valid else None
    )
    opened = options.open_model(model, settings, backend, dtype, threads, inference)
    training, held_out = samples.read(opened, weights), samples.validation(opened, valid)
    history: list[dict[str, Any]] = []
    tuning: dict[str, Any] = {"patience": patience, "start": start, "freeze": freeze or (), "tolerance": stop_at}
    tuning |= {
        "learning_rate": learning_rate,
        "rate_schedule": rate_schedule,
        "batch_size": batch_size,
        "average": average,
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
    _report(as_json, result | {"valid": last.get("valid"), "history": history}, _table(result | validation))


def _require_output(output: Path, *inputs: Path | None) -> None:
    files.require_writable(output)
    if output.is_file() and any(path and path.exists() and output.samefile(path) for path in inputs):
        raise UsageError(f"{output} is one of the inputs; write to another file")


@app.command()
@options.with_inference
def predict(
    model: options.ReadyModel,
    inference: Inference,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, _output("FILE", "By default, standard output.")] = None,
    nbest: Annotated[int | None, typer.Option(metavar="K", help="Add the K best answers.")] = None,
    marginals: Annotated[bool, typer.Option("--marginals", help="Add each variable's probabilities.")] = False,
    clamp: Annotated[bool, typer.Option("--clamp", help="Hold the labels that the data gives fixed.")] = False,
    latents: options.Latents = "min",
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Write the best answer for each sample."""
    samples = options.Samples.of(paths, inputs, bind, columns)
    format = predictions.output_format(samples.path, output, nbest is not None or marginals, as_json)
    if output:
        _require_output(output, model, *samples.files)
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, threads, inference))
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
        _report(as_json, figures := {"output": str(output), **predictions.figures(answers[0])}, _table(figures, 9))
    if caveat := predictions.caveat(answers):
        warn(caveat)


@app.command("eval")
@options.with_inference
def evaluate(
    model: options.ReadyModel,
    inference: Inference,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    loss: options.Loss = None,
    latents: options.Latents = "min",
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Report accuracy, exact matches, the mean loss, and F1 over spans for BIO tags."""
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, threads, inference))
    figures = opened.evaluate(options.Samples.of(paths, inputs, bind, columns).read(opened), loss, latents)
    _report(as_json, figures, _table(figures))


@app.command()
def export(
    model: options.ReadyModel,
    output: Annotated[Path, _output("FILE", "The .uai file.")],
    paths: options.Data = None,
    inputs: options.Inputs = None,
    sample: Annotated[int, typer.Option(metavar="N", help="Which one, counted from 0.")] = 0,
    clamp: Annotated[bool, typer.Option("--clamp", help="Write its labels as evidence, to FILE.evid.")] = False,
    settings: options.Set = None,
    bind: options.Bind = None,
    columns: options.Columns = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    as_json: options.Json = False,
) -> None:
    """Write one sample's factor graph as a UAI file."""
    samples = options.Samples.of(paths, inputs, bind, columns)
    _require_output(output, model, *samples.files)
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, None, Inference()))
    result = opened.export(samples.read(opened), output, sample, clamp)
    lines = [f"wrote {' and '.join(result[key] for key in ('output', 'evidence') if key in result)}"]
    lines.append(f"Each table is shifted, so that energy = {result['shift']!r} - ln(product of the tables).")
    lines += [
        f"{name}: variables {first} to {end - 1}" for name, (first, end) in result["variables"].items() if end > first
    ]
    _report(as_json, result, "\n".join(lines))


app.command()(compare)
app.command()(solve)


def main() -> None:
    """Exits with 0, with 1 for a fault in the model or data, or with 2 for wrong usage."""
    with contextlib.suppress(AttributeError):  # a name in any script must print in any locale
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with warnings.catch_warnings(action="always", category=EbmWarning):
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            try:
                app(prog_name="ebmdsl")
            finally:
                sys.stdout.flush()
        except EbmError as error:
            print(error if isinstance(error, ModelError) else f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        except MemoryError:
            sys.exit("error: there is not enough memory for this model and data")
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try to flush again
            sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: {error}")
