"""`ebmdsl explain`: break one sample's energy down."""

from ebmdsl.cli import options
from ebmdsl.cli.results import report
from ebmdsl.cli.samples import Samples
from ebmdsl.cli.setup import Setup


def explain(
    model: options.ReadyModel,
    sample: options.Sample = 0,
    top: options.Top = 10,
    *,
    samples: Samples,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Show one sample's energy by factor and by feature, for the prediction and the truth."""
    opened = setup.open_ready(model, inference)
    result = opened.explain(samples.read(opened), sample, top)
    report(as_json, result, str(result))
