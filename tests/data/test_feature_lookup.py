"""Looking features up in C and in NumPy, against plain Python."""

import math
import pickle
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal

import ebmdsl
from ebmdsl.backends import c_compiler, ops
from ebmdsl.data.dataset import Coded, FeatureRows, Origin
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.data.packing import Packer
from ebmdsl.data.spans import Spans
from ebmdsl.data.text import MARKS
from ebmdsl.program.schema import Field, Schema
from ebmdsl.runtime import blocking
from tests.support.paths import ROOT

# Strings of every length around that of a slot's prefix, with awkward characters.
PIECES = ["a", "b", "aaaa", "a" * 9, "\0", "\n", "\u00e9", "\udc80", "\U0001f600"]
NAMES = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
IN_C, IN_NUMPY = 0, math.inf  # as the fewest strings for C
SCHEMA = Schema(("T",), (), (Field("x", "input", "features", ("T",)),), ())
EITHER = st.sampled_from([IN_C, IN_NUMPY])


def listed(rows):
    return [rows.ids[start:stop].tolist() for start, stop in zip(rows.starts, rows.starts[1:], strict=False)]


@given(st.lists(NAMES), EITHER)
def test_strings_are_numbered_as_they_first_occur(strings, strings_for_c):
    strings = strings + strings[::2]
    coded, expected = Spans.of(strings).coded(strings_for_c), Coded.of(strings)
    assert list(Spans.of(strings)) == strings and coded.values == expected.values
    assert_equal(coded.codes, expected.codes)


def test_the_table_of_strings_grows():
    strings = [f"word {n % 20_000}" for n in range(30_000)]
    assert_equal(Spans.of(strings).coded(IN_C).codes, np.arange(30_000) % 20_000)


@given(st.sets(NAMES), st.lists(st.lists(NAMES)), st.sampled_from([None, np.float32, np.float64]), EITHER)
def test_named_features_keep_the_known_ones_and_their_values(known, rows, dtype, strings_for_c):
    rows = [[*row, *sorted(known)[::2]] if row else row for row in rows * 3]
    features, names = NamedFeatures(sorted(known)), [name for row in rows for name in row]
    starts, coded = ops.starts(np.array(list(map(len, rows)), int)), Coded.of(names)
    scales = dtype and np.arange(len(names), dtype=dtype)
    for ids, strings in [(coded.codes, coded.values), (np.arange(len(names)), Spans.of(names))]:
        found = features.encode(FeatureRows(starts, ids, scales, strings), strings_for_c)
        assert listed(found) == [[features.names.index(name) for name in row if name in known] for row in rows]
        assert found.ids.dtype == np.int32
        assert_equal(found.scales, dtype and scales[[name in known for name in names]])


@given(st.integers(0, 999), st.lists(st.integers(1, 4), min_size=1, max_size=4), st.sampled_from([0, 1, 64, 150]))
def test_template_features_are_the_combinations_that_training_met(seed, part_counts, rows):
    random, signatures = np.random.default_rng(seed), [(f"t{n}", count) for n, count in enumerate(part_counts)]
    picks = [random.integers(3, size=count) for count in part_counts]  # so that templates share parts

    def data(words, count):
        strings = [*MARKS, *map(str, random.permutation(words))]
        usual = [n for n, string in enumerate(strings) if not string.isdigit()]
        arrays = list(random.choice(usual, size=(3, count)))
        parts = [[arrays[n] for n in chosen] for chosen in picks]
        names = [
            [f"t{n}=" + "|".join(strings[part[row]] for part in template) for n, template in enumerate(parts)]
            for row in range(count)
        ]
        return strings, [part for template in parts for part in template], names

    *training, met = data(list("abc"), random.choice([0, 40]))
    features, learned = TemplateFeatures.learn(signatures, *training)
    number_of = {name: number for number, name in enumerate(features.names)}
    assert listed(learned) == [[number_of[name] for name in row] for row in met]
    *test, names = data([*"bcde", *map(str, range(random.choice([0, 130])))], rows)
    expected = [[number_of[name] for name in row if name in number_of] for row in names]
    assert listed(features.encode(*test, IN_C)) == listed(features.encode(*test, IN_NUMPY)) == expected
    assert listed(pickle.loads(pickle.dumps(features)).encode(*test, IN_C)) == expected


VALUES = st.sampled_from([1, 1.0, True, False, -1, 0.1, 2.5, 2**70, 10**400, math.inf, np.float32(2), "a", None])
USES = NAMES | st.sampled_from(["x" * 100, b"a", None]) | st.tuples(NAMES, VALUES)


@settings(max_examples=200)
@given(st.lists(st.lists(USES, max_size=3) | st.lists(USES, max_size=3).map(tuple) | st.dictionaries(NAMES, VALUES)))
def test_c_reads_rows_as_python_does(rows):
    def read(strings_for_c):
        packer = Packer(SCHEMA, np.dtype(np.float32), Origin(), {}, strings_for_c=strings_for_c)
        try:
            column = packer.pack([{"x": rows}]).columns["x"]
        except ebmdsl.DataError as error:
            return str(error)
        return column.starts, column.ids, column.names, column.scales, getattr(column.scales, "dtype", None)

    assert_equal(read(IN_C), read(IN_NUMPY))


@pytest.mark.parametrize("name", ["chunk", "crfsuite"])
def test_queries_on_several_blocks_find_the_same_features_in_c(name, monkeypatch):
    random, results = np.random.default_rng(0), {}

    def sample(length):
        words, tags = (list(map(str, random.integers(count, size=length))) for count in (30, 3))
        return {"word": words, "pos": tags, "x": [[word, f"{word}!"] for word in words], "tag": tags, "y": tags}

    training, test = ([sample(length) for length in (3, 0, 9, 1, 70)] for _ in range(2))
    monkeypatch.setattr(blocking, "_BLOCK_BYTES", 600)
    for generate in ("never", "always"):
        monkeypatch.setenv("EBMDSL_GENERATE", generate)
        model = ebmdsl.compile(ROOT / f"models/{name}.ebm", threads=2)
        model.fit(training, epochs=0)
        model.params["W"] = np.random.default_rng(1).normal(size=model.params["W"].shape)
        found = [[answer.energy for answer in model.predict(test)], model.free_energy(test)]
        results[generate] = [*found, [ranks[0].energy for ranks in model.nbest(test, 2)], model.loss_and_grad(test)[0]]
    assert_allclose(np.hstack(results["always"]), np.hstack(results["never"]), rtol=1e-5)


def test_every_form_of_features_gives_the_same_answers_on_both_back_ends(monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    rows = [["a", "b"], [], ["b", "new", "c"]]
    forms = [
        rows,
        tuple(map(tuple, rows)),
        [dict.fromkeys(row, 1) for row in rows],
        [[(name, 1.0) for name in row] for row in rows],
        [["a", np.str_("b")], {}, {"b": True, "new": 7.5, "c": np.float32(1)}],
    ]
    energies = []
    for backend in ("c", "numpy"):
        model = ebmdsl.compile(ROOT / "models/crfsuite.ebm", backend=backend)
        model.fit([{"x": [["a", "b"], {"c": 2.5}, ["b"]], "y": ["p", "q", "q"]}], epochs=3)
        for x in forms:
            energies += [model.predict(data)[0].energy for data in ([{"x": x}], model.read([{"x": x}]))]
    assert_allclose(energies, energies[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["a", 3], r"x\[1\] holds 3: a feature is a name"),
        ({"a": "b"}, r"x\[1\] holds \('a', 'b'\)"),
        ({"a": 1, "b": np.nan}, r"x\[1\] feature 'b' is NaN"),
        ({"a": 10**400}, r"x\[1\] feature 'a' is 1000.*must be a number"),
        ("ab", r"x\[1\] is 'ab': it must be a list of names"),
    ],
)
@pytest.mark.parametrize("generate", ["always", "never"])
def test_a_bad_feature_is_named(row, message, generate, monkeypatch):
    monkeypatch.setenv("EBMDSL_GENERATE", generate)
    model = ebmdsl.compile(ROOT / "models/crfsuite.ebm")
    with pytest.raises(ebmdsl.DataError, match=f"sample 0: input {message}"):
        model.read([{"x": [type(row)(), row] if row != "ab" else [[], row]}])


def test_the_look_up_links_with_the_c_library_alone(tmp_path):
    (source := tmp_path / "alone.c").write_text(f'#include "{ROOT}/ebmdsl/data/features/lookup.h"\nint main(void) {{}}')
    subprocess.run([*c_compiler.find(), str(source), "-o", str(tmp_path / "alone")], check=True)
