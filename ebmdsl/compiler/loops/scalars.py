"""Rendering the scalar expressions of a nest, in the part of C that CUDA shares.

Each expression is computed once, in the outermost block that binds all of its indices. So address arithmetic, range
checks and anything else that a loop does not change are hoisted out of it. The functions that the text calls are in
`backends/elementwise.h`.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping

from ebmdsl.compiler.loops.blocks import Block, Definition
from ebmdsl.compiler.loops.nest import Nest, identifier, in_range, is_number, offset
from ebmdsl.compiler.loops.schedule import is_square
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

C_TYPES = {"bool": "int", "int": "i64", "real": "real"}
ELEMENT_TYPES = C_TYPES | {"bool": "unsigned char"}
INFIX = {
    Op.ADD: "+",
    Op.SUBTRACT: "-",
    Op.MULTIPLY: "*",
    Op.DIVIDE: "/",
    Op.LESS: "<",
    Op.LESS_EQUAL: "<=",
    Op.EQUAL: "==",
    Op.NOT_EQUAL: "!=",
    Op.BITWISE_AND: "&",
    Op.BITWISE_OR: "|",
    Op.BITWISE_XOR: "^",
}
# The elementwise operations that C and CUDA have. Fusion leaves any other to NumPy.
WITH_C_FORM = {
    *INFIX,
    *(Op.NEGATIVE, Op.LOGICAL_NOT, Op.ABS, Op.SIGN, Op.FLOOR, Op.MINIMUM, Op.MAXIMUM, Op.RELU, Op.TIMES),
    *(Op.FLOOR_DIVIDE, Op.MOD, Op.POWER, Op.SQRT, Op.LEFT_SHIFT, Op.RIGHT_SHIFT),
    *(Op.EXP, Op.LOG, Op.TANH, Op.SIN, Op.COS, Op.SIGMOID, Op.SOFTPLUS, Op.LOGADDEXP),
}
# A sum that may have more terms than this is added up in float64.
_LONGEST_SHORT_SUM = 1024


def is_long_sum(reduction: Expr) -> bool:
    """Whether a reduction is a sum of so many real numbers that float32 could lose digits."""
    extent = reduction.args[0]
    is_short = extent.op == Op.CONST and extent.data <= _LONGEST_SHORT_SUM
    return reduction.op == Op.SUM and reduction.kind == "real" and not is_short


def operand_names(nest: Nest) -> dict[Stored, str]:
    """The identifier of each operand, and of the result."""
    return {array: identifier(array.name, number) for number, array in enumerate((*nest.operands, nest.result), 1)}


class ExpressionRenderer:
    """Writes the expressions of one function into `function`. `names` has the identifiers of what it is given."""

    def __init__(self, names: Mapping[Stored, str]) -> None:
        self.function = Block("")
        self.names: dict[Stored | Index, str] = {**names}  # type: ignore[dict-item]
        self._numbers = itertools.count(len(self.names) + 1)
        self._binders: dict[Index, Block] = {}

    def new_name(self, wish: str) -> str:
        """An identifier that this function does not use yet."""
        return identifier(wish, next(self._numbers))

    def block_for(self, expr: Expr) -> Block:
        """The outermost block in which the expression can be computed."""
        return max((self._binders[index] for index in expr.free), key=lambda block: block.depth, default=self.function)

    def define(self, block: Block, c_type: str, text: str, wish: str = "v") -> str:
        """Gives a value a name in the block, and returns that."""
        block.statements.append(Definition(c_type, name := self.new_name(wish), text))
        return name

    @contextlib.contextmanager
    def binding(self, index: Index, name: str, block: Block) -> Iterator[None]:
        """Meanwhile, the index is the variable `name` of this block."""
        before = self.names.copy(), self._binders.copy()
        self.names[index], self._binders[index] = name, block
        yield
        self.names, self._binders = before

    @contextlib.contextmanager
    def loop(self, parent: Block, index: Index, first: str, stop: str, step: str = "") -> Iterator[Block]:
        """A loop over the index. It joins `parent` at its end, after all that has been hoisted out of it."""
        name = self.new_name(index.name)
        block = Block(f"for (i64 {name} = {first}; {name} < {stop}; {name}{f' += {step}' if step else '++'})", parent)
        with self.binding(index, name, block):
            yield block
        self.before_loop(parent, index, block, stop)
        parent.statements.append(block)

    def before_loop(self, parent: Block, index: Index, loop: Block, stop: str) -> None:
        """Lets a target add statements before a finished loop."""

    def scalar(self, expr: Expr) -> str:
        """A literal or a variable with the expression's value."""
        if expr.op == Op.CONST:
            return _literal(expr)
        if expr.op == Op.INDEX or (expr.op == Op.READ and is_number(expr.data)):
            return self.names[expr.data]
        block = self.block_for(expr)
        if expr not in block.values:
            if expr.op in (Op.SUM, Op.MIN):
                block.values[expr] = self.reduction(expr, block)
            else:
                wish = expr.data.name if expr.op == Op.READ else {"bool": "is", "int": "n", "real": "v"}[expr.kind]
                block.values[expr] = self.define(block, C_TYPES[expr.kind], self._operation(expr), wish)
        return str(block.values[expr])

    def entry(self, array: Stored, indices: tuple[Expr, ...]) -> str:
        """An entry of an array, with no range check."""
        return f"{self.names[array]}[{self.scalar(offset(array, indices))}]"

    def guarded(self, indices: tuple[Expr, ...], statement: str) -> str:
        """A statement that runs only where the indices pass their range checks."""
        condition = in_range(indices)
        return statement if condition is ex.TRUE else f"if ({self.scalar(condition)}) {statement}"

    def reduction(self, expr: Expr, block: Block) -> str:
        """Adds the loop of a SUM or a MIN to the block, and returns the variable that holds its result."""
        total, (extent, body) = self.new_name(expr.op), expr.args
        start = "0" if expr.op == Op.SUM else "INF" if expr.kind == "real" else "LARGEST_INTEGER"
        stop = self.scalar(extent)
        block.statements.append(f"{'double' if is_long_sum(expr) else C_TYPES[expr.kind]} {total} = {start};")
        with self.loop(block, expr.data, "0", stop) as loop:
            term = self.scalar(body)
            update = f"+= {term}" if expr.op == Op.SUM else f"= {expr.kind}_minimum({total}, {term})"
            loop.statements.append(f"{total} {update};")
        return self.define(block, "real", f"(real){total}") if is_long_sum(expr) else total

    def _operation(self, expr: Expr) -> str:
        op = expr.op
        if op == Op.READ:
            condition, entry = in_range(expr.args), self.entry(expr.data, expr.args)
            return entry if condition is ex.TRUE else f"{self.scalar(condition)} ? {entry} : 0"
        args = [self.scalar(arg) for arg in expr.args]
        if op in INFIX:
            return f"{args[0]} {INFIX[op]} {args[1]}"
        if is_square(expr):
            return f"{args[0]} * {args[0]}"
        match op:
            case Op.IF if expr.args[2] is ex.FALSE:
                return f"{args[0]} & {args[1]}"
            case Op.IF if expr.kind == "int" and expr.args[1].op == Op.CONST:  # a literal has only 32 bits
                return f"{args[0]} ? (i64){args[1]} : {args[2]}"
            case Op.IF:
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case Op.NEGATIVE | Op.LOGICAL_NOT:
                return f"{'-' if op == Op.NEGATIVE else '!'}{args[0]}"
            case Op.WITHIN:
                return f"is_within({args[0]}, {args[1]})"
            case Op.TO_INT if expr.args[0].kind == "real":
                return f"to_integer({args[0]})"
            case Op.TO_INT | Op.TO_REAL:
                return f"({C_TYPES[expr.kind]}){args[0]}"
        return f"{expr.kind}_{op}({', '.join(args)})"


class ScalarRenderer(ExpressionRenderer):
    """Writes the function for one nest. A subclass for each target opens the nest's own loops."""

    def __init__(self, nest: Nest) -> None:
        super().__init__(operand_names(nest))
        self.nest = nest

    def parameters(self) -> list[str]:
        """The declarations of the nest's operands and of its result."""
        operands = [
            f"i64 {self.names[a]}" if is_number(a) else f"const {ELEMENT_TYPES[a.kind]} *__restrict__ {self.names[a]}"
            for a in self.nest.operands
        ]
        return [*operands, f"{ELEMENT_TYPES[self.nest.result.kind]} *__restrict__ {self.names[self.nest.result]}"]


def _literal(constant: Expr) -> str:
    value = constant.data
    if constant.kind != "real":
        return "(-LARGEST_INTEGER - 1)" if value == -(2**63) else f"({value})" if value < 0 else str(int(value))
    if math.isfinite(value):
        return f"(real){value!r}"
    return "(INF - INF)" if math.isnan(value) else "INF" if value > 0 else "(-INF)"
