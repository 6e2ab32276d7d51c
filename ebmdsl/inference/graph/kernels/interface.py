"""What every back end's kernels for general factor graphs take and give.

Arguments called `active` or `chosen` hold a bool for each sample, and results for the other samples mean nothing.
Labels are int32, one for each variable; in `fixed`, a negative one stands for none.
With CUDA, the energies and weights of `Graphs` and `GraphGradient` are on the device, and all else is on the host.

`beta` is the inverse temperature, and the *soft minimum* is -log(sum(exp(-beta * energy))) / beta. A *slot* is one
entry of a factor's scope. An array `x_starts` gives ranges, as in CSR form: item n has starts[n] to starts[n + 1].
"""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import module_of, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.stencils import Stencil
from ebmdsl.program.options import Inference


@dataclass(frozen=True)
class FactorStencil:
    """Factors whose scopes are a translation, and whose tables lie evenly spaced in `Graphs.energies`."""

    scopes: Stencil
    first_table: int
    table_step: int  # 0 if they share one table


@dataclass(frozen=True)
class TableRuns:
    """The factors, cut into runs that follow each other in one sample and share a table."""

    starts: Array  # [runs + 1]: each one's factors
    samples: Array  # [runs]
    table_at: Array  # [runs]
    sizes: Array  # [runs]: the entries of each one's table


class Structure:
    """One graph a sample, joined end to end. A factor has two or more variables, all different."""

    starts: Array  # int64 [samples + 1]: each sample's variables
    counts: Array  # int32 [variables]: each one's number of values, at least 1
    value_starts: Array  # int64 [variables + 1]: each one's unary energies, which come first in `Graphs.energies`
    factor_starts: Array  # int64 [samples + 1]: each sample's factors
    slot_starts: Array  # int64 [factors + 1]: each factor's slots
    scopes: Array  # int32 [slots]: the variable in each
    table_at: Array  # int64 [factors]: its row-major table in `energies`, which factors may share
    stencils: Sequence[FactorStencil] = ()  # if there are any, they describe all factors; see `StencilStructure`

    def __init__(
        self,
        starts: Array,
        counts: Array,
        value_starts: Array,
        factor_starts: Array,
        slot_starts: Array,
        scopes: Array,
        table_at: Array,
    ) -> None:
        self.starts, self.counts, self.value_starts, self.factor_starts = starts, counts, value_starts, factor_starts
        self.slot_starts, self.scopes, self.table_at = slot_starts, scopes, table_at

    @functools.cached_property
    def slot_counts(self) -> Array:
        """The number of slots in each sample."""
        return np.diff(self.slot_starts[self.factor_starts])

    @property
    def has_only_pairs(self) -> Array:
        """For each sample, whether all its factors have two variables."""
        return np.asarray(self.slot_counts == 2 * np.diff(self.factor_starts))

    @property
    def samples(self) -> int:
        """The number of samples."""
        return len(self.starts) - 1

    @functools.cached_property
    def segment_ids(self) -> Array:
        """The sample of each variable."""
        return np.repeat(np.arange(self.samples), np.diff(self.starts))

    @property
    def table_runs(self) -> TableRuns:
        """The factors' tables, with one entry for many factors where they share one."""
        is_new = np.append(np.diff(self.table_at, prepend=-1) != 0, True)
        is_new[self.factor_starts] = True
        starts = np.flatnonzero(is_new)
        firsts = starts[:-1]
        arities = self.slot_starts[firsts + 1] - self.slot_starts[firsts]
        slots = np.repeat(self.slot_starts[firsts], arities) + ops.ordinals(arities)
        sizes = np.multiply.reduceat(self.counts[self.scopes[slots]], ops.firsts(arities), dtype=np.int64)
        return TableRuns(starts, np.searchsorted(self.factor_starts, firsts, "right") - 1, self.table_at[firsts], sizes)

    def any_in_sample(self, marked: Array) -> Array:
        """For each sample, whether `marked` has any of its variables. It is a bool for each, or their numbers."""
        if self.samples == 1 and marked.dtype == bool:
            return marked.any(keepdims=True).reshape(1)
        return np.bincount(self.segment_ids[marked], minlength=self.samples) > 0

    def agreeing(self, labels: Array) -> Array:
        """Marks each variable's label, or all its values if that is negative; laid out like the unary energies."""
        marks = np.repeat(labels < 0, self.counts)
        marks[self.value_starts[:-1][labels >= 0] + labels[labels >= 0]] = True
        return marks

    def has_unmarked(self, marks: Array) -> Array:
        """For each variable, whether these marks, which are laid out like the unary energies, leave out a value."""
        return np.asarray(ops.segment_sum(marks.astype(np.int64), self.counts) < self.counts)

    def scope(self, factor: int) -> list[int]:
        """The variables of a factor, in the order of its table's axes."""
        return list(self.scopes[self.slot_starts[factor] : self.slot_starts[factor + 1]].tolist())


class StencilStructure(Structure):
    """Graphs whose factors all follow from stencils, as on a grid. Each sample has those of each stencil in turn.

    The arrays with an entry for each factor or slot are made only if a kernel asks for them.
    """

    def __init__(self, starts: Array, counts: Array, value_starts: Array, stencils: Sequence[FactorStencil]) -> None:
        self.starts, self.counts, self.value_starts, self.stencils = starts, counts, value_starts, stencils
        # Both [samples, stencils].
        self._factor_counts = np.column_stack([factors.scopes.counts for factors in stencils])
        self._arities = np.broadcast_to([f.scopes.firsts.shape[1] for f in stencils], self._factor_counts.shape)
        self.factor_starts = ops.starts(self._factor_counts.sum(1))
        self.slot_counts = (self._factor_counts * self._arities).sum(1)

    @functools.cached_property
    def slot_starts(self) -> Array:  # type: ignore[override]
        return ops.starts(self._arities.reshape(-1).repeat(self._factor_counts.reshape(-1)))

    @functools.cached_property
    def scopes(self) -> Array:  # type: ignore[override]
        parts = [f.scopes.listed(range(f.scopes.firsts.shape[1]), np.int32).reshape(-1) for f in self.stencils]
        return _by_sample(parts, self._factor_counts * self._arities)

    @functools.cached_property
    def table_at(self) -> Array:  # type: ignore[override]
        parts = [f.first_table + f.table_step * np.arange(f.scopes.count) for f in self.stencils]
        return _by_sample(parts, self._factor_counts)

    @property
    def table_runs(self) -> TableRuns:
        counts, shape = self._factor_counts, self._factor_counts.shape
        steps = np.array([f.table_step for f in self.stencils])
        firsts = [f.first_table for f in self.stencils] + steps * (counts.cumsum(0) - counts)
        sizes = [self.counts[f.scopes.first_indices].prod(dtype=np.int64) for f in self.stencils]
        runs = np.where(steps > 0, counts, counts > 0).reshape(-1)  # for each sample and stencil

        def by_run(values: Any) -> Array:
            return np.broadcast_to(values, shape).reshape(-1).repeat(runs)

        starts, samples = ops.starts(by_run(np.where(steps > 0, 1, counts))), by_run(np.arange(len(counts))[:, None])
        return TableRuns(starts, samples, by_run(firsts) + by_run(steps) * ops.ordinals(runs), by_run(sizes))


def order_by_sample(counts: Array) -> Array | None:
    """The permutation that sorts joined lists by sample, where each list is so sorted already; None if none is needed.

    `counts` [samples, lists] has each sample's number of items in each list.
    """
    if 1 in counts.shape:
        return None
    lengths, firsts = counts.reshape(-1), ops.firsts(counts.T.reshape(-1)).reshape(counts.T.shape).T.reshape(-1)
    return np.asarray(np.arange(lengths.sum()) + (firsts - ops.firsts(lengths)).repeat(lengths))


def _by_sample(lists: Sequence[Array], counts: Array) -> Array:
    joined, order = np.concatenate(lists), order_by_sample(counts)
    return joined if order is None else joined.take(order)


@dataclass(frozen=True, eq=False)
class Graphs:
    """A batch of factor graphs with their energies: the unary ones of all variables, and then the factors' tables."""

    structure: Structure
    energies: Array  # finite or +inf
    weights: Array | None = None  # [factors]: each one's multiplier of its table; 1 if the table holds inf

    @functools.cached_property
    def on_host(self) -> "Graphs":
        """The same graphs, with their arrays on the host."""
        return Graphs(self.structure, to_host(self.energies), None if self.weights is None else to_host(self.weights))

    def unary_entries(self, variable: int) -> slice:
        """Where a variable's unary energies lie in `energies`."""
        return slice(*self.structure.value_starts[variable : variable + 2])

    def entries(self, factor: int) -> slice:
        """Where a factor's table lies in `energies`."""
        first = self.structure.table_at[factor]
        return slice(first, first + math.prod(self.structure.counts[self.structure.scope(factor)].tolist()))

    def table(self, factor: int) -> Array:
        """A factor's table in float64, with an axis for each variable of its scope, times its weight."""
        table = self.energies[self.entries(factor)].reshape(self.structure.counts[self.structure.scope(factor)])
        return np.asarray(table.astype(np.float64) * (1 if self.weights is None else self.weights[factor]))


@dataclass(frozen=True)
class GraphGradient:
    """The gradient for the arrays of `Graphs`, in float64. Without `has_tables` it covers only the unary energies."""

    energies: Array
    weights: Array | None
    has_tables: bool

    @staticmethod
    def zeros(graphs: Graphs, has_tables: bool) -> "GraphGradient":
        """A gradient of zeros, on the device of the graphs' energies."""
        size = len(graphs.energies) if has_tables else graphs.structure.value_starts[-1]
        zeros = module_of(graphs.energies).zeros
        weights = zeros(len(graphs.weights)) if has_tables and graphs.weights is not None else None
        return GraphGradient(zeros(int(size)), weights, has_tables)


@dataclass(frozen=True)
class Shape:
    """All that an elimination order depends on, for one sample, with its variables numbered from 0."""

    counts: Array  # int32 [variables]: each one's number of values; 1 if it is held fixed
    arities: Array  # int32 [factors]: each one's number of variables
    scopes: Array  # int32 [slots]: the factors' variables, end to end
    late: Array  # bool [variables]: those to be eliminated after all others


@dataclass(frozen=True, eq=False)
class Elimination:
    """A *plan*: the best elimination order that was found, as a junction tree with a bucket for each variable."""

    bits: float  # log2 of the entries that its messages hold when no bucket is split
    steps: float  # the work: about the entries of all buckets' tables, before their variables are eliminated
    width: int  # the most variables in one message
    buckets: Any = None  # in the back end's own form; None if the messages would not fit
    entries: int = 0  # of the messages of `buckets`
    is_split: bool = False  # into mini-buckets, so that the result is a lower bound


@dataclass(frozen=True)
class Question:
    """A query for variable elimination: each sample's junction tree, and which configurations count."""

    plans: Sequence[Elimination | None]  # None skips a sample
    fixed: Array  # [variables]: the clamped labels. Every variable that has one value must be clamped.
    # Bool, laid out like the unary energies. Only configurations count in which some free variable has another value.
    avoided: Array | None = None
    minimised: Array | None = None  # bool: the variables that take a minimum whatever beta is
    workspace: Array | None = None  # in the energies' dtype: memory that the messages may use, if it is enough

    @property
    def layers(self) -> int:
        """The copies of each message: with `avoided`, one for "agrees so far" and one for "has differed"."""
        return 1 if self.avoided is None else 2


@dataclass(frozen=True)
class ExactPass:
    """The result of variable elimination."""

    values: Array  # float64 [samples]; NaN where time ran out
    labels: Array  # the best ones, where beta is inf or some variables are minimised
    # Adds the marginals, given a weight a sample that is 0 unless its value is finite. Returns whether it had time.
    backward: Callable[[Array, GraphGradient], bool]


@dataclass(frozen=True)
class Facts:
    """The properties of each sample's graph by which an approximate method is chosen and scaled."""

    is_forest: Array
    has_inf: Array  # in a factor's table
    scale: Array  # the geometric mean of the ranges of the tables' finite entries, where they are not 0; or else 1
    floor: Array  # the sum of the minima of all factors and unary energies, and so a lower bound


class Search(enum.IntEnum):
    """How a search for a configuration of finite energy ended."""

    GAVE_UP = 0
    FOUND = 1
    NONE_EXISTS = 2


class Sweeper(Protocol):
    """The state of an iterative method, which sweeps over the variables in breadth-first order.

    One sweeper serves only one of `propagate`, `mean_field`, `tighten` and `bound_min_marginals`. Labels are changed
    in place.
    """

    @property
    def facts(self) -> Facts:
        """The properties of the chosen samples' graphs."""

    def reweight(self) -> None:
        """Makes belief propagation tree-reweighted (Wainwright, Jaakkola and Willsky 2005), before it starts.

        Each factor's entropy then counts with an appearance probability in place of 1. Those of the factors that
        join a variable to earlier ones add up to at most 1, so the sum bounds the true entropy, for any arity.
        """

    def propagate(self, active: Array, beta: float, damping: float, is_parallel: bool, units: Array) -> Array:
        """An iteration of belief propagation: all messages at once if `is_parallel`, else a sweep back and forth.

        Returns each sample's largest change of an entry of a message, before damping. A change is divided by the
        entry plus the sample's `units`, so it is relative for entries that are much larger than that.
        """

    def collect(self, active: Array, beta: float) -> None:
        """After `propagate`, one undamped pass of messages from the last variable to the first."""

    def bethe(self, active: Array, beta: float) -> Array:
        """The Bethe free energy. It is inf only if no configuration is possible.

        After `reweight` it is the tree-reweighted one. Straight after `collect`, that is a lower bound on the true
        free energy, whether or not the messages have converged.
        """

    def add_beliefs(self, active: Array, beta: float, weights: Array, gradient: GraphGradient) -> None:
        """Adds the marginals of belief propagation, times a weight for each sample, to the gradient."""

    def beliefs(self, active: Array) -> Array:
        """Each value's energy with all its messages, laid out like the variables' unary energies."""

    def start_mean_field(self, active: Array, labels: Array | None) -> None:
        """Starts mean field with all probability on these labels, or for None from uniform distributions."""

    def mean_field(self, active: Array, beta: float, damping: float) -> Array:
        """One sweep of mean field. Returns the largest change of a probability before damping."""

    def mean_field_value(self, active: Array, beta: float) -> Array:
        """The mean-field free energy, which is an upper bound on the true one."""

    def add_mean_field(self, active: Array, weights: Array, gradient: GraphGradient) -> None:
        """Adds the marginals of mean field, times a weight for each sample, to the gradient."""

    def tighten(self, active: Array) -> tuple[Array, Array]:
        """An iteration of TRW-S. Returns a lower bound on the least energy, and how far rounding may have moved it."""

    def bound_min_marginals(self, active: Array, iterations: int) -> Array:
        """After so many more iterations of TRW-S, at least 1: for each value, a lower bound on the energy of any
        configuration with it. They are laid out like the unary energies, and are inf for a value that cannot occur.
        """

    def decode(self, active: Array, labels: Array) -> None:
        """Choose labels by the messages of `propagate` or `tighten`."""

    def descend(self, active: Array, labels: Array) -> None:
        """Iterated conditional modes: moves one variable at a time while that lowers the energy, or breaks fewer hard
        constraints.
        """

    def gibbs(
        self,
        active: Array,
        betas: Array,
        penalties: Array,
        seeds: Array,
        sweeps: range,
        labels: Array,
        changes: Array | None = None,
    ) -> None:
        """The Gibbs sweeps with these numbers, each sample with its seed. `betas` is [samples] or [sweeps, samples].

        An inf in a table counts as the sample's penalty above the table's worst finite entry. `changes`, float64
        [sweeps, samples], takes how much each sweep changed the energy of each active sample.
        """

    def satisfy(self, active: Array, effort: int, labels: Array) -> Array:
        """Search, near the labels, for a configuration of finite energy. Returns a `Search` for each sample."""


class Effort(NamedTuple):
    """How a run of an iterative method is to go, and for how long at most."""

    options: Inference
    seconds: float = math.inf
    cancelled: Array | None = None  # bool [1], which another thread may set to end the time early


class Incumbents(NamedTuple):
    """Each sample's best configuration so far and its lower bound, which a method for minima improves in place."""

    outcome: Outcome
    fixed: Array
    unbeatable: Array  # [samples]: an energy this low meets the bound, within rounding


class Runs(Protocol):
    """Whole runs of the iterative methods, each in one call. A back end without them is driven step by step.

    Each follows the rules of the function that it names, and gives that function's results.
    """

    def trws(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        """`minimum.trws`."""

    def min_sum(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        """`minimum.loopy`."""

    def anneal(self, sweeper: Sweeper, active: Array, effort: Effort, best: Incumbents) -> None:
        """`minimum.anneal`."""

    def expansion(self, graphs: Graphs, active: Array, effort: Effort, best: Incumbents) -> None:
        """The cycles of `minimum.cuts`."""

    def loopy(self, sweeper: Sweeper, active: Array, beta: float, effort: Effort) -> tuple[Array, Array]:
        """`loopy.converge`."""

    def mean_field(self, sweeper: Sweeper, active: Array, beta: float, effort: Effort) -> Array:
        """The sweeps of `soft.mean_field`. Returns whether each sample converged."""


class GraphKernels(Protocol):
    """Variable elimination and the iterative methods, for one back end and dtype."""

    name: str
    runs: Runs | None = None

    def plan(self, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        """Searches for an elimination order, in at most about `effort` steps.

        The result has buckets if the messages have at most `limit` entries. With a finite `cap` it always has, split
        into mini-buckets until none spans more entries than that.
        """

    def sliced(self, shape: Shape, plan: Elimination, small: float) -> tuple[Elimination, Array]:
        """The plan with a few more variables clamped, and their marks; see slices.py. It stops at `small` entries.

        A back end that would not gain by it marks none.
        """
        return plan, np.zeros(len(shape.counts), bool)

    def cutset(self, shape: Shape, bits: float, seed: int) -> Array:
        """A small random cutset, as bools: without those variables, some order has no message over 2^bits entries."""

    def eliminate(self, graphs: Graphs, question: Question, beta: float, seconds: float, keep: bool) -> ExactPass:
        """Each sample's soft minimum by variable elimination, within `seconds`; the minimum for beta = inf.

        With `keep`, all samples' messages are held for the backward pass, instead of being made again.
        """

    def draw(self, graphs: Graphs, question: Question, beta: float, seeds: Array) -> Array:
        """Random labels [draws, variables], for uint64 seeds [draws, samples]."""

    def energies(self, graphs: Graphs, active: Array, labels: Array) -> Array:
        """The energy of each active sample's labels, in float64; inf for the others."""

    def add_configuration(self, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
        """The gradient of `energies`, with a weight for each sample."""

    def expand(self, graphs: Graphs, fixed: Array, active: Array, alpha: int, only_exact: bool, labels: Array) -> Array:
        """One alpha-expansion move, in place: a minimum cut chooses the variables that take the label alpha.

        Returns whether the move is surely the best; with `only_exact`, nothing moves where it would not be. All factors
        of the active samples must be pairs.
        """

    def build_ahead(self, labels: int, threads: int, only_trws: bool = False) -> None:
        """Compiles now, side by side on these threads, what would be compiled piece by piece on first use.

        `labels` is the most values of a variable; if it is 0, the methods that sweep are left out.
        """

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        """A new `Sweeper` for the chosen samples, with the labels `fixed` held. No result depends on `threads`."""
