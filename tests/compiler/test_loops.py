"""Generated loops, at the edges that random models seldom reach."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import ebmdsl
from ebmdsl.backends import loops
from ebmdsl.compiler.codegen.fused import c_comment
from tests.support.both_forms import assert_forms_agree, results
from tests.support.enumeration import randomise

pytestmark = [pytest.mark.usefixtures("generated"), pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")]

HEAD = "size T\ninput x[T] : real\ninput k[T] : int\ninput s : real\noutput y[T] : 3\nparam W[3]\nparam V[9]\n"
# float32 cannot hold these `x`, so they stay in float64.
SAMPLES = [
    {"x": [0.3, 0.7, 1.1], "k": [0, 1, 2], "s": 0.5, "y": [0, 1, 2]},
    {"x": [], "k": [], "s": 0.25, "y": []},
    {"x": [0.5 + 1e-12], "k": [0], "s": 1.5, "y": [0]},
]
LEAST = "min(tanh(V[j] * (k[t] + 0.3)) * W[y[t]] for j in 9)"


def both_back_ends(rules, **options):
    models = [ebmdsl.compile(source=HEAD + rules, backend=backend, **options) for backend in ("c", "numpy")]
    for model in models:
        randomise(model)
    return models


def assert_as_in_numpy(rules, loss="nll()", **options):
    model, reference = both_back_ends(f"{rules}\nloss {loss}")
    (objective, gradients), expected = (each.loss_and_grad(SAMPLES, **options) for each in (model, reference))
    assert_allclose(objective, expected[0], 1e-5)
    for name in model.params:
        assert_allclose(gradients[name], expected[1][name], 1e-4, 1e-6, err_msg=name)
    assert_forms_agree(model, SAMPLES, 1e-5)
    return model


@pytest.mark.parametrize(
    "body",
    [
        f"{LEAST} * (x[t] > 0.5)",
        f"{LEAST} if x[t] > 0.5 else V[int(3 * x[t])] * W[y[t]]",
        f"sum({LEAST} + 0.1 * m for m in int(3 * x[t]))",
    ],
)
def test_a_test_of_float64_data_keeps_its_digits_and_leaves_the_table_in_float32(body):
    assert_as_in_numpy(f"factor f for t in T: {body}")


def test_a_minimum_in_a_loss_has_its_gradient():
    assert_as_in_numpy("factor f for t in T: W[y[t]]", "nll() * min(tanh(V[j] * s) / 3 for j in 9)")


def test_ties_share_the_gradient_of_a_minimum():
    model, _ = both_back_ends("factor f for t in T: min(tanh(V[j] * x[t]) for j in 9) + 0 * y[t]")
    model.params["V"] = [-1, 0, 1, 1, 1, 1, 1, -1, -1]
    _, gradients = model.loss_and_grad([{"x": [1], "k": [0], "s": 0, "y": [0]}], "min(E over truth)")
    assert_allclose(gradients["V"], np.array([1, 0, 0, 0, 0, 0, 0, 1, 1]) / 3 / np.cosh(1) ** 2, 1e-5)


def test_a_choice_between_integers_has_64_bits():
    product = "(100000 if k[t] > 0 else 2) * (100000 if k[t] > 1 else 3)"
    assert_as_in_numpy(f"factor f for t in T: W[y[t]] * 1e-10 * ({product})")


def test_a_loop_up_to_the_larger_of_two_negative_numbers_is_empty():
    model = assert_as_in_numpy("factor f for t in T: y[t] * (1 + sum(V[0] * x[j] for j in max(T - 2, 2 * T - 5)))")
    model.params["V"] = np.ones(9)
    assert_allclose(model.energy([sample | {"y": [1] * len(sample["x"])} for sample in SAMPLES]), [3.9, 0, 1], 1e-6)


def test_guarded_reads_of_arrays_that_are_empty_in_every_sample():
    rules = "let h[t in T, u in T] = t\nfactor f: W[0] * (V[h[0, 0]] * x[0] + k[T - 1] if T > 0 else s)"
    model, _ = both_back_ends(rules)
    assert_forms_agree(model, SAMPLES[1:2] * 2, 1e-6)


def test_a_long_float32_sum_loses_no_digits():
    model, _ = both_back_ends("factor f: sum(W[0] * x[t] + W[1] for t in T)")
    model.params["W"], count = [0.1, 0.1, 0], 300_000
    found = results(
        model, [{"x": np.ones(count), "k": np.zeros(count, int), "s": 0}], model.engine.program.energy, True
    )
    assert found["value 0"].dtype == np.float32
    assert_allclose(found["value 0"], 0.2 * count, 2e-7)


@pytest.mark.parametrize(
    ("body", "k"),
    [
        ("V[k[t]] * W[y[t]]", 9),
        ("V[k[t]] * W[y[t]]", -1),
        ("x[t + k[t]] * W[y[t]]", 1),
        ("k[t] * k[t] * W[y[t]]", 2**40),
    ],
)
def test_a_failed_check_gives_the_message_of_the_numpy_form(body, k):
    messages = []
    for model in both_back_ends(f"factor f for t in T: {body}"):
        with pytest.raises(ebmdsl.DataError) as caught:
            model.predict([SAMPLES[2], SAMPLES[1], SAMPLES[2] | {"k": [k]}, SAMPLES[2]])
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and "<source>:8" in messages[0]


def test_threads_that_share_a_nest_give_the_same_numbers(monkeypatch):
    monkeypatch.setattr(loops, "_TURNS_A_THREAD", 1)
    model, _ = both_back_ends(f"factor f for t in T: x[t] * {LEAST}\nfactor g for t in T, u in T: x[u] * W[y[t]] ** 2")
    random = np.random.default_rng(0)
    samples = [{"x": random.normal(size=n), "k": random.integers(3, size=n), "s": 0} for n in (33, 0, 2, 17)]
    alone, *shared = (results(model, samples, model.engine.program.energy, True, threads) for threads in (1, 2, 5))
    assert_equal(shared, [alone, alone])


def test_a_nest_that_is_cut_into_several_calls_gives_the_same_numbers(monkeypatch):
    monkeypatch.setattr(loops, "_MOST_TURNS_A_CALL", 2)
    assert_as_in_numpy("factor f for t in T, u in T: tanh(V[k[t] + k[u]] * x[u] + W[y[t]])")


@given(st.lists(st.text("*/?\\ \n\r\0é\u2028a"), min_size=1, max_size=3))
def test_text_cannot_leave_its_comment(lines):
    comment = c_comment(*lines)
    assert comment.index("*/", 2) == len(comment) - 2 and "/*" not in comment[2:] and "??" not in comment
    assert all(line.isascii() and line.isprintable() and not line.endswith("\\") for line in comment.split("\n"))


def test_names_and_text_that_mean_something_in_c():
    source = """
        size int
        input for_[int] : real
        input INF[int] : text
        output é[int] : 3
        param real[3]
        param LANES[3]
        let part_1[parts in int] = tanh(for_[parts] * LANES[0])
        factor void for turn in int: (real[é[turn]] * part_1[turn]  # */ #error ???/ \\
            + LANES[é[turn]] * (INF[turn] == "*/ #error é /* ??/"))
    """
    model = ebmdsl.compile(source=source.replace("int", "i64").replace("real[", "vec["), backend="c")
    randomise(model)
    samples = [{"for_": [0.5, 2], "INF": ["a", "*/ #error é /* ??/"]}]
    assert_forms_agree(model, samples, 1e-6)
    assert model.predict(samples)[0].exact


def test_a_model_that_is_too_large_to_fuse_stays_on_numpy():
    model = assert_as_in_numpy("".join(f"factor f{n} for t in T: tanh(W[y[t]] * x[t] + {n})\n" for n in range(400)))
    assert "energy.c" not in model.compilation.fused_sources("c")
