"""The verifier of the IR, on functions that break one rule each."""

import dataclasses

import pytest

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.autodiff import PARTIALS, PULLBACKS, differentiate
from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import Constant, Name, Position, Scatter, SlicedFunction, Stage, Tensor
from ebmdsl.compiler.ir.verify import SIGNATURES, MalformedIRError, verify
from ebmdsl.compiler.operations import Op


class Parts:
    """Well-formed tensors: a parameter w[i, j], an input x[t, j], and an input k[t] of integers."""

    def __init__(self):
        b = self.b = Builder()
        self.i, self.j = b.axis("i", "i", b.const(2)), b.axis("j", "j", b.const(3))
        self.t, _ = b.expand(b.samples, b.call("batch.size", "T", axes=[b.samples]), "t")
        self.w = b.make(Op.PARAM, (), [self.i, self.j], "real", Name("w"))
        self.x = b.make(Op.INPUT, (), [self.t, self.j], "real", Name("x"))
        self.k = b.make(Op.INPUT, (), [self.t], "int", Name("k"))

    def function(self, *values, **fields):
        return ArrayFunction(self.b, **{"fixed": [], "values": values, "value_names": ["v"] * len(values), **fields})

    def energy(self):
        b = self.b
        scores = b.contract(b.apply(Op.TANH, b.gather(self.w, [self.k])), self.x, [self.j])
        return self.function(b.reduce_segments(Op.SUM, scores, self.t))


def tensor(op, args, axes, kind="real", attributes=None):
    return Tensor(op, tuple(args), attributes, tuple(axes), kind)


def sliced(p, passed, inner=None):
    argument = tensor(Op.ARGUMENT, [], p.x.axes)
    function = SlicedFunction((argument,), 1, inner or tensor(Op.SUM, [argument], [p.t]))
    return tensor(Op.SLICED, [passed], [p.t], attributes=function)


MALFORMED = [
    ("no operation on tensors", lambda p: tensor(Op.IF, [p.k, p.x, p.x], p.x.axes)),
    ("no operation on tensors", lambda p: tensor("exp", [p.x], p.x.axes)),
    ("cannot have 1 operands", lambda p: tensor(Op.ADD, [p.x], p.x.axes)),
    ("cannot have 2 operands", lambda p: tensor(Op.EXP, [p.x, p.x], p.x.axes)),
    ("of the class Name", lambda p: tensor(Op.PARAM, [], [p.i], attributes="w")),
    ("of the class Position", lambda p: tensor(Op.QUERY, [], [p.b.samples], attributes=Scatter(0))),
    ("of the class NoneType", lambda p: tensor(Op.EXP, [p.x], p.x.axes, attributes=Name("x"))),
    ("cannot be of the kind real", lambda p: tensor(Op.LESS, [p.x, p.x], p.x.axes)),
    ("needs operands of the kind real", lambda p: tensor(Op.ADD, [p.x, p.k], p.x.axes)),
    ("needs operands of the kind real", lambda p: tensor(Op.LESS, [p.x, p.k], p.x.axes, "bool")),
    ("value of another kind", lambda p: tensor(Op.CONST, [], [], attributes=Constant(1))),
    ("boolean condition", lambda p: tensor(Op.WHERE, [p.k, p.x, p.x], p.x.axes)),
    ("kind of its operand", lambda p: tensor(Op.TO_DEVICE, [p.k], p.k.axes)),
    ("must be a scalar", lambda p: tensor(Op.CONST, [], [p.i], attributes=Constant(1.0))),
    ("an axis twice", lambda p: tensor(Op.RELABEL, [p.w], [p.i, p.i])),
    ("more than one ragged axis", lambda p: tensor(Op.RELABEL, [p.x], [p.t, p.b.samples])),
    ("as many axes", lambda p: tensor(Op.RELABEL, [p.w], [p.i])),
    ("exactly the axes", lambda p: tensor(Op.ADD, [p.w, p.x], p.x.axes)),
    ("in their order", lambda p: tensor(Op.TO_HOST, [p.w], [p.j, p.i])),
    ("drops an axis", lambda p: tensor(Op.ARRANGE, [p.w], [p.i])),
    ("length for each", lambda p: tensor(Op.ARRANGE, [p.x], [p.t, p.i, p.j])),
    ("length for each", lambda p: tensor(Op.IOTA, [p.k], [p.i], "int")),
    ("integer indices", lambda p: tensor(Op.GATHER, [p.w, p.b.cast(p.k, "real")], [p.t, p.j])),
    ("more indices", lambda p: tensor(Op.GATHER, [p.w, p.k, p.k, p.k], [p.t])),
    ("axes of its indices", lambda p: tensor(Op.GATHER, [p.w, p.k], [p.t, p.i])),
    ("length for each", lambda p: tensor(Op.SCATTER, [p.x, p.k, p.i.length, p.j.length], p.w.axes, "real", Scatter(2))),
    ("must drop some axes", lambda p: tensor(Op.SUM, [p.w], p.w.axes)),
    ("must drop some axes", lambda p: tensor(Op.MIN, [p.w], [p.t])),
    ("to its parent", lambda p: tensor(Op.SEGMENT_SUM, [p.x, p.t.counts], p.x.axes)),
    ("count for each segment", lambda p: tensor(Op.SEGMENT_SUM, [p.x, p.k], [p.b.samples, p.j])),
    ("only one operand has", lambda p: tensor(Op.CONTRACT, [p.x, p.w], [p.t])),
    ("neither operand has", lambda p: tensor(Op.CONTRACT, [p.w, p.w], [p.t])),
    ("not among the function's arguments", lambda p: tensor(Op.QUERY, [], [p.b.samples], attributes=Position(0))),
    ("passes other arguments", lambda p: sliced(p, p.w)),
    ("not among the function's arguments", lambda p: sliced(p, p.x, tensor(Op.ARGUMENT, [], [p.t]))),
]


def test_well_formed_functions_pass():
    p = Parts()
    for function in (p.energy(), differentiate(p.energy()), p.function(sliced(p, p.x))):
        verify(function)
    assert list(differentiate(p.energy()).leaf_gradients) == [p.w]


@pytest.mark.parametrize(("problem", "make"), MALFORMED)
def test_a_malformed_tensor_is_found_below_a_result(problem, make):
    p = Parts()
    with pytest.raises(MalformedIRError, match=problem):
        verify(p.function(p.b.call("np.copy", make(p))))


def test_a_stage_must_follow_from_the_operands():
    p = Parts()
    result = p.b.apply(Op.EXP, p.w)
    result.stage = Stage.BATCH
    with pytest.raises(MalformedIRError, match="stage of its operands"):
        verify(p.function(result))


@pytest.mark.parametrize(
    ("problem", "change"),
    [
        ("the batch alone does not decide it", lambda p, f: {"fixed": [p.w]}),
        ("known only later", lambda p, f: {"checks": [f.leaf_gradients[p.w]]}),
        ("lacks the axes of its value", lambda p, f: {"values": [p.w]}),
        ("whose gradient it is", lambda p, f: {"leaf_gradients": {p.w: f.cotangents[0]}}),
        ("not among the function's arguments", lambda p, f: {"cotangents": []}),
    ],
)
def test_a_result_must_fit_its_place(problem, change):
    p = Parts()
    function = differentiate(p.energy())
    with pytest.raises(MalformedIRError, match=problem):
        verify(dataclasses.replace(function, **change(p, function)))


def test_every_differentiable_operation_has_a_signature():
    assert {*PARTIALS, *PULLBACKS} <= set(SIGNATURES)
