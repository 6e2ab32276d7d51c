"""What the compiler tells the runtime about a lattice.

A lattice is an automaton that is repeated for some *steps*, such as frames of time. An arc comes from `back` steps
before the one that it enters. Energies are entries of tables, and a *place* is a flat position among one step's
entries. A *segment* is a run of tokens that an arc covers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ebmdsl.program.recurrence import Recurrence
from ebmdsl.program.schema import Extent, Schema

# A lattice's own states are numbered from FIRST_STATE, row-major over its variables and its axes, less the steps.
START, END, FIRST_STATE = 0, 1, 2
# The tables that the runtime adds after a lattice's own, and their number:
#   PRIOR: the sum of the factors for each joint value of the variables, which the start arcs read
#   MISTAKES: for spans, how many given tags each segment gets wrong
#   AGREES, DIFFERS: 0 for a segment that gets none wrong, or some, and otherwise inf
#   FOLDED: the energies of a folded lattice; see `may_fold`
#   PROBE, SECOND_PROBE: zeros, whose gradients are marginals
PRIOR, MISTAKES, AGREES, DIFFERS, FOLDED, PROBE, SECOND_PROBE, EXTRA_TABLES = range(8)


@dataclass(frozen=True)
class LatticeTable:
    """Its entries are laid out by sample, by step if it `moves`, and by place."""

    rule: str  # such as "the arc of lattice 'warp' (warp.ebm:12)"
    moves: bool = False
    shared: bool = False  # by all samples
    may_overflow: bool = False  # so an entry that is not finite in float32 may be in float64


@dataclass(frozen=True)
class Machine:
    """Something that a lattice is composed with."""

    kind: Literal["lexicon", "ngram", "acceptor", "transducer"]
    where: str  # its place in the source, for messages
    reads: Extent  # a domain, or a number of labels
    writes: Extent
    # The numbers of the tables of its weights, or None; an n-gram model also has those of the first and last label.
    tables: tuple[int | None, ...]
    lines: tuple[str, ...] = ()  # the words, or OpenFst's text
    order: int = 0  # the n of an n-gram model
    separator: str | None = None  # the label between words
    numbered: bool = False  # the text has 0 for no label, and n for the nth


@dataclass(frozen=True)
class ChartRule:
    """A start, arc or end of a chart."""

    name: str  # such as "the arc on line 12"
    sources: int
    sets: tuple[str, ...]  # the variable of each element that it sets
    loops: tuple[Extent, ...]  # roughly the length of each: a number, or the name of the size or domain that decides it


@dataclass(frozen=True, eq=False)
class Chart:
    """What a lattice has besides, if some of its arcs have several sources or set elements of variables.

    `numbers` lists, by sample: the default of each of the `assigned`, or -1 for none; then the length of each loop of
    each rule.
    """

    rules: tuple[ChartRule, ...]
    assigned: tuple[str, ...]  # the outputs and latents that arcs set
    numbers: Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class Lattice:
    """`measure` lists, by sample: the length of each variable and each axis, and then the width of each table.

    `structure` lists the sample of each state, and its place in each of `state_tables`. Then, for each rule, each
    arc's sample, source, target, `back` and label; in a chart its further sources, and the row-major place and the
    value of each element that it sets; and its place in each of that rule's `arc_tables`.
    """

    name: str
    where: str
    variables: tuple[str, ...]  # the outputs and latents that keep one value all along a path
    axes: tuple[str | None, ...]  # the domain of each, if it has one
    has_steps: bool  # the first axis counts them
    tables: tuple[LatticeTable, ...]
    state_tables: tuple[int, ...]  # the numbers of those whose entries add up to a state's energy
    arc_tables: tuple[tuple[int, ...], ...]  # and likewise for the arcs of each rule
    measure: Callable[[Any], Any]
    structure: Callable[[Any], Any]
    sizes: tuple[str, ...] | None  # those that alone decide the structure; None if the inputs have a say
    output: str | None = None  # that the labels spell
    emits: Extent | None = None  # a domain, or a number of labels
    machines: tuple[Machine, ...] = ()
    has_arcs_within_steps: bool = False  # so a path may pass many states of one step
    chart: Chart | None = None
    recurrence: Recurrence | None = None
    why_no_recurrence: str | None = None  # completes "because"

    def may_fold(self, schema: Schema) -> bool:
        """Whether each state may become a step, so that all samples share one product with the machines.

        inference/lattice/folding.py does that. It pays only where each sample would have a product of its own.
        """
        is_own = self.machines and self.sizes is None and not (self.has_steps or self.variables)
        return bool(is_own) and schema.field(str(self.output)).is_sequence
