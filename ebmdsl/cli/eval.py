"""`ebmdsl eval`."""

from ebmdsl.cli import options
from ebmdsl.cli.results import report, score_tables, table
from ebmdsl.cli.samples import Samples, Spread
from ebmdsl.cli.setup import Setup
from ebmdsl.errors import warn


def eval(
    model: options.ReadyModel,
    loss: options.Loss = None,
    latents: options.Latents = "min",
    *,
    samples: Samples,
    scheduler: options.Scheduler = None,
    setup: Setup,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Report accuracy, exact matches, the mean loss, and precision, recall and F1 for each label."""
    samples.require()
    opened = setup.open_ready(model, inference)
    figures = opened.evaluate(samples.source(opened, Spread(scheduler)), loss, latents, True, cluster=scheduler)
    if figures["samples"] and all(value is None for name, value in figures.items() if name != "samples"):
        warn(f"{opened.name} has neither outputs nor a loss, so there is nothing to score; predict gives its energies")
    overall = {name: value for name, value in figures.items() if name not in ("labels", "spans")}
    report(as_json, figures, "\n\n".join([table(overall), *score_tables(figures)]))
