"""What `library/chain.h` needs to know of a chain.

A model is also served if it becomes a chain once some variables with no axes are *conditioned* on, as a classifier with
hidden states does. The library then has a copy of the chain for each of their joint values.
"""

import dataclasses
import math

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.chain.recognise import ChainMatch, recognise
from ebmdsl.runtime.entities import Tagging
from ebmdsl.standalone.c_text import braced, c_array
from ebmdsl.standalone.program import NotServedError, Program
from ebmdsl.standalone.solver import Headers

_MOST_ARCS_A_STEP = 1 << 26


@dataclasses.dataclass(frozen=True)
class ChainSolver:
    """The `Solver` for the chain that is left when the `conditioned` variables are held fixed."""

    graph: Graph
    match: ChainMatch
    conditioned: tuple[str, ...] = ()
    path = None

    @staticmethod
    def of(graph: Graph) -> "ChainSolver":
        """Raises NotServedError if the model is no such chain."""
        for field in graph.schema.with_role("output", "latent"):
            if field.kind == "real" or field.constraint:
                what = f"a {field.constraint.replace('_', ' ')}" if field.constraint else "real"
                raise NotServedError(f"its {field} is {what}")
        if not isinstance(match := recognise(graph), str):
            return ChainSolver(graph, match)
        joined = (read for term in graph.terms if len(term.scope) > 1 for read in term.scope)
        singles = tuple(dict.fromkeys(read.data.name for read in joined if not read.args))
        if all(term.has_fixed_scope for term in graph.terms):
            scopes = [tuple(read for read in term.scope if read.data.name not in singles) for term in graph.terms]
            terms = [dataclasses.replace(term, scope=scope) for term, scope in zip(graph.terms, scopes, strict=True)]
            match = recognise(dataclasses.replace(graph, terms=tuple(terms), cost_terms=()))
        if isinstance(match, str):
            raise NotServedError(f"it is no chain: {match}")
        return ChainSolver(graph, match, singles)

    @property
    def searched_outputs(self) -> list[str]:
        scopes = [term.scope for term in self.graph.terms if any(read.data.role == "latent" for read in term.scope)]
        return [read.data.name for scope in scopes for read in scope if read.data.role == "output" and read.args]

    def weighs_spans(self, tagging: Tagging) -> bool:
        return True

    def describe(self, program: Program) -> Headers:
        match, conditioned, fields = self.match, self.conditioned, program.unknowns
        widths = {f.name: count if isinstance(count := program.value_count(f), int) else 1 for f in fields}
        arrays = [[widths[read.data.name] for read in term.scope if read.args] for term in self.graph.terms]
        tuples = max((width for linked in arrays for width in linked[1:]), default=1) ** (match.reach + 1)
        if (arcs := math.prod(widths[name] for name in conditioned) * tuples) > _MOST_ARCS_A_STEP:
            raise NotServedError(
                f"as a chain it would have over 10^{int(math.log10(arcs))} combinations of values a step"
            )
        last_axes = {field.name: max(len(field.shape) - 1, 0) for field in fields}
        axes = {name: last_axes[name] if axis is None else axis for name, axis in match.axes.items()}
        order = [braced([program.variable_number(name), axes[name]]) for name in axes if name not in conditioned]
        program.constants |= {"ORDER": match.reach, "CONDITIONED_COUNT": len(conditioned), "PATH_AXES": 0, "IS_PATH": 0}
        program.constants |= {"MOST_SOURCES": 1, "MOST_MARKS": max(len(conditioned), 1)}
        program.add(c_array("int CHAIN_ORDER[][2]", order))
        program.add(c_array("int CONDITIONED[]", map(program.variable_number, conditioned)))
        return Headers("chain_steps.h", "tags.h")
