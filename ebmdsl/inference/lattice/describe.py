"""The plan for a lattice, in plain words."""

import math

from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.inference.lattice.summed import RESCORED
from ebmdsl.inference.options import Inference
from ebmdsl.program.program import Program, Query


def describe_tables(lattice: Lattice) -> list[str]:
    lines = []
    for table in lattice.tables:
        names = [lattice.axes[0].name] * table.moves + [axis.name for axis in table.indices]
        form = f"table over [{', '.join(names)}]" if names else "number"
        lines.append(f"  {table.rule}: " + (f"one shared {form}" if table.is_shared else f"a {form} for each sample"))
    return lines or ["  every arc has the energy 0"]


def _algorithm(beta: float) -> str:
    return "min-sum (Viterbi)" if beta == math.inf else "forward-backward"


def _has_beam(program: Program, inference: Inference) -> bool:
    return bool(
        inference.beam and program.lattice and (program.lattice.has_steps or program.lattice.may_fold(program.schema))
    )


def describe_plan(lattice: Lattice, program: Program, inference: Inference) -> list[str]:
    states, first = ", ".join(axis.name for axis in lattice.state_axes), lattice.axes[0].name
    if _has_beam(program, inference):
        lines = [f"Plan: lattice, approximate. At each {first}, states {inference.beam:g} above the best are dropped."]
    else:
        lines = ["Plan: lattice, exact." + " Without steps, the beam drops nothing." * bool(inference.beam)]
    if lattice.step:
        lines.append(f"  The arcs are the same at every {first}, so they are listed once, over the states ({states}).")
    else:
        lines.append(f"  Every arc between the states ({states}) is listed, because {lattice.obstacle}.")
    sizes = lattice.deciding_sizes
    if sizes is None:
        lines.append("  The data decides them, so each sample has a list of its own.")
    else:
        lines.append(f"  All samples {'with the same ' + ' and '.join(sizes) + ' ' if sizes else ''}share the list.")
    for machine in lattice.machines:
        detail = {"lexicon": f"of {len(machine.lines):,} words", "ngram": f"of order {machine.order}"}
        size = detail.get(machine.kind, f"of {len(machine.lines):,} lines")
        lines.append(f"  It is composed with the {machine.kind} {size} ({machine.where}), as far as paths reach.")
    if program.lattice and program.lattice.may_fold(program.schema):
        lines.append(f"  Where arcs are short, each {first} becomes a step, and all samples share one product.")
    lines += [
        f"  predict, energy: {_algorithm(math.inf)}",
        f"  free_energy, marginals, arcs: {_algorithm(1)}",
        "  nbest: min-sum, and a search back from the end for distinct outputs",
        "  sample: the forward pass, and a walk back for each draw",
    ]
    if program.schema.with_role("output"):
        rescoring = f"the {RESCORED} best outputs are scored again; approximate where there may be more"
        lines.append(
            f"  predict, with paths summed out: {rescoring if lattice.output else 'the likeliest of the marginals'}"
        )
    return lines


def describe_query(program: Program, inference: Inference, query: Query) -> str:
    assert program.lattice is not None
    output, text = program.lattice.output, _algorithm(query.beta)
    if query.over == "truth":
        return text + (f", over the paths that spell {output}" if output else ", with the labels held fixed")
    if query.over == "wrong":
        text += ", on pairs (agrees so far, has differed)" if output else ", over the other labels"
    return text + ", within the beam; approximate" * _has_beam(program, inference)
