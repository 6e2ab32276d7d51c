"""Writing the functions of the IR for a standalone library: C that runs their loop nests in order, on one sample.

A tensor is computed at one of three times. What reads neither the sample nor a parameter is *constant*: NumPy
computes it now, and it goes into the weights file. What reads no sample is *kept*: the library computes it when it
loads. The rest is computed in each call. All of it is in double precision, so no rule of `docs/precision.md` is needed.
"""

import ast
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.backends.interface import Array
from ebmdsl.compiler.codegen.fused import describe
from ebmdsl.compiler.codegen.module import Function, Module, load_function, write_module
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.fusion import can_fuse, with_loops
from ebmdsl.compiler.ir.tensor import Axis, Call, FeatureProduct, Name, Stage, Tensor, reads_samples, topological_order
from ebmdsl.compiler.loops.c import c_function
from ebmdsl.compiler.loops.nest import Nest, identifier
from ebmdsl.compiler.loops.scalars import ELEMENT_TYPES, WITH_C_FORM
from ebmdsl.compiler.operations import Op
from ebmdsl.standalone.c_text import braced, c_definition, c_integer, c_string
from ebmdsl.standalone.program import NotServedError, Program
from ebmdsl.standalone.weights import Held

# Fusion would leave some of these to NumPy or to BLAS.
_IN_NESTS = {*WITH_C_FORM, Op.WHERE, Op.TO_REAL, Op.TO_INT, Op.CONTRACT}
_HELD: dict[str, Held] = {"bool": "AS_BYTES", "int": "AS_INT64", "text": "AS_INT64", "real": "AS_DOUBLE"}
_RETURN_ON_ERROR = "if (call->status) return;"


def write_function(program: Program, name: str, purpose: str, function: ArrayFunction) -> None:
    """Adds `void name(Call *call, Array *results)` to the program. The results are `fixed` and then `values`.

    Raises NotServedError if an operation has no C form.
    """
    if not can_fuse(function):
        raise NotServedError("it has so many operations that they would take too long to build")
    _Writer(program, name, function).write(purpose)


def _evaluated(program: Program, function: ArrayFunction) -> list[Array]:
    """The results of a function that reads neither samples nor parameters."""
    module = Module([Function("constants", "What is the same in every call.", function)], program.schema)
    return list(load_function(write_module(module), "constants")(program.batch)[0])


def _is_number(tensor: Tensor) -> bool:
    """Whether C holds it by value, as the nests take it."""
    return not tensor.axes and tensor.kind != "real"


def _element_type(tensor: Tensor) -> str:
    return ELEMENT_TYPES["int" if tensor.kind == "text" else tensor.kind]


def _literals(tensor: Tensor) -> list[Any]:
    return [_literal(text) for text in tensor.get(Call).literals]


def _literal(text: str) -> Any:
    """The value of a literal of the generated Python, which may name inf and nan."""

    class Constants(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.Constant:
            return ast.Constant(float(node.id))

    return ast.literal_eval(Constants().visit(ast.parse(text, mode="eval")))


class _Body:
    """The lines of one C function, and the C for each tensor that they have computed."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.code: dict[Tensor, str] = {}


class _Writer:
    def __init__(self, program: Program, name: str, function: ArrayFunction) -> None:
        self._program, self._name, self._numbers = program, name, itertools.count(1)
        results = [*function.fixed, *function.values]
        axes = list(dict.fromkeys(axis for tensor in topological_order(function.roots) for axis in tensor.axes))
        # As results, the checks keep their messages, and the axes' lengths are fused too.
        roots = [*function.checks, *results, *(axis.length for axis in axes)]
        fused = with_loops(ArrayFunction(function.builder, roots), True, _IN_NESTS).fixed
        self._checks, self._results = fused[: len(function.checks)], fused[len(function.checks) :][: len(results)]
        self._lengths = dict(zip(axes, fused[len(function.checks) + len(results) :], strict=True))
        constant, self._varying = set[Tensor](), set[Tensor]()
        for tensor in (order := topological_order(fused)):
            if tensor.stage == Stage.BATCH and not reads_samples(tensor) and constant.issuperset(tensor.args):
                constant.add(tensor)
            elif reads_samples(tensor) or tensor.op == Op.MAP or not self._varying.isdisjoint(tensor.args):
                self._varying.add(tensor)
        read = dict.fromkeys([*fused, *(arg for tensor in order if tensor not in constant for arg in tensor.args)])
        wanted = [tensor for tensor in read if tensor in constant]
        values = _evaluated(program, ArrayFunction(function.builder, wanted))
        self._constants = dict(zip(wanted, values, strict=True))
        self._loading, self._calling = _Body(), _Body()
        self._listed: dict[Tensor, str] = {}  # the lengths of arrays whose axis does not know its own

    def write(self, purpose: str) -> None:
        body, program = self._calling, self._program
        for check in self._checks:
            if check not in self._constants:
                self._value(check, body)
        for number, tensor in enumerate(self._results):
            value, length = self._value(tensor, body), self._size(tensor.axes, body)
            value = f"boxed(call, {value})" if _is_number(tensor) else value
            body.lines.append(f"results[{number}] = (Array){{{value}, {length}}};")
        if self._loading.lines:
            program.add(
                c_definition(f"static void prepare_{self._name}(Call *call, Model *model)", self._loading.lines)
            )
            program.when_loading(f"prepare_{self._name}(call, model);")
        program.add(
            f"/* {purpose} */\n" + c_definition(f"static void {self._name}(Call *call, Array *results)", body.lines)
        )

    # Values.

    def _value(self, tensor: Tensor, body: _Body) -> str:
        """The C for a tensor, in this body. The lines that compute it are written first, unless they have been."""
        if tensor not in body.code:
            if tensor in self._constants:
                body.code[tensor] = self._stored(tensor, self._constants[tensor], body)
            elif body is self._calling and tensor not in self._varying and tensor.op not in (Op.PARAM, Op.RELABEL):
                body.code[tensor] = self._kept(tensor)
            else:
                body.code[tensor] = self._computed(tensor, body)
        return body.code[tensor]

    def _size(self, axes: Sequence[Axis], body: _Body) -> str:
        """The product of some axes' lengths."""
        return " * ".join(self._lengths_of(axes, body)) or "1"

    def _lengths_of(self, axes: Sequence[Axis], body: _Body) -> list[str]:
        return [self._value(self._lengths[axis], body) for axis in axes]

    def _define(self, tensor: Tensor, text: str, body: _Body, may_fail: bool = False, c_type: str = "") -> str:
        """Gives the tensor a variable."""
        name = identifier(tensor.name or "v", next(self._numbers))
        c_type = c_type or ("i64 " if _is_number(tensor) else f"const {_element_type(tensor)} *")
        body.lines += [f"{c_type}{name} = {text};", *([_RETURN_ON_ERROR] if may_fail else [])]
        return name

    def _allocate(self, tensor: Tensor, lengths: Sequence[str], body: _Body) -> str:
        element = _element_type(tensor)
        return self._define(tensor, f"NEW({element}, {' * '.join(['1.0', *lengths])})", body, True, f"{element} *")

    def _stored(self, tensor: Tensor, values: Array, body: _Body) -> str:
        if _is_number(tensor):
            return c_integer(int(values))
        return self._define(tensor, self._program.weights.pointer(values, _HELD[tensor.kind]), body)

    def _kept(self, tensor: Tensor) -> str:
        value, slot = self._value(tensor, self._loading), self._program.new_kept()
        self._loading.lines.append(f"model->kept[{slot}] = {f'boxed(call, {value})' if _is_number(tensor) else value};")
        pointer = f"call->model->kept[{slot}]"
        return self._define(tensor, f"*(const i64 *){pointer}" if _is_number(tensor) else pointer, self._calling)

    def _computed(self, tensor: Tensor, body: _Body) -> str:
        program = self._program
        match tensor.op:
            case Op.RELABEL:
                return self._value(tensor.args[0], body)
            case Op.LOOPS:
                return self._nest(tensor, body)
            case Op.CALL:
                return self._call(tensor, body)
            case Op.MAP:
                return self._each_element(tensor, tensor.args, body)
            case Op.MEMBER:
                return self._member(tensor, tensor.get(Name).text, body) if tensor.args else "1"
            case Op.INPUT:
                return self._define(tensor, f"call->columns[{program.field_number(tensor.get(Name).text)}]", body)
            case Op.PARAM:
                return self._stored(tensor, program.dense(tensor.get(Name).text), body)
            case Op.ENTRIES | Op.ENTRY_COUNT:
                entries = program.engine.params.stored(tensor.get(Name).text)[1]
                return self._stored(tensor, entries if tensor.op == Op.ENTRIES else np.array(entries.size), body)
            case Op.FEATURE_PRODUCT:
                arguments = f"{self._value(tensor.args[0], body)}, {program.matrix(*tensor.get(FeatureProduct))}"
                return self._define(tensor, f"feature_product(call, {arguments})", body, True)
            case Op.CONVOLVE | Op.POOL:
                return self._slide(tensor, body)
        raise NotServedError(f"the operation '{tensor.op}' has no C form")

    def _nest(self, tensor: Tensor, body: _Body) -> str:
        nest, args = tensor.get(Nest), [self._value(arg, body) for arg in tensor.args]
        numbers, name = dict(zip(nest.operands, args, strict=True)), f"{self._name}_{nest.name}"
        extents = [str(a.extent.data) if a.extent.op == Op.CONST else numbers[a.extent.data] for a in nest.result.axes]
        result = self._allocate(tensor, extents, body)
        self._program.add(f"{describe(tensor)}\nstatic {c_function(nest, name)}")
        body.lines.append(f"{name}({', '.join([*args, result])}, 0, 1);")
        return f"{result}[0]" if _is_number(tensor) else result

    # Calls.

    def _member(self, tensor: Tensor, name: str, body: _Body) -> str:
        """One of the arrays of some sparse features."""
        features = self._value(tensor.args[0], body)
        rows = f"({features})->rows"
        uses = f"({features})->starts[{rows}]"
        self._listed[tensor] = {"starts": f"({rows} + 1)", "counts": rows}.get(name, uses)
        if name == "starts":
            return self._define(tensor, f"({features})->starts", body)
        return self._define(tensor, f"feature_{name}(call, {features})", body, True)

    def _call(self, tensor: Tensor, body: _Body) -> str:
        function, program = tensor.get(Call).function, self._program
        match function:
            case "batch.size":
                return self._define(tensor, f"call->sizes + {program.sizes.index(*_literals(tensor))}", body)
            case "batch.column":
                return f"call->features + {program.field_number(*_literals(tensor))}"
            case "batch.feature_values":
                return self._member(tensor, "values", body)
            case "ops.occurrences":
                return self._each_element(tensor, tensor.args[:1], body)
            case "limits.row_starts":
                extents = [f"{self._value(a, body)}{'[0]' if a.axes else ''}" for a in tensor.args[1:]]
                return self._define(
                    tensor, f"rows_of_loops(call, {len(extents)}, (i64[]){braced(extents)})", body, True
                )
        if function not in ("len", "ops.last", "ops.longest", "ops.firsts", "np.sort", *_LISTING):
            raise NotServedError(f"the operation '{function.rpartition('.')[2]}' has no C form")
        (source,) = tensor.args
        array = self._value(source, body)
        if function == "len":
            while source.op == Op.RELABEL and source not in self._listed:
                source = source.args[0]
            return self._listed.get(source) or self._size(source.axes[:1], body)
        if function == "ops.last":
            return f"{array}[1]"
        operands = f"{array}, {self._size(source.axes, body)}"
        if function in _LISTING:
            length = self._listed[tensor] = self._define(tensor, "0", body, c_type="i64 ")
            return self._define(tensor, _LISTING[function].format(operands, length), body, True)
        forms = {"ops.longest": "greatest_of(", "ops.firsts": "firsts_of(call, "}
        opening = forms.get(function, f"sorted_{_element_type(tensor)}(call, ")
        return self._define(tensor, f"{opening}{operands})", body, True)

    def _slide(self, tensor: Tensor, body: _Body) -> str:
        """A convolution or a pooling."""
        window, (images, *weights) = tensor.get(Window), tensor.args
        *image, channels = self._lengths_of(images.axes[-3:], body)
        geometry = braced([*map(braced, (*window[:4], image)), channels])
        arguments = f"call, (Window){geometry}, {self._value(images, body)}, {self._size(images.axes[:-3], body)}"
        if not weights:
            return self._define(tensor, f"pool_images({arguments}, {int(window.pooling == 'max')})", body, True)
        arguments += f", {self._value(weights[0], body)}, {self._size(weights[0].axes[:1], body)}"
        return self._define(tensor, f"convolve({arguments})", body, True)

    # Functions that work element by element, and have no nest.

    def _each_element(self, tensor: Tensor, operands: Sequence[Tensor], body: _Body) -> str:
        """Loops over the tensor's axes, around a call on the element of each operand there."""
        lengths = dict(zip(tensor.axes, self._lengths_of(tensor.axes, body), strict=True))
        counters = {axis: f"n{number}" for number, axis in enumerate(tensor.axes)}

        def element(array: str, axes: Sequence[Axis]) -> str:
            place = "0"
            for number, axis in enumerate(axes):
                place = f"({place}) * {lengths[axis]} + {counters[axis]}" if number else counters[axis]
            return f"{array}[{place}]"

        values = [self._value(arg, body) for arg in operands]
        args = [v if _is_number(arg) else element(v, arg.axes) for arg, v in zip(operands, values, strict=True)]
        loops = [f"for (i64 {n} = 0; {n} < {lengths[axis]}; {n}++)" for axis, n in counters.items()]
        if tensor.calls("batch.check", "batch.check_range"):
            result, statement = "", _check(tensor, args)
        else:
            value = self._element(tensor, args, body)
            result = self._allocate(tensor, [*lengths.values()], body)
            statement = f"{element(result, tensor.axes)} = {value};"
        body.lines += [*("  " * depth + line for depth, line in enumerate([*loops, statement])), _RETURN_ON_ERROR]
        return f"{result}[0]" if _is_number(tensor) else result

    def _element(self, tensor: Tensor, args: Sequence[str], body: _Body) -> str:
        function, program = tensor.get(Call).function, self._program
        match function, _literals(tensor):
            case "ops.occurrences", _:
                members = tensor.args[1]
                arguments = f"{args[0]}, {self._value(members, body)}, {self._size(members.axes, body)}"
                return f"occurrences_{_element_type(members)}({arguments})"
            case "batch.apply_text", [name]:
                program.text_operations.add(name)
                return f"text_{name}(call, {', '.join(args)})"
            case "batch.label_places", [domain, True]:
                keys, nowhere = program.label_keys(domain)
                return f"key_or(call->model, (Keys){keys}, {args[0]}, {nowhere})"
            case "batch.label_places", [domain, False]:
                labels = [_as_number(label, tensor.args[0].kind) for label in program.engine.vocabulary.labels(domain)]
                table = program.weights.pointer(np.array(labels), "AS_DOUBLE")
                return f"place_of_value((real){args[0]}, {table}, {len(labels)}, {program.spare(domain)})"
            case "batch.is_listed", [source]:
                listed = program.engine.lookups[source].keys
                return f"find_key(call->model, (Keys){program.weights.keys(listed, 0)}, {args[0]}) >= 0"
            case "batch.look_up", [source]:
                return program.looked_up(source, args)
        raise NotServedError(f"the operation '{function.rpartition('.')[2]}' has no C form")


_LISTING = {
    "ops.segment_ids": "rows_of_segments(call, {}, 0, &{})",
    "ops.ordinals": "rows_of_segments(call, {}, 1, &{})",
    "np.flatnonzero": "rows_that_hold(call, {}, &{})",
}


def _as_number(label: Any, kind: str) -> float:
    """The number of this kind that finds the label, as in `LabelIndex`; NaN if none does."""
    if not isinstance(label, str):
        return float(label)
    try:
        number = float(label) if kind == "real" else int(label)
        return float(number) if str(number) == label else math.nan
    except (ValueError, OverflowError):
        return math.nan


def _check(tensor: Tensor, args: Sequence[str]) -> str:
    """The statement that reports a failed check at one element."""
    (*tested, is_read, _), message = args, c_string(": ".join(_literals(tensor)))
    if tensor.calls("batch.check"):
        return f'if ({is_read} && !{tested[0]}) fail(call, INPUT_IS_BAD, "%s", {message});'
    return f"if ({is_read} && !is_within({', '.join(tested)})) refuse_index(call, {message}, {', '.join(tested)});"
