"""The options of training, which `train` and `plot` share."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ebmdsl.cli import options
from ebmdsl.cli.samples import Samples, Spread
from ebmdsl.cli.signature import Option, flag, one_of
from ebmdsl.data.formats.by_suffix import FORMATS, suffix_of
from ebmdsl.errors import UsageError
from ebmdsl.files import is_trained
from ebmdsl.learn.settings import OPTIMIZERS
from ebmdsl.learn.stochastic import SCHEDULES
from ebmdsl.model import Model


class Training(NamedTuple):
    """The options of training. All but `weights` and `stop_at` are arguments of `Model.fit` of the same name."""

    valid: Annotated[list[str] | None, Option("FILE|SHARE", "Data to validate on, or a share to hold out.")] = None
    loss: options.Loss = None
    optimizer: Annotated[
        str | None,
        one_of(OPTIMIZERS, f"One of {', '.join(OPTIMIZERS)}; by default, one that suits the loss.", "NAME"),
    ] = None
    epochs: options.Epochs = None
    patience: options.Patience = None
    weights: options.Weights = None
    start: Annotated[Path | None, Option("FILE", "Copy the parameters that this trained file shares.")] = None
    starts: Annotated[int | None, Option("N", "Try so many random starts, and train from the best.")] = None
    freeze: Annotated[list[str] | None, Option("NAME", "A parameter to leave as it is.")] = None
    learning_rate: Annotated[float | None, Option("X", "By default chosen to suit the model, mostly by trial.")] = None
    rate_schedule: Annotated[str | None, one_of(SCHEDULES, f"One of {', '.join(SCHEDULES)}.", "NAME")] = None
    batch_size: Annotated[int | None, Option("N", "The samples in a minibatch.")] = None
    average: Annotated[bool | None, Option(None, "Keep the mean of the steps' parameters.")] = None
    stop_at: Annotated[float | None, Option("X", "The relative gain or duality gap at which lbfgs or bcfw stops.")] = (
        None
    )
    skip_impossible: Annotated[
        bool, flag("--skip-impossible", "Leave out samples whose labels are forbidden, and count them.")
    ] = False

    def files(self, samples: Samples) -> list[Path]:
        """The data that training reads: the samples, the validation data and the weights."""
        weights = [Path(self.weights[1:])] if self.weights and self.weights.startswith("@") else []
        return [*samples.files, *samples.validation_files(self.valid), *weights]

    def for_fit(self, samples: Samples, model: Model, spread: Spread | None = None) -> dict[str, Any]:
        """The keyword arguments for `Model.fit`, with the validation data opened."""
        arguments = self._asdict() | {
            "valid": samples.validation(model, self.valid, spread),
            "freeze": self.freeze or (),
        }
        arguments["tolerance"] = arguments.pop("stop_at")
        del arguments["weights"]  # the samples' weights are read with the data
        return arguments


def require_no_data(output: Path) -> None:
    """Refuse to write a trained model over a data file, even one that this run does not read."""
    if suffix_of(output.resolve()) in FORMATS and output.is_file() and output.stat().st_size and not is_trained(output):
        raise UsageError(f"{output} holds data, which training would replace; name a .safetensors file")
