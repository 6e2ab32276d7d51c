"""A model as the modules through which its inputs flow to the energy: nets, lets, factors, a lattice and machines.

The checked graph has lost this structure, since calls are inlined. So this follows the syntax tree, and asks the
checker for the shape of each part. A *field* is an input, a set of features, an output or a latent.
"""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.checker import checked_scope
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate
from ebmdsl.compiler.semantics.expr import Index
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.layers import Convolution, Layer, Pooling
from ebmdsl.compiler.semantics.limits import bounded_work
from ebmdsl.compiler.semantics.nets import trace
from ebmdsl.compiler.semantics.values import Argument, Meaning, Net, Value
from ebmdsl.compiler.syntax import tree
from ebmdsl.draw.marks import Weight
from ebmdsl.draw.reads import fields_read, length_of, weights_read
from ebmdsl.errors import ModelError, counted
from ebmdsl.program.lattice import Machine

Kind = Literal["field", "features", "net", "function", "factor", "forbid", "lattice", "machine", "operation", "energy"]


@dataclass(eq=False)
class Module:
    """One step of the computation."""

    kind: Kind
    name: str  # in the model; empty if it has none
    details: Sequence[str] = ()  # such as its formula
    shape: str = ""  # of its result, as text; empty for a scalar
    sources: Sequence["Module"] = ()
    weights: Sequence[Weight] = ()
    layers: Sequence[tuple[str, str]] = ()  # of a net: what each does, and the shape of its result


@dataclass(frozen=True)
class _Flow:
    """What an expression takes in: the results of modules, and parameters."""

    sources: tuple[Module, ...] = ()
    weights: tuple[Weight, ...] = ()


def _joined(flows: Iterable[_Flow]) -> _Flow:
    flows = list(flows)
    sources, weights = (s for flow in flows for s in flow.sources), (w for flow in flows for w in flow.weights)
    return _Flow(tuple(dict.fromkeys(sources)), tuple(dict.fromkeys(weights)))


@dataclass(frozen=True)
class _Place:
    """Where an expression stands: its scope, and what flows into each index or argument that is bound there."""

    scope: Scope
    bound: Mapping[str, _Flow] = field(default_factory=dict)

    def inside(self, loops: Sequence[tree.Loop]) -> tuple["_Place", tuple[Index, ...]]:
        """The place inside these loops, and their indices, which are unknown if only a lattice's checker knows them."""
        bound = {**self.bound, **{loop.name.text: _Flow() for loop in loops}}
        try:
            scope, indices = self.scope.with_loops(loops)
        except ModelError:
            scope, indices = self.scope, ()
        return _Place(scope, bound), indices

    def meaning(self, node: tree.Node) -> Meaning | None:
        """What the expression means; None if it means nothing by itself, as a slice does."""
        try:
            with bounded_work(node.span):
                return evaluate(node, self.scope).meaning
        except ModelError:
            return None


def energy_module(graph: Graph, most_factors: int) -> tuple[Module, int]:
    """The module of the energy, from which all others are reached; and how many factors it leaves out."""
    tracer = _Tracer(graph)
    active = {rule.name for rule in graph.rules if rule.kind in ("factor", "forbid") and not ex.is_const(rule.body, 0)}
    rules = [s for s in tracer.statements if isinstance(s, tree.Rule) and s.kind != "cost" and s.name.text in active]
    terms = [tracer.lattice(graph.lattice)] if graph.lattice else []
    terms += map(tracer.factor, rules[:most_factors])
    if terms[1:]:
        terms = [Module("operation", "", ["+"], sources=terms)]
    return Module("energy", "E", sources=terms), len(rules[most_factors:])


def _shape(axes: Iterable[Index]) -> str:
    lengths = (str(axis.extent.data) if axis.extent.op == Op.CONST else length_of(axis, {}) for axis in axes)
    return " × ".join(lengths)


def _shape_of(meaning: Meaning | None) -> str:
    return _shape(meaning.axes) if isinstance(meaning, Value) else ""


def _over(loops: Sequence[tree.Loop]) -> str:
    return ", ".join(f"{loop.name.text} in {loop.over.span.text}" for loop in loops)


def _described(layer: Layer) -> str:
    if not isinstance(layer, Convolution | Pooling):
        return layer.kind
    usual = layer.sizes if isinstance(layer, Pooling) else (1,) * len(layer.sizes)
    stride = "" if layer.strides == usual else f", stride {'×'.join(map(str, layer.strides))}"
    name = f"{layer.pooling} pool" if isinstance(layer, Pooling) else layer.kind
    return f"{name} {'×'.join(map(str, layer.sizes))}{stride}"


def _size_of(machine: Machine) -> list[str]:
    if machine.kind == "lexicon":
        return [counted(len(machine.lines), "word")]
    return [f"n = {machine.order}"] if machine.kind == "ngram" else []


class _Tracer:
    """Follows expressions to the modules that they read. Equal modules are one, so a net on x[t] and x[t-1] is too."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._modules = graph, dict[object, Module]()
        self.statements, scope = checked_scope(graph)
        self._top = _Place(scope)
        self._declared = functools.cache(self._flow_of_declaration)
        self._calls: dict[object, _Flow] = {}

    def factor(self, rule: tree.Rule) -> Module:
        """The module of a `factor` or `forbid` statement."""
        place, _ = self._top.inside(rule.loops)
        flow = self._flows([rule.body, *filter(None, [rule.condition])], place)
        details = [rule.body.span.text, *([f"for {_over(rule.loops)}"] if rule.loops else [])]
        kind: Kind = "forbid" if rule.kind == "forbid" else "factor"
        return Module(kind, rule.name.text, details, "", flow.sources, flow.weights)

    def lattice(self, lattice: Lattice) -> Module:
        """The lattice, composed with each machine, cut down to the paths that agree with the outputs, and reduced."""
        statement = next(node for node in self.statements if isinstance(node, tree.Lattice))
        place, _ = self._top.inside(statement.loops)
        flows = [self._flows(filter(None, [statement.condition]), place)]
        for clause in statement.clauses:
            flows.append(self._flows(clause.children(), place.inside(clause.loops)[0]))
        written = [lattice.output] if lattice.output else [each.variable.name for each in lattice.assigned]
        flow, kinds = _joined(flows), collections.Counter(clause.kind for clause in statement.clauses)
        sources = [source for source in flow.sources if source.kind != "field" or source.name not in written]
        details = [f"states: {_over(statement.loops)}", f"{counted(kinds['arc'], 'kind')} of arc"]
        paths = Module("lattice", lattice.name, details, "", sources, flow.weights)
        for machine in lattice.machines:
            tables = [lattice.tables[number].body for number in machine.tables if number is not None]
            fields = self._fields(read.data.name for read in fields_read(tables))
            operand = Module(
                "machine", machine.kind, _size_of(machine), "", fields, weights_read(tables, self._graph.schema)
            )
            paths = Module("operation", "", ["compose"], sources=[paths, operand])
        if outputs := [name for name in written if self._graph.schema.field(name).role == "output"]:
            details = ["select the paths", f"that {'spell' if lattice.output else 'set'} the output"]
            paths = Module("operation", "", details, sources=[paths, *self._fields(outputs)])
        return Module("operation", "", ["min or softmin", "over the paths"], sources=[paths])

    def _fields(self, names: Iterable[str]) -> tuple[Module, ...]:
        return _joined(map(self._declared, names)).sources

    def _shared(self, key: object, module: Module) -> _Flow:
        return _Flow((self._modules.setdefault((key, module.kind, module.shape, *module.sources), module),))

    def _flow_of_declaration(self, name: str) -> _Flow:
        match declaration := self._top.scope.declaration(name):
            case tree.Variable():
                shape = _shape_of(self._top.meaning(declaration.name))
                return _Flow((Module("field", name, shape=shape),))
            case tree.Param():
                return _Flow(weights=(("parameter", name),))
            case tree.Features():
                entries = next(features.entries for features in self._graph.features if features.name == name)
                reads = fields_read([part for _, parts in entries for part in parts])
                details = [counted(len(entries), "feature template")]
                return _Flow((Module("features", name, details, "", self._fields(read.data.name for read in reads)),))
            case tree.Let():
                flow = self._flow(declaration.body, self._top.inside(declaration.loops)[0])
                shape = _shape_of(self._top.meaning(declaration.name))
                if not flow.sources:
                    return flow
                return _Flow(
                    (Module("function", name, [declaration.body.span.text], shape, flow.sources, flow.weights),)
                )
            case tree.Net():
                return _Flow(weights=(("net", name),))
        return _Flow()

    def _flows(self, nodes: Iterable[tree.Node], place: _Place) -> _Flow:
        return _joined(self._flow(node, place) for node in nodes)

    def _flow(self, node: tree.Node, place: _Place) -> _Flow:
        match node:
            case tree.Name():
                return place.bound[node.text] if node.text in place.bound else self._declared(node.text)
            case tree.Keyword():
                return self._flows(filter(None, [node.value]), place)
            case tree.Attribute():
                return self._flow(node.owner, place)
            case tree.Loop():
                return _Flow()
            case tree.Comprehension():
                inner, _ = place.inside([clause for clause in node.clauses if isinstance(clause, tree.Loop)])
                return self._flows(node.children(), inner)
            case tree.Conditional() if (
                isinstance(test := place.meaning(node.condition), Value) and test.body.op == Op.CONST
            ):
                return self._flow(node.then if test.body.data else node.otherwise, place)
            case tree.Call() if net := self._net_called(node, place):
                return self._through_net(node, net, place)
            case tree.Call(function=tree.Name(text=name)) if name not in place.bound:
                if isinstance(function := self._top.scope.declaration(name), tree.Function):
                    return self._through_function(node, function, place)
        return self._flows(node.children(), place)

    @staticmethod
    def _net_called(node: tree.Node, place: _Place) -> Net | None:
        meaning = place.meaning(node.function) if isinstance(node, tree.Call) else None
        return meaning if isinstance(meaning, Net) else None

    def _through_net(self, call: tree.Call, net: Net, place: _Place) -> _Flow:
        (argument,) = call.arguments
        flow, given = self._flow(argument, place), place.meaning(argument)
        is_plain = isinstance(argument, tree.Name | tree.Subscript) or self._net_called(argument, place)
        if not is_plain and flow.sources:
            prepared = Module("function", "", [argument.span.text], _shape_of(given), flow.sources, flow.weights)
            flow = self._shared(argument.span.text, prepared)
        layers: list[tuple[str, str]] = []
        for stage, axes in trace(net, Argument(given, argument.span)) if given else ():
            text, shape = stage if isinstance(stage, str) else _described(stage), _shape(axes)
            if isinstance(stage, str) and layers and layers[-1][1] == shape:  # an activation joins its layer
                text = f"{layers.pop()[0]}, {text}"
            layers.append((text, shape))
        module = Module(
            "net", call.function.span.text, (), layers[-1][1] if layers else "", flow.sources, flow.weights, layers
        )
        return self._shared(net.stages, module)

    def _through_function(self, call: tree.Call, function: tree.Function, place: _Place) -> _Flow:
        """A function is a module if it has parameters of its own. Any other is part of the formula that calls it."""
        given = {formal.name.text: (formal.value, self._top) for formal in function.formals if formal.value}
        for formal, argument in zip(function.formals, call.arguments, strict=False):
            name, value = (
                (argument.name, argument.value) if isinstance(argument, tree.Keyword) else (formal.name, argument)
            )
            given[name.text] = value or argument, place
        bound = {name: self._flow(*pair) for name, pair in given.items()}
        meanings = {name: meaning for name, (node, at) in given.items() if (meaning := at.meaning(node))}
        key = function.name.text, *bound.values(), *map(_shape_of, meanings.values())
        if key not in self._calls:  # or functions that each call another twice take exponential time
            flow = self._flow(function.body, _Place(Scope(meanings, self._top.scope), bound))
            if flow.sources and {*flow.weights} - {*_joined(bound.values()).weights}:
                details, shape = [function.body.span.text], _shape_of(place.meaning(call))
                flow = self._shared(
                    function.name, Module("function", function.name.text, details, shape, flow.sources, flow.weights)
                )
            self._calls[key] = flow
        return self._calls[key]
