"""An array function as Python source."""

import collections
import itertools
import keyword
import string
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.backends import ops
from ebmdsl.compiler.ir.functions import ArrayFunction
from ebmdsl.compiler.ir.pieces import SlicedFunction, in_pieces
from ebmdsl.compiler.ir.placement import with_moves
from ebmdsl.compiler.ir.precision import with_rounding
from ebmdsl.compiler.ir.tensor import AT_POINTS, BACKWARD, Axis, Tensor, axes_of, in_order

_RESERVED = {
    "np",
    "ops",
    "layers",
    "limits",
    "pairwise",
    "at",
    "batch",
    "params",
    "gradient",
    "evaluate",
    "shared",
    "backward",
    "len",
    "inf",
    "nan",
    *keyword.kwlist,
}
_COMPARE, _SIGN, _ATOM = 1, 7, 9
_INFIX = {
    "less": ("<", _COMPARE),
    "less_equal": ("<=", _COMPARE),
    "equal": ("==", _COMPARE),
    "not_equal": ("!=", _COMPARE),
    "bitwise_or": ("|", 2),
    "bitwise_and": ("&", 3),
    "add": ("+", 5),
    "subtract": ("-", 5),
    "multiply": ("*", 6),
    "divide": ("/", 6),
    "power": ("**", 8),
}
# The step before stage 0, for what no sample changes. All blocks of a batch share its results.
_SHARED = -1
# A longer expression gets a line and a name of its own.
_LONGEST_INLINE = 44


class _Code(NamedTuple):
    text: str
    precedence: int = _ATOM

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


def comment(text: str) -> str:
    """The user's text, unable to end the comment that holds it."""
    return "".join(character if character.isprintable() else " " for character in text)


def write_function(name: str, purpose: str, function: ArrayFunction) -> str:
    return _Writer(in_pieces(with_moves(with_rounding(function)))).write(name, purpose)


class _Writer:
    def __init__(self, function: ArrayFunction) -> None:
        self._function = function
        self._code: dict[Tensor, _Code] = {}
        self._taken = set(_RESERVED)
        self._named: list[Tensor] = []  # those of the shared step that have a variable
        self._lines: dict[int, list[str]] = {stage: [] for stage in range(_SHARED, BACKWARD + 1)}
        forward = [*function.checks, *function.fixed, *function.values]
        backward = [*function.leaf_gradients.values(), *function.query_gradients, *function.point_gradients]
        features = [leaf.args[0] for leaf in function.leaf_gradients if leaf.op == "product"]
        self._order = in_order(function.roots)
        # What only the derivative needs waits for it, unless the batch alone decides it.
        early = set(in_order([*function.queries, *function.points, *forward]))
        self._stage = {t: t.stage if t in early or t.stage == 0 else BACKWARD for t in self._order}
        for tensor in self._order:
            if not (tensor.stage or _reads_samples(tensor)) and all(self._stage[a] == _SHARED for a in tensor.args):
                self._stage[tensor] = _SHARED
        self._uses: dict[Tensor, list[int]] = collections.defaultdict(list)
        within_pieces = []
        for tensor in (tensor for tensor in self._order if tensor.op == "in_pieces"):
            members = in_order([tensor.data.result])
            self._stage |= {member: self._stage[tensor] for member in members if member not in self._stage}
            within_pieces += members
        for tensor in (*self._order, *within_pieces):
            for arg in tensor.args:
                self._uses[_unlabelled(arg)] += [] if tensor.op == "relabel" else [self._stage[tensor]]
        last = AT_POINTS if function.points else 1
        for stage, roots in ((0, function.fixed), (last, function.values), (BACKWARD, backward + features)):
            for root in roots:
                self._uses[_unlabelled(root)].append(stage)

    def write(self, name: str, purpose: str) -> str:
        function = self._function
        shared, prepare, evaluate, at, backward = self._lines.values()
        slopes = set(in_order(function.point_gradients))
        for tensor in self._order:
            if tensor in slopes or self._stage[tensor] < BACKWARD or tensor.op == "seed":
                self._emit(tensor)
        if function.point_gradients:
            backward += ["if gradient is None:", f"    return {self._list(function.point_gradients)}"]
        for tensor in self._order:
            if tensor not in self._code and self._stage[tensor] == BACKWARD:
                self._emit(tensor)
        backward += [self._accumulate(leaf, gradient) for leaf, gradient in function.leaf_gradients.items()]
        body, callback = [f"# {comment(purpose)}", *self._once(shared), *prepare], "None"
        if function.values or not function.fixed:
            arguments = ["gradient", *self._texts(function.seeds)]
            at += ["", *_definition("backward", arguments, backward, self._list(function.query_gradients)), ""]
            result = f"{self._list(function.values)}, backward"
            if function.points:
                at, result = ["", *_definition("at", self._texts(function.points), at, result), ""], "at"
            arguments = ["params", *self._texts(function.queries)]
            body += ["", *_definition("evaluate", arguments, evaluate + at, result), ""]
            callback = "evaluate"
        return "\n".join(_definition(name, ["batch"], body, f"{self._list(function.fixed)}, {callback}"))

    def _once(self, lines: Sequence[str]) -> list[str]:
        """The lines of the shared step as a function, and its call."""
        results = self._list([tensor for tensor in self._named if max(self._uses[tensor], default=_SHARED) > _SHARED])
        return [*_definition("shared", [], lines, results), "", f"{results} = batch.once(shared)"] if lines else []

    def _texts(self, tensors: Sequence[Tensor]) -> list[str]:
        return [self._code[tensor].text for tensor in tensors]

    def _list(self, tensors: Sequence[Tensor]) -> str:
        return f"[{', '.join(self._texts(tensors))}]"

    def _accumulate(self, leaf: Tensor, gradient: Tensor) -> str:
        value = self._code[gradient].text
        if leaf.op == "product":
            return f"gradient.add_product({leaf.data[0]!a}, {leaf.data[1]}, {self._code[leaf.args[0]].text}, {value})"
        method = {"param": "add(", "entries": "add_entries(", "input": "add_input(batch, "}[leaf.op]
        return f"gradient.{method}{leaf.data!a}, {value})"

    def _emit(self, tensor: Tensor) -> None:
        if tensor.op in ("query", "seed", "points", "point_count", "argument"):
            self._code[tensor] = _Code(self._new_name(tensor))
            return
        code, stage = self._expression(tensor), self._stage[tensor]
        is_brief = self._uses[tensor] == [stage] and len(code.text) <= _LONGEST_INLINE and not tensor.name
        if tensor in self._function.checks:
            self._lines[stage].append(code.text)
        elif is_brief or tensor.op in ("const", "relabel") or code.text in ("batch", "batch.count"):
            self._code[tensor] = code
        else:
            self._code[tensor] = _Code(self._new_name(tensor))
            axes = f"  # [{comment(', '.join(axis.name for axis in tensor.axes))}]" if tensor.axes else ""
            self._lines[stage].append(f"{self._code[tensor].text} = {code.text}{axes}")
            self._named += [tensor] if stage == _SHARED else []

    def _new_name(self, tensor: Tensor) -> str:
        wish = unicodedata.normalize("NFKC", tensor.name or "").strip("_")
        if wish.isidentifier():
            candidates = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        else:
            candidates = itertools.chain(f"{'d' if tensor.stage == BACKWARD else 'v'}{n}" for n in itertools.count(1))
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
        op, args, data = tensor.op, tensor.args, tensor.data
        texts = self._texts(args)
        match op:
            case "const":
                return _Code(repr(data), _SIGN if repr(data).startswith("-") else _ATOM)
            case "call" if data[0] is None:
                return _Code(".".join([*texts, data[2]]))
            case "call":
                return _call(data[0], *data[1], *texts)
            case "iota":
                return _call("np.arange", *texts)
            case "param":
                return _Code(f"params[{data!a}]")
            case "input":
                return _call("batch.reals" if tensor.kind == "real" else "batch.column", ascii(data))
            case "place" | "fetch":
                return _call(f"batch.{op}", *texts)
            case "entries":
                return _call("params.entries", ascii(data))
            case "entry_count":
                return _Code(f"len(params.entries({data!a}))")
            case "product":
                return _call("params.product", ascii(data[0]), str(data[1]), *texts)
            case "in_pieces":
                count, name = len(data.arguments), self._define(data, self._lines[self._stage[tensor]])
                cut, whole = self._list(args[: data.cut]), self._list(args[data.cut : count])
                return _call("batch.in_pieces", name, cut, whole, *texts[count:])
            case "relabel":
                return self._code[args[0]]
            case "arrange":
                code = self._lined_up(args[0], tensor.axes)
                return _call("np.broadcast_to", code.text, _tuple(texts[1:])) if texts[1:] else code
            case "gather":
                return _call("ops.gather", texts[0], *self._indices(args[1:]))
            case "scatter":
                return _call("ops.scatter_add", texts[0], _tuple(texts[1 + data :]), *self._indices(args[1 : 1 + data]))
            case "total" | "least" | "logsumexp":
                gone = [str(place) for place, axis in enumerate(args[0].axes) if axis not in tensor.axes]
                return _call(f"ops.{op}", *texts, _tuple(gone))
            case "segment_sum" | "segment_min" | "segment_logsumexp":
                return _call(f"ops.{op}", *texts)
            case _ if op.startswith(("convolve", "pool")):
                return _call(f"layers.{op}", "batch.kernels", repr(tuple(data)), *texts)
            case "normalised" | "normalised_backward":
                return _call(f"layers.{op}", "batch.kernels", *texts)
            case "distances" | "distances_backward":
                return _call(f"pairwise.{op}", "batch.kernels", *([] if data is None else [str(data)]), *texts)
            case "contract" | "contract_seed":
                letters = dict(zip(axes_of(args), string.ascii_letters, strict=False))
                left, right, result = ("".join(letters[axis] for axis in t.axes) for t in (*args, tensor))
                return _call(f"ops.{op}", "batch.kernels", f"'{left},{right}->{result}'", *texts)
        return self._elementwise(tensor, [self._lined_up(arg, tensor.axes) for arg in args])

    def _define(self, piece: SlicedFunction, lines: list[str]) -> str:
        start = len(lines)
        for tensor in in_order([*piece.arguments, piece.result])[:-1]:
            self._emit(tensor)
        name = self._new_name(Tensor("call", (), None, (), "real", name="piece"))
        definition = _definition(name, self._texts(piece.arguments), lines[start:], self._expression(piece.result).text)
        lines[start:] = ["", *definition, ""]
        return name

    def _indices(self, indices: Sequence[Tensor]) -> list[str]:
        return [self._lined_up(index, axes_of(indices)).text for index in indices]

    def _elementwise(self, tensor: Tensor, operands: Sequence[_Code]) -> _Code:
        op, texts = tensor.op, [operand.text for operand in operands]
        if op in _INFIX:
            symbol, precedence = _INFIX[op]
            left = operands[0].within(precedence + (op == "power" or precedence == _COMPARE))
            return _Code(f"{left} {symbol} {operands[1].within(precedence + 1)}", precedence)
        if op == "negative":
            return _Code(f"-{operands[0].within(_SIGN + 1)}", _SIGN)
        if op == "map":
            return _call(tensor.data[0], *tensor.data[1], *texts)
        function = {"real": "batch.real", "int": "ops.whole"}.get(op)
        return _call(function or f"{'ops' if hasattr(ops, op) else 'np'}.{op}", *texts)


def _reads_samples(tensor: Tensor) -> bool:
    is_of_batch = tensor.op == "call" and (tensor.data[0] == "batch.column" or tensor.data[2] == "batch.count")
    return is_of_batch or tensor.frame is not None


def _unlabelled(tensor: Tensor) -> Tensor:
    return tensor.args[0] if tensor.op == "relabel" else tensor


def _call(function: str, *arguments: str) -> _Code:
    return _Code(f"{function}({', '.join(arguments)})")


def _tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _definition(name: str, arguments: Sequence[str], body: Sequence[str], result: str) -> list[str]:
    lines = [*itertools.dropwhile(lambda line: not line, body), f"return {result}"]
    return [f"def {name}({', '.join(arguments)}):", *(f"    {line}" if line else "" for line in lines)]
