"""What each line of a lattice says, in the lattice's own coordinates."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import is_possible, range_conditions
from ebmdsl.compiler.semantics.arrays import position_on
from ebmdsl.compiler.semantics.declarations import forbid_reading
from ebmdsl.compiler.semantics.evaluate import Scope, condition_of, evaluate
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.compiler.semantics.lattice.rules import Assignment, State
from ebmdsl.compiler.semantics.terms import element_key
from ebmdsl.compiler.semantics.values import Argument
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import Diagnostic, Span, fault


@dataclass(frozen=True)
class Clause:
    """One checked line: a node, an arc, a start or an end.

    Outputs and latents have become indices, so a clause reads no variable. A state is an expression for each axis.
    """

    rule: Rule  # as it was written
    loops: tuple[Index, ...]
    conditions: tuple[Expr, ...]  # each may guard the reads of those after it
    energy: Expr
    sources: tuple[State, ...] = ()  # none for a start or a node
    target: State = ()  # empty for an end or a node
    label: Argument | None = None
    emits: Expr = ex.TRUE  # the condition under which it emits its label
    cover: tuple[Argument, ...] = ()  # the two ends of a span, as in `emits k over start:stop`
    sets: tuple[Assignment, ...] = ()

    @property
    def source(self) -> State:
        """The first of the sources; empty if there is none."""
        return self.sources[0] if self.sources else ()


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that `and` joins."""
    if condition.op == Op.IF and condition.args[2] is ex.FALSE:
        return [*conjuncts(condition.args[0]), *conjuncts(condition.args[1])]
    return [] if condition is ex.TRUE else [condition]


def ranges(loops: Sequence[Index]) -> list[Expr]:
    """The conditions that each loop's index is in range."""
    return [condition for axis in loops for condition in range_conditions(ex.index(axis), axis.extent)]


def place_on(axis: Index, index: Argument, what: str) -> Expr:
    """The position that an index picks on an axis, checked as a subscript is."""
    return position_on(axis, index, f"the index of {what}")


def rectangular(scope: Scope, loops: Sequence[tree.Loop]) -> tuple[Scope, tuple[Index, ...]]:
    """The scope inside the loops, and their indices. No loop's length may depend on an index."""
    scope, axes = scope.with_loops(loops)
    for loop, axis in zip(loops, axes, strict=True):
        if axis.extent.free:
            hint = "loop over the longest, and leave out the rest with 'where'"
            raise fault("in a lattice, the length of a loop cannot depend on an index", loop.over.span, hint)
        forbid_reading(axis.extent, ["truth"], "a lattice", loop.over.span)
    return scope, axes


def _joined(node: tree.Node) -> list[tree.Node]:
    """The operands that `&` joins."""
    return [*_joined(node.left), node.right] if isinstance(node, tree.Binary) and node.operator == "&" else [node]


def _is_tuple(node: tree.Node) -> bool:
    return isinstance(node, tree.Collection) and node.kind == "tuple"


class ClauseReader:
    """Checks the lines of one lattice. `axes` are its coordinates, and `exists` the conditions on its states."""

    def __init__(self, node: tree.Lattice, scope: Scope, variables: Mapping[Stored, Index]) -> None:
        """`variables` are those that keep one value all along a path. Arcs set any others."""
        self._node, self._variables = node, variables
        self.warnings: list[Diagnostic] = []
        self._scope, self.axes = rectangular(scope, node.loops)
        exists = condition_of(node.condition, self._scope) if node.condition else ex.TRUE
        self.exists = conjuncts(self._plain(exists, (node.condition or node).span))

    def _plain(self, expr: Expr, span: Span) -> Expr:
        """Replaces each variable by its index. Raises `ModelError` on a read of a query or of `truth`."""
        forbid_reading(expr, ["query"], "a lattice", span, "queries belong in the loss")
        forbid_reading(expr, ["truth"], "a lattice", span, "only costs and the loss see the labels")

        def as_index(part: Expr) -> Expr | None:
            if part.op == Op.VARIABLE and part.data not in self._variables:
                hint = "use the value that the arc gives it, or carry that in the states"
                raise fault(f"the lattice sets '{part.data.name}', so it cannot read it", span, hint)
            return ex.index(self._variables[part.data]) if part.op == Op.VARIABLE else None

        return ex.rewrite(expr, as_index)

    def _fixed(self, node: tree.Node, scope: Scope, what: str) -> Argument:
        """Evaluates something that may not read a parameter. `what` names it in the error."""
        value = evaluate(node, scope).value
        forbid_reading(value.body, ["param"], what, node.span, "give the arcs that it rules out the energy inf")
        return Argument(value.reshaped(self._plain(value.body, node.span), value.axes), node.span)

    def _state(self, node: tree.Node | None, scope: Scope, loops: list[Index], edges: list[Expr]) -> tuple[Expr, ...]:
        """A state's coordinates. Adds to `loops` one for each ':', and to `edges` the conditions to be in range."""
        if node is None:
            return ()
        items = node.items if isinstance(node, tree.Collection) and _is_tuple(node) else (node,)
        if len(items) != len(self.axes):
            form = ", ".join(axis.name for axis in self.axes)
            problem = f"a state of '{self._node.name.text}' is ({form}), but this has {len(items)}"
            raise fault(f"{problem} {'place' if len(items) == 1 else 'places'}", node.span, "':' stands for any value")
        places = []
        for axis, item in zip(self.axes, items, strict=True):
            if isinstance(item, tree.Slice):
                loops.append(axis.fresh())
                places.append(ex.index(loops[-1]))
                continue
            place = place_on(axis, self._fixed(item, scope, "a state"), f"the lattice's axis '{axis.name}'")
            if place.op == Op.WITHIN and place.args[0].is_structural:  # one from the data must be in range
                edges += range_conditions(place, axis.extent)
                place = place.args[0]
            places.append(place)
        return tuple(places)

    def _sources(self, node: tree.Clause) -> list[tree.Node]:
        """The states that `&` joins. Between plain numbers, which a state with one axis may be, it is bitwise."""
        if node.source is None:
            return []
        sources = _joined(node.source)
        if len(sources) > 1 and not any(map(_is_tuple, sources)) and len(self.axes) == 1:
            if "(" not in node.span.source.text[node.span.start : node.source.span.start]:
                hint = "write two sources as (a,) & (b,), and a bitwise and as (a & b)"
                self.warnings.append(Diagnostic("this '&' is a bitwise and", node.source.span, hint, "warning"))
            return [node.source]
        if len(sources) > 1 and node.kind != "arc":
            raise fault("an end has one state", node.source.span, "join the states with an arc, and end at its target")
        return sources

    def _assignment(self, node: tree.Assignment, scope: Scope) -> Assignment:
        written = evaluate(node.element, scope)
        element = written.value
        if element.body.op != Op.VARIABLE or element.body.data in self._variables:
            raise fault("only a discrete output or latent can be set", written.span, "name it, as in: sets y[i] = k")
        if element.axes:
            raise written.wrong("one element", "index it")
        output, indices = element.body.data, element.body.args
        for index in indices:
            forbid_reading(index, ["param"], "the index of an element that is set", written.span)
        values = Index(output.name, output.bound, element.type)
        given = self._fixed(node.value, scope, "a value that is set")
        value = position_on(values, given, f"the value of '{output.name}'")
        return Assignment(output, tuple(self._plain(index, written.span) for index in indices), value)

    def _with_sets(self, clause: Clause, nodes: Sequence[tree.Assignment], scope: Scope) -> Clause:
        sets, conditions = [self._assignment(node, scope) for node in nodes], list(clause.conditions)
        keys = [element_key(ex.read(each.output, *each.indices)) for each in sets]
        for number, (node, each) in enumerate(zip(nodes, sets, strict=True)):
            if keys[number] in keys[:number]:
                raise fault(f"this {clause.rule.kind} sets {node.element.span.text} twice", node.element.span)
            if each.output.bound and each.output.bound.op == Op.LABEL_COUNT:  # no arc sets an `auto` domain's spare
                conditions.append(ex.apply(Op.LESS, each.value, each.output.bound))
        return dataclasses.replace(clause, conditions=tuple(conditions), sets=tuple(sets))

    def read(self, node: tree.Clause) -> Clause:
        """One checked line. Raises `ModelError` if it is faulty, or can never exist."""
        for loop in node.loops:
            if any(loop.name.text == axis.name for axis in self.axes):
                raise fault(f"'{loop.name.text}' is already an index of the lattice", loop.name.span)
        scope, declared = rectangular(self._scope, node.loops)
        loops, edges = list(declared), list[Expr]()
        sources = tuple(self._state(state, scope, loops, edges) for state in self._sources(node))
        target = self._state(node.target, scope, loops, edges)
        if node.kind == "arc" and not target:
            target = tuple(map(ex.index, self.axes))
        condition = condition_of(node.condition, scope) if node.condition else ex.TRUE
        energy = ex.cast(evaluate(node.energy, scope).scalar, "real") if node.energy else ex.const(0.0)
        named = frozenset().union(*(place.free for state in (*sources, target) for place in state))
        loops = [*self._variables.values(), *(a for a in self.axes if a in named or node.kind == "node"), *loops]
        conditions = [edge for edge in edges if not edge.depends_on("check")]
        conditions += conjuncts(self._plain(condition, (node.condition or node).span))
        conditions += [edge for edge in edges if edge.depends_on("check")]
        rule = Rule(node.kind, self._node.name.text, node.span, tuple(loops[len(self._variables) :]), condition, energy)
        clause = Clause(rule, tuple(loops), tuple(conditions), self._plain(energy, node.span), sources, target)
        clause = self._with_emission(clause, node.emission, scope) if node.emission else clause
        clause = self._with_sets(clause, node.sets, scope)
        self._require_well_formed(clause)
        return clause

    def _with_emission(self, clause: Clause, node: tree.Emission, scope: Scope) -> Clause:
        emits = ex.TRUE
        if node.condition:
            emits = self._plain(condition_of(node.condition, scope), node.condition.span)
            forbid_reading(emits, ["param"], "the condition of a label", node.condition.span)
        cover = tuple(self._fixed(end, scope, "a span") for end in (node.start, node.stop) if end)
        return dataclasses.replace(clause, label=self._fixed(node.label, scope, "a label"), emits=emits, cover=cover)

    def _require_well_formed(self, clause: Clause) -> None:
        kind, span = clause.rule.kind, clause.rule.span
        exprs = [*clause.conditions, clause.energy, clause.emits, *([clause.label.value.body] if clause.label else [])]
        exprs += [expr for each in clause.sets for expr in (*each.indices, each.value)]
        for axis in self.axes:
            if axis not in clause.loops and any(axis in expr.free for expr in exprs):
                hint = "write the value that it has here, or name it in the state"
                raise fault(f"this {kind} reads '{axis.name}', which is in none of its states", span, hint)
        if kind == "arc" and clause.target in clause.sources:
            raise fault("this arc leads from a state to itself", span, "an arc must move on, as in arc (t-1, s)")
        if not is_possible([*ranges(clause.loops), *clause.conditions]):
            hint = "its states are always outside the lattice, or its condition never holds"
            raise fault(f"this {kind} can never exist", span, hint)
