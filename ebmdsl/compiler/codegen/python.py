"""Writing a function of the IR as Python source that calls NumPy and `backends/`.

Each tensor goes in the earliest stage that can compute it, and the stages are nested Python functions.

The outer function runs once for a batch, `evaluate` for each set of parameters, `at` for each set of points (values at
which variables are read), and `backward` for each backward pass. `shared` holds what reads no sample.
"""

import collections
import itertools
import keyword
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.backends import ops
from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import (
    Axis,
    Call,
    FeatureProduct,
    Name,
    Scatter,
    SlicedFunction,
    Stage,
    Tensor,
    axes_of,
    shared_tensors,
    topological_order,
)
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import ELEMENTWISE_ARITY, Op

# Names that generated code already uses, which no tensor may take.
_RESERVED = {
    *("np", "ops", "layers", "limits", "linalg", "inf", "nan", "len", "require_none"),
    *("batch", "params", "gradient", "shared", "of_sizes", "evaluate", "at", "backward"),
    *keyword.kwlist,
}
_CALLS_ON_SIZES = ("batch.size", "ops.ordinals", "ops.segment_ids", "ops.firsts", "limits.require_rows")
_COMPARE, _SIGN, _ATOM = 1, 7, 9  # precedences in Python; a higher one binds more tightly
_INFIX = {
    Op.LESS: ("<", _COMPARE),
    Op.LESS_EQUAL: ("<=", _COMPARE),
    Op.EQUAL: ("==", _COMPARE),
    Op.NOT_EQUAL: ("!=", _COMPARE),
    Op.BITWISE_OR: ("|", 2),
    Op.BITWISE_AND: ("&", 3),
    Op.ADD: ("+", 5),
    Op.SUBTRACT: ("-", 5),
    Op.MULTIPLY: ("*", 6),
    Op.DIVIDE: ("/", 6),
    Op.POWER: ("**", 8),
}
_REDUCTIONS = {Op.SUM: "ops.reduce_sum", Op.MIN: "ops.reduce_min", Op.LOGSUMEXP: "ops.logsumexp"}
# A longer expression gets a line and a name of its own.
_LONGEST_INLINE = 44


class _Code(NamedTuple):
    """A Python expression, with the precedence of its outermost operator."""

    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        """The text as an operand of an operator of this precedence."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def comment(text: str) -> str:
    """The user's text, unable to end the comment that holds it."""
    return "".join(character if character.isprintable() else " " for character in text)


def write_function(name: str, purpose: str, function: ArrayFunction) -> str:
    """The source of `def name(batch)`, for a function that has been through the driver's passes."""
    return _Writer(name, function).write(purpose)


def nest_name(function: str, nest: Nest) -> str:
    """The name of a nest in C and CUDA. In capitals, it is the name of its declaration in Python."""
    return f"{function}_{nest.name}"


def _decided_by_sizes(function: ArrayFunction) -> set[Tensor]:
    """For feature templates, the indices and conditions that the samples' sizes alone decide; otherwise none.

    On one sentence, NumPy would take longer over these than the model does over all else.
    """
    found: set[Tensor] = set()
    if function.values or any(tensor.kind != "text" for tensor in function.fixed):
        return found
    for tensor in topological_order(function.roots):
        is_plain = tensor.op in (*ELEMENTWISE_ARITY, Op.WHERE, Op.GATHER) or tensor.calls(*_CALLS_ON_SIZES)
        is_plain &= tensor.axes == (tensor.ragged_axis,) or tensor.op == Op.CALL
        if (is_plain or tensor.op == Op.CONST) and tensor.kind != "real" and found.issuperset(tensor.args):
            found.add(tensor)
    return found


class _Writer:
    """Writes one function. `_stage` says where each tensor is computed, and `_uses` the stage of each read of it."""

    def __init__(self, name: str, function: ArrayFunction) -> None:
        self._name, self._function = name, function
        self._code: dict[Tensor, _Code] = {}  # how later lines refer to a tensor: a name, or its expression
        self._taken = set(_RESERVED)
        self._named: list[Tensor] = []  # those of the shared stage that have a variable
        self._lines: dict[Stage, list[str]] = {stage: [] for stage in Stage}
        forward = [*function.checks, *function.fixed, *function.values]
        features = [leaf.args[0] for leaf in function.leaf_gradients if leaf.op == Op.FEATURE_PRODUCT]
        self._order = topological_order(function.roots)
        self._taken |= {nest_name(name, t.get(Nest)).upper() for t in self._order if t.op == Op.LOOPS}
        # What only the derivative needs waits for it, unless the batch alone decides it.
        early = set(topological_order([*function.queries, *function.points, *forward]))
        self._stage = {t: t.stage if t in early or t.stage == Stage.BATCH else Stage.BACKWARD for t in self._order}
        self._stage |= dict.fromkeys(shared_tensors(function.roots), Stage.SHARED)
        self._of_sizes, self._size_lines = _decided_by_sizes(function), list[str]()
        self._uses: dict[Tensor, list[Stage]] = collections.defaultdict(list)
        within_slices = []
        for tensor in (tensor for tensor in self._order if tensor.op == Op.SLICED):
            members = topological_order([tensor.get(SlicedFunction).result])
            self._stage |= {member: self._stage[tensor] for member in members if member not in self._stage}
            within_slices += members
        for tensor in (*self._order, *within_slices):
            for arg in tensor.args:
                if tensor.op != Op.RELABEL:
                    self._uses[_unlabelled(arg)].append(self._stage[tensor])
        last = Stage.POINTS if function.points else Stage.PARAMETERS
        for stage, roots in (
            (Stage.BATCH, function.fixed),
            (last, function.values),
            (Stage.BACKWARD, function.gradients + features),
        ):
            for root in roots:
                self._uses[_unlabelled(root)].append(stage)

    def write(self, purpose: str) -> str:
        function = self._function
        shared, prepare, evaluate, at, backward = self._lines.values()
        for_points = set(topological_order(function.point_gradients))
        for tensor in self._order:
            if tensor in for_points or self._stage[tensor] < Stage.BACKWARD or tensor.op == Op.COTANGENT:
                self._emit(tensor)
        if function.point_gradients:
            backward += ["if gradient is None:", f"    return {self._list(function.point_gradients)}"]
        for tensor in self._order:
            if tensor not in self._code and self._stage[tensor] == Stage.BACKWARD:
                self._emit(tensor)
        backward += [self._accumulate(leaf, gradient) for leaf, gradient in function.leaf_gradients.items()]
        body, callback = [f"# {comment(purpose)}", *self._once(shared), *self._once_for_sizes(), *prepare], "None"
        if function.values or not function.fixed:
            arguments = ["gradient", *self._texts(function.cotangents)]
            at += ["", *_definition("backward", arguments, backward, self._list(function.query_gradients)), ""]
            result = f"{self._list(function.values)}, backward"
            if function.points:
                at, result = ["", *_definition("at", self._texts(function.points), at, result), ""], "at"
            arguments = ["params", *self._texts(function.queries)]
            body += ["", *_definition("evaluate", arguments, evaluate + at, result), ""]
            callback = "evaluate"
        return "\n".join(_definition(self._name, ["batch"], body, f"{self._list(function.fixed)}, {callback}"))

    def _once(self, lines: Sequence[str]) -> list[str]:
        """The lines of the shared stage as a function, and its call."""
        results = self._list(
            [tensor for tensor in self._named if max(self._uses[tensor], default=Stage.SHARED) > Stage.SHARED]
        )
        return [*_definition("shared", [], lines, results), "", f"{results} = batch.once(shared)"] if lines else []

    def _once_for_sizes(self) -> list[str]:
        """The lines that the samples' sizes alone decide as a function, and its call."""
        read = {_unlabelled(arg) for tensor in self._order if tensor not in self._of_sizes for arg in tensor.args}
        read.update(self._function.fixed)
        results = self._list([t for t in self._order if t in self._of_sizes and t in read and t.op != Op.CONST])
        call = f"{results} = batch.once_for_sizes(of_sizes)"
        return [*_definition("of_sizes", [], self._size_lines, results), "", call] if self._size_lines else []

    def _texts(self, tensors: Sequence[Tensor]) -> list[str]:
        return [self._code[tensor].text for tensor in tensors]

    def _list(self, tensors: Sequence[Tensor]) -> str:
        return f"[{', '.join(self._texts(tensors))}]"

    def _accumulate(self, leaf: Tensor, gradient: Tensor) -> str:
        """The line that adds a leaf's gradient to the caller's total. A leaf is a read of a parameter or an input."""
        value = self._code[gradient].text
        if leaf.op == Op.FEATURE_PRODUCT:
            parameter, axis = leaf.get(FeatureProduct)
            return f"gradient.add_product({parameter!a}, {axis}, {self._code[leaf.args[0]].text}, {value})"
        method = {Op.PARAM: "add(", Op.ENTRIES: "add_entries(", Op.INPUT: "add_input(batch, "}[leaf.op]
        return f"gradient.{method}{leaf.get(Name).text!a}, {value})"

    def _emit(self, tensor: Tensor) -> None:
        """Gives the tensor a line and a variable, or keeps its expression to inline if that is short and used once."""
        if tensor.op in (Op.QUERY, Op.COTANGENT, Op.POINTS, Op.POINT_COUNT, Op.ARGUMENT):
            self._code[tensor] = _Code(self._new_name(tensor.name, tensor.stage))
            return
        code, stage = self._expression(tensor), self._stage[tensor]
        is_brief = self._uses[tensor] == [stage] and len(code.text) <= _LONGEST_INLINE and not tensor.name
        is_brief &= tensor not in self._function.checks and tensor not in self._of_sizes
        lines = self._size_lines if tensor in self._of_sizes else self._lines[stage]
        if tensor in self._function.checks and not self._uses[tensor]:
            lines.append(code.text)
        elif is_brief or tensor.op in (Op.CONST, Op.RELABEL) or code.text in ("batch", "batch.count"):
            self._code[tensor] = code
        else:
            self._code[tensor] = _Code(self._new_name(tensor.name, tensor.stage))
            axes = f"  # [{comment(', '.join(axis.name for axis in tensor.axes))}]" if tensor.axes else ""
            lines.append(f"{self._code[tensor].text} = {code.text}{axes}")
            if stage == Stage.SHARED:
                self._named.append(tensor)

    def _new_name(self, suggestion: str | None, stage: Stage = Stage.BATCH) -> str:
        """An unused identifier: the suggestion if it can be one, or else v1, v2, ..., and d1, d2, ... for gradients."""
        wish = unicodedata.normalize("NFKC", suggestion or "").strip("_")
        if wish.isidentifier():
            candidates = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        else:
            candidates = itertools.chain(f"{'d' if stage == Stage.BACKWARD else 'v'}{n}" for n in itertools.count(1))
        name = next(candidate for candidate in candidates if candidate not in self._taken)
        self._taken.add(name)
        return name

    def _lined_up(self, tensor: Tensor, axes: Sequence[Axis]) -> _Code:
        """The tensor, such that NumPy's broadcasting puts its axes where they are in `axes`."""
        code = self._code[tensor]
        order = [tensor.axes.index(axis) for axis in axes if axis in tensor.axes]
        if order != sorted(order):
            code = _Code(code.within(_ATOM) + (".T" if len(order) == 2 else f".transpose{tuple(order)}"))
        places = list(itertools.dropwhile("None".__eq__, (":" if axis in tensor.axes else "None" for axis in axes)))
        return _Code(f"{code.within(_ATOM)}[{', '.join(places)}]") if "None" in places else code

    def _expression(self, tensor: Tensor) -> _Code:
        op, args = tensor.op, tensor.args
        texts = self._texts(args)
        match op:
            case Op.CONST:
                text = repr(tensor.value)
                return _Code(text, _SIGN if text.startswith("-") else _ATOM)
            case Op.MEMBER:
                return _Code(".".join([*texts, tensor.get(Name).text]))
            case Op.CALL:
                function, literals = tensor.get(Call)
                return _call(function, *literals, *texts)
            case Op.IOTA:
                return _call("np.arange", *texts)
            case Op.PARAM:
                return _Code(f"params[{tensor.get(Name).text!a}]")
            case Op.INPUT:
                return _call("batch.reals" if tensor.kind == "real" else "batch.column", ascii(tensor.get(Name).text))
            case Op.TO_DEVICE:
                return _call("batch.place", *texts)
            case Op.TO_HOST:
                return _call("batch.fetch", *texts)
            case Op.ENTRIES:
                return _call("params.entries", ascii(tensor.get(Name).text))
            case Op.ENTRY_COUNT:
                return _Code(f"len(params.entries({tensor.get(Name).text!a}))")
            case Op.FEATURE_PRODUCT:
                parameter, feature_axis = tensor.get(FeatureProduct)
                return _call("params.product", ascii(parameter), str(feature_axis), *texts)
            case Op.LOOPS:
                return _call(nest_name(self._name, tensor.get(Nest)).upper(), "batch.kernels", "batch.threads", *texts)
            case Op.SLICED:
                inner = tensor.get(SlicedFunction)
                count, name = len(inner.arguments), self._define(inner, self._lines[self._stage[tensor]])
                sliced, unsliced = self._list(args[: inner.sliced_count]), self._list(args[inner.sliced_count : count])
                return _call("batch.in_pieces", name, sliced, unsliced, *texts[count:])
            case Op.RELABEL:
                return self._code[args[0]]
            case Op.ARRANGE:
                code = self._lined_up(args[0], tensor.axes)
                return _call("np.broadcast_to", code.text, _tuple(texts[1:])) if texts[1:] else code
            case Op.GATHER:
                return _call("ops.gather", texts[0], *self._indices(args[1:]))
            case Op.SCATTER:
                end = 1 + tensor.get(Scatter).index_count
                return _call("ops.scatter_add", texts[0], _tuple(texts[end:]), *self._indices(args[1:end]))
            case Op.SUM | Op.MIN | Op.LOGSUMEXP:
                reduced = [str(place) for place, axis in enumerate(args[0].axes) if axis not in tensor.axes]
                return _call(_REDUCTIONS[op], *texts, _tuple(reduced))
            case Op.SEGMENT_SUM | Op.SEGMENT_MIN | Op.SEGMENT_LOGSUMEXP | Op.PREFIX_SUM | Op.SUFFIX_SUM:
                return _call(f"ops.{op}", *texts)
            case _ if isinstance(tensor.attributes, Window):  # convolution, pooling and their derivatives
                return _call(f"layers.{op}", "batch.kernels", repr(tuple(tensor.get(Window))), *texts)
            case Op.INVERSE | Op.LOGDET:
                return _call(f"linalg.{op}", *texts)
            case Op.CONTRACT | Op.CONTRACT_COTANGENT:
                letters = dict(zip(axes_of(args), string.ascii_letters, strict=False))
                left, right, result = ("".join(letters[axis] for axis in t.axes) for t in (*args, tensor))
                return _call(f"ops.{op}", "batch.kernels", f"'{left},{right}->{result}'", *texts)
        return self._elementwise(tensor, [self._lined_up(arg, tensor.axes) for arg in args])

    def _define(self, inner: SlicedFunction, lines: list[str]) -> str:
        """Adds the function's definition to the lines, and returns its name."""
        start = len(lines)
        for tensor in topological_order([*inner.arguments, inner.result])[:-1]:
            self._emit(tensor)
        name = self._new_name("piece")
        definition = _definition(name, self._texts(inner.arguments), lines[start:], self._expression(inner.result).text)
        lines[start:] = ["", *definition, ""]
        return name

    def _indices(self, indices: Sequence[Tensor]) -> list[str]:
        return [self._lined_up(index, axes_of(indices)).text for index in indices]

    def _elementwise(self, tensor: Tensor, operands: Sequence[_Code]) -> _Code:
        op, texts = tensor.op, [operand.text for operand in operands]
        if op in _INFIX:
            symbol, precedence = _INFIX[op]
            left = operands[0].within(precedence + (op == Op.POWER or precedence == _COMPARE))
            return _Code(f"{left} {symbol} {operands[1].within(precedence + 1)}", precedence)
        if op == Op.NEGATIVE:
            return _Code(f"-{operands[0].within(_SIGN + 1)}", _SIGN)
        if op == Op.MAP:
            call = tensor.get(Call)
            return _call(call.function, *call.literals, *texts)
        function = {Op.TO_REAL: "batch.real", Op.TO_INT: "ops.to_integer"}.get(op)
        return _call(function or f"{'ops' if hasattr(ops, op) else 'np'}.{op}", *texts)


def _unlabelled(tensor: Tensor) -> Tensor:
    """The tensor under a RELABEL, which only renames axes and so has no code of its own."""
    return tensor.args[0] if tensor.op == Op.RELABEL else tensor


def _call(function: str, *arguments: str) -> _Code:
    return _Code(f"{function}({', '.join(arguments)})")


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _definition(name: str, arguments: Sequence[str], body: Sequence[str], result: str) -> list[str]:
    lines = [*itertools.dropwhile(lambda line: not line, body), f"return {result}"]
    return [f"def {name}({', '.join(arguments)}):", *(f"    {line}" if line else "" for line in lines)]
