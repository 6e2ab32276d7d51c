"""The checked factor graph.

A *rule* is a statement as it was written. It splits into *terms*, each of which reads one tuple of variables, its
*scope*. A term has an *instance* for each turn of its loops that meets its conditions.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.data.lookups import Constant
from ebmdsl.errors import Diagnostic, Source, Span
from ebmdsl.program.program import Query
from ebmdsl.program.schema import Schema


@dataclass(frozen=True, eq=False)
class Rule:
    """A `factor`, `forbid` or `cost` statement, or a line of a lattice. A `forbid`'s body is already inf or 0."""

    kind: str
    name: str
    span: Span
    loops: tuple[Index, ...]
    condition: Expr
    body: Expr

    def __str__(self) -> str:
        return f"{self.kind} '{self.name}'"


@dataclass(frozen=True)
class Loop:
    """A loop of `index` from 0 to just below `extent`."""

    index: Index
    extent: Expr


def loops_over(axes: Iterable[Index]) -> tuple[Loop, ...]:
    """A loop along the whole of each axis."""
    return tuple(Loop(axis, axis.extent) for axis in axes)


# A loop multiplies the instances, and a condition filters them.
Step = Loop | Expr


@dataclass(frozen=True)
class Term:
    """A part of a rule that has one scope: `body`, for each instance that `steps` leaves."""

    rule: Rule
    steps: tuple[Step, ...]
    scope: tuple[Expr, ...]  # the distinct reads of variables
    body: Expr
    totals: tuple["Total", ...] = ()  # the long sums that `body` reads

    @property
    def is_structural(self) -> bool:
        """Whether sizes and constants alone decide which variables it ties together."""
        steps = [step.extent if isinstance(step, Loop) else step for step in self.steps]
        summands = [summand for total in self.totals for summand in total.summands]
        parts = [*steps, *self.scope, *(summand.body for summand in summands)]
        return not any(part.depends_on("input") for part in parts) and all(s.is_structural for s in summands)

    @property
    def is_alike_in_all_samples(self) -> bool:
        """Whether constants alone decide its instances, the elements that they read, and the summands of its sums."""
        summands = [summand for total in self.totals for summand in total.summands]
        parts = [step.extent if isinstance(step, Loop) else step for step in self.steps]
        parts += [part for read in self.scope for part in (read, read.data.bound, *(a.extent for a in read.data.axes))]
        parts += [summand.body for summand in summands]
        is_constant = not any(part.depends_on("input", "truth", "size") for part in parts)
        return is_constant and all(summand.is_alike_in_all_samples for summand in summands)

    @property
    def has_fixed_scope(self) -> bool:
        """Whether each read is of one element, known before inference."""
        bound = {step.index for step in self.steps if isinstance(step, Loop)}
        return all(read.free <= bound and all(arg.is_fixed for arg in read.args) for read in self.scope)


@dataclass(frozen=True)
class Total:
    """A sum of integers over more variables than one table should hold."""

    read: Expr  # stands for it in its term's body
    summands: tuple[Term, ...]  # their steps start with those of the term that reads the total
    modulus: int  # 0, unless the body needs only a remainder


@dataclass(frozen=True)
class FeatureSet:
    """A `features` statement: templates that give sparse features at each value of its loops."""

    name: str
    span: Span
    loops: tuple[Index, ...]
    entries: tuple[tuple[str, tuple[Expr, ...]], ...]  # each one's source, and its parts as text


@dataclass(frozen=True)
class Formula:
    """A loss or the regularizer."""

    span: Span
    body: Expr
    costs: Mapping[str, tuple[Term, ...]]  # those that its queries name

    @property
    def queries(self) -> list[Query]:
        """The distinct queries that it reads."""
        return [part.data for part in ex.parts(self.body) if part.op == Op.QUERY]


@dataclass(frozen=True, eq=False)
class Graph:
    """A checked model: what it declares, its energy as rules and as terms, and its formulas."""

    source: Source
    name: str
    schema: Schema
    constants: Mapping[str, Constant]  # the values that were given from outside
    rules: tuple[Rule, ...]  # of the energy
    terms: tuple[Term, ...]
    cost_terms: tuple[Term, ...]  # of every declared cost, whether or not the loss uses it
    features: tuple[FeatureSet, ...]
    regularizer: Formula | None
    loss: Formula | None
    warnings: tuple[Diagnostic, ...]
    check_loss: Callable[[str], Formula]  # another loss, with the model's names in scope
    declarations: Mapping[str, Span]  # where each input, output and latent is declared
    lattice: Lattice | None = None  # its lines are among the rules, but have no terms

    @property
    def path_indices(self) -> tuple[Index, ...]:
        """The coordinates of a lattice's states, which a path chooses; none without a lattice."""
        return self.lattice.axes if self.lattice else ()

    @property
    def emitted_indices(self) -> set[Index]:
        """The indices on which the labels that a lattice's arcs emit, or give to outputs, depend."""
        all_arcs = self.lattice.arcs if self.lattice else ()
        labels = [each.value for arcs in all_arcs for each in arcs.sets if each.output.role == "output"]
        return {index for label in (*labels, *(arcs.label for arcs in all_arcs)) for index in label.free}

    @property
    def path_rules(self) -> list[Rule]:
        """With a lattice, the rules that have no term, and so score its paths."""
        with_terms = {term.rule for term in self.terms}
        return [rule for rule in self.rules if rule not in with_terms] if self.lattice else []
