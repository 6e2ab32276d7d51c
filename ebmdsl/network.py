"""The public `Network`: a graph from a UAI or BIF file, and the four standard tasks on it."""

import collections
import dataclasses
import itertools
import math
import numbers
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.columns import PLAIN
from ebmdsl.data.formats import uai
from ebmdsl.data.formats.by_suffix import network_name, read_network
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.errors import ImpossibleError, UsageError, unknown_choice
from ebmdsl.inference.graph import exact
from ebmdsl.inference.graph.elimination_plans import EFFORT, Planner
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import Graphs
from ebmdsl.inference.graph.simplify import is_quick, simplify
from ebmdsl.inference.graph.slices import Slices
from ebmdsl.inference.graph.standard_tasks import TASKS, Result, solve
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.graph.wiring import Group, Wiring
from ebmdsl.inference.layout import Table
from ebmdsl.inference.stencils import Listing
from ebmdsl.program.options import Inference
from ebmdsl.runtime.arguments import real_type, thread_count
from ebmdsl.runtime.device_memory import methods_report_full_memory, reports_full_memory

_MEGABYTES = 1536
# A plan is used once, so the search for it must cost less than it saves. It first gets so many steps, and after
# simplifying so many for each step of the elimination.
_BRIEF_EFFORT, _EFFORT_A_STEP = 1e6, 1 / 16
_MOST_SETTINGS = 4096  # each is solved apart
_MOST_JOINT_AXES, _MOST_JOINT_ENTRIES = 32, 1 << 26
_OTHER_TASK_NAMES = {"MPE": "MAP"}


@dataclass(frozen=True)
class Solution:
    """The answer to a task, from `Network.solve`.

    `log10` is the logarithm of the total weight for PR and MAR, and of the answer's weight for MAP and MMAP; the
    true value lies within `bounds`. `exact` says whether the answer is proven, `converged` whether an iterative
    method settled, and `method` names what ran. MAR fills `marginals`, and MAP and MMAP fill `assignment`, both by
    variable. With `joint`, that has an axis for each variable of the query.
    """

    task: str
    log10: float
    bounds: tuple[float, float]
    exact: bool
    converged: bool
    method: str
    marginals: Mapping[Any, Array] = dataclasses.field(default_factory=dict)
    assignment: Mapping[Any, Any] = dataclasses.field(default_factory=dict)
    joint: Array | None = None


@methods_report_full_memory
class Network:
    """A Markov or Bayesian network, from `ebmdsl.load_network`. `solve` answers the standard tasks on it.

    `variables` maps each variable to its states. Both are numbers for a UAI file, and names for a BIF file.
    """

    def __init__(self, graph: FactorList, name: str, backend: str, dtype: Any, threads: int | None = None) -> None:
        self._graph, self._options = graph, (name, backend, dtype, threads)
        self._name, self._counts = name, np.array(graph.counts, np.int64)
        self._dtypes = [real_type(choice) for choice in (("float64", "float32") if dtype is None else [dtype])]
        states: Iterable[Sequence[Any]] = graph.states or map(range, graph.counts)
        self._variable_names: Sequence[Any] = graph.names or range(len(graph.counts))
        self.variables: dict[Any, Sequence[Any]] = dict(zip(self._variable_names, states, strict=True))
        by_shape = collections.defaultdict(list)
        self._offset = 0.0
        for scope, table in zip(graph.scopes, graph.tables, strict=True):
            minimum = float(table.min())  # subtracted, so that float32 keeps its digits for the differences
            self._offset += minimum
            if scope:
                by_shape[table.shape].append((scope, table - (minimum if minimum < math.inf else 0)))
        groups = [
            Group(Listing(np.zeros(len(factors), np.int64), np.array([scope for scope, _ in factors])), shape, False)
            for shape, factors in by_shape.items()
        ]
        self._tables = [Table(np.array([table for _, table in factors])) for factors in by_shape.values()]
        self._wiring = Wiring(np.array([0, len(self._counts)]), self._counts, groups)
        self._graphs: dict[Kernels, Graphs] = {}
        # Kept, since a new back end would bind each C function again. Simplifying is always in float64.
        self._backends = {each: choose_kernels(backend, each) for each in (*self._dtypes, np.dtype(np.float64))}
        kernels, threads = self._backends[self._dtypes[0]], thread_count(threads)
        self._threads = threads if kernels.host is kernels else 1  # a device takes one thing at a time

    def __reduce__(self) -> tuple[Any, ...]:
        return Network, (self._graph, *self._options)  # the back ends hold C functions

    def __repr__(self) -> str:
        return f"<Network {self._name}, {len(self.variables)} variables>"

    def render(
        self,
        path: files.PathLike,
        view: str | None = None,
        *,
        theme: str = "light",
        legend: bool = False,
        math: bool = False,
        labels: Mapping[str, str] | None = None,
        hide: str | Sequence[str] = (),
        pins: Mapping[str, tuple[float, float]] | None = None,
    ) -> os.PathLike[str]:
        """Draw the "directed" or "undirected" graph, as `Model.render` does, and return the file written."""
        from ebmdsl.draw.render import Request, render_network

        request = Request(view, theme=theme, legend=legend, math=math, labels=labels, hide=hide, pins=pins)
        return render_network(self._graph, network_name(self._name), path, request)

    def solve(
        self,
        task: str,
        evidence: Mapping[Any, Any] | files.PathLike | None = None,
        query: Iterable[Any] | files.PathLike | None = None,
        time_limit: float | None = None,
        inference: str | Inference = "auto",
        *,
        joint: bool = False,
    ) -> Solution:
        """Solve "PR" (the partition function), "MAR" (marginals), "MAP" or "MPE" (the best assignment), or "MMAP".

        `evidence` maps variables to states, or for soft evidence to a likelihood for each state, as a list or a dict.
        `query` lists the variables that MMAP maximises, or that MAR reports; with `joint`, MAR also gives their joint
        posterior. The evidence and the query may be files.
        `time_limit` is in seconds. For all tasks but PR, evidence of weight 0 raises ImpossibleError.
        """
        given_name, options = str(task).upper(), Inference.of(inference)
        name = _OTHER_TASK_NAMES.get(given_name, given_name)
        if name not in TASKS:
            raise UsageError(unknown_choice("task", task, [*TASKS, *_OTHER_TASK_NAMES]))
        if name != "MAR" and (name == "MMAP") != (query is not None):
            raise UsageError("MMAP needs a query: the variables to maximise over. PR and MAP take none")
        if time_limit is not None and not (isinstance(time_limit, numbers.Real) and float(time_limit) > 0):
            raise UsageError(f"the time limit is a positive number of seconds; not {time_limit!r}")
        asked = self._query(query)
        if joint and (name != "MAR" or not asked):
            raise UsageError("a joint posterior needs the task MAR, and a query that lists its variables")
        if isinstance(evidence, Mapping) and any(map(_is_soft, evidence.values())):
            hard = {variable: state for variable, state in evidence.items() if not _is_soft(state)}
            named = None if query is None else [self._variable_names[v] for v in asked]
            return self._with_likelihoods(evidence).solve(task, hard, named, time_limit, options, joint=joint)
        options = dataclasses.replace(options, memory=options.memory or _MEGABYTES)
        observed, listed = self._fixed(evidence), range(len(self._counts)) if query is None else asked
        settings = self._settings(observed, asked) if joint else []
        seconds = time_limit and time_limit / (len(settings) + 1)
        solution = self._solution(name, observed, listed, options, seconds)
        if solution.log10 == -math.inf and name != "PR":
            problem = "the evidence is impossible" if evidence else "every configuration has the weight 0"
            if not solution.exact and self._offset < math.inf:
                problem = "no configuration of positive weight was found, though there may be one"
            raise ImpossibleError(f"{self._name}: {problem}")
        solution = dataclasses.replace(solution, task=given_name)
        return self._with_joint(solution, observed, asked, settings, options, seconds) if joint else solution

    def _solution(
        self, name: str, observed: Array, listed: Sequence[int], options: Inference, seconds: float | None
    ) -> Solution:
        """The answer to a task, for the `listed` variables. If its weight is 0, it has no assignment."""
        is_asked = np.isin(np.arange(len(self._counts)), listed) if name == "MMAP" else None
        with np.errstate(all="ignore"):
            outcome, upper, marginals = self._solve(name, observed, is_asked, options, seconds)
        names, starts = self._variable_names, self._wiring.structure.value_starts.tolist()
        value, low, high = (
            -(float(e) + self._offset) / math.log(10) + 0.0 for e in (outcome.values[0], upper, outcome.bounds[0])
        )
        assigned = listed if name.endswith("MAP") and value > -math.inf else ()
        return Solution(
            name,
            value,
            (value, value) if self._offset == math.inf else (low, high),
            bool(outcome.exact[0]),
            bool(outcome.converged[0]),
            "exact inference" if outcome.exact[0] else " and ".join(sorted(outcome.approximations)),
            {} if marginals is None else {names[v]: marginals[starts[v] : starts[v + 1]] for v in listed},
            {names[v]: self.variables[names[v]][outcome.labels[v]] for v in assigned},
        )

    def _with_likelihoods(self, evidence: Mapping[Any, Any]) -> "Network":
        """The network with one more factor for each piece of soft evidence."""
        scopes, tables = list(self._graph.scopes), list(self._graph.tables)
        for variable, given in evidence.items():
            if _is_soft(given):
                states = self.variables[self._variable_names[number := self._number(variable)]]
                scopes.append([number])
                tables.append(_soft_energies(variable, given, states))
        return Network(dataclasses.replace(self._graph, scopes=scopes, tables=tables), *self._options)

    def _settings(self, observed: Array, asked: list[int]) -> list[tuple[int, ...]]:
        """The joint states of all but the last of the asked variables. Raises a UsageError if they are too many."""
        choices = [range(self._counts[v]) if observed[v] < 0 else [observed[v]] for v in asked[:-1]]
        if math.prod(map(len, choices)) > _MOST_SETTINGS:
            raise UsageError(
                f"a joint posterior takes at most {_MOST_SETTINGS:,} settings of all but its last variable"
            )
        if len(asked) > _MOST_JOINT_AXES or math.prod(self._counts[asked].tolist()) > _MOST_JOINT_ENTRIES:
            raise UsageError("the table of this joint posterior would be too large; leave out the observed variables")
        return list(itertools.product(*choices))

    def _with_joint(
        self,
        overall: Solution,
        observed: Array,
        asked: list[int],
        settings: Sequence[tuple[int, ...]],
        options: Inference,
        seconds: float | None,
    ) -> Solution:
        """Adds the joint posterior, from the last variable's marginal under each setting of the others."""
        parts, table = [overall], np.zeros(self._counts[asked])
        for setting in settings:
            held = observed.copy()
            held[asked[:-1]] = setting
            parts.append(part := self._solution("MAR", held, asked[-1:], options, seconds))
            if part.log10 > -math.inf:
                table[setting] = 10 ** (part.log10 - overall.log10) * part.marginals[self._variable_names[asked[-1]]]
        roughest = min(parts, key=lambda part: (part.exact, part.converged))
        flags = {"exact": roughest.exact, "converged": roughest.converged, "method": roughest.method}
        return dataclasses.replace(overall, joint=table / table.sum(), **flags)  # type: ignore[arg-type]

    def _number(self, variable: Any) -> int:
        return _index_of("variable", variable, self._variable_names)

    def _query(self, query: Any) -> list[int]:
        if isinstance(query, str | os.PathLike):
            return list(dict.fromkeys(uai.read_query(query, len(self._counts))))
        if not isinstance(query, Iterable | None):
            raise UsageError(f"a query is a list of variables, or a file; not {query!r}")
        return list(dict.fromkeys(map(self._number, () if query is None else query)))

    def _fixed(self, evidence: Any) -> Array:
        """Each variable's observed state, or -1."""
        labels = np.full(len(self._counts), -1)
        if isinstance(evidence, str | os.PathLike):
            observed = uai.read_evidence(evidence, self._counts)
            labels[list(observed)] = list(observed.values())
        elif isinstance(evidence, Mapping):
            all_states = list(self.variables.values())
            for variable, state in evidence.items():
                number = self._number(variable)
                is_named = isinstance(variable, str) and not variable.isdecimal()
                what = f"state of {variable}" if is_named else f"state of variable {variable}"
                labels[number] = _index_of(what, state, all_states[number])
        elif evidence is not None:
            raise UsageError(f"evidence maps variables to states, or is a file; not {evidence!r}")
        return labels

    def _solve(
        self, name: str, observed: Array, is_asked: Array | None, options: Inference, seconds: float | None
    ) -> Result:
        """Solves the network as it is if that is quick, and otherwise simplifies it first."""
        deadline, backend = time.monotonic() + (seconds or math.inf), self._backends[self._dtypes[0]]
        task = self._task(self._graphs_in(backend), backend, options, deadline, _BRIEF_EFFORT).holding(observed)
        (plan,) = exact.plans_for(task, task.everyone, late=is_asked) if options.tries_exact else [None]
        if plan is None or is_quick(plan) or task.seconds_left < 0:
            return solve(name, task, is_asked)
        host = self._backends[np.dtype(np.float64)].host
        graphs, kernels = self._graphs_in(host), graph_kernels(host)
        planner = Planner(graphs.structure, kernels, _BRIEF_EFFORT)
        graph = simplify(
            dataclasses.replace(task, graphs=graphs, kernels=kernels, planner=planner), host, name == "MAP", is_asked
        )
        outcome, upper, marginals = solve(name, self._fitting_task(graph.task, is_asked), is_asked)
        outcome.settle(np.array([graph.offset == math.inf]))
        outcome.values, outcome.bounds = outcome.values + graph.offset, outcome.bounds + graph.offset
        outcome.labels = graph.original_labels(outcome.labels)
        return outcome, upper + graph.offset, None if marginals is None else graph.original_marginals(marginals)

    def _graphs_in(self, backend: Kernels) -> Graphs:
        if backend not in self._graphs:
            self._graphs[backend] = self._wiring.graphs(self._tables, backend.dtype, backend)
        return self._graphs[backend]

    def _task(self, graphs: Graphs, backend: Kernels, options: Inference, deadline: float, effort: float) -> Task:
        """Building the kernels, which happens once, is off the clock."""
        structure, kernels = graphs.structure, graph_kernels(backend)
        fixed, planner = Task.nothing_fixed(structure), Planner(structure, kernels, effort)
        task = Task(graphs, kernels, planner, options, lambda _: self._name, fixed, np.zeros(len(fixed), bool))
        return dataclasses.replace(task, deadline=deadline, threads=self._threads).with_kernels_built()

    def _fitting_task(self, simplified: Task, late: Array | None) -> Task:
        """The task in the first dtype in which exact inference fits in memory, or else in the first of all."""
        (rough,) = exact.plans_for(simplified, simplified.everyone, late=late)
        effort = min(rough.steps * _EFFORT_A_STEP, EFFORT) if rough and rough.buckets else EFFORT
        tasks, options, deadline = [], simplified.options, simplified.deadline
        for dtype in self._dtypes:
            backend = self._backends[dtype]
            graphs = Graphs(simplified.structure, backend.place(simplified.graphs.energies.astype(dtype, copy=False)))
            tasks.append(task := self._task(graphs, backend, options, deadline, effort))
            (plan,), deadline = exact.plans_for(task, task.everyone, late=late), task.deadline
            if plan is None or plan.buckets is not None or 4 * 2 ** min(plan.bits, 99) > options.megabytes * 2**20:
                break
        if not (plan and plan.buckets):
            task = tasks[0]
        elif len(tasks) > 1 and late is None and (slices := Slices.of(tasks[0], plan)) and slices.fitting_at_once:
            task = dataclasses.replace(tasks[0], is_widened=True)  # the plan for float32, in slices of float64
        return dataclasses.replace(task, deadline=deadline)


def _is_soft(evidence: Any) -> bool:
    return isinstance(evidence, Mapping | list | tuple) or np.ndim(evidence) > 0


def _soft_energies(variable: Any, likelihoods: Any, states: Sequence[Any]) -> Array:
    """Minus the logarithm of each state's likelihood."""
    if isinstance(likelihoods, Mapping):
        by_place = {_index_of(f"state of {variable}", state, states): value for state, value in likelihoods.items()}
        likelihoods = [by_place[place] for place in sorted(by_place)]
    try:
        values = np.array(likelihoods, np.float64)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape != (len(states),) or not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
        wanted = f"a number of 0 or more for each of its {len(states)} states, and not all 0"
        raise UsageError(f"soft evidence on {variable} is {wanted}; not {likelihoods!r:.60}")
    with np.errstate(divide="ignore"):
        return -np.log(values)


def _index_of(what: str, wanted: Any, known: Sequence[Any]) -> int:
    """Where a variable or a state is among the `known` ones, which are names or a range of numbers.

    A number finds the name that spells it. Where no name is a number, it counts the names from 0.
    """
    wanted = wanted.item() if isinstance(wanted, np.generic) else wanted
    if isinstance(wanted, str) and not isinstance(known, range) and wanted in known:
        return known.index(wanted)
    names = () if isinstance(known, range) else known
    if isinstance(wanted, bool) and str(wanted).lower() in (folded := [name.lower() for name in names]):
        return folded.index(str(wanted).lower())
    number = float(wanted) if isinstance(wanted, str) and PLAIN.fullmatch(wanted) else wanted
    if isinstance(number, int | float):
        spelled = {float(name): index for index, name in enumerate(names) if PLAIN.fullmatch(name)}
        if number in spelled:
            return spelled[number]
        if not spelled and not (names and isinstance(wanted, bool)) and 0 <= number < len(known) and number % 1 == 0:
            return int(number)
    if isinstance(known, range):
        raise UsageError(f"{wanted!r} is no {what}; they run from 0 to {len(known) - 1}")
    raise UsageError(unknown_choice(what, wanted, known))


@reports_full_memory
def load_network(
    path: files.PathLike,
    backend: str = "auto",
    dtype: Any = None,
    threads: int | None = None,
    *,
    table_order: str | None = None,
) -> Network:
    """Open a .uai or .bif file. The dtype is by default float64, or float32 where only that fits in memory.

    `table_order` says how a UAI file lists its tables' entries: "standard", "pgmpy" or "pyagrum".
    """
    return Network(read_network(path, table_order), str(path), backend, dtype, threads)
