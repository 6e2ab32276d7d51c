"""A warning points at the line of the user's that caused it."""

import pytest

import ebmdsl

RING = "output s[3] : 2\nparam w = 1\nfactor clash for i in 3: w * (s[i] == s[(i + 1) % 3])\nloss nll()"
DATA = [{"s": [0, 1, 0]}]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.marginals(DATA),
        lambda model: model.loss_and_grad(DATA),
        lambda model: model.evaluate(DATA),
        lambda model: model.fit(DATA, epochs=1),
    ],
)
def test_warnings_point_at_the_caller(call):
    with pytest.warns(ebmdsl.EbmWarning) as seen:
        call(ebmdsl.compile(source=RING, inference="loopy"))
    assert {(own.filename, own.lineno) for own in seen} == {(__file__, call.__code__.co_firstlineno)}
