"""Whole-batch arrays with named axes, and the builder that simplifies and shares them.

An axis is dense, or a `RaggedAxis`: the rows of a ragged index set, joined across the batch. A tensor has at
most one frame. Elementwise operations line their operands up by axis, not by position.

| op | args | data |
|---|---|---|
| const | | the value |
| call | anything | (function, leading literals, attribute): a call that has no derivative |
| map | operands, lined up | the same, for a call that works element by element |
| iota | length | |
| param, input | | the name |
| entries, entry_count | | a sparse parameter's name: its stored values, and how many |
| product | features | (the parameter's name, its axis of features) |
| query, seed | | its number among the arguments of `evaluate`, or of `backward` |
| points, point_count | | a variable's name: the values at which to read it, and how many for each element |
| relabel | a tensor | the same array, with other names for its axes |
| arrange | a tensor, the result's lengths if it gains axes | transposes and broadcasts |
| gather | source, indices | picks along the source's first axes |
| scatter | values, indices, the result's lengths | the number of indices |
| total, least, logsumexp | a tensor | reduces the axes that the result lacks |
| segment_sum, segment_min, segment_logsumexp | a tensor, counts | reduces a frame to its parent |
| contract, contract_seed | two tensors | multiplies, and sums the axes that the result lacks |
| convolve, pool, and their derivatives in `backends/layers.py` | as there | the `Window` |
| distances, distances_backward | as in `backends/pairwise.py` | in the second, which operand the gradient is for |
| in_pieces, argument | those of its `SlicedFunction`; none | that function, which starts from arguments; see pieces.py |
| normalised, normalised_backward | as in `backends/layers.py` | |
| place, fetch | a tensor | the same numbers, moved; see placement.py |
| where, real, int; the keys of `ELEMENTWISE` | operands | |
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Kind
from ebmdsl.compiler.semantics.limits import count_step
from ebmdsl.errors import Span

AT_POINTS, BACKWARD = 2, 3
_STAGES = dict.fromkeys(("param", "entries", "entry_count", "product", "query"), 1)
_STAGES["distances"] = 1  # quick to make, and too large to keep for all the data
_STAGES |= {"points": AT_POINTS, "point_count": AT_POINTS, "seed": BACKWARD}


@dataclass(eq=False)
class Axis:
    name: str
    length: "Tensor"
    rank: tuple[int, int]  # axes are kept in this order: frame, labels, the rest


@dataclass(eq=False)
class RaggedAxis(Axis):
    parent: "RaggedAxis | None" = None
    parent_rows: "Tensor | None" = None
    counts: "Tensor | None" = None  # rows for each of the parent's; None in a filter, which keeps 0 or 1

    @property
    def depth(self) -> int:
        return 0 if self.parent is None else self.parent.depth + 1


@dataclass(eq=False)
class Tensor:
    op: str
    args: tuple["Tensor", ...]
    data: Any
    axes: tuple[Axis, ...]
    kind: Kind
    # 0 if the batch alone decides it, 1 if it depends on parameters or queries, 2 if on points, 3 if on a seed.
    stage: int = field(init=False)
    name: str | None = None
    span: Span | None = None  # of the statement that first needed it

    def __post_init__(self) -> None:
        self.stage = max([_STAGES.get(self.op, 0), *(arg.stage for arg in self.args)])

    def __repr__(self) -> str:
        return f"<{self.op} [{', '.join(axis.name for axis in self.axes)}]>"

    @property
    def frame(self) -> RaggedAxis | None:
        return next((axis for axis in self.axes if isinstance(axis, RaggedAxis)), None)

    @property
    def dense_axes(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not isinstance(axis, RaggedAxis))

    def called(self, name: str) -> "Tensor":
        """Suggest a name for it in generated code."""
        self.name = self.name or name
        return self

    def is_const(self, value: Any) -> bool:
        return self.op == "const" and bool(self.data == value)


def ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(dict.fromkeys(axes), key=lambda axis: axis.rank))


def axes_of(tensors: Iterable[Tensor]) -> tuple[Axis, ...]:
    return ordered(axis for tensor in tensors for axis in tensor.axes)


def deepest(frames: Iterable[RaggedAxis | None]) -> RaggedAxis | None:
    return max((frame for frame in frames if frame), key=lambda frame: frame.depth, default=None)


def in_order(roots: Iterable[Tensor]) -> list[Tensor]:
    """The roots and all that they need, each after its operands."""
    done: dict[Tensor, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        tensor, is_ready = stack.pop()
        if is_ready:
            done[tensor] = None
        elif tensor not in done:
            stack += [(tensor, True), *((arg, False) for arg in reversed(tensor.args))]
    return list(done)


class Builder:
    def __init__(self) -> None:
        self._tensors: dict[Any, Tensor] = {}
        self._axes: dict[Any, Any] = {}
        self._age = itertools.count()
        self.span: Span | None = None  # what is being lowered
        self.samples = RaggedAxis("sample", self.call(None, attribute="batch.count"), (0, 0))
        self.points = Axis("point", self.make("point_count", (), (), "int").called("count"), (1, 0))
        next(self._age)

    def make(self, op: str, args: Sequence[Tensor], axes: Sequence[Axis], kind: Kind, data: Any = None) -> Tensor:
        key = (op, tuple(args), tuple(axes), kind, data)
        count_step()
        if key not in self._tensors:
            self._tensors[key] = Tensor(op, tuple(args), data, tuple(axes), kind, span=self.span)
        return self._tensors[key]

    def const(self, value: Any) -> Tensor:
        return self.make("const", (), (), ex.const(value).kind, value)

    def call(
        self, function: str | None, *args: Any, axes: Sequence[Axis] = (), kind: Kind = "int", attribute: str = ""
    ) -> Tensor:
        """Leading arguments that are not tensors are written as literals."""
        literals, tensors = self._split_arguments(args)
        return self.make("call", tensors, axes, kind, (function, literals, attribute))

    def map(self, function: str, *args: Any, kind: Kind) -> Tensor:
        literals, tensors = self._split_arguments(args)
        tensors = self._in_one_frame(tensors)
        return self.make("map", tensors, axes_of(tensors), kind, (function, literals, ""))

    @staticmethod
    def _split_arguments(args: Sequence[Any]) -> tuple[tuple[str, ...], list[Tensor]]:
        return tuple(ascii(a) for a in args if not isinstance(a, Tensor)), [a for a in args if isinstance(a, Tensor)]

    def axis(self, key: Any, name: str, length: Tensor, is_label: bool = False) -> Axis:
        """The same key and length give the same axis."""
        if (key, length) not in self._axes:
            self._axes[key, length] = Axis(name, length, (1 if is_label else 2, next(self._age)))
        axis: Axis = self._axes[key, length]
        return axis

    def iota(self, axis: Axis) -> Tensor:
        return self.make("iota", [axis.length], [axis], "int")

    def expand(self, parent: RaggedAxis, counts: Tensor, name: str) -> tuple[RaggedAxis, Tensor]:
        """A frame with `counts` rows for each of the parent's, and each row's number among those."""
        counts = self.spread(counts, [parent])
        frame = self._child(parent, "ops.segment_ids", counts, name)
        frame.counts = counts
        return frame, self.call("ops.ordinals", counts, axes=[frame]).called(name)

    def filter(self, parent: RaggedAxis, condition: Tensor, name: str) -> RaggedAxis:
        return self._child(parent, "np.flatnonzero", self.spread(condition, [parent]), name)

    def _child(self, parent: RaggedAxis, function: str, argument: Tensor, name: str) -> RaggedAxis:
        if (function, argument) not in self._axes:
            frame = self._axes[function, argument] = RaggedAxis(name, parent.length, (0, 0), parent)
            frame.parent_rows = self.call(function, argument, axes=[frame]).called(f"{parent.name}_of_{name}")
            frame.length = self.call("len", frame.parent_rows)
        found: RaggedAxis = self._axes[function, argument]
        return found

    def lift(self, tensor: Tensor, frame: RaggedAxis | None) -> Tensor:
        """A tensor of an outer frame, repeated for the rows of an inner one."""
        own = tensor.frame
        if own is None or own is frame:
            return tensor
        assert frame is not None and frame.parent is not None and frame.parent_rows is not None
        rows = frame.parent_rows if frame.parent is own else self.lift(self.lift(self.iota(own), frame.parent), frame)
        return rows if tensor.op == "iota" else self.gather(self.arrange(tensor, ordered(tensor.axes)), [rows])

    def _in_one_frame(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        frame = deepest(tensor.frame for tensor in tensors)
        return [self.lift(tensor, frame) for tensor in tensors]

    def apply(self, op: str, *operands: Tensor | float) -> Tensor:
        """An elementwise operation, on operands of one kind."""
        args = self._in_one_frame([a if isinstance(a, Tensor) else self.const(float(a)) for a in operands])
        if all(arg.op == "const" for arg in args):
            return self.const(ex.fold(op, [arg.data for arg in args]))
        if op == "times" and any(arg.op == "const" and 0 < abs(arg.data) < float("inf") for arg in args):
            op = "multiply"
        if op in ("multiply", "power") and args[1].is_const(1):
            return args[0]
        if (op == "multiply" and args[0].is_const(1)) or (op == "add" and args[0].is_const(0)):
            return args[1]
        if op == "negative" and args[0].op == "negative":
            return args[0].args[0]
        for first, second in (args, args[::-1]) if op == "add" and args[0].kind == "real" else ():
            if second.op == "negative":  # which spares a pass over it
                return self.apply("subtract", first, second.args[0])
        return self.make(op, args, axes_of(args), ex.result_kind(op, args[0].kind))

    def where(self, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
        if otherwise.kind == "bool" and otherwise.is_const(False):
            return then if condition.is_const(True) else self.apply("bitwise_and", condition, then)
        if then.kind == "bool" and then.is_const(True):
            return self.apply("bitwise_or", condition, otherwise)
        if then.kind == "real" and then.op == otherwise.op == "const":
            then = self.make("real", [then], (), "real")  # or NumPy would choose float64
        args = self._in_one_frame([condition, then, otherwise])
        return self.make("where", args, axes_of(args), then.kind)

    def cast(self, tensor: Tensor, kind: Kind) -> Tensor:
        if tensor.kind == kind:
            return tensor
        if tensor.op == "const" and kind == "real":
            return self.const(float(tensor.data))
        return self.make(kind, [tensor], tensor.axes, kind)

    def relabel(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        tensor = tensor.args[0] if tensor.op == "relabel" else tensor
        return tensor if tensor.axes == tuple(axes) else self.make("relabel", [tensor], axes, tensor.kind)

    def arrange(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        if tensor.axes == tuple(axes):
            return tensor
        if tensor.op == "const" and tensor.kind == "real":
            tensor = self.make("real", [tensor], (), "real")
        lengths = [axis.length for axis in axes] if len(axes) > len(tensor.axes) else []
        return self.make("arrange", [tensor, *lengths], axes, tensor.kind)

    def spread(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """`arrange`, from any outer frame."""
        return self.arrange(self.lift(tensor, next((a for a in axes if isinstance(a, RaggedAxis)), None)), axes)

    def gather(self, source: Tensor, indices: Sequence[Tensor]) -> Tensor:
        indices = self._in_one_frame(indices)
        return self.make("gather", [source, *indices], axes_of(indices) + source.axes[len(indices) :], source.kind)

    def scatter(self, values: Tensor, gathered: Tensor) -> Tensor:
        """Add values back where a `gather` took them from."""
        source, *indices = gathered.args
        args = [self.arrange(values, gathered.axes), *indices, *(axis.length for axis in source.axes)]
        return self.make("scatter", args, source.axes, "real", len(indices))

    def reduce(self, op: str, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """`total`, `least` or `logsumexp`. The tensor counts as repeated along the axes that it lacks."""
        missing = [axis for axis in axes if axis not in tensor.axes]
        if op == "total":
            for axis in missing:
                tensor = self.apply("multiply", tensor, self.cast(axis.length, tensor.kind))
        elif missing:
            tensor = self.arrange(tensor, (*tensor.axes, *missing))
        kept = [axis for axis in tensor.axes if axis not in axes]
        if len(kept) == len(tensor.axes):
            return tensor
        return self.make(op, tensor.args if tensor.op == op else [tensor], kept, tensor.kind)

    def reduce_frame(self, op: str, tensor: Tensor, frame: RaggedAxis) -> Tensor:
        assert frame.parent is not None and frame.counts is not None
        rows = self.spread(tensor, (frame, *tensor.dense_axes))
        return self.make(op, [rows, frame.counts], (frame.parent, *rows.dense_axes), tensor.kind)

    def contract(self, a: Tensor, b: Tensor, summed: Sequence[Axis]) -> Tensor:
        a, b = self._in_one_frame([a, b])
        return self.make("contract", [a, b], [axis for axis in axes_of([a, b]) if axis not in summed], "real")
