"""Whole numbers give the right value or an error; they never wrap around."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ebmdsl

EXPRESSIONS = [
    "a * b",
    "a * a - b * b",
    "a + a + a + b",
    "a ** 3",
    "a << 20",
    "-a * b",
    "int(1.0 * a * b) // 4096",
    "sum([a, a, a, b])",
]
LARGE = st.sampled_from([0, 3, -7, 2**20, 2**31, -(2**32), 4_000_000_000, 2**43 - 1, 2**61, 2**62 - 1, 1 - 2**62])


def model_of(expression, **options):
    source = f"input a : int\ninput b : int\noutput y : 2\nfactor f: {expression}"
    return ebmdsl.compile(source=source, **options)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_a_result_is_right_or_refused(expression):
    model = model_of(expression)

    @given(LARGE, LARGE)
    def check(a, b):
        try:
            (energy,) = model.energy([{"a": a, "b": b}])
        except ebmdsl.DataError as error:
            assert "sample 0: <source>:4: a whole number passes 2^63" in str(error) and max(abs(a), abs(b)) > 2**20
        else:
            assert energy == pytest.approx(eval(expression), rel=1e-6)

    check()


def test_the_error_names_the_sample(any_backend):
    with pytest.raises(ebmdsl.DataError, match=r"sample 1: <source>:4: a whole number passes 2\^63"):
        model_of("y * (1000 - a * a)", backend=any_backend).predict({"a": [5, 4_000_000_000], "b": [0, 0]})


def test_a_guard_excuses_what_it_skips():
    model = model_of("sum(a ** k if a < 100 or k < 2 else 0 for k in 5)")
    assert model.energy({"a": [2, 2**40], "b": [0, 0]}).tolist() == pytest.approx([31, 2**40 + 1])


def test_constants_do_not_wrap():
    assert model_of("(1 << 70) + 2 ** 70 + a").energy([{"a": 0, "b": 0}])[0] == 2.0**71


def test_arithmetic_on_indices_needs_no_check():
    source = "size H, W\noutput y[H, W] : 9\nfactor f for i in H, j in W: (i * W + j) % 7 * y[i, j] ** 2"
    assert "2^63" not in ebmdsl.compile(source=source).compilation.source
