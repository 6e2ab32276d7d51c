"""Writing a whole function of the IR as C, which the driver of `runtime/native/` calls with no Python in between.

`python.py` writes the other *host*: the code that allocates the arrays and calls the loop *nests* in order. Here the
stages are not kept apart, since the driver runs all of them on a few samples at a time. What reads neither samples nor
parameters is *shared*: Python computes it once, and hands it over. What the data alone decides, by operations that C
lacks, is *prepared*: Python computes it once for a batch. Only the work that depends on *points*, the values at which
real variables are read, is a pass of its own. `runtime/native/function.h` has the contract.
"""

import ast
import dataclasses
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.fusion import can_fuse, has_nest, with_loops
from ebmdsl.compiler.ir.tensor import (
    Axis,
    Call,
    FeatureProduct,
    Name,
    Position,
    Stage,
    Tensor,
    axes_of,
    shared_tensors,
    topological_order,
)
from ebmdsl.compiler.loops.nest import Nest, identifier, is_number
from ebmdsl.compiler.loops.scalars import ELEMENT_TYPES, INFIX, WITH_C_FORM
from ebmdsl.compiler.operations import ARITHMETIC, CONTRACTIONS, REDUCTIONS, SCANS, Op
from ebmdsl.program.native import Product
from ebmdsl.program.schema import Schema

_LAYERS = {Op.CONVOLVE, Op.CONVOLVE_FOR_IMAGES, Op.CONVOLVE_FOR_WEIGHTS, Op.POOL, Op.POOL_FOR_IMAGES}
# These give the same whether their operands or their results are rounded.
_EXACT = (Op.RELABEL, Op.ARRANGE, Op.GATHER, Op.NEGATIVE, Op.WHERE)
# The calls that `_Writer` has C for, besides those that list the rows of an axis.
_CALLS_IN_C = ("batch.size", "len", "ops.last", "ops.longest", "ops.longest_by_segment", "ops.firsts")
# Each set of points gets a copy of what the forward pass kept, since several may be waiting for their backward pass.
_NEW_KEPT = {"forward": "NEW(Kept, 1)", "at": "memcpy(NEW(Kept, 1), frame->kept, sizeof(Kept))"}


class NoCFormError(Exception):
    """The function has an operation that only the Python host has. The message names it, for `check`."""


class WholeFunction(NamedTuple):
    """The C of the passes, such as `ebm_forward`, and what they need. `CFunction` explains the last fields."""

    text: str
    nests: list[tuple[str, Tensor]]  # the LOOPS operations that the text calls, each with its name in C
    shared: ArrayFunction  # its `fixed` results are the arrays that Python hands over
    prepared: ArrayFunction  # likewise; each array is followed by the sample of each of its rows
    columns: tuple[str, ...]
    parameters: tuple[str, ...]
    products: tuple[Product, ...]
    inputs: tuple[str, ...]
    layers: tuple[str, ...]
    fixed_count: int
    passes: tuple[str, ...]
    computes_on_data: bool


def write_whole(function: ArrayFunction, schema: Schema, is_formula: bool) -> WholeFunction:
    """The C of a function that has been through the pass `sizes`. Raises NoCFormError if there is none.

    A loss's formula computes in double, whatever the model's dtype.
    """
    if any(tensor.kind != "real" for tensor in function.points[1:]):
        raise NoCFormError("variables whose values are drawn")
    if not can_fuse(function):
        raise NoCFormError("so many operations that they would take too long to build")
    shared = shared_tensors(function.roots)
    for tensor in (tensor for tensor in topological_order(function.roots) if tensor not in shared):
        is_reduction = tensor.op in (*REDUCTIONS, *CONTRACTIONS) and tensor.kind == "real"
        if is_reduction and tensor.stage == Stage.BATCH and sum(a.rank[0] > 0 for a in axes_of(tensor.args)) > 1:
            raise NoCFormError("sums over the data alone, which are worth keeping")
    return _Writer(function, schema, is_formula).write([check for check in function.checks if check in shared])


def _prepared_tensors(function: ArrayFunction, shared: Collection[Tensor]) -> set[Tensor]:
    """The tensors that Python must compute for a batch, and that can be cut by sample. The C may not need them all."""
    prepared, uncut, checks = set[Tensor](), set[Tensor](), set(function.checks)
    for tensor in topological_order(function.roots):
        if tensor.stage > Stage.BATCH or tensor in shared or tensor in checks:
            continue
        has_c_form = has_nest(tensor) or tensor.op in (Op.INPUT, *CONTRACTIONS, *SCANS)
        has_c_form |= tensor.calls(*_CALLS_IN_C)
        has_c_form |= tensor.op == Op.MEMBER and not tensor.args
        if not has_c_form or not uncut.isdisjoint(tensor.args):
            is_by_row = tensor.axes[:1] == (tensor.ragged_axis,) and all(a.length in shared for a in tensor.dense_axes)
            (prepared if is_by_row else uncut).add(tensor)
    return prepared


def _computes_on_data(function: ArrayFunction, is_formula: bool) -> bool:
    """Whether a real column or constant is used before it would be rounded to the model's dtype; see `precision.py`."""
    if function.unrounded:
        return True
    shared, unrounded = shared_tensors(function.roots), set[Tensor]()
    for tensor in (tensor for tensor in topological_order(function.roots) if tensor.stage == Stage.BATCH):
        reads_data = not unrounded.isdisjoint(tensor.args)
        if (reads_data and tensor not in shared and tensor.op not in _EXACT) or (is_formula and tensor.op == Op.INPUT):
            return True
        if tensor.kind == "real" and (reads_data or tensor.op in (Op.INPUT, Op.CALL, Op.MAP)):
            unrounded.add(tensor)
    return False


class _Matrices(NamedTuple):
    """A contraction as the matrix product [stack, rows, depth] by [stack, depth, columns], each a run of axes."""

    left: Tensor
    right: Tensor
    stack: list[Axis]
    rows: list[Axis]
    depth: list[Axis]
    columns: list[Axis]
    cotangent: str  # which operand is one, as function.h names it

    @staticmethod
    def of(tensor: Tensor) -> "_Matrices":
        for side, (left, right) in (("LEFT", tensor.args), ("RIGHT", tensor.args[::-1])):
            stack = [axis for axis in tensor.axes if axis in left.axes and axis in right.axes]
            rows, columns = ([axis for axis in tensor.axes if axis not in other.axes] for other in (right, left))
            if [*stack, *rows, *columns] == [*tensor.axes]:
                depth = [axis for axis in left.axes if axis not in tensor.axes]
                cotangent = f"{side if tensor.op == Op.CONTRACT_COTANGENT else 'NO'}_COTANGENT"
                return _Matrices(left, right, stack, rows, depth, columns, cotangent)
        raise NoCFormError("a product of arrays that is no matrix product")


class _Writer:
    """Writes one function. A tensor is a C variable: a number if it is a single integer, and otherwise a pointer."""

    def __init__(self, function: ArrayFunction, schema: Schema, is_formula: bool) -> None:
        self._original, self._schema, self._is_formula = function, schema, is_formula
        # Fusion rewrites only what the roots reach, so the lengths of the axes join them.
        axes = list(dict.fromkeys(axis for tensor in topological_order(function.roots) for axis in tensor.axes))
        shared = shared_tensors(function.roots)
        checks = [check for check in function.checks if check not in shared]
        fixed = [*function.fixed, *(axis.length for axis in axes)]
        self._may_be_prepared = _prepared_tensors(function, shared)
        function = dataclasses.replace(function, checks=checks, fixed=fixed)
        self._fused = with_loops(function, everything=True, given=self._may_be_prepared)
        self._lengths = dict(zip(axes, self._fused.fixed[len(self._original.fixed) :], strict=True))
        self._is_shared = shared_tensors(self._fused.roots).__contains__
        self._numbers = itertools.count(1)
        self._lines: list[str] = []
        self._code: dict[Tensor, str] = {}
        self._listed: dict[Tensor, str] = {}  # for the lists of rows that a call makes, the variable with their length
        self._types: dict[str, str] = {}  # of the variables
        self._shared: list[Tensor] = []
        self._prepared: list[Tensor] = []
        self._nests: list[tuple[str, Tensor]] = []
        self._columns: list[str] = []
        self._parameters: list[str] = []
        self._products: list[Product] = []
        self._inputs: list[str] = []
        self._layers: list[str] = []

    def write(self, shared_checks: Sequence[Tensor]) -> WholeFunction:
        function, fixed = self._fused, self._fused.fixed[: len(self._original.fixed)]
        passes: dict[str, list[str]] = {}

        def set_values() -> None:
            for n, tensor in enumerate(function.values):
                value, length = self._value(tensor), self._size(tensor.axes)
                self._lines.append(f"frame->values[{n}] = {value}, frame->lengths[{len(fixed) + n}] = {length};")

        self._lines = passes["forward"] = []
        for check in (check for check in function.checks if check.stage < Stage.POINTS):
            self._value(check)
        for n, tensor in enumerate(fixed):
            index, length = self._value(tensor), self._size(tensor.axes)
            index = f"memcpy(NEW(i64, 1), &(i64){{{index}}}, sizeof(i64))" if _is_number(tensor) else index
            self._lines.append(f"frame->indices[{n}] = {index}, frame->lengths[{n}] = {length};")
        if function.points:
            for tensor in self._before_points([*function.checks, *function.values, *function.point_gradients]):
                self._value(tensor)
            self._lines = passes["at"] = []
            for check in function.checks:
                self._value(check)
        set_values()
        early, known = dict(self._types), (dict(self._code), dict(self._listed))
        if function.points:
            self._lines = passes["slopes"] = []
            for points, gradient in zip(function.points[1:], function.point_gradients, strict=True):
                self._lines.append(f"frame->point_gradients[{self._number_of(points)}] = {self._value(gradient)};")
            self._code, self._listed = known  # the backward pass may run without this one
        if function.leaf_gradients or self._is_formula:
            self._lines = passes["backward"] = []
            for n, tensor in enumerate(function.query_gradients):
                self._lines.append(f"frame->query_gradients[{n}] = {self._value(tensor)};")
            for leaf, gradient in function.leaf_gradients.items():
                self._accumulate(leaf, gradient)
        texts = _definitions(passes, early)
        return WholeFunction(
            "\n\n".join(texts),
            list(dict.fromkeys(self._nests)),
            ArrayFunction(function.builder, self._shared, shared_checks),
            self._preparation(),
            *(tuple(self._columns), tuple(self._parameters), tuple(self._products), tuple(self._inputs)),
            tuple(self._layers),
            len(self._original.fixed),
            tuple(passes),
            _computes_on_data(self._original, self._is_formula),
        )

    def _before_points(self, roots: Sequence[Tensor]) -> list[Tensor]:
        """The tensors that the roots read, or are, which no point or cotangent affects."""
        later = [tensor for tensor in topological_order(roots) if tensor.stage >= Stage.POINTS]
        return [tensor for tensor in (*roots, *(arg for t in later for arg in t.args)) if tensor.stage < Stage.POINTS]

    def _preparation(self) -> ArrayFunction:
        """The function that gives the prepared arrays, with the checks of sizes that must come first."""
        b, results = self._original.builder, []
        for tensor in self._prepared:
            results += [tensor, b.lift(b.iota(b.samples), tensor.ragged_axis)]
        limits = ("limits.require_rows", "limits.require_entries")
        return ArrayFunction(b, results, [check for check in self._original.checks if results and check.calls(*limits)])

    # Values.

    def _value(self, root: Tensor) -> str:
        """The C for a tensor. The lines that compute it are written first, unless they have been."""
        stack = [root]
        while stack:
            tensor = stack[-1]
            operands = () if self._is_shared(tensor) or tensor in self._may_be_prepared else tensor.args
            if waiting := [arg for arg in operands if arg not in self._code]:
                stack += reversed(waiting)
            elif stack.pop() not in self._code:
                self._code[tensor] = self._compute(tensor)
        return self._code[root]

    def _size(self, axes: Sequence[Axis]) -> str:
        """The product of some axes' lengths."""
        return " * ".join(self._value(self._lengths[axis]) for axis in axes) or "1"

    def _define(self, tensor: Tensor, text: str, c_type: str | None = None) -> str:
        """Gives the tensor a variable."""
        c_type = c_type or ("i64 " if _is_number(tensor) else f"const {_element_type(tensor)} *")
        self._types[name := identifier(tensor.name or "v", next(self._numbers))] = c_type
        self._lines.append(f"{c_type}{name} = {text};")
        return name

    def _compute(self, tensor: Tensor) -> str:
        op = tensor.op
        if op == Op.CONST and tensor.kind != "real":
            return f"(i64){int(tensor.value) % 2**64}u" if abs(tensor.value) >= 2**31 else f"{int(tensor.value)}"
        if op == Op.MEMBER and not tensor.args:
            return {"batch.count": "frame->count", "batch": "frame"}[tensor.get(Name).text]
        if self._is_shared(tensor):
            self._shared.append(tensor)
            pointer = f"frame->shared[{len(self._shared) - 1}]"
            return self._define(
                tensor, f"*(const {_element_type(tensor)} *){pointer}" if _is_number(tensor) else pointer
            )
        if tensor in self._may_be_prepared:
            return self._read_prepared(tensor)
        args = [self._code[arg] for arg in tensor.args]
        match op:
            case Op.RELABEL:
                return args[0]
            case Op.LOOPS:
                return self._run_nest(tensor, args)
            case Op.CALL:
                return self._call(tensor, args)
            case Op.QUERY | Op.COTANGENT:
                array = "queries" if op == Op.QUERY else "cotangents"
                return self._define(tensor, f"frame->{array}[{tensor.get(Position).number}]")
            case Op.POINT_COUNT:
                return "frame->point_count"
            case Op.POINTS:
                return self._define(tensor, f"frame->points[{self._number_of(tensor)}]")
            case Op.PARAM | Op.INPUT:
                return self._define(tensor, self._read(tensor))
            case Op.FEATURE_PRODUCT if not self._is_formula:
                return self._define(tensor, f"frame->driver->feature_product(frame, {self._product_number(tensor)})")
            case Op.CONTRACT | Op.CONTRACT_COTANGENT if not self._is_formula:
                return self._multiply(tensor)
            case Op.PREFIX_SUM | Op.SUFFIX_SUM:
                return self._scan(tensor, *args)
            case _ if op in _LAYERS and not self._is_formula:
                return self._run_layer(tensor, args)
        if _is_number(tensor) and all(map(_is_number, tensor.args)):
            return self._define(tensor, _arithmetic(op, args))
        what = tensor.get(Call).function.rpartition(".")[2] if op == Op.MAP else op
        raise NoCFormError(f"the operation '{what}'")

    def _read(self, tensor: Tensor) -> str:
        name = tensor.get(Name).text
        (self._parameters if tensor.op == Op.PARAM else self._columns).append(name)
        text = f"frame->{'parameters' if tensor.op == Op.PARAM else 'columns'}[{self._number_of(tensor)}]"
        is_converted = self._is_formula and tensor.kind == "real"
        return f"widened(frame, {text}, {self._size(tensor.axes)})" if is_converted else text

    def _read_prepared(self, tensor: Tensor) -> str:
        size = f"{self._size(tensor.axes)} * (i64)sizeof({_element_type(tensor)})"
        number = len(self._prepared)
        self._prepared.append(tensor)
        # A condition on real data may round differently here, and so keep other rows than Python's did.
        self._lines.append(f"if (frame->prepared_bytes[{number}] != {size}) return 1;")
        return self._define(tensor, f"frame->prepared[{number}]")

    def _number_of(self, leaf: Tensor) -> int:
        """The place of a parameter, an input or a variable among the model's declarations."""
        declared = self._schema.parameters if leaf.op == Op.PARAM else self._schema.fields
        return [each.name for each in declared].index(leaf.get(Name).text)

    def _product_number(self, tensor: Tensor) -> int:
        product = Product(ast.literal_eval(tensor.args[0].get(Call).literals[0]), *tensor.get(FeatureProduct))
        self._products += [] if product in self._products else [product]
        return self._products.index(product)

    def _run_nest(self, tensor: Tensor, args: Sequence[str]) -> str:
        nest, element = tensor.get(Nest), _element_type(tensor)
        numbers = {operand: text for operand, text in zip(nest.operands, args, strict=True) if is_number(operand)}
        extents = (axis.extent for axis in nest.result.axes)
        size = " * ".join(str(n.data) if n.op == Op.CONST else numbers[n.data] for n in extents) or "1"
        result = self._define(
            tensor, f"{'NEW_ZEROS' if nest.accumulates else 'NEW'}({element}, {size})", f"{element} *"
        )
        self._nests.append((f"loops_{nest.name}", tensor))
        self._lines.append(f"loops_{nest.name}({', '.join([*args, result])}, 0, 1);")
        return f"{result}[0]" if _is_number(tensor) else result

    def _scan(self, tensor: Tensor, values: str, counts: str) -> str:
        element, shape = _element_type(tensor), (self._size(tensor.args[1].axes), self._size(tensor.axes[1:]))
        result = self._define(tensor, f"NEW({element}, {self._size(tensor.axes)})", f"{element} *")
        is_suffix = int(tensor.op == Op.SUFFIX_SUM)
        self._lines.append(f"scan_{element}({values}, {counts}, {', '.join(shape)}, {is_suffix}, {result});")
        return result

    def _call(self, tensor: Tensor, args: Sequence[str]) -> str:
        function, literals = tensor.get(Call)
        match function:
            case "batch.size":
                return self._define(tensor, f"frame->sizes[{self._schema.sizes.index(ast.literal_eval(literals[0]))}]")
            case "batch.column":
                return ""  # of sparse features, which only the driver reads
            case "len":
                return self._listed.get(tensor.args[0]) or self._size(tensor.args[0].axes[:1])
            case "ops.last":
                return self._define(tensor, f"{args[0]}[frame->count]")
            case "ops.longest":
                return self._define(tensor, f"longest({args[0]}, {self._size(tensor.args[0].axes)})")
            case "ops.longest_by_segment":
                rows = self._size(tensor.args[0].axes)
                return self._define(tensor, f"longest_by_segment(frame, {', '.join(args)}, {rows})")
            case "require_none" | "limits.require_entries":
                is_size = function != "require_none"
                failure = f"{' * '.join(['1.0', *args[1:]])} > MOST_ENTRIES" if is_size else args[0]
                self._lines.append(f"if ({failure}) return 1;")
                return ""
            case "limits.row_starts":
                pairs = zip(tensor.args[1:], args[1:], strict=True)
                extents = [f"{{.{'each' if arg.axes else 'all'} = {text}}}" for arg, text in pairs]
                text = f"row_starts(frame, {len(extents)}, (Extent[]){{{', '.join(extents)}}})"
            case "ops.firsts" | "limits.require_rows":
                text = f"segment_starts(frame, {args[0]}, {self._size(tensor.args[0].axes)})"
            case "ops.segment_ids" | "ops.ordinals" | "np.flatnonzero":
                operands = f"frame, {args[0]}, {self._size(tensor.args[0].axes)}"
                length = self._listed[tensor] = self._define(tensor, "0", "i64 ")
                text = f"list_rows({operands}, {int(function == 'ops.ordinals')}, &{length})"
                text = f"rows_where({operands}, &{length})" if function == "np.flatnonzero" else text
            case _:
                raise NoCFormError(f"the operation '{function.rpartition('.')[2]}'")
        name = self._define(tensor, text, "const i64 *")
        self._lines.append(f"if (!{name}) return 1;")
        return name

    def _run_layer(self, tensor: Tensor, args: Sequence[str]) -> str:
        """Calls the library's C for a function of backends/layers.py."""
        name = str(tensor.op)
        arguments = [("const Window *", self._window(tensor)), *(("const real *", arg) for arg in args)]
        result = self._define(tensor, f"NEW(real, {self._size(tensor.axes)})", "real *")
        types, texts = (", ".join(column) for column in zip(*arguments, ("real *", result), strict=True))
        self._layers += [] if name in self._layers else [name]
        self._lines.append(f"CALL_LAYER({self._layers.index(name)}, ({types}), {texts}); /* {name} */")
        return result

    def _window(self, tensor: Tensor) -> str:
        """The `Window` of window.h. A gradient's operands start with the cotangent, and then have the images."""
        is_forward, window = tensor.op in (Op.CONVOLVE, Op.POOL), tensor.get(Window)
        axes, result = tensor.args[not is_forward].axes, tensor if is_forward else tensor.args[0]
        height, width, channels, outputs = (self._size([axis]) for axis in (*axes[-3:], result.axes[-1]))
        pairs = [f"{{{first}, {second}}}" for first, second in ((height, width), *window[:4])]
        fields = self._size(axes[:-3]), pairs[0], channels, outputs, *pairs[1:], str(int(window.pooling == "mean"))
        return f"(&(Window){{{', '.join(fields)}}})"

    # Matrix products.

    def _operands(self, product: _Matrices) -> str:
        """The two matrices at the place `n` of the stack, and which is a cotangent."""

        def step(tensor: Tensor, run: list[Axis]) -> str:
            start = tensor.axes.index(run[0]) if run else len(tensor.axes)
            if [*tensor.axes[start : start + len(run)]] != run:
                raise NoCFormError("a product of arrays that is no matrix product")
            return self._size(tensor.axes[start + len(run) :])

        texts = []
        for tensor, *sides in (
            (product.left, product.rows, product.depth),
            (product.right, product.depth, product.columns),
        ):
            at = self._value(tensor) + (f" + n * {step(tensor, product.stack)}" if product.stack else "")
            texts.append(f"&(Operand){{{', '.join([at, *map(self._size, sides), *(step(tensor, s) for s in sides)])}}}")
        return ", ".join([*texts, product.cotangent])

    def _multiply(self, tensor: Tensor) -> str:
        product = _Matrices.of(tensor)
        operands, result = (
            self._operands(product),
            self._define(tensor, f"NEW(real, {self._size(tensor.axes)})", "real *"),
        )
        if product.stack:
            loop = f"for (i64 n = 0; n < {self._size(product.stack)}; n++)"
            place = f"{result} + n * {self._size([*product.rows, *product.columns])}"
            self._lines += [loop, f"  frame->driver->multiply(frame, {operands}, {place});"]
        else:
            self._lines.append(f"frame->driver->multiply(frame, {operands}, {result});")
        return result

    # Gradients.

    def _accumulate(self, leaf: Tensor, gradient: Tensor) -> None:
        """Adds a leaf's gradient to the caller's total. A leaf is a read of a parameter or an input."""
        self._value(leaf)
        source = gradient.args[0] if gradient.op == Op.RELABEL else gradient
        is_product = leaf.op == Op.PARAM and source.op == Op.CONTRACT_COTANGENT and not self._is_formula
        if is_product and not (product := _Matrices.of(source)).stack:  # it needs no array of the parameter's size
            call = f"add_product_gradient(frame, {self._number_of(leaf)}, {self._operands(product)})"
            self._lines.append(f"frame->driver->{call};")
            return
        value = self._value(gradient)
        value = f"narrowed(frame, {value}, {self._size(leaf.axes)})" if self._is_formula else value
        if leaf.op == Op.FEATURE_PRODUCT:
            call = f"add_feature_gradient(frame, {self._product_number(leaf)}, {value})"
        else:
            self._inputs += [leaf.get(Name).text] if leaf.op == Op.INPUT else []
            call = f"add_{'input_' if leaf.op == Op.INPUT else ''}gradient(frame, {self._number_of(leaf)}, {value})"
        self._lines.append(f"frame->driver->{call};")


def _is_number(tensor: Tensor) -> bool:
    return not tensor.axes and tensor.kind != "real"


def _element_type(tensor: Tensor) -> str:
    return ELEMENT_TYPES["int" if tensor.kind == "text" else tensor.kind]


def _arithmetic(op: Op, args: Sequence[str]) -> str:
    """An operation on single integers."""
    if op in INFIX:
        return f"{args[0]} {INFIX[op]} {args[1]}"
    forms = {Op.NEGATIVE: "-({})", Op.LOGICAL_NOT: "!{}", Op.TO_INT: "{}", Op.WHERE: "{} ? {} : {}"}
    if op not in forms and not (op in ARITHMETIC and op in WITH_C_FORM):
        raise NoCFormError(f"the operation '{op}'")
    return forms[op].format(*args) if op in forms else f"int_{op}({', '.join(args)})"


def _definitions(passes: Mapping[str, Sequence[str]], types: Mapping[str, str]) -> list[str]:
    """The C function for each pass, and the struct in which the forward ones leave variables to the later ones.

    `types` has the C type of each variable that a forward pass defines.
    """
    words = {name: set(re.findall(r"\w+", " ".join(lines))) for name, lines in passes.items()}
    homes = {variable: next(name for name in passes if variable in words[name]) for variable in types}
    reads = {name: [each for each in types if each in words[name] and homes[each] != name] for name in passes}
    kept, texts = [each for each in types if any(each in read for read in reads.values())], []
    if kept:
        fields = "".join(f"  {types[each]}{each};\n" for each in kept)
        texts.append(f"/* What later passes need of the forward pass. */\ntypedef struct {{\n{fields}}} Kept;")
    for name, lines in passes.items():
        opening = [f"{types[each]}{each} = ((const Kept *)frame->kept)->{each};" for each in reads[name]]
        closing = [f"((Kept *)frame->kept)->{each} = {each};" for each in kept if homes[each] == name]
        if kept and name in _NEW_KEPT:
            closing.insert(0, f"frame->kept = {_NEW_KEPT[name]};")
        body = (f"  {line}" for line in (*opening, *lines, *closing, "return 0;"))
        texts.append("\n".join([f"int ebm_{name}(Frame *frame) {{", *body, "}"]))
    return texts
