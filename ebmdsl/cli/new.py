"""`ebmdsl new`: copy a bundled model under a new name."""

import re
from pathlib import Path
from typing import Annotated

import click
from click.shell_completion import CompletionItem

from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import report
from ebmdsl.cli.signature import Argument, Option
from ebmdsl.data.formats.network_source import model_name
from ebmdsl.errors import FileError, UsageError, did_you_mean


def _bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(files.bundled("models").glob("*.ebm"))}


def _descriptions() -> list[tuple[str, str]]:
    """Each bundled model's name, with the first line of its comment."""
    return [(name, files.read_text(path).partition("\n")[0].lstrip("# ")) for name, path in _bundled_models().items()]


def _complete_model(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(name, help=purpose) for name, purpose in _descriptions() if name.startswith(typed)]


def new(
    name: Annotated[Path, Argument("NAME", "The model's name; it goes to NAME.ebm.")],
    start: Annotated[
        str | None, Option("MODEL", "A bundled model; leave it out for a list.", ["--from"], complete=_complete_model)
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Start a model from a bundled one."""
    models = _bundled_models()
    if (source := models.get((start or "").removesuffix(".ebm"))) is None:
        listed = "\n".join(f"  {name:<{max(map(len, models))}}  {purpose}" for name, purpose in _descriptions())
        problem = f"unknown model {start!r}" if start else "say which model to start from, as in --from ocr"
        raise UsageError(f"{problem}; {did_you_mean(start or '', models) or f'these are bundled:{chr(10)}{listed}'}")
    if not name.name:
        raise UsageError("give the new model a name")
    target = name if name.suffix == ".ebm" else name.with_name(f"{name.name}.ebm")
    if target.exists():
        raise FileError(f"{target} is there already; choose another name, or remove it")
    text = re.sub(
        r"^model \w+", f"model {model_name(target.stem)}", files.read_text(source), count=1, flags=re.MULTILINE
    )
    files.write_atomically(target, text.encode())
    report(as_json, {"output": str(target)}, f"wrote {target}; try: ebmdsl check {target}")
