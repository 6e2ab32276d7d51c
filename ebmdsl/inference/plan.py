"""The run-time half of a structure's contract: the `Plan`, which alone chooses a model's algorithms.

`structures.choose_plan` makes a plan from a program and the user's options, and `Plan.refined` settles what depends on
sizes. The runtime and `ebmdsl check` both go through those two, so what `check` says is what runs.

- A *structure* is a kind of model with algorithms of its own, such as a chain. Each has a subclass of `Plan`.
- A *block* is a batch of samples that is solved at once, and a `Layout` numbers its discrete elements.
- `widths` has each discrete variable's number of values.
- The energy and each cost are sums of *tables*, one for each term. `parts` are those sums, each with its multiple.
- `probes` are samples for a plan to measure when it describes itself.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from ebmdsl.errors import UsageError

if TYPE_CHECKING:
    from ebmdsl.backends.interface import Array, Kernels
    from ebmdsl.data.batch import Batch
    from ebmdsl.inference.derived import Derived
    from ebmdsl.inference.layout import Layout, Widths
    from ebmdsl.inference.outcome import Exactness, Outcome
    from ebmdsl.inference.probes import Probes
    from ebmdsl.inference.problem import Cache, Candidates, Problem, RandomState
    from ebmdsl.inference.report import Report
    from ebmdsl.inference.tables import Parts, Pointwise
    from ebmdsl.program.options import Inference
    from ebmdsl.program.program import Program, Query, Stage, Tables
    from ebmdsl.program.schema import Field


class BlockPolicy(NamedTuple):
    """How a plan wants the data cut into blocks. The scales multiply the sizes in runtime/blocking.py."""

    block_scale: int = 1  # of the bytes in a block
    thread_scale: float = 1  # of the fewest bytes that are worth a thread
    loss_thread_scale: float = 1  # of those bytes again, for a loss, which may do more with each than a query
    points: int = 1  # at how many values of the real variables the tables are evaluated at once
    threads_share_a_block: bool = False  # whether several threads work on a block that is the only one
    lanes: int = 1  # how many samples the kernels take at once, so that a block with fewer is no quicker


class DeviceWork(NamedTuple):
    """In plain words, the parts of inference that the CUDA back end runs on each side."""

    on_gpu: Sequence[str]
    on_cpu: Sequence[str]


# What a native call is for: a public query's values or marginals, a loss that may train, or one that must be exact.
Purpose = Literal["values", "marginals", "loss", "exact loss"]
LOSS_PURPOSES: tuple[Purpose, ...] = ("loss", "exact loss")


class Route(Protocol):
    """The methods by which a native solver answers some queries on one batch, and its notes on how they fared."""

    memory: bytes  # the struct that the solver reads
    carried: Sequence[Array]  # the arrays of the `RandomState` that each evaluation advances in place

    def exactness(self) -> Exactness:
        """That of each sample's latest answers."""

    def mark(self, outcome: Outcome) -> None:
        """Records in the outcome of the only query whether its values are exact."""


class NativeSolver(NamedTuple):
    """A structure's solver in C, with which a query or a loss is one native call; see native_solver.h."""

    header: str  # that defines it, relative to the package's folder
    settings: Callable[[], Sequence[int]]  # gives the numbers that it is opened with, and may build kernels for that
    sets: tuple[str, ...] = ("all", "truth", "wrong")  # that its queries may be over
    takes: Callable[[Batch], bool] | None = None  # whether it serves these samples, if not all; may raise a DataError
    measure: Stage | None = None  # a generated function, whose `fixed` results it is given
    # The lists that an answer has beside the variables, each with the domains of an item's parts; see `Listed`. Those
    # that are `Plan.paths` come first, and have marginals too.
    lists: tuple[tuple[str, tuple[str | None, ...]], ...] = ()
    group_scale: int = 1  # of the bytes in a group of samples that the driver hands it
    # Whether it reads the energy at values of the real variables that it chooses; see native_surface.h. For any other
    # solver, the driver holds those at their labels.
    chooses_points: bool = False
    form: Tables | None = None  # the coefficients of a closed form, which it may ask for
    group_rows: int | None = None  # the rows in such a group, if the listed tables say nothing of that
    reads_arrays: bool = False  # it takes the energy in its form `with_arrays`
    # It takes about one step for each entry of the tables, so a call in float64 beats Python's path in float32.
    is_bound_by_tables: bool = False
    # If Python chooses each query's method: that choice, or None if some query needs the Python path.
    route: Callable[[Batch, Sequence[Query], Purpose, RandomState | None], Route | None] | None = None
    # For a solver whose route only one thread may use: whether a step on so many of the batch's samples takes long
    # enough to be left to Python, where each thread has its own.
    is_long_step: Callable[[Batch, int], bool] | None = None


class BySizes(Protocol):
    """Chooses among several plans by each sample's sizes."""

    @property
    def summary(self) -> str:
        """A line for `check`."""

    def runs(self, batch: Batch) -> list[tuple[Plan, slice]]:
        """The samples in runs that one plan serves."""


class Plan(abc.ABC):
    """How the queries of one program are answered under one set of options.

    Code outside a structure's folder never asks which subclass it has. It uses the methods and capabilities here.
    """

    # Every choice is the label of a discrete variable, and the energy is a sum of tables over those.
    has_factor_tables: ClassVar[bool] = False
    # Its problems want the energy in the form `with_arrays`.
    reads_array_terms: ClassVar[bool] = False
    # Some minima come from a search among real values, which proves nothing.
    searches_real_values: ClassVar[bool] = False
    # Ordinary data can leave a sample without any answer, as a recording may be too short for its transcript.
    may_lack_answers: ClassVar[bool] = False
    # The optional methods of `Problem` that this plan's problems have, such as "arcs".
    further_queries: ClassVar[frozenset[str]] = frozenset()
    # If some labels are sound and yet beyond the structure, what completes "the samples"; see `has_unreachable_labels`.
    why_unreachable: ClassVar[str | None] = None

    def __init__(self, name: str, program: Program, options: Inference, make_fallback: Callable[[], Plan]) -> None:
        """`name` is that of the structure's folder."""
        self.name, self.program, self.options, self._make_fallback = name, program, options, make_fallback
        self.cache: dict[Any, Any] = {}  # for the runtime: what it has worked out for this plan and any data
        self.by_sizes: BySizes | None = None  # if other plans take the samples of some sizes

    @classmethod
    def for_program(cls, name: str, program: Program, options: Inference, make_fallback: Callable[[], Plan]) -> Plan:
        """The plan that a model starts from, if the structure `accepts` the options."""
        return cls(name, program, options, make_fallback)

    def runs(self, batch: Batch) -> list[tuple[Plan, slice]] | None:
        """The samples in runs, each with its plan; None if this plan serves them all."""
        runs = self.by_sizes.runs(batch) if self.by_sizes else None
        return None if runs is None or (len(runs) == 1 and runs[0][0] is self) else runs

    @classmethod
    def accepts(cls, options: Inference) -> bool:
        """Whether to take a model under these options. If not, the next structure that covers it is asked."""
        return True

    def check_options(self) -> None:
        """Raises a UsageError if the options ask for something that this plan lacks."""
        if self.options.beam:
            raise UsageError("a beam is an approximation for lattices")

    @functools.cached_property
    def fallback(self) -> Plan:
        """The plan of the next structure that covers the model. It is imported on first use."""
        return self._make_fallback()

    def objection(self, widths: Widths) -> str | None:
        """Why this plan leaves variables with these numbers of values to its fallback; None if it takes them."""
        return None

    def refined(self, widths: Widths, sources: Sequence[Tables] = ()) -> Plan:
        """The plan that serves a sum of the tables of `sources`, where the variables have these numbers of values."""
        return self

    @abc.abstractmethod
    def problem(self, layout: Layout, cache: Cache, parts: Parts, candidates: Candidates | None = None) -> Problem:
        """The object that answers queries on one block, for a weighted sum of the energy and costs.

        `cache` belongs to the block, and keeps what no parameter affects. `candidates` are importance sampling's draws.
        """

    def score_error(
        self, layout: Layout, cache: Cache, tables: Mapping[str, Pointwise], query: Query, random_state: RandomState
    ) -> Derived:
        """Answers a query over `noisy`, which only a model with a real output can have."""
        raise NotImplementedError

    def native_solver(self, kernels: Kernels, widths: Widths, sources: Sequence[Tables]) -> NativeSolver | None:
        """The solver in C for sums of the tables of `sources`, if there is one. `kernels` are the C back end's.

        `widths` lacks the variables whose number of values is a size.
        """
        return None

    @abc.abstractmethod
    def block_policy(self, widths: Widths) -> BlockPolicy:
        """How to cut the data into blocks."""

    def runs_recurrence(self, batch: Batch) -> bool:
        """Whether `problem` wants the energy in its form `for_recurrence`."""
        return False

    def inference_work(self, batch: Batch) -> int:
        """The work beyond the tables that generated code would save, as runtime/tiering.py counts it."""
        return 0

    def table_bytes(self, batch: Batch) -> Array | None:
        """For each sample, the size of its largest array, if that is not a table with a row for each instance."""
        return None

    def evaluated_bytes(self, batch: Batch) -> int | None:
        """The size of what the model's program computes for the batch, if that is far less than its `table_bytes`."""
        return None

    def workspace_bytes(self, batch: Batch) -> Array | None:
        """For each sample, the memory that inference needs beyond the factors' tables; None if that is little."""
        return None

    @abc.abstractmethod
    def device_work(self, widths: Widths) -> DeviceWork:
        """What runs where on the CUDA back end, for `ebmdsl check`."""

    @abc.abstractmethod
    def report(self, probes: Probes) -> Report:
        """The plan in plain words, for `ebmdsl check`."""

    @abc.abstractmethod
    def why_not_sum_latents(self, probes: Probes) -> str | None:
        """Why finding the best outputs with the latents summed out would be approximate or slow; None if it is not.

        The model has both outputs and latents. The text completes "because".
        """

    @property
    def paths(self) -> Mapping[str, int]:
        """The hidden paths that each answer lists beside the variables: for each name, how many coordinates a state
        has."""
        return {}

    def has_unreachable_labels(self, batch: Batch) -> Array:
        """For each sample, whether its labels are as `why_unreachable` says. Training leaves such samples out."""
        raise NotImplementedError

    def defaults(self, layout: Layout, cache: Cache) -> Mapping[str, Array]:
        """For each variable that has a default, each element's: the label that it has where nothing sets another."""
        return {}

    def word_separators(self, output: Field) -> list[str]:
        """The labels that the model puts between the words of a sequence."""
        return []

    @property
    def extra_tables_may_overflow(self) -> Sequence[bool]:
        """For each extra table, whether float32 may lack the range for it.

        Extra tables are those that a structure adds after the terms', such as the energies of a lattice's arcs.
        """
        return ()

    @property
    def operands_may_overflow(self) -> Sequence[bool]:
        """The same for the extra tables of the energy's form `for_recurrence` or `with_arrays`."""
        return ()

    def run_length(self, layout: Layout, cache: Cache, beta: float) -> int:
        """How many entries of the tables a kernel may add up in the model's dtype before it moves to float64."""
        return 1

    def minimises_in_float64(self, batch: Batch) -> bool:
        """True only if the sizes alone show that a minimum needs float64, so that tables in float32 would be wasted."""
        return False

    def extra_entries_read(self, layout: Layout, cache: Cache) -> list[Array]:
        """For each extra table, 1 at the entries that some configuration with the given labels reads."""
        return []
