"""`ebmdsl inspect`: show what a trained file holds."""

from ebmdsl.cli import options
from ebmdsl.cli.results import report
from ebmdsl.cli.setup import Setup


def inspect(
    model: options.AnyModel, top: options.Top = 10, settings: options.Set = None, as_json: options.Json = False
) -> None:
    """Show a trained file's source, settings, sizes and strongest weights."""
    result = Setup(settings, "numpy").open(model).inspect(top)
    report(as_json, result, str(result))
