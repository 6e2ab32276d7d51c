"""Splitting a lattice into an automaton, which is the same at every step, and tables, which hold all its energies.

A *step* is a value of the lattice's first index, such as time, and a *clause* is one of its lines. A condition that is
the same at every step is a *guard*, and decides which arcs the automaton has. Any other is a *constraint*, and puts inf
in a table. A table *moves* if it has entries for each step.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference, implies, linear, range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.lattice.checked import Arcs, Table, differs_by_sample, row_major
from ebmdsl.compiler.semantics.lattice.clauses import Clause, ranges
from ebmdsl.errors import Span
from ebmdsl.program.lattice import END, FIRST_STATE, START


def _offset(place: Expr, step: Index) -> Expr | None:
    """`place` minus the step's index, if that is the same at every step."""
    form = linear(place)
    if form.pop(ex.index(step), 0) != 1 or any(step in atom.free for atom in form) or not place.is_structural:
        return None
    return _sum([ex.apply(Op.MULTIPLY, ex.const(multiple), atom) for atom, multiple in form.items()])


def _sum(items: Sequence[Expr]) -> Expr:
    return functools.reduce(functools.partial(ex.apply, Op.ADD), items, ex.ZERO)


def is_chart(clauses: Sequence[Clause]) -> bool:
    """Whether some arc has several sources, or sets an element."""
    return any(len(clause.sources) > 1 or clause.sets for clause in clauses)


def obstacle_to_steps(step: Index, clauses: Sequence[Clause]) -> str | None:
    """Why the lattice is not one automaton repeated along this axis; None if it is."""
    if is_chart(clauses):
        return "it is a chart"
    for clause in (other for other in clauses if other.rule.kind != "node"):
        where = f"the {clause.rule.kind} on line {clause.rule.span.line}"
        others = [*clause.source[1:], *clause.target[1:], clause.emits]
        if any(step in expr.free for expr in [*others, *([clause.label.value.body] if clause.label else [])]):
            return f"the states or label of {where} change with {step.name}"
        if not clause.source:
            if difference(clause.target[0], ex.ZERO) != 0:
                return f"{where} is not at the first {step.name}"
        elif not clause.target:
            if difference(step.extent, clause.source[0]) != 1:
                return f"{where} is not at the last {step.name}"
        elif any(_offset(state[0], step) is None for state in (clause.source, clause.target)):
            return f"{where} does not move {step.name} by the same amount everywhere"
        elif not implies([*ranges(clause.loops), *clause.conditions], _at_most(clause.source[0], clause.target[0])):
            return f"{where} may move {step.name} backwards"
    return None


def _at_most(a: Expr, b: Expr) -> Expr:
    return ex.apply(Op.LESS_EQUAL, a, b)


def _summands(expr: Expr) -> Iterator[Expr]:
    if expr.op in (Op.ADD, Op.SUBTRACT) and expr.kind == "real":
        yield from _summands(expr.args[0])
        yield from (item if expr.op == Op.ADD else ex.apply(Op.NEGATIVE, item) for item in _summands(expr.args[1]))
    elif expr.op == Op.NEGATIVE and expr.args[0].op in (Op.ADD, Op.SUBTRACT):
        yield from (ex.apply(Op.NEGATIVE, item) for item in _summands(expr.args[0]))
    elif not ex.is_const(expr, 0):
        yield expr


class Arranger:
    """Turns clauses into families of arcs, and collects in `tables` the energies that they read."""

    def __init__(self, variables: Sequence[Index], axes: Sequence[Index], step: Index | None, exists: Sequence[Expr]):
        """`variables` are the outputs and latents, as coordinates of the states, and `axes` the lattice's own. `step`
        is None if the first axis does not count steps. `exists` holds the conditions on the states.
        """
        self._variables, self._axes, self._step, self._exists = variables, axes, step, exists
        self._state_axes = (*variables, *(axis for axis in axes if axis is not step))
        self.tables: list[Table] = []

    def table(self, name: str, rule: str, span: Span, loops: Sequence[Index], body: Expr) -> int:
        """The number of a table with an axis for each of these loops."""
        indices = sorted((axis for axis in loops if axis is not self._step), key=lambda a: not differs_by_sample(a))
        table = Table(name, rule, span, self._step in loops, tuple(indices), ex.cast(body, "real"))
        for number, other in enumerate(self.tables):
            if (other.moves, other.indices, other.body) == (table.moves, table.indices, table.body):
                return number
        self.tables.append(table)
        return len(self.tables) - 1

    def _is_step_invariant(self, condition: Expr) -> bool:
        """Whether it can decide which arcs the automaton has."""
        return condition.is_fixed and self._step not in condition.free

    def _energy_tables(
        self, clause: Clause, loops: Sequence[Index], energy: Expr, guards: Sequence[Expr], constraints: Sequence[Expr]
    ) -> list[int]:
        """The numbers of tables whose sum is the energy.

        The automaton reads the entries where `guards` hold; those where `constraints` do not are inf. A summand joins
        another's table only if that has all of its indices, so that no table gains an axis.
        """
        known = [*ranges(loops), *guards]

        def unchecked(part: Expr) -> Expr | None:
            if part.op == Op.WITHIN and part.is_fixed and all(implies(known, c) for c in range_conditions(*part.args)):
                return ex.rewrite(part.args[0], unchecked)
            return None if part.depends_on("check") else part

        def guarded(body: Expr) -> Expr:
            body = ex.rewrite(body, unchecked)
            return ex.choose(ex.all_of(list(guards)), body, ex.ZERO) if body.depends_on("check") else body

        allowed = ex.all_of(list(constraints))
        parts = [guarded(ex.choose(allowed, ex.const(0.0), ex.INF))] if constraints else []
        for summand in _summands(energy):
            body = ex.rewrite(summand, unchecked)
            needs_mask = body.depends_on("check") or not allowed.free.isdisjoint(body.free)  # it may be NaN there
            parts.append(guarded(ex.choose(allowed, body, ex.ZERO) if needs_mask else body))
        groups: list[Expr] = []
        for part in sorted(parts, key=lambda part: -len(part.free)):
            moves = self._step in part.free
            hosts = [
                n for n, group in enumerate(groups) if part.free <= group.free and moves == (self._step in group.free)
            ]
            if hosts:
                groups[hosts[0]] = _added(groups[hosts[0]], part)
            else:
                groups.append(part)
        rule = clause.rule
        text = f"the {rule.kind} of lattice '{rule.name}' ({rule.span})"
        # The kernels take neighbouring states together, so their entries should be neighbours too.
        loops = sorted(loops, key=lambda axis: axis in self._state_axes)
        return [
            self.table(rule.kind, text, rule.span, [a for a in loops if a in group.free], group) for group in groups
        ]

    def state_tables(self, nodes: Sequence[Clause], any_clause: Clause) -> list[int]:
        """The numbers of the tables that hold the energies of the states, from the `node` clauses."""
        loops = [*self._variables, *self._axes]
        guards = [condition for condition in self._exists if self._is_step_invariant(condition)]
        constraints = [condition for condition in self._exists if not self._is_step_invariant(condition)]
        energy = _sum([ex.choose(ex.all_of(list(node.conditions)), node.energy, ex.ZERO) for node in nodes])
        return self._energy_tables(nodes[0] if nodes else any_clause, loops, energy, guards, constraints)

    def between_states(self, clause: Clause) -> Clause:
        """The clause with the conditions that all its states exist. They bound its loops, and guard its reads."""
        places = [dict(zip(self._axes, state, strict=True)) for state in (*clause.sources, clause.target) if state]
        exists = [ex.substitute(condition, at) for at in places for condition in self._exists if condition.is_fixed]
        bounds = [condition for condition in exists if condition.is_structural and not condition.depends_on("check")]
        return dataclasses.replace(clause, conditions=tuple(dict.fromkeys([*bounds, *clause.conditions, *exists])))

    def arcs(self, clause: Clause, label: Expr) -> Arcs:
        """The arcs of one clause, which emit `label`."""
        step, back, energy, conditions = self._step, ex.ZERO, clause.energy, list(clause.conditions)
        at_target = dict(zip(self._axes, clause.target, strict=False))
        conditions += [
            ex.substitute(condition, at_target)
            for condition in self._exists
            if at_target and self._is_step_invariant(condition)
        ]
        known, guards, constraints = ranges(clause.loops), list[Expr](), list[Expr]()
        if step and clause.source and clause.target:
            lead, lag = (_offset(state[0], step) or ex.ZERO for state in (clause.target, clause.source))
            # From here on, the index is the step that the arc leads into.
            back, shift = ex.apply(Op.SUBTRACT, lead, lag), {step: ex.apply(Op.SUBTRACT, ex.index(step), lead)}
            conditions = [ex.substitute(condition, shift) for condition in (*ranges([step]), *conditions)]
            guards.append(_at_most(back, ex.index(step)))  # the kernels see to this one
            energy = ex.rewrite(ex.substitute(energy, shift), _without_cancelling)
        for condition in conditions:
            if not implies([*known, *guards], condition):
                (guards if self._is_step_invariant(condition) else constraints).append(condition)
        return Arcs(
            clause.rule.span,
            tuple(axis for axis in clause.loops if axis is not step),
            tuple(
                condition
                for condition in guards
                if self._is_step_invariant(condition) and not self._only_needs_a_step(condition)
            ),
            self._number(clause.source, START),
            self._number(clause.target, END),
            back,
            label,
            tuple(self._energy_tables(clause, clause.loops, energy, guards, constraints)),
            tuple(self._number(state, START) for state in clause.sources[1:]),
            clause.sets,
        )

    def _only_needs_a_step(self, condition: Expr) -> bool:
        """Whether the condition holds in any sample that has a step.

        Such a one can be left out, since with no step there is no path anyway. Then all lengths share an automaton.
        """
        return self._step is not None and not condition.free and implies(ranges([self._step]), condition)

    def _number(self, state: Sequence[Expr], otherwise: int) -> Expr:
        """The state's number in the automaton; or `otherwise`, for the source of a start or the target of an end."""
        if not state:
            return ex.const(otherwise)
        places = [*map(ex.index, self._variables), *state[self._step is not None :]]
        return ex.apply(Op.ADD, row_major(self._state_axes, places), ex.const(FIRST_STATE))


def _added(first: Expr, second: Expr) -> Expr:
    return ex.apply(Op.SUBTRACT, first, second.args[0]) if second.op == Op.NEGATIVE else ex.apply(Op.ADD, first, second)


def _without_cancelling(part: Expr) -> Expr | None:
    """An index such as t - 1 + 1 becomes t, which reads its rows with no copy."""
    if part.kind == "int" and part.op in (Op.ADD, Op.SUBTRACT) and not part.depends_on("check"):
        form = linear(part)
        return next(iter(form)) if list(form.values()) == [1] else None
    return None
