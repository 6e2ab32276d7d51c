"""The passes over a block's lattices: minima, sums, best paths and draws, over all paths or some of them.

A lattice is an automaton repeated for some steps, such as the frames of a recording. A *block* is some samples that are
solved together.
- `over` names a set of paths: "all", "truth" (those that agree with the given labels) or "wrong" (the rest).
- A *setting* gives a value to each of the model's variables, which keep it all along a path.
- The *prior* is the sum of the factors and costs for each setting. The arcs from the start read it.
- To *fold* a lattice is to make each state a step of one small automaton that all samples share.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ebmdsl.backends import ops, semiring
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import UsageError
from ebmdsl.inference import diagnostics
from ebmdsl.inference.lattice import paths, shared_pass
from ebmdsl.inference.lattice.assembly import Assembly, Labels
from ebmdsl.inference.lattice.energies import Energies, Extra, Pool
from ebmdsl.inference.lattice.kernels import lattice_kernels
from ebmdsl.inference.lattice.kernels.interface import Lattices, Paths
from ebmdsl.inference.lattice.structure import Structure, labels_of
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Cotangents, Evaluated
from ebmdsl.program.lattice import AGREES, DIFFERS, FOLDED, MISTAKES, PRIOR
from ebmdsl.program.program import Query

# A request for paths is refused if their number times the summed lengths of the lattices' axes is above this.
_MOST_PATH_STEPS = 1 << 26


@dataclass(frozen=True)
class Selection:
    """Some paths: those of the structure, less those that an infinite entry of the `extras` forbids."""

    structure: Structure
    steps: Array  # [samples]: how many each has
    extras: Mapping[int, Extra]  # the tables that the arcs read besides the lattice's own, by PRIOR, AGREES and so on
    beam: float  # inf for none


@dataclass
class Reduced(Outcome):
    """An outcome that remembers its query, which the marginals run again."""

    over: Over = "all"
    beta: float = math.inf


class LatticeSolver(Problem):
    """The queries that take one pass of the kernels. `LatticeProblem` adds those that are built from several."""

    def __init__(self, assembly: Assembly, parts: Sequence[tuple[Evaluated, float]]) -> None:
        self.assembly, self.layout, self._parts = assembly, assembly.layout, parts
        self.energies, self._batch = Energies(assembly, parts), assembly.batch
        self._everything = functools.cache(lambda: assembly.all)
        # With no variables the prior is one number, which need not go through the kernels.
        self.constants = 0 if assembly.lattice.variables else to_host(self.energies.prior).astype(np.float64)

    def selections(self, over: Over, may_fold: bool = True) -> list[Selection]:
        """The paths of a set, in disjoint parts. A wrong path has a wrong variable, or right ones and wrong labels."""
        assembly, select = self.assembly, functools.partial(self._selection, over, may_fold)
        if over == "all":
            return [select("all", None)]
        agrees = assembly.agreeing_settings()
        if over == "truth":
            return [select("truth" if assembly.has_spelling else "all", agrees)]
        found = [] if agrees.all() else [select("all", ~agrees)]
        return found + ([select("wrong", agrees)] if assembly.has_spelling else [])

    def _selection(self, over: Over, may_fold: bool, labels: Over, settings: Array | None) -> Selection:
        """The part of `over` whose paths spell labels in the set `labels`, and whose settings the mask allows.

        The mask `settings` covers each setting of each sample; None allows all.
        """
        assembly, prior, extras = self.assembly, self.energies.prior, {}
        if assembly.lattice.variables:
            prior = prior if settings is None else np.where(self._batch.place(settings), prior, np.inf)
            extras[PRIOR] = Extra(prior, assembly.measure.settings, False)
        cost = self.energies.mistake_cost if assembly.has_spans else 0
        needed = {"all": [], "truth": [AGREES], "wrong": [AGREES, DIFFERS]}[labels] + [MISTAKES] * bool(cost)
        # Over spans, AGREES and DIFFERS forbid those that are wrong and right, and MISTAKES counts wrong tags.
        for table in needed if assembly.has_spans else ():
            entries = cost * assembly.span_table(table) if table == MISTAKES else assembly.span_table(table)
            extras[table] = Extra(entries, np.full(self._batch.count, assembly.segments.count), True)
        beam = math.inf if over == "truth" else self._batch.inference.beam or math.inf
        if may_fold and (folding := assembly.folding):
            structure = assembly.selected(labels, False, lambda: folding.structure, is_folded=True)
            return Selection(structure, folding.steps, {FOLDED: self.energies.folded(folding)}, beam)
        structure = assembly.selected(labels, bool(cost), self._everything, is_folded=False)
        return Selection(structure, assembly.measure.steps, extras, beam)

    def pool(self, selection: Selection) -> Pool:
        """The selection's automata and all their tables, as the kernels take them."""
        return self.energies.pool(selection.structure, selection.steps, selection.extras, selection.beam)

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy over a set; the minimum for beta = inf."""
        pools = [self.pool(selection) for selection in self.selections(over)]
        passes = [shared_pass.forward(self._batch, pool.lattices, beta, differentiable) for pool in pools]
        values = np.array([forward.values for forward in passes] or [np.full(self._batch.count, np.inf)])
        least = values[0] if len(values) == 1 else semiring.soft_minimum(values, beta, 0)
        exactly = Outcome.exactly(least + self.constants, np.zeros(self.layout.size, np.int32))
        outcome = Reduced(**vars(exactly), over=over, beta=beta)

        def pull_back(weights: Array, energies: Energies) -> None:
            for pool, forward, share in zip(pools, passes, semiring.soft_argmin(values, beta, 0), strict=False):
                gradient = ops.zeros(pool.lattices.energies, pool.lattices.energies.shape)
                forward.backward(weights * share, gradient)
                energies.add_gradient(pool, gradient)
            if not self.assembly.lattice.variables:
                energies.prior_gradient += self._batch.real(weights)

        if differentiable:
            outcome.pullbacks.append(pull_back)
        return paths.approximated(outcome, np.any([np.zeros_like(outcome.exact), *(p.is_pruned for p in passes)], 0))

    @property
    def further_shapes(self) -> dict[str, Array]:
        return {self.assembly.lattice.name: np.column_stack(self.assembly.measure.axes)}

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        return self.reduce(query.configurations, query.beta, differentiable)

    def has_ceiling(self, query: Query) -> bool:
        return super().has_ceiling(query) or self.assembly.has_spelling

    def backward(self, outcome: Outcome, weights: Array) -> None:
        if weights.any():
            outcome.add_gradient(weights, self.energies)

    def table_gradients(self) -> Cotangents:
        return self.energies.cotangents()

    def _traced_back(self, over: Over, count: int, find: Callable[[Lattices, Structure], Paths]) -> list[Outcome]:
        """An outcome for each of up to `count` paths a sample, which `find` gets from the kernels."""
        (selection,) = self.selections(over)
        if count * sum(int(length.sum()) for length in self.assembly.measure.axes) > _MOST_PATH_STEPS:
            raise UsageError(f"{count} answers a sample do not fit in memory; ask for fewer")
        found = find(self.pool(selection).lattices, selection.structure)
        ranks = max(1, int((found.energies < np.inf).sum(1).max()))
        found = dataclasses.replace(found, energies=found.energies[:, :ranks], lengths=found.lengths[:, :ranks])
        folding = self.assembly.folding
        structure, found = folding.unfolded(selection.structure, found) if folding else (selection.structure, found)
        return paths.outcomes(self.assembly, structure, found, np.asarray(self.constants))

    def best_paths(self, over: Over, count: int) -> list[Outcome]:
        """Up to `count` outcomes, the best first. The nth has each sample's nth best path with distinct outputs."""

        def find(lattices: Lattices, structure: Structure) -> Paths:
            marks = paths.marks(self.assembly, structure) if count > 1 else (structure.labels, structure.labels)
            return lattice_kernels(self._batch.kernels).best(lattices, count, *marks, self.assembly.has_spans)

        return self._traced_back(over, count, find)

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """`count` random configurations of each sample, with a stream of random numbers for each sample."""

        def find(lattices: Lattices, _: Structure) -> Paths:
            seeds = np.array([stream.integers(2**63, size=count) for stream in streams], np.uint64)
            return lattice_kernels(self._batch.kernels).sample(lattices, beta, count, seeds)

        return self._traced_back(over, count, find)

    def given(self, labels: Labels) -> Self:
        """The same problem with other labels, and no gradient so far."""
        return type(self)(self.assembly.with_given(labels), self._parts)

    def why_forbidden(self, sample: int, over: Over) -> str:
        assembly, lattice = self.assembly, self.assembly.lattice
        allowed = (to_host(self.energies.prior) < np.inf) & (assembly.agreeing_settings() | (over != "truth"))
        if not allowed[assembly.settings[0] == sample].any():
            return diagnostics.why_forbidden(self.layout, self.energies.terms, self.energies.factors, sample, over)
        name = f"lattice '{lattice.name}' ({lattice.where})"
        if lattice.machines:
            name += f", composed with its {lattice.machines[0].kind},"
        if over != "truth" or not assembly.output or self.reduce("all", math.inf).values[sample] == np.inf:
            return f", because {name} has no path from a start to an end" + (" for them" if over == "truth" else "")
        spelled = f"its {lattice.output}"
        if assembly.output.is_sequence and (given := assembly.given.sequences[sample]) is not None:
            labels = labels_of(self._batch.vocabulary, assembly.output.values)
            spelled = f"{lattice.output} = {[labels[place] for place in given]!s:.200}"
        return f", because no path of {name} spells {spelled}"
