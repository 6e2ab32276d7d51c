"""The intermediate representation (IR): a graph of whole-batch arrays with named axes.

An axis is dense, or a `RaggedAxis`: the rows of a ragged index set, joined across the batch. A tensor has at
most one ragged axis. Elementwise operations line their operands up by axis, not by position.
`builder.py` makes tensors, and `verify.py` checks them against this table.

A *dense* axis has one length for the whole batch. *Points* are values at which the caller has a real or a sampled
variable read. A *query* is a reduction of the energy in a loss, such as `min(E over all)`.

| `Op` | Operands | Attributes | Result |
|---|---|---|---|
| CONST | | `Constant` | |
| PARAM, INPUT | | `Name` | the whole array |
| ENTRIES, ENTRY_COUNT | | `Name` | a sparse parameter's stored values, and how many there are |
| POINTS | | `Name` | the values at which to read a variable |
| POINT_COUNT | | | how many of those each element has |
| QUERY, COTANGENT | | `Position` | that argument of the generated `evaluate`, or `backward` |
| CALL | any | `Call` | a call that has no derivative |
| MAP | any, lined up | `Call` | the same, for a function that works element by element |
| MEMBER | an object, or none | `Name` | a Python attribute of the object; or a dotted name, as `batch.count` |
| IOTA | a length | | 0, 1, 2, ... |
| elementwise ones, WHERE, TO_REAL, TO_INT | as in NumPy, lined up | | |
| RELABEL | a tensor | | the same array, with other names for its axes |
| ARRANGE | a tensor; the result's lengths if it gains axes | | transposed and broadcast |
| GATHER | source, indices | | picks along the source's first axes |
| SCATTER | values, indices, the result's lengths | `Scatter` | the transpose of GATHER |
| SUM, MIN, LOGSUMEXP | a tensor | | reduces the axes that the result lacks |
| SEGMENT_SUM, SEGMENT_MIN, SEGMENT_LOGSUMEXP | a tensor, counts | | reduces a ragged axis to its parent |
| PREFIX_SUM, SUFFIX_SUM | a tensor, counts | | for each row, the sum of the earlier or the later rows of its segment |
| CONTRACT, CONTRACT_COTANGENT | two tensors | | multiplies, and sums the axes that the result lacks |
| FEATURE_PRODUCT | sparse features | `FeatureProduct` | their product with a parameter |
| CONVOLVE, POOL, and their derivatives | as in `backends/layers.py` | `Window` | |
| INVERSE, LOGDET | square matrices, along the last two axes | | as in `backends/linalg.py` |
| TO_DEVICE, TO_HOST | a tensor | | the same numbers, moved |
| LOOPS | those of its nest | `Nest` | what that loop nest computes; see `loops/nest.py` |
| SLICED | those of its function | `SlicedFunction` | that function, computed a slice at a time |
| ARGUMENT | | | an argument of a `SlicedFunction` |
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.expr import Kind
from ebmdsl.errors import Span


class Stage(IntEnum):
    """How often a tensor is computed. Each stage runs more often than the one before."""

    SHARED = -1  # once for all blocks of a batch; the writer moves here what reads no sample
    BATCH = 0  # once for a block of samples
    PARAMETERS = 1  # once for each set of parameters and values of queries
    POINTS = 2  # once for each set of points at which variables are read
    BACKWARD = 3  # once for each set of cotangents


class Constant(NamedTuple):
    """The value of a scalar. One of the kind text is the integer code of a boundary mark."""

    value: Any


class Name(NamedTuple):
    """The name of a parameter, an input, a variable or a Python attribute."""

    text: str


class Position(NamedTuple):
    """Which of several arguments is meant, counted from 0."""

    number: int


class Call(NamedTuple):
    """A function that generated code can name, and the Python source of the arguments before its operands."""

    function: str
    literals: tuple[str, ...] = ()


class Scatter(NamedTuple):
    """How many operands, after the values, are indices."""

    index_count: int


class FeatureProduct(NamedTuple):
    """A parameter, and which of its axes runs over the features."""

    parameter: str
    feature_axis: int


class SlicedFunction(NamedTuple):
    """A function of a slice of its first `sliced_count` arguments, along their first axis, and of all of the others.

    Its operation takes those arguments, and then the lengths of the other axes of its widest array.
    """

    arguments: tuple["Tensor", ...]
    sliced_count: int
    result: "Tensor"


Attributes = Constant | Name | Position | Call | Scatter | FeatureProduct | Nest | SlicedFunction | Window | None
_A = TypeVar("_A", bound=Attributes)

# The operations that cannot run at BATCH, whatever their operands.
_FIRST_STAGE = {
    **dict.fromkeys((Op.PARAM, Op.ENTRIES, Op.ENTRY_COUNT, Op.FEATURE_PRODUCT, Op.QUERY), Stage.PARAMETERS),
    **dict.fromkeys((Op.POINTS, Op.POINT_COUNT), Stage.POINTS),
    Op.COTANGENT: Stage.BACKWARD,
}


@dataclass(eq=False)
class Axis:
    """A dense axis. Two tensors line up along it only if they hold this very object."""

    name: str
    length: "Tensor"
    rank: tuple[int, int]  # the sort key: (0 if ragged, 1 for labels or points, else 2; the order of making)


@dataclass(eq=False)
class RaggedAxis(Axis):
    """The samples of a batch, or a varying number of rows for each row of a parent, joined with no padding."""

    parent: "RaggedAxis | None" = None
    parent_rows: "Tensor | None" = None  # the segment id of each row
    counts: "Tensor | None" = None  # rows for each of the parent's; None in a filter, which keeps 0 or 1
    extent: "Tensor | None" = None  # the same, along only the axes that it depends on
    ordinals: "Tensor | None" = None  # each row's number among those of its parent's row; None in a filter

    @property
    def depth(self) -> int:
        """How many loops and filters lie between the samples and this axis."""
        return 0 if self.parent is None else self.parent.depth + 1


@dataclass(eq=False)
class Tensor:
    """The result of one operation. Tensors compare by identity, and `Builder` makes equal ones only once."""

    op: Op
    args: tuple["Tensor", ...]
    attributes: Attributes
    axes: tuple[Axis, ...]
    kind: Kind  # of its elements: bool, int, real or text
    stage: Stage = field(init=False)
    name: str | None = None  # a suggestion for its variable in generated code
    span: Span | None = None  # of the statement that first needed it

    def __post_init__(self) -> None:
        self.stage = earliest_stage(self.op, self.args)

    def __repr__(self) -> str:
        return f"<{self.op} [{', '.join(axis.name for axis in self.axes)}]>"

    @property
    def ragged_axis(self) -> RaggedAxis | None:
        """None if the tensor is the same for every sample and instance."""
        for axis in self.axes:
            if isinstance(axis, RaggedAxis):
                return axis
        return None

    @property
    def dense_axes(self) -> tuple[Axis, ...]:
        """All axes but the ragged one."""
        return tuple(axis for axis in self.axes if not isinstance(axis, RaggedAxis))

    @property
    def value(self) -> Any:
        """The value of a constant."""
        return self.get(Constant).value

    def get(self, expected: type[_A]) -> _A:
        """The attributes, which must be of the expected class."""
        assert isinstance(self.attributes, expected), f"{self} has no {expected.__name__}"
        return self.attributes

    def with_args(self, args: Iterable["Tensor"]) -> "Tensor":
        """The same operation on these operands. It is a copy only if they differ, since axes refer to tensors."""
        if (args := tuple(args)) == self.args:
            return self
        return Tensor(self.op, args, self.attributes, self.axes, self.kind, self.name, self.span)

    def called(self, name: str) -> "Tensor":
        """Suggest a name for it in generated code, unless it has one. Returns the tensor."""
        self.name = self.name or name
        return self

    def is_const(self, value: Any) -> bool:
        """Whether it is a constant with this value."""
        return self.op == Op.CONST and bool(self.value == value)

    def calls(self, *functions: str) -> bool:
        """Whether it is a CALL or MAP of one of these functions."""
        return isinstance(self.attributes, Call) and self.attributes.function in functions


def earliest_stage(op: Op, args: Sequence[Tensor]) -> Stage:
    """The first stage at which an operation can run on these operands."""
    return max([_FIRST_STAGE.get(op, Stage.BATCH), *(arg.stage for arg in args)])


def reads_samples(tensor: Tensor) -> bool:
    """Whether the operation itself, whatever its operands, gives another result for another block of samples."""
    is_of_batch = tensor.calls("batch.column") or (tensor.op == Op.MEMBER and tensor.get(Name).text == "batch.count")
    return is_of_batch or tensor.ragged_axis is not None


def shared_tensors(roots: Iterable[Tensor]) -> set[Tensor]:
    """Those of the roots and their operands that read neither samples nor parameters, and so serve all blocks."""
    shared: set[Tensor] = set()
    for tensor in topological_order(roots):
        if tensor.stage == Stage.BATCH and not reads_samples(tensor) and shared.issuperset(tensor.args):
            shared.add(tensor)
    return shared


def sorted_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The distinct axes, in the standard order of `Axis.rank`."""
    return tuple(sorted(dict.fromkeys(axes), key=lambda axis: axis.rank))


def axes_of(tensors: Iterable[Tensor]) -> tuple[Axis, ...]:
    """The axes to which the tensors broadcast."""
    return sorted_axes(axis for tensor in tensors for axis in tensor.axes)


def deepest(axes: Iterable[RaggedAxis | None]) -> RaggedAxis | None:
    """The innermost of some nested ragged axes."""
    return max((axis for axis in axes if axis), key=lambda axis: axis.depth, default=None)


def topological_order(roots: Iterable[Tensor]) -> list[Tensor]:
    """The roots and all that they need, each after its operands."""
    done: dict[Tensor, None] = {}
    for root in roots:
        path = [(root, iter(root.args))]  # a depth-first search, without recursion
        while path:
            for arg in path[-1][1]:
                if arg not in done:
                    path.append((arg, iter(arg.args)))
                    break
            else:
                done[path.pop()[0]] = None
    return list(done)
