"""`ebmdsl train`: fit a model, keeping a checkpoint until the trained file is saved."""

from pathlib import Path
from typing import Annotated

from ebmdsl import files
from ebmdsl.cli import options
from ebmdsl.cli.results import output_option, report, table
from ebmdsl.cli.samples import Samples, Spread
from ebmdsl.cli.setup import Setup
from ebmdsl.cli.signature import flag
from ebmdsl.cli.training import Training, require_no_data
from ebmdsl.errors import UsageError
from ebmdsl.learn.checkpoint import is_plain_model


def train(
    model: options.AnyModel,
    output: Annotated[Path, output_option("FILE", "The trained file, such as m.safetensors.")],
    *,
    samples: Samples,
    training: Training,
    spread: Spread,
    resume: Annotated[bool, flag("--resume", "Go on from the checkpoint of a run that was cut off.")] = False,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Train a model, and save it."""
    samples.require()
    # The checkpoint has its own name, since the output may be an earlier run's finished model.
    checkpoint = None if files.is_stream(output) else output.with_name(f"{output.stem}.partial{output.suffix}")
    reads = [*training.files(samples), *setup.files, *([] if files.is_trained(model) else [model])]
    for target in [output, checkpoint] if checkpoint else [output]:
        files.require_writable(target, reads, replaces_trained=True)
        require_no_data(target)
    if checkpoint:
        _require_no_model(checkpoint, [] if resume else [Path(path) for path in (model, training.start) if path])
    opened = setup.open(model, inference)
    data, arguments = samples.source(opened, spread, training.weights), training.for_fit(samples, opened, spread)
    arguments |= {"seed": inference.seed, "cluster": spread.scheduler}
    history = opened.fit(data, **arguments, progress=True, checkpoint=checkpoint, resume=resume)
    opened.save(output)
    if checkpoint:
        checkpoint.unlink(missing_ok=True)
    last = next((record for record in history if record.get("kept")), history[-1] if history else {})
    result = {"output": str(output), "epochs": len(history), **{key: last.get(key) for key in ("objective", "seconds")}}
    result |= {key: last[key] for key in ("optimizer", "gap") if key in last}
    if "kept" in last:
        result["kept"] = last["epoch"]
    validation = {f"valid {name}": value for name, value in last.get("valid", {}).items()}
    report(as_json, result | {"valid": last.get("valid"), "history": history}, table(result | validation))


def _require_no_model(checkpoint: Path, models: list[Path]) -> None:
    """Refuse a checkpoint path that holds a finished model or one of the input `models`, since it will be deleted."""
    if not checkpoint.is_file() or not files.is_trained(checkpoint):
        return
    remedy = "and this run would keep its checkpoint there; rename it, or name another output"
    if is_plain_model(checkpoint):
        raise UsageError(f"{checkpoint} is a trained model, {remedy}")
    if any(path.exists() and path.samefile(checkpoint) for path in models):
        raise UsageError(f"{checkpoint} is one of the inputs, {remedy}")
    files.require_writable(checkpoint.with_stem(f"{checkpoint.stem}.old"), models, replaces_trained=True)
