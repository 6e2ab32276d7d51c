"""`ebmdsl compare`: train one model under several losses."""

import json
import sys
import time
from typing import Annotated, Any

from ebmdsl.cli import options
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import Option
from ebmdsl.errors import NumericError, PlanError, UsageError
from ebmdsl.explain.entries import columns
from ebmdsl.learn import preparation

_COLUMNS = ("loss", "optimizer", "epochs", "seconds", "accuracy", "exact_match", "f1", "error")


def compare(
    model: options.AnyModel,
    losses: Annotated[list[str], Option("EXPR", "A loss to try; give several.", ["--loss"])],
    valid: Annotated[
        list[str] | None, Option("FILE|SHARE", "Data to evaluate on, or a share to hold out; by default 0.2.")
    ] = None,
    epochs: options.Epochs = None,
    patience: options.Patience = None,
    weights: options.Weights = None,
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Train under each loss, from the same start, and print their quality and time in one table."""
    samples.require()
    models = [setup.open(model, inference) for _ in losses]
    for candidate, loss in zip(models, losses, strict=True):
        candidate.engine.loss(loss)  # a misspelt one is found before any training
    training, held_out = samples.read(models[0], weights), samples.validation(models[0], valid or ["0.2"])
    if isinstance(held_out, float):
        kept, held = preparation.split_indices(len(training), training.origin.prefix, held_out, inference.seed)
        training, held_out = training[kept], training[held]
    rows: list[dict[str, Any]] = []
    for loss in losses:
        print(loss, file=sys.stderr)
        candidate, start = models.pop(0), time.perf_counter()
        try:
            history = candidate.fit(
                training,
                held_out if patience else None,
                loss,
                None,
                epochs,
                inference.seed,
                patience=patience,
                progress=True,
            )
            spent = {"epochs": len(history), "seconds": time.perf_counter() - start}
            metrics = {name: value for name, value in candidate.evaluate(held_out).items() if name != "loss"}
            rows.append({"loss": loss, "optimizer": history[-1]["optimizer"] if history else None, **spent, **metrics})
        except (NumericError, PlanError, UsageError) as error:  # the other losses may still do well
            if isinstance(error, UsageError) and not rows:
                raise
            rows.append({"loss": loss, "error": str(error).splitlines()[0].removeprefix("error: ")})
    print(json.dumps(rows) if as_json else _table(rows))


def _table(rows: list[dict[str, Any]]) -> str:
    def cell(name: str, value: Any) -> Any:
        return f"{value:.{1 if name == 'seconds' else 4}f}" if isinstance(value, float) else value

    names = [name for name in _COLUMNS if any(row.get(name) is not None for row in rows)]
    lines = [names, *([cell(name, row.get(name)) for name in names] for row in rows)]
    return "\n".join(columns(lines, justify=str.ljust))
