"""The operations of the compiler's two languages: scalar expressions, and tensors over a whole batch.

`semantics/expr.py` describes the operands of scalar expressions. `ir/tensor.py` describes those of tensors, and
`ir/verify.py` checks them.
"""

from enum import StrEnum, auto


class Op(StrEnum):
    """An operation. The value of an elementwise one is the name of its function in `backends/ops.py` or NumPy."""

    # Elementwise, in both languages.
    ABS = auto()
    ADD = auto()
    BITWISE_AND = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    COS = auto()
    DIVIDE = auto()
    EQUAL = auto()
    EXP = auto()
    FLOOR = auto()
    FLOOR_DIVIDE = auto()
    LEFT_SHIFT = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    LOG = auto()
    LOGADDEXP = auto()
    LOGICAL_NOT = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    MOD = auto()
    MULTIPLY = auto()
    NEGATIVE = auto()
    NOT_EQUAL = auto()
    POWER = auto()
    RELU = auto()
    RIGHT_SHIFT = auto()
    SIGMOID = auto()
    SIGN = auto()
    SIN = auto()
    SOFTPLUS = auto()
    SQRT = auto()
    SUBTRACT = auto()
    TANH = auto()
    TIMES = auto()  # a product in which 0 wins over inf and NaN

    # Others that both languages have.
    CONST = auto()
    QUERY = auto()
    TO_INT = "int"
    TO_REAL = "real"
    SUM = auto()
    MIN = auto()
    LOGSUMEXP = auto()
    CONVOLVE = auto()
    POOL = auto()
    INVERSE = auto()
    LOGDET = auto()

    # Only in scalar expressions.
    INDEX = auto()
    SIZE = auto()
    EXTENT = auto()
    READ = auto()
    VARIABLE = auto()
    LABEL_COUNT = auto()
    LABEL_NAME = auto()
    LABEL_PLACE = auto()
    LABEL_VALUE = auto()
    WITHIN = auto()
    ENSURE = auto()
    IF = auto()
    ARRAY = auto()
    ELEMENT = auto()
    TEXT = auto()
    LISTED = auto()
    LOOKUP = auto()
    MARK = auto()

    # Only in tensors.
    PARAM = auto()
    INPUT = auto()
    ENTRIES = auto()
    ENTRY_COUNT = auto()
    POINTS = auto()
    POINT_COUNT = auto()
    COTANGENT = auto()
    CALL = auto()
    MAP = auto()
    MEMBER = auto()
    IOTA = auto()
    WHERE = auto()
    RELABEL = auto()
    ARRANGE = auto()
    GATHER = auto()
    SCATTER = auto()
    SEGMENT_SUM = auto()
    SEGMENT_MIN = auto()
    SEGMENT_LOGSUMEXP = auto()
    PREFIX_SUM = auto()
    SUFFIX_SUM = auto()
    CONTRACT = auto()
    CONTRACT_COTANGENT = auto()
    FEATURE_PRODUCT = auto()
    CONVOLVE_FOR_IMAGES = auto()
    CONVOLVE_FOR_WEIGHTS = auto()
    POOL_FOR_IMAGES = auto()
    POOL_FOR_COTANGENT = auto()
    TO_DEVICE = auto()
    TO_HOST = auto()
    LOOPS = auto()
    SLICED = auto()
    ARGUMENT = auto()


# Elementwise operations, each with its number of operands. These take and give real numbers.
REAL_FUNCTIONS = {
    **dict.fromkeys((Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIN, Op.COS), 1),
    **dict.fromkeys((Op.SIGMOID, Op.SOFTPLUS, Op.RELU), 1),
    **dict.fromkeys((Op.DIVIDE, Op.LOGADDEXP, Op.TIMES), 2),
}
# These take tens of instructions each.
TRANSCENDENTAL = (Op.EXP, Op.LOG, Op.TANH, Op.SIN, Op.COS, Op.SIGMOID, Op.SOFTPLUS, Op.LOGADDEXP)
# These give the kind of their operands.
ARITHMETIC = {
    **dict.fromkeys((Op.NEGATIVE, Op.ABS, Op.SIGN, Op.FLOOR), 1),
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.POWER, Op.FLOOR_DIVIDE, Op.MOD, Op.MINIMUM, Op.MAXIMUM), 2),
    **dict.fromkeys((Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR, Op.LEFT_SHIFT, Op.RIGHT_SHIFT), 2),
}
COMPARISONS = (Op.LESS, Op.LESS_EQUAL, Op.EQUAL, Op.NOT_EQUAL)
# These give booleans.
PREDICATES = {Op.LOGICAL_NOT: 1, **dict.fromkeys(COMPARISONS, 2)}
ELEMENTWISE_ARITY = REAL_FUNCTIONS | ARITHMETIC | PREDICATES

REDUCTIONS = (Op.SUM, Op.MIN, Op.LOGSUMEXP)
CONTRACTIONS = (Op.CONTRACT, Op.CONTRACT_COTANGENT)
# The multiple of each operand in the operations that only add and subtract.
SIGNS = {Op.ADD: (1, 1), Op.SUBTRACT: (1, -1), Op.NEGATIVE: (-1,)}
SCANS = (Op.PREFIX_SUM, Op.SUFFIX_SUM)
# For each, the reduction of a ragged axis to its parent.
SEGMENT_REDUCTIONS = {Op.SUM: Op.SEGMENT_SUM, Op.MIN: Op.SEGMENT_MIN, Op.LOGSUMEXP: Op.SEGMENT_LOGSUMEXP}
