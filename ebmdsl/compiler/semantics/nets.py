"""Nets: chains of layers and functions, whose parameters take their shapes from the first call.

A *stage* is one link of `a >> b >> c`: a layer, or a function such as tanh. A layer is *owned* once a `net` statement
has given it a name and a home for its weights. `rows` is the number of an input's leading axes that count rows of the
data, each of which is treated alone.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.functions import BUILT_IN, define
from ebmdsl.compiler.semantics.layers import Convolution, Dense, Embedding, Layer, Pooling, describe_shape, with_bias
from ebmdsl.compiler.semantics.limits import MOST_LAYERS
from ebmdsl.compiler.semantics.sharing import by_rows, stored
from ebmdsl.compiler.semantics.values import Argument, Function, Group, Meaning, Net, Value, axis_of
from ebmdsl.errors import Diagnostic, Span, did_you_mean, fault
from ebmdsl.program.schema import Parameter

MOST_PARAMETERS = 1 << 32
# Functions that never fall, and so commute with max pooling.
_RISING = ("relu", "tanh", "sigmoid", "softplus", "exp")


class _Owned:
    """A layer in a declared net, with its parameters. It implements `Owner` of layers.py. `gain` scales their start."""

    def __init__(self, layer: Layer, net: str, name: str, gain: float) -> None:
        self.layer, self.net, self.name, self._gain = layer, net, name, gain
        self.declared: dict[str, Parameter] = {}  # by part: "weight" or "bias"
        self.arrays: dict[str, Stored] = {}  # the same, as expressions read them
        self._indices: dict[Any, list[Index]] = {}
        self.call = self._first_call = layer.span  # the call being checked, and the one that fixed the shapes

    def misfit(self, problem: str, hint: str | None = None) -> Exception:
        layer = f"{self.layer.span.text} ({self.net}.{self.name}, line {self.layer.span.line})"
        return fault(f"the layer {layer} {problem}", self.call, hint)

    def parameter(self, part: str, axes: Sequence[Index], fans: tuple[Expr, Expr] | None) -> Value:
        if part not in self.arrays:
            name, shape = f"{self.net}.{self.name}.{part}", tuple(axis.extent.data for axis in axes)
            if math.prod(extent for extent in shape if isinstance(extent, int)) > MOST_PARAMETERS:
                raise self.misfit(f"would have more than {MOST_PARAMETERS} weights")
            self.arrays[part] = Stored("param", name, tuple(axis.fresh() for axis in axes), "real", content=False)
            self.declared[part], self._first_call = Parameter(name, shape, *self._start(fans), net=self.net), self.call
        declared = self.arrays[part].axes
        if [axis.extent for axis in declared] != [axis.extent for axis in axes]:
            raise self.misfit(
                f"has weights of shape {describe_shape(declared)} from the call on line {self._first_call.line}, "
                f"but this call needs {describe_shape(axes)}",
                "all calls of a net share its weights; declare another net for another shape",
            )
        return Value.of(self.arrays[part])

    def _start(self, fans: tuple[Expr, Expr] | None) -> tuple[Any, tuple[float, ...]]:
        """Glorot and Bengio's range, with He et al.'s factor before a relu."""
        if fans is None:
            return "constant", (0,)
        if any(fan.op != Op.CONST for fan in fans):
            return "glorot", ()
        limit = self._gain * math.sqrt(6 / max(sum(fan.data for fan in fans), 1))
        return "uniform", (-limit, limit)

    def indices(self, purpose: str, axes: Sequence[Index], operand: Expr) -> list[Index]:
        fresh = [axis.fresh() for axis in axes]
        kept = self._indices.setdefault((purpose, *((axis.extent, axis.type) for axis in axes)), fresh)
        return fresh if any(part.data is index for part in ex.parts(operand) for index in kept) else kept


@dataclass(frozen=True)
class _Step:
    """A function between layers, such as tanh."""

    function: Function
    span: Span


@dataclass(frozen=True)
class _Bias:
    """The addition of a convolution's bias."""

    owner: _Owned


_Stage = Layer | _Owned | _Step


def _stages(argument: Argument) -> tuple[_Stage, ...]:
    if isinstance(argument.meaning, Net):
        return argument.meaning.stages
    if isinstance(argument.meaning, Function):
        return (_Step(argument.meaning, argument.span),)
    raise argument.wrong("a layer, a function or a net", "write one as in dense(10) >> tanh >> dense(2)")


def _chain(stages: tuple[_Stage, ...]) -> Net:
    """The net that applies these stages in order."""
    found: dict[Any, Value] = {}

    def remembered(span: Span, value: Value, rows: int) -> Value:
        """Equal calls must give one expression, whatever their axes are called."""
        body = value.at([ex.node(Op.MARK, "int", data=place) for place in range(len(value.axes))])
        key = (body, rows, value.type, value.is_label, *((axis.extent, axis.type) for axis in value.axes))
        if key not in found:
            found[key] = _through(stages, value, rows, span)
        return found[key]

    def call(positional: Sequence[Argument], keywords: Mapping[str, Argument], span: Span) -> Meaning:
        if keywords or len(positional) != 1:
            raise fault("a net takes one argument", span, "join several with concat( )")
        value = by_rows(positional[0].value, functools.partial(remembered, span))
        axes = [axis.fresh() for axis in value.axes]  # or a second call in one expression would share them
        return Value(value.at([ex.index(axis) for axis in axes]), tuple(axes))

    return Net(call, stages, _weights(stages), functools.partial(_part, stages))


def _in_cheapest_order(stages: Sequence[_Stage]) -> list[_Stage | _Bias]:
    """A pool goes before whatever gives the same result after it, and then has fewer entries to work on."""
    order: list[_Stage | _Bias] = []
    for stage in stages:
        layer, place = stage.layer if isinstance(stage, _Owned) else None, len(order)
        while isinstance(layer, Pooling) and place and _commutes(layer, order[place - 1]):
            place -= 1
        order.insert(place, stage)
        if isinstance(stage, _Owned) and isinstance(layer, Convolution) and layer.has_bias:
            order.append(_Bias(stage))
    return order


def _commutes(pool: Pooling, stage: _Stage | _Bias) -> bool:
    if isinstance(stage, _Bias):
        return isinstance(stage.owner.layer, Convolution) and pool.keeps_channels_of(stage.owner.layer)
    return isinstance(stage, _Step) and pool.pooling == "max" and any(stage.function is BUILT_IN[f] for f in _RISING)


def _through(stages: Sequence[_Stage], value: Value, rows: int, span: Span) -> Value:
    """The result of passing the value through the stages."""
    *_, result = value, *_results(_in_cheapest_order(stages), value, rows, span)
    return stored("net", Argument(result, span).number)


def trace(net: Net, argument: Argument) -> list[tuple[Layer | str, tuple[Index, ...]]]:
    """Each layer of the net, or a function's source text, with the axes of its result for this argument."""
    shapes: list[tuple[Index, ...]] = []

    def record(value: Value, rows: int) -> Value:
        shapes.extend(result.axes[rows:] for result in _results(net.stages, value, rows, argument.span))
        return value

    by_rows(argument.value, record)
    stages = (stage.layer if isinstance(stage, _Owned) else stage.span.text for stage in net.stages)
    return list(zip(stages, shapes, strict=True))


def _results(stages: Sequence[_Stage | _Bias], value: Value, rows: int, span: Span) -> Iterator[Value]:
    """The value after each of the stages."""
    rank = None
    for stage in stages:
        given = Argument(value, span)
        if isinstance(stage, _Step):
            value = _apply_step(stage, value, rows)
        elif isinstance(stage, _Bias):
            value = stored(f"{stage.owner.net}_{stage.owner.name}_biased", with_bias(stage.owner, value))
        elif isinstance(stage, _Owned):
            stage.call = span
            value = stored(f"{stage.net}_{stage.name}", stage.layer.apply(stage, given, rows, rank))
            rank = len(stage.layer.sizes) if isinstance(stage.layer, Convolution) else rank
        else:
            raise fault("a layer needs a net to hold its weights", stage.span, "declare one: net G = dense(10) >> tanh")
        yield value


def _apply_step(step: _Step, value: Value, rows: int) -> Value:
    """Applies the function to each row by itself."""
    row = Argument(value.reshaped(value.body, value.axes[rows:]), step.span)
    result = Argument(step.function.call([row], {}, step.span), step.span).value
    return stored("activation", result.reshaped(result.body, (*value.axes[:rows], *result.axes)))


def joined(left: Argument, right: Argument) -> Net:
    """`left >> right`."""
    if len(stages := _stages(left) + _stages(right)) > MOST_LAYERS:
        raise fault(f"a net has at most {MOST_LAYERS:,} layers and functions", right.span)
    return _chain(stages)


def declare_net(name: str, body: Argument) -> tuple[Net, Callable[[], list[Parameter]]]:
    """The net, and a function that lists the parameters which calls have declared for it."""
    given, stages, counts = _stages(body), list[_Stage](), collections.Counter[str]()
    for place, stage in enumerate(given):
        if isinstance(stage, Layer):
            counts[stage.kind] += 1
            after = next((later for later in given[place + 1 :] if not isinstance(later, Pooling)), None)
            gain = math.sqrt(2) if isinstance(after, _Step) and after.function is BUILT_IN["relu"] else 1
            stage = _Owned(stage, name, f"{stage.kind}{counts[stage.kind]}", gain)
        stages.append(stage)
    layers = [stage for stage in stages if isinstance(stage, _Owned) and stage.net == name]
    return _chain(tuple(stages)), lambda: [parameter for stage in layers for parameter in stage.declared.values()]


def net_warnings(net: Net) -> list[Diagnostic]:
    """A warning for each layer such as dense(8, 3), whose second number is likely meant as a size, as in PyTorch."""
    hint = "give only the number of outputs, as in dense(10); a layer finds the size of its input itself"
    return [
        Diagnostic("the second argument of dense is 'bias', which is 1 or 0", stage.layer.span, hint, "warning")
        for stage in net.stages
        if isinstance(stage, _Owned) and isinstance(stage.layer, Dense) and stage.layer.has_odd_bias
    ]


def _called(stages: Sequence[_Stage], span: Span) -> list[_Owned]:
    """The layers that have weights. Raises `ModelError` unless there are some, all shaped by a call."""
    layers = [s for s in dict.fromkeys(stages) if isinstance(s, _Owned) and not isinstance(s.layer, Pooling)]
    if not layers or not all(layer.arrays for layer in layers):
        raise fault("this net has no weights here: they take their shapes from a factor that calls it", span)
    return layers


def _weights(stages: Sequence[_Stage]) -> Callable[[Span], list[Value]]:
    return lambda span: [Value.of(layer.arrays["weight"]) for layer in _called(stages, span)]


def _part(stages: Sequence[_Stage], name: str, span: Span) -> Meaning:
    """G.dense1 is a net of one layer, and G.dense1.weight an array."""
    layers = _called(stages, span)
    parts: dict[str, Meaning] = {layer.name: _chain((layer,)) for layer in layers}
    parts |= {key: Value.of(array) for key, array in layers[0].arrays.items() if len(layers) == 1}
    if name not in parts:
        raise fault(f"this net has no '{name}'", span, did_you_mean(name, parts) or f"it has {', '.join(parts)}")
    return parts[name]


def _outputs(count: Argument) -> Index:
    axis = axis_of(count)
    if axis.extent.op not in (Op.CONST, Op.EXTENT) or axis.extent is ex.ZERO:
        raise count.wrong("a domain, or a constant whole number of 1 or more")
    return axis.fresh("unit")


def _lengths(given: Argument, most: int) -> tuple[int, ...]:
    """A window's size or stride: one positive integer, or a tuple of at most `most`."""
    items = given.meaning.items if isinstance(given.meaning, Group) else (given,)
    numbers = tuple(Argument(Value(item.integer), item.span).constant for item in items)
    if not 0 < len(numbers) <= most or min(numbers) < 1:
        or_pair = ", or a pair of them" if most == 2 else ""
        raise fault(f"this is a whole number of 1 or more{or_pair}", given.span)
    return numbers


def _is_on(flag: Argument | None) -> bool:
    """The value of an option that is on by default."""
    return flag is None or bool(Argument(flag.number, flag.span).constant)


def _convolution(
    rank: int, span: Span, outputs: Argument, width: Argument, stride: Any, padding: Any, bias: Any
) -> Net:
    if padding and padding.constant not in ("same", "valid"):
        raise fault('padding is "same", with zeros around the input, or "valid", with none', padding.span)
    sizes, strides = (((_lengths(given, rank) if given else (1,)) * 2)[:rank] for given in (width, stride))
    pads = not padding or padding.constant == "same"
    return _chain((Convolution(span, _outputs(outputs), sizes, strides, pads, _is_on(bias)),))


def _pooling(kind: str, span: Span, width: Argument, stride: Argument | None) -> Net:
    return _chain((Pooling(span, kind, _lengths(width, 2), _lengths(stride or width, 2)),))


def _dense(span: Span, outputs: Argument, bias: Argument | None) -> Net:
    is_odd = bias is not None and Argument(bias.number, bias.span).constant not in (0, 1)
    return _chain((Dense(span, _outputs(outputs), _is_on(bias), is_odd),))


def _embedding(span: Span, outputs: Argument, count: Argument | None) -> Net:
    return _chain((Embedding(span, _outputs(outputs), _outputs(count) if count else None),))


define("dense", ["outputs", "bias"], _dense, ["bias"])
define("embedding", ["outputs", "count"], _embedding, ["count"])
_OPTIONS = ["stride", "padding", "bias"]
for _rank in (1, 2):
    define(f"conv{_rank}d", ["outputs", "width", *_OPTIONS], functools.partial(_convolution, _rank), _OPTIONS)
for _name, _kind in (("pool", "max"), ("mean_pool", "mean")):
    define(_name, ["width", "stride"], functools.partial(_pooling, _kind), ["stride"])
