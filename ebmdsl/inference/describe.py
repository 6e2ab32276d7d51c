"""The plan in plain words."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.errors import EbmError
from ebmdsl.inference.continuous import describe as continuous
from ebmdsl.inference.graph.describe import Judge, Verdict
from ebmdsl.inference.lattice import describe as lattice
from ebmdsl.inference.options import ESTIMATING, Inference
from ebmdsl.inference.survey import ASSUMED_LABELS, ProbeBatch
from ebmdsl.program.program import ENERGY, Program, Query, Term
from ebmdsl.program.schema import Field


class Plan(str):
    """What `ebmdsl check` prints. It shows as its text at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


def describe(
    graph: Graph,
    program: Program,
    obstacle: str | None,
    inference: Inference,
    probe_batches: Callable[[], Iterator[ProbeBatch]],
    is_synthetic: bool,
) -> str:
    """`obstacle` says why the graph is no chain."""
    fields = graph.schema.with_role("output", "latent")
    lines = [f"model {graph.name}", "", "Variables"]
    lines += [f"  {field.role} {_declared(field)}, {_values(graph, field)}" for field in fields]
    if graph.lattice:
        lines += [f"  a path through lattice '{graph.lattice.name}'", "", "Energy"]
        lines += [*(_energy(program, iter(())) if graph.terms else ()), *lattice.describe_tables(graph.lattice)]
        lines += ["", *lattice.describe_plan(graph.lattice, program, inference)]
        return "\n".join(lines + _loss(program, lambda query: lattice.describe_query(program, inference, query)))
    if graph.schema.continuous:
        plan = continuous.ContinuousPlan(program, inference, probe_batches())
        lines += ["", "Energy", *_energy(program, iter(())), "", *plan.lines()]
        return "\n".join(lines + _loss(program, plan.query))
    deciders = [term.rule for term in graph.terms if is_synthetic and not term.is_structural]
    sizes = [size for size in graph.schema.sizes if any(size in (*f.shape, f.values) for f in fields)]
    judge = Judge((lambda: iter(())) if deciders else probe_batches, sizes, inference)
    is_chain = obstacle is None and inference.tries_exact
    with np.errstate(all="ignore"):
        lines += ["", "Energy", *_energy(program, probe_batches() if obstacle else iter(()))]
        if is_synthetic and not sizes and not (is_chain and graph.schema.is_open):
            lines += _evaluations(judge.verdict((program.energy,)))
        if is_chain:
            lines += ["", *_chain(program)]
        else:
            lines += ["", f"Graph: {f'no chain, because {obstacle}' if obstacle else 'a chain'}."]
            lines += [
                f"  The data decides it, through {rule}, so each sample gets its own plan." for rule in deciders[:1]
            ]
            if is_synthetic and not deciders and any("training" in _values(graph, field) for field in fields):
                lines.append(
                    f"  Until training, the figures below take an auto domain to have {ASSUMED_LABELS} values."
                )
            lines += ["", *_general(program, judge, inference)]
        if graph.schema.with_role("latent") and graph.schema.with_role("output"):
            lines.append(f"  predict, with latents summed out: {_summing_latents(program, judge, inference)}")
        lines += _loss(program, lambda query: _for_loss(program, query, judge, is_chain))
    if program.loss and program.loss.drawn:
        names, count = " and ".join(program.loss.drawn), inference.candidates
        lines.append(
            f"  But of {names} it takes only the label and {count} random values: importance sampling; approximate."
        )
    return "\n".join(lines)


def _loss(program: Program, method: Callable[[Query], str]) -> list[str]:
    loss = program.loss
    return (
        ["", f"Loss: {loss.text}", *(f"  {_query(query)}: {method(query)}" for query in loss.queries)] if loss else []
    )


def _energy(program: Program, probe_batches: Iterator[ProbeBatch]) -> list[str]:
    terms = program.energy.terms
    forms: Sequence[str | None] = [None] * len(terms)
    with contextlib.suppress(EbmError):  # a made-up sample need not suit the model
        for probe_batch in itertools.islice(probe_batches, 1):
            forms = probe_batch.forms(program.energy)
    by_rule = itertools.groupby(zip(terms, forms, strict=True), lambda pair: pair[0].rule)
    on_chain = program.energy.on_chain
    lines = [f"  {rule}: {', plus '.join(dict.fromkeys(_table(*p, on_chain) for p in own))}" for rule, own in by_rule]
    return lines or ["  always 0"]


def _evaluations(verdict: Verdict) -> list[str]:
    if verdict.survey is None:
        return []
    digits = verdict.survey.log10_configurations
    configurations = f"{round(10**digits):,}" if digits < 12 else f"about 10^{digits:.0f}"
    return [f"  In all, {verdict.survey.evaluations:,} factor evaluations, against {configurations} configurations."]


def _chain_algorithm(program: Program, beta: float) -> str:
    if any(len(term.variables) == 2 for term in program.energy.terms):
        return "min-sum (Viterbi)" if beta == math.inf else "forward-backward"
    return "the least entry of each variable's table" if beta == math.inf else "a sum over each variable's table"


def _chain(program: Program) -> list[str]:
    is_linked = any(len(term.variables) == 2 for term in program.energy.terms)
    return [
        "Plan: chain, exact. Every factor reads one variable or two neighbours."
        if is_linked
        else "Plan: single variables, exact. No factor reads more than one variable.",
        f"  predict, energy: {_chain_algorithm(program, math.inf)}",
        f"  free_energy, marginals: {_chain_algorithm(program, 1)}",
        "  nbest, sample: one such pass, and a walk back for each answer",
        f"  A pass takes about {'K^2' if is_linked else 'K'} steps a variable, for K values.",
    ]


def _general(program: Program, judge: Judge, inference: Inference) -> list[str]:
    verdict, is_forced = judge.verdict((program.energy,)), not inference.tries_exact
    fallback = "refused" if inference.method == "exact" else "Gibbs sampling, in several chains; approximate"
    drawing = judge.either(verdict, "sum-product, and a walk back for each draw", fallback)
    lines = [
        f"Plan: '{inference.method}' was asked for. Elimination on a junction tree would be {verdict.text}"
        if is_forced
        else f"Plan: elimination on a junction tree is {verdict.text}",
        f"  predict, energy: {judge.algorithm(verdict, math.inf)}",
        f"  free_energy, marginals: {judge.algorithm(verdict, 1)}",
        "  nbest: as predict, and two minima over wrong for each further answer",
        f"  sample: {fallback if inference.method == 'gibbs' else drawing}",
    ]
    if not verdict.always and inference.method_for(1) in ESTIMATING:
        lines.append("  Where it is too wide, free_energy, probability and eval keep within free_energy_bounds.")
    if inference.method in ("gibbs", "anneal", "local") and any(term.sums for term in program.energy.terms):
        lines.append(f"  But '{inference.method}' will be refused: running totals block its moves of one variable.")
    if is_forced or not (verdict.always or inference.method == "exact"):
        lines.append(
            "  An iteration reads each entry of each table, but a table with a named form takes about K steps."
        )
    return lines


def _summing_latents(program: Program, judge: Judge, inference: Inference) -> str:
    otherwise = "refused" if inference.method == "exact" else "the best of a few candidates; approximate"
    if not inference.tries_exact:
        return otherwise
    verdict = judge.verdict((program.energy,), "all", True)
    return f"{judge.either(verdict, 'elimination with the outputs last', otherwise)}\n    It is {verdict.text}"


def _for_loss(program: Program, query: Query, judge: Judge, is_chain: bool) -> str:
    assert program.loss is not None
    if query.over == "samples":
        start = "where its last ones ended" if query.persistent else "the labels"
        sweeps = f"{query.steps} sweep{'s' * (query.steps > 1)}"
        return f"{sweeps} of Gibbs sampling from {start}, in two blocks where the graph is bipartite; random"
    tables = [program.loss.tables[name] for name, _ in query.summands]
    if program.loss.drawn and not (is_chain and all(own.on_chain for own in tables)):
        return "as above"
    clamps = ", with the labels held fixed" * (query.over == "truth")
    if is_chain and all(own.on_chain for own in tables):
        pairs = ", on pairs (agrees so far, has differed)" * (query.over == "wrong")
        return f"{_chain_algorithm(program, query.beta)}{pairs}{clamps}"
    if query.over == "truth" and not program.schema.with_role("latent"):
        wide = judge.bounding(query.beta, query.side)
        return f"the energy of the labels, exact; where some are missing, as above, over those alone{wide}"
    joining = (own for own in tables if own is program.energy or any(len(t.variables) > 1 or t.sums for t in own.terms))
    verdict = judge.verdict(sources := tuple(joining), query.over)
    differs = sources != (program.energy,) or query.over != "all"
    return (
        judge.algorithm(verdict, query.beta, query.over, query.side)
        + f"\n    Elimination{clamps}{',' * bool(clamps)} is {verdict.text}" * differs
    )


def _declared(field: Field) -> str:
    if field.is_sequence:
        return f"{field.name}, a sequence of any length"
    return field.name + (f"[{', '.join(map(str, field.shape))}]" if field.shape else "")


def _values(graph: Graph, field: Field) -> str:
    if field.kind == "real":
        return "real" + f", from {field.bounds[0]:g} to {field.bounds[1]:g}" * any(map(math.isfinite, field.bounds))
    if field.kind != "label":
        return f"{field.values} values"
    values = graph.schema.domain(field.values).values
    return "with the values that training meets" if values is None else f"{len(values)} values"


def _table(term: Term, form: str | None, on_chain: bool) -> str:
    if not term.variables and not term.sums:
        return "a function of the real variables" if term.varies else "a constant of the sample"
    names = {name: term.variables.count(name) for name in term.variables}
    parts = [
        name if count == 1 else f"{'neighbours in' if on_chain else f'{count} elements of'} {name}"
        for name, count in names.items()
    ]
    for own in term.sums:
        kind = {0: "sum", 2: "parity"}.get(own.modulus, f"remainder by {own.modulus}")
        read = dict.fromkeys(name for names in own.summands for name in names)
        parts.append(f"the {kind} of terms in {' and '.join(read)} (through running totals)")
    scope = " and ".join(parts) + (f" ({form})" if form else "")
    if term.shared:
        return f"one shared table over {scope}" + ", times a weight for each instance" * term.weighted
    return f"a table over {scope} for each instance" + " and point" * term.varies


def _query(query: Query) -> str:
    text = ""
    for name, multiple in query.summands:
        scale = "" if abs(multiple) == 1 else f"{abs(multiple):g} * "
        text += f" {'-' if multiple < 0 else '+'} {scale}{name if name == ENERGY else name.removeprefix('cost ')}"
    inside = f"{text.removeprefix(' + ').strip() or 0} over {query.over}"
    return f"{query.reduction}({inside}{f', beta = {query.beta:g}' * (query.reduction == 'softmin')})"
