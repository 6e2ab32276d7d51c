"""One sample's energy by factor and by feature, for the prediction and the truth side by side.

Each of those two is a *side*; the truth is the sample's given labels. A *rule* is a `factor` or `forbid` statement. A
*feature* here is one entry of a parameter, whose share of the energy is its value times its gradient.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.compiler.semantics import curvature
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.dataset import Dataset
from ebmdsl.explain.breakdown import EnergyBreakdown, labelled_with
from ebmdsl.explain.entries import EntryNames, Report, columns, format_value, largest
from ebmdsl.inference.answers import Answer
from ebmdsl.inference.answers import answers as as_answers
from ebmdsl.runtime.engine import Engine

_LONGEST_ANSWER = 400  # characters
# The name of the row for the free energy less the energy at the best latents.
_OTHER_LATENTS = "other values of the latents"


def explain(engine: Engine, graph: Graph, sample: Dataset, top: int, latent_beta: float) -> Report:
    """Break down the energy of a sample's prediction and of its labels, with the `top` features.

    If latents are summed out, at `latent_beta`, each side's factors are evaluated at its best latents.
    """
    prepared, point = engine.prepare(sample, uses_labels=True), engine.parameter_values()
    (block,), notes = prepared.blocks, list[str]()
    sides: dict[str, Over] = {"prediction": "all"}
    if prepared.outputs and not prepared.lacks_labels:
        problem = block.energy(point)
        if problem.solver.reduce("truth", math.inf).values[0] < math.inf:
            sides["truth"] = "truth"
        else:
            notes.append(f"The labels are forbidden{problem.why_forbidden(0, 'truth')}.")
    # Each is keyed by side.
    answers, by_rule, by_entry = dict[str, Answer](), {}, {}
    for side, over in sides.items():
        problem = block.energy(point, latent_beta).tabulated()
        outcome = problem.predict(over, latent_beta)
        (answers[side],) = as_answers(problem.layout, outcome)
        is_summed = latent_beta < math.inf
        problem = (labelled_with(block, outcome) if is_summed else block).energy(point).tabulated()
        breakdown = EnergyBreakdown(
            problem, least := problem.solver.reduce("truth" if is_summed else over, math.inf, True)
        )
        by_rule[side], by_entry[side] = breakdown.by_rule(), breakdown.by_entry(point)
        if is_summed:
            by_rule[side][_OTHER_LATENTS] = float(outcome.values[0] - least.values[0])
    if latent_beta < math.inf:
        notes.append(
            f"Latents are summed out. The factors are at their best values, and '{_OTHER_LATENTS}' adds the rest."
        )
    rules = dict.fromkeys(rule for energies in by_rule.values() for rule in energies)
    factors = [
        {"factor": rule, **{side: energies.get(rule, 0.0) for side, energies in by_rule.items()}} for rule in rules
    ]
    nonlinear = [name for name in engine.params if curvature.nonlinear_rule(graph.rules, [name])]
    features = _features(
        EntryNames(engine, graph), {n: s for n, s in point.spans.items() if n not in nonlinear}, by_entry, top
    )
    if nonlinear:
        notes.append(
            f"The energy is not linear in {', '.join(nonlinear)}, whose entries so have no share of their own."
        )
    notes += [f"The {side} is approximate." for side, answer in answers.items() if not answer.exact]
    data = {
        "sample": int(sample.numbers[0]),
        **{
            side: {"values": dict(answer), "energy": answer.energy, "exact": answer.exact}
            for side, answer in answers.items()
        },
        "factors": factors,
        "features": features,
        "notes": notes,
    }
    total = {"factor": "energy", **{side: answer.energy for side, answer in answers.items()}}
    lines = [sample.where(0), *_side_by_side(answers), "", *_table("factor", [*factors, total], answers)]
    lines += ["", *_table("feature", features, answers)] if features else []
    lines += ["", *notes] if notes else []
    return Report(data, lines)


def _features(
    names: EntryNames, spans: Mapping[str, range], shares: Mapping[str, Array], top: int
) -> list[dict[str, Any]]:
    """The features that differ most between prediction and truth; if none differs, those that contribute most.

    `spans` gives the range of each linear parameter in the flat vector of all entries, and `shares` gives each side's
    energy for each entry of that vector.
    """
    sides = list(shares.values())
    is_linear = np.zeros(len(sides[0]), bool)
    for span in spans.values():
        is_linear[span.start : span.stop] = True
    gaps = np.abs(sides[-1] - sides[0]) * is_linear
    found = []
    for place in largest(gaps if gaps.any() else np.abs(sides[0]) * is_linear, top):
        name, span = next(pair for pair in spans.items() if place in pair[1])
        found.append(
            {
                "feature": names.of(name, place - span.start),
                **{s: float(values[place]) + 0.0 for s, values in shares.items()},
            }
        )
    return found


def _side_by_side(answers: Mapping[str, Answer]) -> list[str]:
    lines = []
    for name in answers["prediction"]:
        for side, answer in answers.items():
            text = _nested_text(answer[name])
            lines.append(
                f"  {side:<10}  {name} = {text if len(text) <= _LONGEST_ANSWER else text[:_LONGEST_ANSWER] + ' ...'}"
            )
    return lines


def _nested_text(value: Any, is_inner: bool = False) -> str:
    if not isinstance(value, list | tuple):
        return format_value(value)
    text = " ".join(_nested_text(item, True) for item in value)
    return f"[{text}]" if is_inner else text


def _table(kind: str, rows: list[dict[str, Any]], sides: Mapping[str, Answer]) -> list[str]:
    compares = "truth" in sides
    body = [[*row.values(), *([row["truth"] - row["prediction"]] if compares else [])] for row in rows]
    return columns([[kind, *sides, *(["truth - prediction"] if compares else [])], *body])
