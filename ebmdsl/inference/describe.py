"""The text of `ebmdsl check`, put together from the reports of the plans that would run.

A *plan* chooses a model's algorithms, and may pass a block of samples on to a more general plan once it knows the
`widths`: each discrete variable's number of values. `probes` are the samples that reports measure.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ebmdsl.inference.layout import Widths
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.probes import Probes
from ebmdsl.inference.report import Report
from ebmdsl.program.program import ENERGY, Loss, Query, Tables
from ebmdsl.program.schema import Field, Schema


class PlanText(str):
    """What `ebmdsl check` prints. It shows as its text at a prompt, too.

    For an editor it also holds two sections apart, as lines: the `energy`'s tables, and the `methods` of the queries.
    """

    energy: Sequence[str] = ()
    methods: Sequence[str] = ()

    def __repr__(self) -> str:
        return str(self)

    def followed_by(self, paragraphs: Iterable[str]) -> "PlanText":
        """The same plan, with more text at its end."""
        return _plan_text("\n\n".join([self, *paragraphs]), self.energy, self.methods)


def _plan_text(text: str, energy: Sequence[str], methods: Sequence[str]) -> PlanText:
    plan = PlanText(text)
    plan.energy, plan.methods = energy, methods
    return plan


def describe(plan: Plan, probes: Probes, loss: Loss | None) -> PlanText:
    """The model's variables and tables, the algorithm of each query, and those of the queries of `loss`."""
    program, schema = plan.program, plan.program.schema
    report_of = functools.cache(lambda chosen: chosen.report(probes))
    chosen = _refined(plan, probes.widths, [program.energy])
    report = report_of(chosen)
    lines = [f"model {program.name}", "", "Variables"]
    lines += [f"  {f.role} {_declared(f)}, {_values(schema, f)}" for f in schema.with_role("output", "latent")]
    with np.errstate(all="ignore"):
        lines += report.variables()
        energy, methods = report.energy(), report.methods(None if chosen is plan else plan.objection(probes.widths[0]))
        methods += [plan.by_sizes.summary] if plan.by_sizes else []
        lines += ["", "Energy", *energy, "", *methods]
        suggestion = _suggestion(report, loss)
        if loss is None:
            return _plan_text("\n".join([*lines, *suggestion]), energy, methods)
        lines += ["", f"Loss: {loss.text}"]
        drawn = dict.fromkeys(loss.drawn, plan.options.candidates + 1)
        widths = [{**known, **drawn} for known in probes.widths]
        for query in loss.queries:
            passes = dataclasses.replace(query, summands=tuple((name, 1.0) for name in query.names), mean_of="")
            report = report_of(_refined(plan, widths, [loss.tables[name] for name in query.names]))
            lines.append(f"  {_query(query)}: {_method(plan, report, passes if query.mean_of else query, loss)}")
    if loss.takes_means:
        lines.append("  A mean takes several such passes, in float64. It is refused where they would be approximate.")
    if loss.drawn:
        names, count = " and ".join(loss.drawn), plan.options.candidates
        lines.append(
            f"  But of {names} it takes only the label and {count} random values: importance sampling; approximate."
        )
    return _plan_text("\n".join([*lines, *suggestion]), energy, methods)


def _method(plan: Plan, report: Report, query: Query, loss: Loss) -> str:
    """The algorithm of one query of the loss."""
    if query.over == "flips":
        if plan.has_factor_tables and report.has_conditionals:
            return (
                "a softmax over each element's values, exact; where labels are missing, one more pass for each element"
            )
        return "one pass over truth for each labelled element, with its label hidden, in float64"
    if query.over == "noisy":
        points = f"at {query.draws} noisy cop{'ies' if query.draws > 1 else 'y'} of the labels"
        if report.program.has_latents:
            return (
                f"the slope of the soft minimum over truth {points}, in float64; random; refused where that is inexact"
            )
        return f"the energy's derivative {points}; random"
    return report.query(query, loss)


def _suggestion(report: Report, loss: Loss | None) -> list[str]:
    """A line that names a loss with no partition function, if the model's is out of reach and its loss may need it."""
    schema = report.program.schema
    needs_one = loss is None or (any(q.over == "all" and q.beta < math.inf for q in loss.queries) and not loss.drawn)
    if not (needs_one and schema.parameters and schema.with_role("output") and report.is_sum_out_of_reach):
        return []
    name = (
        "score_matching(noise)" if any(f.kind == "real" for f in schema.with_role("output")) else "pseudo_likelihood()"
    )
    return [f"  Where the sum over all is out of reach, nll() can only estimate it. The loss {name} does not need it."]


def describe_device(plan: Plan, widths: Sequence[Widths]) -> str:
    """What the CUDA back end runs on the GPU, and what it leaves to the CPU."""
    work = _refined(plan, widths, [plan.program.energy]).device_work(widths[0])
    on_gpu, on_cpu = ["tables and their gradients", *work.on_gpu], ["reading and indexing the data", *work.on_cpu]
    if plan.program.schema.parameters:
        on_gpu.append("the optimiser")
        on_cpu.append("the planes of bcfw")
    lines = [
        f"  On the GPU: {'; '.join(on_gpu)}.",
        f"  On the CPU, where needed, being sequential: {'; '.join(on_cpu)}.",
    ]
    return "\n".join(["Back end: cuda", *lines])


def _refined(plan: Plan, widths: Sequence[Widths], sources: Sequence[Tables]) -> Plan:
    """The plan to describe for the tables of `sources`, given the widths of each block.

    It is `plan` if that serves any block, and its report then names the exceptions. Otherwise it is the first block's.
    """
    plans = [plan.refined(block_widths, sources) for block_widths in widths]
    return plan if plan in plans else plans[0]


def _declared(field: Field) -> str:
    if field.is_sequence:
        return f"{field.name}, a sequence of any length"
    return field.name + (f"[{', '.join(map(str, field.shape))}]" if field.shape else "")


def _values(schema: Schema, field: Field) -> str:
    if field.kind == "real":
        low, high = field.bounds
        return f"real, from {low:g} to {high:g}" if math.isfinite(low) or math.isfinite(high) else "real"
    if field.kind != "label":
        return f"{field.values} values"
    values = schema.domain(field.values).values
    return "with the values that training meets" if values is None else f"{len(values)} values"


def _query(query: Query) -> str:
    """The query as the language would write it."""
    text = ""
    for name, multiple in query.operand:
        scale = "" if abs(multiple) == 1 else f"{abs(multiple):g} * "
        text += f" {'-' if multiple < 0 else '+'} {scale}{name if name == ENERGY else name.removeprefix('cost ')}"
    beta = f", beta = {query.beta:g}" if query.has_beta else ""
    return f"{query.reduction}({text.removeprefix(' + ').strip() or 0} over {query.over}{beta})"
