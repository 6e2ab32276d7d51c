"""The `ebmdsl` command. Results go to standard output, and progress, warnings and errors to standard error."""

import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

import ebmdsl
from ebmdsl import files
from ebmdsl.cli import options, predictions
from ebmdsl.cli.check import check
from ebmdsl.cli.compare import compare
from ebmdsl.cli.doctor import doctor
from ebmdsl.cli.explain import explain, inspect
from ebmdsl.cli.new import new
from ebmdsl.cli.plot import plot
from ebmdsl.cli.render import render
from ebmdsl.cli.results import output_option, report, require_output, score_tables, table
from ebmdsl.cli.solve import solve
from ebmdsl.cli.train import train
from ebmdsl.errors import EbmError, EbmWarning, ModelError, UsageError, warn
from ebmdsl.runtime.inference.options import Inference

app = typer.Typer(
    help="Compile, train and draw energy-based models.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
    output: Annotated[Path, output_option("DIR", "Where the model, its data and its diagram go.")] = Path(
        "ebmdsl-demo"
    ),
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train, evaluate and draw a bundled model; needs no files."""
    from ebmdsl.cli.demo import run_demo

    report(as_json, *run_demo(output, backend, dtype or "float32", threads, seed))


app.command()(new)
app.command()(check)


@app.command()
@options.with_inference
def compile(
    model: options.AnyModel,
    output: Annotated[Path, output_option("DIR", "The package's folder; its name is what you import.")],
    inference: Inference,
    settings: options.Set = None,
    backend: options.Backend = "auto",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Write an importable package that runs without the compiler."""
    options.open_model(model, settings, backend, dtype, threads, inference).write_package(output)
    report(as_json, {"output": str(output)}, f"wrote the package {output}")


app.command()(render)
app.command()(train)
app.command()(compare)
app.command()(plot)


@app.command()
@options.with_inference
def predict(
    model: options.ReadyModel,
    inference: Inference,
    paths: options.Data = None,
    inputs: options.Inputs = None,
    output: Annotated[Path | None, output_option("FILE", "By default, standard output.")] = None,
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
        require_output(output, model, *samples.files)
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
        report(as_json, figures := {"output": str(output), **predictions.figures(answers[0])}, table(figures, 9))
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
    """Report accuracy, exact matches, the mean loss, and precision, recall and F1 for each label."""
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, threads, inference))
    figures = opened.evaluate(options.Samples.of(paths, inputs, bind, columns).read(opened), loss, latents, True)
    overall = {name: value for name, value in figures.items() if name not in ("labels", "spans")}
    report(as_json, figures, "\n\n".join([table(overall), *score_tables(figures)]))


@app.command()
def export(
    model: options.ReadyModel,
    output: Annotated[Path, output_option("FILE", "The .uai file.")],
    paths: options.Data = None,
    inputs: options.Inputs = None,
    sample: options.Sample = 0,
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
    require_output(output, model, *samples.files)
    opened = options.require_ready(model, options.open_model(model, settings, backend, dtype, None, Inference()))
    result = opened.export(samples.read(opened), output, sample, clamp)
    lines = [f"wrote {' and '.join(result[key] for key in ('output', 'evidence') if key in result)}"]
    lines.append(f"Each table is shifted, so that energy = {result['shift']!r} - ln(product of the tables).")
    lines += [
        f"{name}: variables {first} to {end - 1}" for name, (first, end) in result["variables"].items() if end > first
    ]
    report(as_json, result, "\n".join(lines))


app.command()(explain)
app.command()(inspect)
app.command()(solve)
app.command()(doctor)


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
