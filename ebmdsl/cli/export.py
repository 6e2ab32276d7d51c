"""`ebmdsl export`: write one sample's factor graph for other solvers."""

from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import flag


def export(
    model: options.ReadyModel,
    output: Annotated[Path, output_option("FILE", "The .uai or .bif file.")],
    sample: options.Sample = 0,
    clamp: Annotated[bool, flag("--clamp", "Write its labels as evidence, to FILE.evid.")] = False,
    *,
    samples: Samples,
    setup: Setup,
    as_json: options.Json = False,
) -> None:
    """Write one sample's factor graph as a UAI file, or as BIF if it is a Bayesian network."""
    for target in [output, Path(f"{output}.evid")] if clamp else [output]:
        files.require_writable(target, [model, *samples.files, *setup.files])
    opened = setup.open_ready(model)
    result = opened.export(samples.read(opened), output, sample, clamp)
    lines = [f"wrote {' and '.join(result[key] for key in ('output', 'evidence') if key in result)}"]
    if "shift" in result:
        lines.append(f"Each table is shifted, so that energy = {result['shift']!r} - ln(product of the tables).")
        lines += [f"{name}: variables {a} to {end - 1}" for name, (a, end) in result["variables"].items() if end > a]
    report(as_json, result, "\n".join(lines))
