"""`ebmdsl check`."""

import json
import warnings
from typing import Annotated, Any

import typer

from ebmdsl.cli import options
from ebmdsl.cli.results import report, table
from ebmdsl.errors import Diagnostic, EbmWarning, ModelError
from ebmdsl.learn import gradient_check
from ebmdsl.runtime.inference.options import Inference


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
    plan, diagnostics = opened._plan_and_warnings(data, loss)
    text, found = str(plan), list(map(_as_record, diagnostics))
    result = {"ok": True, "errors": [], "warnings": found, "model": opened.name, "plan": plan}
    if gradients:
        errors = result["gradients"] = opened.check_gradients(data, loss)
        verdicts = {
            name: f"{e:.1e}  {'ok' if e < gradient_check.TOLERANCE else 'DIFFERS'}" for name, e in errors.items()
        }
        result["ok"] = all(error < gradient_check.TOLERANCE for error in errors.values())
        text += f"\n\nGradients: the relative error against finite differences\n{table(verdicts) or 'no parameters'}"
    report(as_json, result, text)
    if not result["ok"]:
        raise typer.Exit(1)


def _as_record(diagnostic: Diagnostic) -> dict[str, Any]:
    span = diagnostic.span
    place = {"file": span.source.name, "line": span.line, "column": span.column} if span else {}
    return {**place, "message": diagnostic.message, "hint": diagnostic.hint}
