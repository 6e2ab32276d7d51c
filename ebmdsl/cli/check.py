"""`ebmdsl check`: report a model's errors, warnings and inference plan."""

import json
import sys
import warnings
from typing import Annotated, Any

from ebmdsl.cli import options
from ebmdsl.cli.results import report, table
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import flag
from ebmdsl.errors import Diagnostic, EbmWarning, ModelError
from ebmdsl.learn import gradient_check


def check(
    model: options.AnyModel,
    loss: options.Loss = None,
    gradients: Annotated[bool, flag("--gradients", "Test the derived gradients against finite differences.")] = False,
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Report errors and warnings, and the inference plan in plain words; with data, the plan for those samples."""
    try:
        with warnings.catch_warnings(action="ignore", category=EbmWarning):  # the plan holds them
            opened = setup.open(model, inference)
    except ModelError as error:
        if as_json:
            print(json.dumps({"ok": False, "errors": list(map(_as_record, error.diagnostics)), "warnings": []}))
        raise
    data = samples.read(opened) if samples.are_given else None
    plan, diagnostics = opened.plan_and_warnings(data, loss)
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
        sys.exit(1)


def _as_record(diagnostic: Diagnostic) -> dict[str, Any]:
    span = diagnostic.span
    place = {"file": span.source.name, "line": span.line, "column": span.column} if span else {}
    return {**place, "message": diagnostic.message, "hint": diagnostic.hint}
