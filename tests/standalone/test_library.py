"""Standalone C on models that use each part of the language, on random ones, and on bad arguments and weights."""

import random
import sys
import unicodedata

import pytest

import ebmdsl
from ebmdsl.data.text import TEXT_OPERATIONS
from ebmdsl.standalone.c_text import c_string
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT
from tests.support.standalone import (
    SANITIZED,
    WARNINGS,
    Case,
    bundled,
    check,
    compiled,
    random_case,
    randomise,
    run,
)
from tests.support.standalone_stress import TAGGER, reader, stress_command, tagger, with_reals

CHUNKER = """
domain Kind = {N, V}
size T
input x[T] : real[Kind]
output chunk[T] : spans[Kind]
param A[Kind, Kind]
param length[3]
lattice segments for t in T + 1 from 0 to T:
  arc t-1
  arc t -> t+l+1 for l in 3, k in Kind emits k: x[t, k] + length[l] - 1
chunk = labels(compose(segments, ngram(A)))
"""
# Chains along the first of two axes, with as many values as a size has, beside latents that are summed out.
ROWS = """
size T, N
input x[T, N + 1] : real
output y[T, 2] : N + 1
output first : 3
latent z : 2
param a
param C[3, 2]
factor emit for t in T, n in 2: x[t, y[t, n]] * (n + 1.3)
factor link for t in T, n in 2: a * abs(y[t-1, n] - y[t, n])
factor mix: C[first, z]
loss nll()
"""
# Several links into each step, with energies that are too far apart for sums of probabilities.
SHARP = """
size T
input x[T] : real[10]
output y[T] : 10
param A[10, 10]
param B[10, 10]
factor emit for t in T: 400 * x[t, y[t]]
factor link for t in T: 500 * A[y[t+1], y[t]] + (x[t, 0] * B[y[t], y[t+1]] if t > 2 else 0)
forbid again for t in T: y[t-1] == y[t] or (y[t] == 3 and t == 2)
"""
PATHS = """
size T
input x[T] : real[2]
lattice steps for t in T + 1 from 0 to T:
  arc t -> t+l+1 for l in 2: x[t, l]
"""
# Only the data keeps this from setting an element twice, or never.
UNPROVEN = """
size T
input place[T] : T
output y[T] : 2
param w[2]
lattice walk for t in T + 1 from 0 to T:
  arc t-1 for k in 2 sets y[place[t-1]] = k: w[k] * t
"""
# Numbers find the labels that spell them, and no others.
SPELLED = """
domain Mark = {"--5", "5", "05", "0.5", 7}
input n : int
input x : real
output y : 2
param w[Mark, 2]
factor f: w[n, y] + 2 * w[x, y]
"""


def test_each_part_of_the_language_gives_pythons_answers(tmp_path):
    cases = [tagger(), reader(), with_reals(CHUNKER, "chunker", [(7, 2), (1, 2), (0, 2)])]
    cases.append(with_reals(ROWS, "rows", [(4, 11), (2, 1), (0, 2)]))
    cases.append(with_reals(SHARP, "sharp", [(6, 10), (1, 10)]))
    places = [[2, 0, 1], [0, 0, 1], list(range(70))[::-1]]
    cases.append(Case(randomise(compiled(UNPROVEN, "walker")), [{"T": len(p), "place": p} for p in places]))
    numbers = [{"n": 5, "x": 0.5}, {"n": 7, "x": 7.0}]
    cases.append(Case(randomise(compiled(SPELLED, "next")), numbers))
    cases.append(with_reals(PATHS, "paths", [(4, 2)]))
    cases[-1].model.latents = "sum"
    assert cases[3].model.latents == "sum"
    assert all(check(cases, tmp_path))


def test_answers_whose_hashes_collide_are_told_apart(tmp_path):
    cases = [reader(), with_reals(CHUNKER, "chunker", [(7, 2)]), with_reals(ROWS, "rows", [(3, 3)]), bundled("cky")]
    cases[2].model.latents = "min"
    check(cases, tmp_path, [*SANITIZED, "-DOUTPUT_HASH_MASK=0"])


def test_random_models_give_pythons_answers(tmp_path):
    seeds = {"discrete": (1,), "nets": (3,), "charts": (0, 2)}
    assert all(check([random_case(kind, seed) for kind, some in seeds.items() for seed in some], tmp_path))


@pytest.mark.parametrize("make", [tagger, reader])
def test_it_survives_damaged_weights_failing_allocations_and_threads(make, tmp_path):
    assert 30 < int(run([*stress_command(make(), tmp_path), "600", "0"])) < 525


def run_main(folder, sources, text, stdin=None):
    (main := folder / "main.c").write_text(text)
    run([*SANITIZED, *WARNINGS, main, *sources, "-lm", "-o", folder / "main"])
    return run([folder / "main"], folder, stdin)


def awkward_texts():
    """One of each run of characters that are alike, every one that has another case, and mixtures of the hard ones."""
    texts, last = [], None
    for character in (
        c for c in map(chr, range(1, sys.maxunicode)) if unicodedata.category(c) not in ("Cs", "Cn", "Co")
    ):
        kind = unicodedata.category(character), character.islower(), character.isupper(), character.isdigit()
        if character != "\n" and (kind != last or character.swapcase() != character):
            texts.append(f"{character}Σ" if len(texts) % 3 else f"AΣ{character}" if len(texts) % 2 else character)
        last = kind
    choose = random.Random(0).choices
    return texts + ["".join(choose("aZ7 .'Σσßİǅᾳʰ\u0301\u0345²Ⅳⓐ漢😀\U0010ffff\u0378", k=n % 7)) for n in range(1500)]


def test_the_functions_of_text_are_pythons(tmp_path):
    """It includes the library's source, and so can call them. Each is given a text, the one before, and numbers."""
    source = "input w : text\noutput y : 2\nfactor f: y * (lower(w) == w)"
    compiled(source, "words").write_c(tmp_path)
    calls = []
    for name, function in TEXT_OPERATIONS.items():
        choices = {"text": iter(["now", "before"]), "int": iter(["n % 11 - 5", "n % 13 - 6"])}
        call = f"text_{name}(call, {', '.join(next(choices[kind]) for kind in function.takes)})"
        calls.append(
            f"show(string_of(call, {call}));" if function.gives == "text" else f'printf("%d\\n", (int){call});'
        )
    texts = awkward_texts()
    found = run_main(
        tmp_path,
        [],
        f"""#include "words.c"
        static void show(String text) {{ printf("%.*s\\n", (int)text.length, text.at); }}
        int main(void) {{
          static char lines[2][99];
          words_model *model;
          if (words_load("words.weights", &model, NULL)) return 1;
          for (int n = 0; fgets(lines[n % 2], 99, stdin); n++) {{
            Call state = start_call(model, NULL), *call = &state;
            const char *line = lines[n % 2], *other = lines[1 - n % 2];
            const i64 now = intern(call, (String){{line, (i64)strcspn(line, "\\n")}});
            const i64 before = text_prefix(call, intern(call, (String){{other, (i64)strcspn(other, "\\n")}}), n % 3);
            {" ".join(calls)}
            end_call(call, NULL, NULL);
          }}
          return words_free(model), 0;
        }}""",
        "".join(f"{text}\n" for text in texts),
    )
    wanted = []
    for n, (now, before) in enumerate(zip(texts, ["", *texts], strict=False)):
        for function in TEXT_OPERATIONS.values():
            choices = {"text": iter([now, before[: n % 3]]), "int": iter([n % 11 - 5, n % 13 - 6])}
            value = function.apply(*(next(choices[kind]) for kind in function.takes))
            wanted.append(value if function.gives == "text" else str(int(value)))
    assert len(texts) > 5000
    assert [pair for pair in zip(found.split("\n")[:-1], wanted, strict=True) if pair[0] != pair[1]] == []


AWKWARD = """
model write   # so that the library's own `write_answer` must give way */ #include "missing.h"
domain Mark = {"\\"??/", "%s\\\\"}
size T, LANES
input class[T] : Mark
input größe[T - 1] : real
input int[T] : LANES
input errno : int
input w[T] : text
output energy[T] : Mark
factor f for t in T where t > 0: (energy[t] == class[t]) * log(größe[t-1]) + int[t] + errno + len(w[t])
forbid never: errno == 13
"""
GOOD = {
    "T": "2",
    "LANES_": "2",
    "class_": r'(const char *[]){"%s\\", "%s\\"}',
    "groe": "(double[]){2}",
    "int_": "(int64_t[]){0, 1}",
    "errno_": "0",
    "w": '(const char *[]){"a", "b"}',
}
BAD = [
    ({"T": "SIZE_MAX"}, "1 the size T is too large"),
    ({"T": "0"}, "1 input 'größe' would have an axis of length -1"),
    ({"class_": "NULL"}, "1 input 'class' is NULL"),
    ({"class_": '(const char *[]){"x", "y"}'}, "1 element 0 of input 'class' is not one of its labels"),
    ({"w": '(const char *[]){"a", NULL}'}, "1 element 1 of input 'w' is NULL"),
    *(
        ({"w": f'(const char *[]){{"a", "{text}"}}'}, "1 element 1 of input 'w' is not UTF-8")
        for text in (r"\xff", r"\xe2\x82", r"\xc0\x80", r"\xf4\x90\x80\x80", r"\x80")
    ),
    ({"groe": "(double[]){NAN}"}, "1 element 0 of input 'größe' is not finite"),
    ({"groe": "(double[]){-1}"}, "1 factor 'f' (<source>:11) has an energy that is NaN or -inf"),
    ({"int_": "(int64_t[]){0, 2}"}, "1 element 1 of input 'int' is 2, and not from 0 to 1"),
    ({"errno_": "INT64_MIN"}, f"1 element 0 of input 'errno' is {-(2**63)}, and not from {1 - 2**62} to {2**62 - 1}"),
    ({"errno_": "13"}, "2 every configuration has the energy inf, so this input has no answer"),
]
CALLS = [
    ("write_predict(NULL, &good, &answer, &error)", "1 the model is NULL"),
    ("write_predict(model, NULL, &answer, &error)", "1 the input is NULL"),
    ("write_predict(model, &good, NULL, &error)", "1 the result's address is NULL"),
    ("write_nbest(model, &good, 0, &answer, &count, &error)", "1 k is 1 or more"),
    ("write_free_energy(model, &good, NAN, &value, &error)", "1 beta is from 1e-30 to 1e30, or inf"),
    ("write_free_energy(model, &good, INFINITY, &value, &error)", "0 "),
    ('write_load("missing", &other, &error)', "4 missing: cannot open it (errno 2)"),
    ('write_load("write.h", &other, &error)', "4 these are no weights that ebmdsl wrote for C"),
    (
        'write_load("other/large.weights", &other, &error)',
        "4 these weights were written with another C file; build the one beside them",
    ),
    (
        "large_predict(large, &(large_input){100000}, &path, (large_error *)&error)",
        "3 the lattice has too many states",
    ),
]


def test_bad_arguments_give_a_status_and_a_message_whatever_the_names(tmp_path):
    _, source, example, *_ = ebmdsl.compile(source=AWKWARD, backend="numpy").write_c(tmp_path)
    large = "size N\nlattice grid for i in N, j in N from (0, 0) to (N-1, N-1):\n  arc (i-1, j)\n  arc (i, j-1)"
    other = compiled(large, "large").write_c(tmp_path / "other")[1]

    def literal(changes):
        return f"(write_input){{{', '.join(f'.{name} = {value}' for name, value in (GOOD | changes).items())}}}"

    calls = [*((f"write_predict(model, &{literal(changes)}, &answer, &error)", text) for changes, text in BAD), *CALLS]
    program = f"""#include <errno.h>
    #include <math.h>
    #include <stdio.h>
    #include "write.h"
    #include "other/large.h"
    int main(void) {{
      write_model *model, *other; write_answer *answer; write_error error; size_t count; double value; int status;
      large_model *large; large_answer *path;
      const write_input good = {literal({})};
      if (write_load("write.weights", &model, NULL) || large_load("other/large.weights", &large, NULL)) return 1;
      {" ".join(f'status = {call}; printf("%d %s", status, error.message), puts("");' for call, _ in calls)}
      if (write_nbest(model, &good, SIZE_MAX, &answer, &count, NULL)) return 1;
      printf("%d %s %g", (int)count, write_energy__labels[answer->energy_[1]], answer->energy);
      return write_free(answer), write_free(model), large_free(large), write_free(NULL), 0;
    }}"""
    assert run_main(tmp_path, [source, other], program).split("\n") == [*(text for _, text in calls), '4 "??/ 2']
    run(["cc", *WARNINGS, "-fsyntax-only", example])
    assert c_string('"??/') == r'"\042\077\077/"'


def test_the_command_writes_a_library_whose_example_reads_samples(tmp_path):
    line = f"compile {ROOT}/models/global_alignment.ebm --target c -o lib"
    assert "lib/global_alignment.weights" in run_ebmdsl(line, tmp_path).stdout
    run(["make", "CC=cc -Werror"], tmp_path / "lib")
    printed = run(["./global_alignment_example"], tmp_path / "lib", "\ufeff\r\n3 2\r\nW A C\nW C\n \n1 1 A A")
    assert printed == "partner: 1 0 2\npartner: 1\n"
    with pytest.raises(AssertionError, match="put a blank line between samples"):
        run(["./global_alignment_example"], tmp_path / "lib", "1 1 A A\n1 1 C C\n")
    run_ebmdsl(line, tmp_path)  # which may replace its own files
    (tmp_path / "lib/Makefile").write_text("all:")
    assert "did not write this file" in run_ebmdsl(line, tmp_path, status=1).stderr
    assert (tmp_path / "lib/Makefile").read_text() == "all:"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("input A : real[2, 2]\noutput y : 2\nfactor f: y * logdet(A)", "the operation 'logdet' has no C form"),
        ("size T\noutput y[T] : 100\nfactor f for t in T: y[t-5] == y[t]", "combinations of values a step"),
        (CHUNKER, "would need a search for the best 'chunk'; compile it with --latents min"),
    ],
)
def test_it_refuses_what_it_cannot_do_exactly(source, reason, tmp_path):
    model = compiled(source, "refused")
    model.latents = "sum"
    with pytest.raises(ebmdsl.PlanError, match=reason):
        model.write_c(tmp_path)


def test_weights_fit_a_library_with_other_values_but_not_with_other_labels(tmp_path):
    def stamp(labels, seed):
        source = f"domain D = {labels}\noutput y : D\nparam w[D]\nfactor f: w[y]"
        *_, weights = randomise(compiled(source, "same"), seed).write_c(tmp_path)
        return weights.read_bytes()[:16]

    assert stamp("{a, b}", 0) == stamp("{a, b}", 1) != stamp("{b, a}", 0)


def test_a_model_must_have_its_vocabulary(tmp_path):
    with pytest.raises(ebmdsl.UsageError, match="train it first"):
        compiled(TAGGER, "tagger").write_c(tmp_path)
