"""What is too deep or too large is refused at once, by line; see docs/limits.md."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.compiler.semantics import limits
from ebmdsl.data import limits as memory_limits

HEAD = "size T\ninput x[T] : real\ninput n : int\noutput y : 3\nparam b[3] = 0.5\n"
SAMPLE = {"x": np.ones(2), "n": 3}


def doubling(first, step, count=40):
    return "\n".join([first, *(step.format(old=n, new=n + 1) for n in range(count))])


def energy(statements, **sample):
    return (
        ebmdsl.compile(source=HEAD + statements, backend="numpy", dtype="float64").predict([SAMPLE | sample])[0].energy
    )


TOO_LARGE_TO_CHECK = [
    ("factor f: " + "-" * 2000 + "b[y]", ":6:.*nested too deeply"),
    ("const c = " + "[" * 70 + "1" + "]" * 70, ":6:.*at most 48 axes"),
    (f"param W{[1] * 70}", ":6:.*at most 48 axes"),
    ("factor f: g40(b[y])\n" + doubling("fn g0(a) = a", "fn g{new}(a) = g{old}(a * 2) * g{old}(a + 1)"), ":6:.*steps"),
    ("factor f: g40(b[y])\n" + doubling("fn g0(a) = sin(a)", "fn g{new}(a) = g{old}(g{old}(a))"), ":6:.*steps"),
    ("factor f: h40\n" + doubling("let h0 = b[y]", "let h{new} = h{old} + h{old}"), ":6:.*more than 1000 terms"),
    (doubling("net n0 = dense(1)", "net n{new} = n{old} >> n{old}"), ":16:.*at most 1,000 layers"),
    (doubling("const c0 = [1, 2]", "const c{new} = [c{old}, c{old}]"), ":30:.*a list has at most"),
    (doubling("const c0 = 'ab'", "const c{new} = c{old} + c{old}"), ":30:.*a text of over"),
    ("param W[70000, 70000]", ":6:.*more than 4294967296 entries"),
    ("domain D = 100000000000", ":6:.*from 1 to 16777216"),
]


@pytest.mark.parametrize(("statements", "message"), TOO_LARGE_TO_CHECK, ids=[case[1] for case in TOO_LARGE_TO_CHECK])
def test_a_source_that_stands_for_too_much(monkeypatch, statements, message):
    monkeypatch.setattr(limits, "MOST_STEPS", 5000)  # the true limit takes a second to reach
    monkeypatch.setattr(limits, "STEPS_FOR_A_CHARACTER", 5)
    with pytest.raises(ebmdsl.ModelError, match=message):
        energy(statements)


def test_deep_and_shared_expressions_within_the_limits_are_right():
    assert energy("factor f: " + "(" * 300 + "b[y]" + ")" * 300) == 0.5
    assert energy("factor f: " + "abs(" * 100 + "b[y]" + ")" * 100) == 0.5
    squares = doubling("fn g0(a) = 2 * a", "fn g{new}(a) = g{old}(a) * g{old}(a)")
    assert energy(f"{squares}\nfactor f: g40(b[y]) + sum(g40(b[k] * x[0]) for k in 3)") == 4


@pytest.mark.parametrize(
    ("statements", "sample", "message"),
    [
        ("factor f: b[y] * sum(sin(i + j) for i in 1000000, j in 1000000)", {}, ":6: .*1,000,000 x 1,000,000 numbers"),
        ("latent z[2] : 1000000\nfactor f: z[0] == z[1]", {}, ":7: .*1,000,000 x 1,000,000 numbers"),
        ("latent z[T] : 16000000\nfactor f for t in T: z[t] * x[t]", {"x": np.ones(10**5)}, "sample 0: .*:7: "),
        ("factor f for i in n: b[y] * i", {"n": 10**11}, ":6: its loops have 100,000,000,000 steps"),
        ("factor f for j in 4096, i in n: b[y] * i", {"n": 2**52}, ":6: .* 18,446,744,073,709,551,616 steps"),
        ("factor f for t in T, u in T: b[y] * x[u]", {"x": np.ones(10**5)}, ":6: its loops have 10,000,000,000 steps"),
        ("latent z[100000, 100000] : 2", {}, "sample 0: latent 'z' has 10,000,000,000 elements"),
        ("latent z[T, T, T, T] : 2", {"x": np.ones(2**16)}, "latent 'z' has 18,446,744,073,709,551,616 elements"),
        ("lattice l for t in T, k in 100000 from (0, 0) to (1, 0):\n  arc (t-1, j) for j in 100000", {}, ":7: "),
        ("lattice l for t in T, k in T from (0, 0) to (1, 1):\n  arc (t-1, k-1)", {"x": np.ones(10**5)}, "lattice 'l'"),
    ],
)
def test_loops_and_arrays_that_cannot_fit(monkeypatch, statements, sample, message):
    monkeypatch.setattr(memory_limits, "memory_bytes", lambda: 64 << 30)
    with pytest.raises((ebmdsl.PlanError, ebmdsl.DataError), match=message):
        energy(statements, **sample)


def test_the_limit_follows_the_machine_s_memory(monkeypatch):
    table = "latent z[T] : 1000\nfactor f for t in T: z[t] * x[t]"
    monkeypatch.setattr(memory_limits, "memory_bytes", lambda: 32_000)
    assert energy(table) == 0
    with pytest.raises(ebmdsl.PlanError, match="the limit is 2,000 in float64"):
        energy(table, x=np.ones(3))
    with pytest.raises(ebmdsl.PlanError, match="parameter 'W' is an array of 3 x 667 numbers"):
        energy("param W[3, 667]")
