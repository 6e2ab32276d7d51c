"""`ebmdsl import`: write a network's file as a model."""

from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report
from ebmdsl.data.formats.by_suffix import network_name, read_network
from ebmdsl.data.formats.network_source import NetworkSource
from ebmdsl.errors import FileError, UsageError, warn


def import_(
    path: options.NetworkFile,
    output: Annotated[Path | None, output_option("FILE", "The .ebm file; by default, the network's name.")] = None,
    table_order: options.TableOrder = None,
    as_json: options.Json = False,
) -> None:
    """Write a BIF or UAI file as a model that can be trained, drawn and edited."""
    target = output or Path(f"{network_name(path)}.ebm")
    if target.suffix != ".ebm":
        raise UsageError(f"{target}: a model's file ends in .ebm")
    if target.exists():
        raise FileError(f"{target} is there already; choose another name, or remove it")
    files.require_writable(target)
    network = read_network(path, table_order)
    model = NetworkSource(network, target.stem)
    files.write_atomically(target, str(model).encode())
    if network.children and not model.is_bayesian:
        warn(f"{path}: some rows do not add up to 1, or the arcs form a cycle, so it is written as a Markov network")
    renamed = {old: new for old, new in zip(network.names, model.variables, strict=False) if old != new}
    if renamed:
        old, new = next(iter(renamed.items()))
        others = f", and {len(renamed) - 1} more have new names" if len(renamed) > 1 else ""
        warn(f"the variable {old!r} is {new} in the model{others}; --bind maps such names to those in your data")
    kind = "Bayesian" if model.is_bayesian else "Markov"
    text = f"wrote {target}, a {kind} network of {len(model.variables)} variables; try: ebmdsl check {target}"
    report(as_json, {"output": str(target), "bayesian": model.is_bayesian, "renamed": renamed}, text)
