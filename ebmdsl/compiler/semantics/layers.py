"""What each layer of a net computes, and the parameters that it needs for the shape that it is given.

A `Value` is an array, held as the expression for one element. An axis is *ragged* if its length differs by sample. In
each `apply`, `rank` is the number of dimensions of the last convolution before the layer, if any. A *tap* is one
position within a window.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.arrays import reduced
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.values import Argument, Value, describe_axis
from ebmdsl.errors import Span


class Owner(Protocol):
    """A layer in a declared net."""

    def parameter(self, part: str, axes: Sequence[Index], fans: tuple[Expr, Expr] | None) -> Value:
        """The layer's weight or bias, declared at its first use. `fans`, the fan-in and fan-out, scale its random
        start; without them it starts at 0.
        """

    def indices(self, purpose: str, axes: Sequence[Index], operand: Expr) -> list[Index]:
        """New indices over these axes. Each use with the same `purpose` gets the same ones, so that equal uses are one
        expression, unless the operand holds them already.
        """

    def misfit(self, problem: str, hint: str | None = None) -> Exception:
        """The error for an argument that the layer cannot take."""


def describe_shape(axes: Sequence[Index]) -> str:
    """The axes, for an error message."""
    return f"[{', '.join(map(describe_axis, axes))}]" if axes else "a single number"


def is_ragged(axis: Index) -> bool:
    """Whether the axis's length differs by sample."""
    return axis.extent.op not in (Op.CONST, Op.EXTENT)


def _places(axes: Sequence[Index]) -> list[Expr]:
    return [ex.index(axis) for axis in axes]


def _product(axes: Sequence[Index]) -> Expr:
    return ex.product([axis.extent for axis in axes])


def with_bias(owner: Owner, value: Value) -> Value:
    """The value plus the layer's bias, along its last axis."""
    bias = owner.parameter("bias", value.axes[-1:], None).at(_places(value.axes[-1:]))
    return Value(ex.apply(Op.ADD, value.body, bias), value.axes)


@dataclass(frozen=True)
class Dense:
    """A fully connected layer, over all axes after the last ragged one."""

    span: Span
    outputs: Index
    has_bias: bool
    has_odd_bias: bool  # whether `bias` was given as a number other than 0 or 1
    kind = "dense"

    def apply(self, owner: Owner, given: Argument, rows: int, rank: int | None) -> Value:
        """The layer's output. The first `rows` axes of its input count rows of the data."""
        value = given.number
        kept = max([rows, *(place + 1 for place, axis in enumerate(value.axes) if is_ragged(axis))])
        outer, inner = value.axes[:kept], value.axes[kept:]
        weight = owner.parameter("weight", (self.outputs, *inner), (_product(inner), self.outputs.extent))
        output, *summed = owner.indices("sum", (self.outputs, *inner), value.body)
        factors = [value.at(_places((*outer, *summed))), weight.at(_places((output, *summed)))]
        is_sparse = any(axis.type and axis.type.kind == "features" for axis in inner)
        if is_sparse and len(inner) > 1:
            raise owner.misfit("takes sparse features alone, with no other fixed axis")
        result = Value(reduced(Op.SUM, ex.product(factors), summed), (*outer, output))
        return with_bias(owner, result) if self.has_bias else result


@dataclass(frozen=True)
class Embedding:
    """A table with a learned vector for each label or integer."""

    span: Span
    outputs: Index
    count: Index | None  # the number of rows, where the argument's type does not give it
    kind = "embedding"

    def apply(self, owner: Owner, given: Argument, rows: int, rank: int | None) -> Value:
        """The layer's output. The first `rows` axes of its input count rows of the data."""
        value = given.value
        if value.body.kind not in ("int", "bool"):
            hint = "for words, declare 'domain Word = auto', and give the input that type"
            raise owner.misfit(f"takes labels or whole numbers, not {Value(value.body).describe()}", hint)
        place, bound = ex.cast(value.body, "int"), _bound_of(value.body)
        if value.domain and value.type:
            domain = value.domain
            extent = (
                ex.node(Op.EXTENT, "int", data=domain.name) if domain.values is None else ex.const(len(domain.values))
            )
            axis = Index("label", extent, value.type)
        elif self.count or (bound is not None and bound.op == Op.CONST):
            axis = self.count or Index("label", bound or ex.ONE)
            place = ex.within(place, axis.extent, str(self.span), "the number given to an embedding")
        else:
            raise owner.misfit("cannot tell how many values there are", "say it, as in embedding(8, count = 100)")
        table = owner.parameter("weight", (axis, self.outputs), (self.outputs.extent, self.outputs.extent))
        (output,) = owner.indices("row", [self.outputs], value.body)
        return Value(table.at([place, ex.index(output)]), (*value.axes, output))


def _bound_of(number: Expr) -> Expr | None:
    """A number that this integer is sure to be below, if one is known."""
    bound: Expr | None = number.data.bound if number.op in (Op.READ, Op.VARIABLE) else None
    return number.data.extent if number.op == Op.INDEX else bound


@dataclass(frozen=True)
class _Slide:
    """How a window moves along one axis, after `before` zeros of padding, and the axis of the result."""

    axis: Index
    size: int
    stride: int
    before: int
    result: Index


def _slides(owner: Owner, axes: Sequence[Index], sizes: Sequence[int], strides: Sequence[int], pads: bool) -> Any:
    """A `_Slide` for each axis. With `pads` the padding is "same", and otherwise "valid"."""
    slides = []
    for axis, size, stride in zip(axes, sizes, strides, strict=True):
        reach = ex.apply(Op.ADD, axis.extent, ex.const(stride - (1 if pads else size)))
        count = ex.apply(Op.MAXIMUM, ex.apply(Op.FLOOR_DIVIDE, reach, ex.const(stride)), ex.ZERO)
        if count is ex.ZERO:
            raise owner.misfit(f"has a window of {size}, which does not fit in {describe_shape(axes)}")
        is_kept = stride == 1 and (pads or size == 1)
        result = axis.fresh() if is_kept else Index(axis.name, count)
        slides.append(_Slide(axis, size, stride, (size - 1) // 2 if pads else 0, result))
    return slides


def _image(owner: Owner, value: Value, rows: int, rank: int) -> tuple[Value, bool]:
    """The value with an axis of channels, and whether it had one already."""
    sample_axes = value.axes[rows:]
    if len(sample_axes) < rank:
        wanted = "[length, channels]" if rank == 1 else "[height, width, channels]"
        raise owner.misfit(f"takes {wanted}, with or without the channels; it is given {describe_shape(sample_axes)}")
    if any(axis.type and axis.type.kind == "features" for axis in sample_axes):
        raise owner.misfit("cannot take sparse features", "put a dense layer first")
    if len(sample_axes) == rank or is_ragged(sample_axes[-1]):
        return Value(ex.cast(value.body, "real"), (*value.axes, Index("channel", ex.ONE))), False
    return Value(ex.cast(value.body, "real"), value.axes), True


def _window(slides: Sequence[_Slide], pooling: Any = None) -> Window:
    """The window in two dimensions. A one-dimensional one gets a height of 1."""
    rows = [(1, 1, 0, 1)] * (2 - len(slides)) + [(s.size, s.stride, s.before, s.result.extent.data) for s in slides]
    size, stride, before, count = zip(*rows, strict=True)
    return Window(size, stride, before, count, pooling)


def _as_array(owner: Owner, purpose: str, value: Value, count: int, rank: int) -> Expr:
    """The value's last `count` axes as an ARRAY for a kernel. A one-dimensional image gets a height of 1."""
    outer, inner = value.axes[:-count], value.axes[-count:]
    axes = owner.indices(purpose, [*inner, Index("row", ex.ONE)], value.body)
    body = value.at(_places([*outer, *axes[:-1]]))
    unit_height = [axes[-1]] if rank == 1 else []
    return reduced(Op.ARRAY, body, [*axes[: count - rank - 1], *unit_height, *axes[count - rank - 1 : -1]])


def _element(array: Expr, slides: Sequence[_Slide], channel: Index) -> Expr:
    """The entry of a kernel's result at the slides' own indices and this channel."""
    places = [*[ex.ZERO] * (2 - len(slides)), *_places([*(slide.result for slide in slides), channel])]
    return ex.node(Op.ELEMENT, "real", array, *places)


def _tapped(owner: Owner, image: Value, slides: Sequence[_Slide], channel: Index) -> tuple[Expr, list[Index]]:
    """For ragged images: the entry under one place of the window, and the axes of those places."""
    taps = owner.indices("taps", [Index("tap", ex.const(slide.size)) for slide in slides], image.body)
    places, inside = [], []
    for slide, tap in zip(slides, taps, strict=True):
        first = ex.apply(Op.MULTIPLY, ex.index(slide.result), ex.const(slide.stride))
        places.append(ex.apply(Op.ADD, first, ex.apply(Op.SUBTRACT, ex.index(tap), ex.const(slide.before))))
        if slide.result.extent is slide.axis.extent or slide.before or slide.size > 1:
            inside += [ex.apply(Op.LESS_EQUAL, ex.ZERO, places[-1]), ex.apply(Op.LESS, places[-1], slide.axis.extent)]
    entry = image.at([*_places(image.axes[: -len(slides) - 1]), *places, ex.index(channel)])
    return ex.choose(ex.all_of(inside), entry, ex.const(0.0)), taps


@dataclass(frozen=True)
class Convolution:
    """A convolution in one dimension or two. The net adds its bias, perhaps only after a pooling layer."""

    span: Span
    outputs: Index
    sizes: tuple[int, ...]  # of the window, in each dimension
    strides: tuple[int, ...]
    pads: bool  # "same" padding, and not "valid"
    has_bias: bool
    kind = "conv"

    def apply(self, owner: Owner, given: Argument, rows: int, rank: int | None) -> Value:
        """The layer's output. The first `rows` axes of its input count rows of the data."""
        rank = len(self.sizes)
        image = _image(owner, given.number, rows, rank)[0]
        outer, channels = image.axes[: -rank - 1], image.axes[-1]
        slides = _slides(owner, image.axes[-rank - 1 : -1], self.sizes, self.strides, self.pads)
        area = ex.const(math.prod(self.sizes))
        shape = (self.outputs, *(Index("tap", ex.const(size)) for size in self.sizes), channels)
        weight = owner.parameter(
            "weight", shape, (ex.product([area, channels.extent]), ex.product([area, self.outputs.extent]))
        )
        output, channel = owner.indices("sum", [self.outputs, channels], image.body)
        if any(slide.axis.extent.op != Op.CONST for slide in slides):
            entry, taps = _tapped(owner, image, slides, channel)
            product = ex.apply(Op.MULTIPLY, entry, weight.at(_places([output, *taps, channel])))
            body = reduced(Op.SUM, product, [*taps, channel])
        else:
            arrays = (
                _as_array(owner, "image", image, rank + 1, rank),
                _as_array(owner, "weight", weight, rank + 2, rank),
            )
            body = _element(ex.node(Op.CONVOLVE, "real", *arrays, data=_window(slides)), slides, output)
        return Value(body, (*outer, *(slide.result for slide in slides), output))


@dataclass(frozen=True)
class Pooling:
    """Max or mean pooling, in one dimension or two."""

    span: Span
    pooling: str  # "max" or "mean"
    sizes: tuple[int, ...]  # one serves every dimension
    strides: tuple[int, ...]
    kind = "pool"

    def apply(self, owner: Owner, given: Argument, rows: int, rank: int | None) -> Value:
        """The layer's output. `rank` is the number of dimensions of the last convolution before it."""
        sample_axes = given.number.axes[rows:]
        is_row = len(sample_axes) < 2 or (
            is_ragged(sample_axes[0]) and not is_ragged(sample_axes[1]) and len(sample_axes) == 2
        )
        rank = 2 if 2 in (len(self.sizes), len(self.strides)) else rank or (1 if is_row else 2)
        image, has_channels = _image(owner, given.number, rows, rank)
        sizes, strides = ((numbers * 2)[:rank] for numbers in (self.sizes, self.strides))
        slides = _slides(owner, image.axes[-rank - 1 : -1], sizes, strides, pads=False)
        channel = image.axes[-1].fresh()
        if any(slide.axis.extent.op != Op.CONST for slide in slides):
            body = self._by_taps(*_tapped(owner, image, slides, channel))
        else:
            array = _as_array(owner, "image", image, rank + 1, rank)
            body = _element(ex.node(Op.POOL, "real", array, data=_window(slides, self.pooling)), slides, channel)
        axes = (*image.axes[: -rank - 1], *(slide.result for slide in slides))
        return Value(body, (*axes, channel)) if has_channels else Value(ex.substitute(body, {channel: ex.ZERO}), axes)

    def keeps_channels_of(self, layer: Convolution) -> bool:
        """Whether it leaves that convolution's channels alone, and so commutes with its bias."""
        return max(len(self.sizes), len(self.strides)) <= len(layer.sizes)

    def _by_taps(self, entry: Expr, taps: Sequence[Index]) -> Expr:
        if self.pooling == "mean":
            return ex.apply(Op.DIVIDE, reduced(Op.SUM, entry, taps), _product(taps))
        negative = functools.partial(ex.apply, Op.NEGATIVE)
        return negative(reduced(Op.MIN, negative(entry), taps))


Layer = Dense | Embedding | Convolution | Pooling
