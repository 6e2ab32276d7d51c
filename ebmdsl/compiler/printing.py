"""The results of the compiler's passes as text, for `ebmdsl compile --show`. Nothing parses this text."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ebmdsl.compiler.codegen.module import Module
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import Axis, Call, Name, SlicedFunction, Tensor, topological_order
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Graph, Loop, Term
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.syntax import tree
from ebmdsl.inference.recognition import Recognition


def _block(heading: str, lines: Iterable[str]) -> str:
    return "\n".join([heading, *(textwrap.indent(line, "  ") for line in lines)])


class _DistinctNames:
    """Tells apart the indices or axes that share a name: the first to be printed is `s`, and the next `s#2`."""

    def __init__(self) -> None:
        self._numbers: dict[str, dict[Index | Axis, int]] = collections.defaultdict(dict)

    def __call__(self, item: Index | Axis) -> str:
        namesakes = self._numbers[item.name]
        number = namesakes.setdefault(item, len(namesakes) + 1)
        return item.name if number == 1 else f"{item.name}#{number}"


def syntax_tree(statements: Sequence[tree.Node]) -> str:
    """A line for each node, with its children indented below it."""
    return "\n".join(_node(f"line {statement.span.line}", statement) for statement in statements)


def _node(label: str, node: tree.Node) -> str:
    words, children = [f"{label}: {type(node).__name__}"], []
    for field in dataclasses.fields(node)[1:]:  # the first is the span
        value = getattr(node, field.name)
        if isinstance(value, tuple):
            children += [_node(f"{field.name}[{number}]", item) for number, item in enumerate(value)]
        elif isinstance(value, tree.Name):
            words.append(f"{field.name}={value.text}")
        elif isinstance(value, tree.Node):
            children.append(_node(field.name, value))
        elif value is not None:
            words.append(f"{field.name}={value!r}")
    return _block(" ".join(words), children)


def graph(checked: Graph) -> str:
    """Each term, table and formula as a scalar expression, and then the `let` arrays that they read."""
    printer = _ExpressionPrinter()
    blocks = [printer.term(f"{term.rule}, line {term.rule.span.line}", term) for term in checked.terms]
    blocks += printer.lattice(checked.lattice) if checked.lattice else []
    blocks += [printer.term(f"{term.rule}, line {term.rule.span.line}", term) for term in checked.cost_terms]
    for features in checked.features:
        entries = [(f"{text}:", parts) for text, parts in features.entries]
        blocks.append(printer.block(f"features '{features.name}'", [*_loops(features.loops), *entries]))
    for heading, formula in (("regularizer", checked.regularizer), ("loss", checked.loss)):
        if formula:
            blocks.append(printer.block(heading, [("value", [formula.body])]))
    for array in printer.lets:  # which grows as lets that read others are printed
        blocks.append(printer.block(f"let '{array.name}'", [*_loops(array.axes), ("value", [array.content])]))
    return "\n\n".join(blocks)


# A line of a block: some words, or the index of a loop, and the expressions that follow.
_Line = tuple[str | Index, Sequence[Expr]]


def _loops(indices: Iterable[Index]) -> list[_Line]:
    return [(index, [index.extent]) for index in indices]


class _ExpressionPrinter:
    def __init__(self) -> None:
        self.lets: list[Stored] = []

    def term(self, heading: str, term: Term) -> str:
        lines: list[_Line] = [
            (step.index, [step.extent]) if isinstance(step, Loop) else ("where", [step]) for step in term.steps
        ]
        text = self.block(heading, [*lines, ("scope", term.scope), ("value", [term.body])])
        summands = ((number, summand) for number, total in enumerate(term.totals, 1) for summand in total.summands)
        return _block(text, (self.term(f"summand of total {number}", summand) for number, summand in summands))

    def lattice(self, lattice: Lattice) -> Iterator[str]:
        yield self.block(f"lattice '{lattice.name}'", _loops((*lattice.variables, *lattice.axes)))
        for number, table in enumerate(lattice.tables):
            yield self.block(f"table {number}, of {table.rule}", [*_loops(table.indices), ("value", [table.body])])
        for arcs in lattice.arcs:
            lines = [*_loops(arcs.loops), *(("where", [condition]) for condition in arcs.conditions)]
            lines += [(name, [getattr(arcs, name)]) for name in ("source", "target", "back", "label")]
            lines += [("further source", [source]) for source in arcs.further_sources]
            lines += [
                (f"sets {each.output.name}, indices and value", [*each.indices, each.value]) for each in arcs.sets
            ]
            yield self.block(f"arcs of line {arcs.span.line}, with the tables {list(arcs.tables)}", lines)

    def block(self, heading: str, lines: Sequence[_Line]) -> str:
        """A part that is used twice gets a name, since writing it out each time can take exponential space."""
        distinct = {part for _, roots in lines for root in roots for part in ex.parts(root)}
        uses = collections.Counter(arg for part in distinct for arg in part.args)
        texts: dict[Expr, str] = {}
        written: list[str] = []
        named: list[Expr] = []
        name_of = _DistinctNames()

        def text_of(expr: Expr) -> str:
            if expr not in texts:
                texts[expr] = self._operation(expr, list(map(text_of, expr.args)), name_of)
                if uses[expr] > 1 and len(texts[expr]) > 24:
                    named.append(expr)
                    written.append(f"${len(named)} = {texts[expr]}")
                    texts[expr] = f"${len(named)}"
            return texts[expr]

        for start, roots in lines:
            words = f"for {name_of(start)} in" if isinstance(start, Index) else start
            line = f"{words} {', '.join(map(text_of, roots)) or 'nothing'}"
            written.append(line)
        return _block(heading, written)

    def _operation(self, expr: Expr, args: list[str], name_of: _DistinctNames) -> str:
        data = expr.data
        if isinstance(data, Stored):
            if data.role == "let" and data not in self.lets:
                self.lets.append(data)
            name = f"truth.{data.name}" if data.role == "truth" else data.name
            return f"{name}[{', '.join(args)}]" if args else name
        if expr.op in ex.BINDERS:
            return f"{expr.op}({args[1]} for {name_of(data)} in {args[0]})"
        match expr.op:
            case Op.CONST | Op.MARK:
                return repr(data)
            case Op.INDEX:
                return name_of(data)
            case Op.SIZE:
                return str(data)
            case Op.QUERY:
                energy = " + ".join(name if scale == 1 else f"{scale:g} * {name}" for name, scale in data.operand)
                beta = f", beta={data.beta:g}" if data.has_beta else ""
                return f"{data.reduction}({energy} over {data.over}{beta})"
            case Op.WITHIN | Op.ENSURE:  # whose data is the text of an error
                data = None
        return f"{expr.op}({', '.join(args if data is None else [str(data), *args])})"


def recognition(found: Recognition) -> str:
    """The structures that cover the energy, why others do not, and the order of the discrete variables."""
    lines = [f"{name}: covers the energy" for name in found.matches]
    lines += [f"{name}: no, since {obstacle}" for name, obstacle in found.obstacles.items()]
    order = [name if axis is None else f"{name} (along axis {axis})" for name, axis in found.order]
    return "\n".join([*lines, f"order of the discrete variables: {', '.join(order) or 'none'}"])


def files(texts: dict[str, str]) -> str:
    """Some C or CUDA files, each under its name."""
    return "\n".join(f"/* {name} */\n\n{text}" for name, text in texts.items()).rstrip()


def module(lowered: Module) -> str:
    """Each function, with a line for each tensor: its name, kind, axes and operation, and the stage that knows it."""
    return "\n\n".join(_block(f"function {f.name}  # {f.purpose}", _function(f.body)) for f in lowered.functions)


def _function(function: ArrayFunction) -> list[str]:
    names: dict[Tensor, str] = {}
    lines = list(_tensors(function.roots, names, _DistinctNames()))
    results = {
        "checks": function.checks,
        "fixed": function.fixed,
        "values": function.values,
        **{f"gradient of {names[leaf]}": [gradient] for leaf, gradient in function.leaf_gradients.items()},
        "gradients of the queries": function.query_gradients,
        "gradients of the points": function.point_gradients,
    }
    return lines + [f"{label}: {', '.join(map(names.__getitem__, found))}" for label, found in results.items() if found]


def _tensors(roots: Sequence[Tensor], names: dict[Tensor, str], name_of: _DistinctNames) -> Iterator[str]:
    for tensor in topological_order(roots):
        if tensor.op == Op.CONST:
            names[tensor] = repr(tensor.value)
            continue
        names[tensor] = f"%{len(names)}.{tensor.name}" if tensor.name else f"%{len(names)}"
        axes = f"[{', '.join(map(name_of, tensor.axes))}]" if tensor.axes else ""
        operands = ", ".join([*_attributes(tensor.attributes), *(names[arg] for arg in tensor.args)])
        line = f"{names[tensor]}: {tensor.kind}{axes} = {tensor.op}({operands})  @{tensor.stage.name.lower()}"
        if isinstance(inner := tensor.attributes, SlicedFunction):
            line = _block(line, _tensors([*inner.arguments, inner.result], names, name_of))
        yield line


def _attributes(attributes: Any) -> list[str]:
    match attributes:
        case None:
            return []
        case Name(text):
            return [text]
        case Call(function, literals):
            return [function, *literals]
        case Nest():
            return [attributes.name]
        case SlicedFunction():
            return [f"sliced_count={attributes.sliced_count}"]
    return [f"{name}={value!r}" for name, value in zip(attributes._fields, attributes, strict=True)]
