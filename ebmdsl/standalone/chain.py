"""What `library/chain.h` needs to know of a chain.

A model is also served if it becomes a chain once some variables with no axes are *conditioned* on, as a classifier with
hidden states does. The library then has a copy of the chain for each of their joint values.
"""

import dataclasses
import math
from typing import NamedTuple

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.chain.recognise import ChainMatch, recognise
from ebmdsl.standalone.c_text import braced, c_array
from ebmdsl.standalone.program import NotServedError, Program

_MOST_ARCS_A_STEP = 1 << 26


class Chain(NamedTuple):
    """The chain that is left when the `conditioned` variables are held fixed."""

    match: ChainMatch
    conditioned: tuple[str, ...]


def chain_of(graph: Graph) -> Chain:
    """Raises NotServedError if the model has none."""
    if not isinstance(obstacle := recognise(graph), str):
        return Chain(obstacle, ())
    joined = (read for term in graph.terms if len(term.scope) > 1 for read in term.scope)
    singles = tuple(dict.fromkeys(read.data.name for read in joined if not read.args))
    terms = [dataclasses.replace(t, scope=tuple(r for r in t.scope if r.data.name not in singles)) for t in graph.terms]
    is_plain = all(term.has_fixed_scope for term in graph.terms)
    match = recognise(dataclasses.replace(graph, terms=tuple(terms), cost_terms=())) if is_plain else obstacle
    if isinstance(match, str):
        raise NotServedError(f"it is no chain: {match}")
    return Chain(match, singles)


def describe_chain(program: Program, graph: Graph, chain: Chain) -> list[str]:
    """Adds the chain's order of variables. Returns the headers of its solver, the last of which weighs spans."""
    (match, conditioned), fields = chain, program.unknowns
    widths = {field.name: count if isinstance(count := program.value_count(field), int) else 1 for field in fields}
    linked = [widths[read.data.name] for term in graph.terms if len(term.scope) > 1 for read in term.scope if read.args]
    if (
        arcs := math.prod(map(widths.__getitem__, conditioned)) * max(linked, default=1) ** (match.reach + 1)
    ) > _MOST_ARCS_A_STEP:
        raise NotServedError(f"as a chain it would have {arcs:.3g} combinations of values at each step")
    last_axes = {field.name: max(len(field.shape) - 1, 0) for field in fields}
    axes = {name: last_axes[name] if axis is None else axis for name, axis in match.axes.items()}
    order = [braced([program.variable_number(name), axes[name]]) for name in axes if name not in conditioned]
    program.constants |= {"ORDER": match.reach, "CONDITIONED_COUNT": len(conditioned), "PATH_AXES": 0, "IS_PATH": 0}
    program.constants |= {"MOST_SOURCES": 1, "MOST_MARKS": max(len(conditioned), 1)}
    program.add(c_array("int CHAIN_ORDER[][2]", order))
    program.add(c_array("int CONDITIONED[]", map(program.variable_number, conditioned)))
    return ["chain.h", "tags.h"]
