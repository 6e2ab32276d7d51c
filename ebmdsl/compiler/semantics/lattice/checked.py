"""A checked lattice: an automaton, and the tables of its energies.

The automaton is repeated for each *step*, which is a value of the lattice's first index, such as time. Its states are
numbered row-major over `state_axes`, after the two special states START and END. A *chart* is a lattice in which some
arc has several sources or sets elements of variables. It has no steps.
"""

from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.rules import Assignment, Rules
from ebmdsl.errors import Span
from ebmdsl.program.lattice import PRIOR, START, Machine
from ebmdsl.program.schema import Extent


@dataclass(frozen=True)
class Table:
    """`body` for each step if it `moves`, and then for all values of `indices`, row-major."""

    name: str
    rule: str  # what it comes from, in the words of a message
    span: Span
    moves: bool
    indices: tuple[Index, ...]  # those whose lengths differ by sample come first
    body: Expr

    @property
    def is_shared(self) -> bool:
        """Whether one copy serves every step of every sample."""
        return not (self.moves or any(map(differs_by_sample, self.indices)) or self.body.depends_on("size", "input"))

    @property
    def place(self) -> Expr:
        """The flat position of the entry at `indices`."""
        return row_major(self.indices, [ex.index(axis) for axis in self.indices])


@dataclass(frozen=True)
class Arcs:
    """An arc for all values of `loops` that meet the conditions. Nothing in it depends on the step."""

    span: Span
    loops: tuple[Index, ...]
    conditions: tuple[Expr, ...]
    source: Expr  # the number of a state, as is `target`
    target: Expr
    back: Expr  # how many steps before the target's the source lies
    label: Expr  # its position in the alphabet, or EMPTY
    tables: tuple[int, ...]  # the numbers of those whose entries add up to an arc's energy
    further_sources: tuple[Expr, ...] = ()
    sets: tuple[Assignment, ...] = ()

    @property
    def columns(self) -> list[Expr]:
        """What is listed for each arc, apart from the entries that it reads; see `program.Lattice`."""
        columns = [self.source, self.target, self.back, self.label, *self.further_sources]
        for each in self.sets:
            columns += [row_major(each.output.axes, list(each.indices)), each.value]
        return columns


@dataclass(frozen=True)
class Assigned:
    """An output or latent whose elements the arcs set."""

    variable: Stored
    default: Expr | None  # the value of an element that no arc sets; None if every element must be set


@dataclass(frozen=True)
class Lattice:
    """A checked lattice: an automaton over `state_axes`, repeated for each `step`, and the tables of its energies."""

    name: str
    span: Span
    variables: tuple[Index, ...]  # each named after an output or latent
    axes: tuple[Index, ...]  # the indices of the statement's loops
    obstacle: str | None  # why the first axis does not count steps
    tables: tuple[Table, ...]
    state_tables: tuple[int, ...]  # the numbers of those whose entries add up to a state's energy
    arcs: tuple[Arcs, ...]
    output: str | None  # the sequence or spans that the labels spell
    emits: Extent | None  # the arcs' alphabet: a domain's name, or a number of labels
    machines: tuple[Machine, ...]  # what the labels pass through, such as a lexicon
    rules: Rules  # as they were written
    assigned: tuple[Assigned, ...] = ()

    @property
    def is_chart(self) -> bool:
        """Whether some arc has several sources, or sets an element."""
        return any(arcs.further_sources or arcs.sets for arcs in self.arcs)

    @property
    def step(self) -> Index | None:
        """The axis that counts steps; None for a plain list of arcs."""
        return None if self.obstacle else self.axes[0]

    @property
    def state_axes(self) -> tuple[Index, ...]:
        """The coordinates of a state within one step."""
        return *self.variables, *(axis for axis in self.axes if axis is not self.step)

    def reads(self, arcs: Arcs) -> list[tuple[int, Expr]]:
        """The number of each table that the arcs read, with the flat position in it."""
        found = [(number, self.tables[number].place) for number in arcs.tables]
        if self.variables and arcs.source is ex.const(START) and not self.is_chart:
            # A start also reads PRIOR, which the runtime fills with the factors' sum for each value of the variables.
            found.append((len(self.tables) + PRIOR, row_major(self.variables, list(map(ex.index, self.variables)))))
        return found

    @property
    def deciding_sizes(self) -> tuple[str, ...] | None:
        """The sizes that alone decide the automaton; None if the inputs have a say."""
        exprs = [axis.extent for axis in self.state_axes]
        for arcs in self.arcs:
            exprs += [*(axis.extent for axis in arcs.loops), *arcs.conditions]
            exprs += arcs.columns
        if any(expr.depends_on("input") for expr in exprs):
            return None
        return tuple(dict.fromkeys(part.data for expr in exprs for part in ex.parts(expr) if part.op == Op.SIZE))


def row_major(axes: tuple[Index, ...], places: list[Expr]) -> Expr:
    """The flat position of an element, in row-major order."""
    flat = places[0] if places else ex.ZERO
    for axis, place in zip(axes[1:], places[1:], strict=True):
        flat = ex.apply(Op.ADD, ex.apply(Op.MULTIPLY, flat, axis.extent), place)
    return flat


def differs_by_sample(axis: Index) -> bool:
    """Whether the axis's length depends on the sample."""
    return axis.extent.depends_on("size", "input")
