"""Constants that are looked up by text, and comprehensions among templates."""

import gzip
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.data.formats.by_suffix import read_constant
from ebmdsl.errors import DataError, EbmWarning, UsageError

WORDS = "size T\ninput word[T] : text\noutput y : 2\n"
KEYS = st.text("abé <>", max_size=3)


def value_of(declaration, expression, words, **options):
    """The sum of an expression over the words."""
    source = f"{WORDS}{declaration}\nfactor f for t in T: y * ({expression})"
    model = ebmdsl.compile(source=source, backend="numpy", dtype="float64", **options)
    return model.energy([{"word": words, "y": 1}])[0]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.dictionaries(KEYS | st.just("<unk>"), st.integers(-9, 9), min_size=1), st.lists(KEYS, max_size=80))
def test_tables_agree_with_dicts(table, words):
    expected = [table.get(word, table.get("<unk>", 0)) for word in words]
    for kind in ("int", "real"):
        assert value_of(f"const m[text] : {kind}", "m[word[t]]", words, consts={"m": table}) == sum(expected)
    assert value_of(f"const m[text] : int = {table!r}", "m[word[t]]", words) == sum(expected)
    vectors = {key: [value, 0.1 * value] for key, value in table.items()}
    found = value_of("const m[text] : real[2]", "m[word[t]] @ [1, 10] + m[word][t, 0]", words, consts={"m": vectors})
    assert found == pytest.approx(3 * sum(expected))
    texts = {key: "x" * abs(value) for key, value in table.items()}
    assert value_of("const m[text] : text", "len(m[word[t]])", words, consts={"m": texts}) == sum(map(abs, expected))
    members = sum(word in table for word in words)
    assert value_of("const m[text] : int", "word[t] in m", words, consts={"m": table}) == members
    assert value_of("const m", "word[t] not in m", words, consts={"m": set(table)}) == len(words) - members
    assert value_of(f"const m = {list(table)!r}", "word[t] in m", words) == members


def test_a_part_of_a_list_is_searched_alone():
    assert value_of('const m = ["a", "b", "c"]', "word[t] in m[:2]", ["a", "c", "b"]) == 2


def test_a_label_is_looked_up_by_its_name():
    model = ebmdsl.compile(source='domain D = {a, b}\noutput y : D\nconst m[text] : real = {"b": -2}\nfactor f: m[y]')
    assert model.predict([{}])[0] == {"y": "b"}


def test_the_work_of_a_query_does_not_grow_with_the_table():
    names = [f"name{n}" for n in range(5000)]
    source = f"{WORDS}const names\nconst m[text] : text\nfactor f for t in T: y * (word[t] in names) * len(m[word[t]])"
    model = ebmdsl.compile(source=source, consts={"names": names, "m": dict(zip(names, names, strict=True))})
    data = model.read([{"word": ["name7", "other"], "y": 1}])
    assert model.energy(data)[0] == 5
    assert len(model.engine.prepare(data, uses_labels=True).batch.pool.strings) < 10


TAGGER = """
domain Tag = {O, X}
size T
input word[T] : text
output tag[T] : Tag
const names
const cluster[text] : text
const vector[text] : real[2]
features f[t in T] = {1, word[t] in names, cluster[word[t+d-1]] for d in 3}
sparse param W[f, Tag]
param V[Tag, 2] = normal(0.1)
param unknown[2] = normal(0.1)
factor emit for t in T: dot(f[t], W[:, tag[t]])
factor embed for t in T: dot(V[tag[t]], vector[word[t]] if word[t] in vector else unknown)
loss nll()
regularizer 0.01 * (sqnorm(W) + sqnorm(V) + sqnorm(unknown))
"""


def test_a_trained_file_holds_its_tables(tmp_path, backend):
    tables = {
        "names": "Oslo\nRome\n",
        "cluster": "01\tmon\t5\n01\ttue\t3\n",
        "vector": "cat 1 0\ndog 0.9 0.1\nthe 0 1\n",
    }
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    model = ebmdsl.compile(source=TAGGER, backend=backend, consts={name: tmp_path / name for name in tables})
    data = [
        {"word": [word], "tag": [tag]}
        for word, tag in zip(["Oslo", "mon", "cat", "the", "a", "b"], "XXXOOO", strict=True)
    ]
    model.fit(data)
    assert max(model.check_gradients(data).values()) < 1e-4
    model.save(tmp_path / "m.safetensors")
    for name in tables:
        (tmp_path / name).unlink()
    unseen = [{"word": [word]} for word in ("Rome", "tue", "dog", "of")]
    for opened in (ebmdsl.load(tmp_path / "m.safetensors", backend), pickle.loads(pickle.dumps(model))):
        assert [answer["tag"] for answer in opened.predict(unseen)] == [["X"], ["X"], ["X"], ["O"]]
    assert "a table from 3 keys to real[2]" in str(model.inspect())


def table_in(path, kind):
    source = f"const m[text] : {kind}\noutput y : 2"
    table = ebmdsl.compile(source=source, backend="numpy", consts={"m": str(path)}).engine.constants["m"]
    return dict(zip(table.keys, table.values.tolist(), strict=True))


VECTORS = {"the": [0.5, -1], "New York": [2, 0.25], "a\xa0b": [0, 1]}
CLUSTERS = {"word": "01", "New York": "01", "7": "001"}


@pytest.mark.parametrize(
    ("name", "text", "kind", "expected"),
    [
        ("v.txt", "the 0.5 -1\nNew York 2 .25\na\xa0b 0 1", "real[2]", VECTORS),
        ("v.vec", "\ufeff3 2\r\nthe 0.5 -1 \r\nNew York 2 .25 \r\n\r\na\xa0b 0 1 \r\n", "real[2]", VECTORS),
        ("v.txt.gz", "the\t0.5 -1\nNew York\t2 .25\na\xa0b\t0 1\n", "real[2]", VECTORS),
        ("v.csv", 'word;x;y\nthe;0,5;-1\n"New York";2;0,25\na\xa0b;0;1\n', "real[2]", VECTORS),
        ("paths", "01\tword\t9\n01\tNew York\t3\n001\t7\t1\n", "text", CLUSTERS),
        ("c.tsv", "word\t01\nNew York\t01\n7\t001\n", "text", CLUSTERS),
        ("c.csv", "Word,cluster\nword,01\nNew York,01\n7,001\n", "text", CLUSTERS),
        ("c.tsv", "word\tNOUN\ncat\tNOUN\n", "text", {"word": "NOUN", "cat": "NOUN"}),
        ("c.json", '{"word": "01", "New York": "01", "7": "001"}', "text", CLUSTERS),
        ("n.txt", "12 3\nnot good  -2\n12 3\n", "int", {"12": 3, "not good": -2}),
        ("c.csv", "sep=;\nword;cluster;\nword;01;\n;;\nNew York;01;\n7;001;\n;;\n", "text", CLUSTERS),
        ("c.csv", 'a,\n",",b\n', "text", {"a": "", ",": "b"}),
        ("v.csv", "word,0,1,\nthe,0.5,-1,\nNew York,2,0.25,\na\xa0b,0,1,\n", "real[2]", VECTORS),
        ("v.txt", "word 0 1\nthe 1 0\n", "real[2]", {"word": [0, 1], "the": [1, 0]}),
        ("r.txt", "good 0.1\n", "real", {"good": 0.1}),
    ],
)
def test_files(tmp_path, name, text, kind, expected):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    assert table_in(tmp_path / name, kind) == expected


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ("\n", "text", "this file is empty"),
        ("a 1 2\nb 1\n", "real[2]", ":2: expected a key and 2 numbers, but 1 follow"),
        ("a 1 2\nb 1 2 3\n", "real[2]", ":2: expected a key and 2 numbers, but 3 follow"),
        ("a 1 2\nb 1 nan\n", "real[2]", ":2: expected finite numbers"),
        ("a 1.5\n", "int", ":1: expected a whole number"),
        ("New York LOC\n", "text", "put a tab between"),
        ("3 2\na 1 2\nb 1 2\n", "real[2]", "promises 3 words, but 2 follow"),
    ],
)
def test_faulty_files(tmp_path, text, kind, message):
    (tmp_path / "m.txt").write_text(text)
    with pytest.raises(DataError, match=message):
        table_in(tmp_path / "m.txt", kind)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.csv", "Word classes,\n,\nword,class\ncat,N\nsat,V\n"),
        ("m.csv", '"Classes, of words";\ncat;N\nsat;V\n'),
        ("m.tsv", "Word classes\ncat\tN\nsat\tV\n"),
    ],
)
def test_a_title_above_a_map_is_no_key(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.warns(EbmWarning, match=":1: what stands above line . has no value"):
        table = read_constant(tmp_path / name, "text")
    assert dict(zip(table.keys, table.values, strict=True)) == {"cat": "N", "sat": "V"}


@pytest.mark.parametrize(
    "entries",
    ["w[i + j] for i in 2, j in 3 if i < j", "w[i + j] for i in 2 if (i < 2), j in 3 if i < j if j for k in 1"],
)
def test_in_braces_a_comma_may_part_loops_that_have_conditions(entries):
    def templates(text):
        source = f"input w[4] : text\noutput y : 2\nfeatures f = {{1, {text}, w[3]}}\nfactor g: y"
        return [entry for entry, _ in ebmdsl.compile(source=source).compilation.graph.features[0].entries]

    assert templates(entries) == ["1", "w[0 + 1]", "w[0 + 2]", "w[1 + 2]", "w[3]"]
    with pytest.raises(ebmdsl.ModelError, match="this 'if' has no 'else'"):
        templates("w[0] if 1")


def test_a_header_with_the_words_last_gets_a_warning(tmp_path):
    (tmp_path / "m.csv").write_text("cluster,word\n01,a\n")
    with pytest.warns(EbmWarning, match=":1: this looks like a header with 'word' last"):
        table_in(tmp_path / "m.csv", "text")


@pytest.mark.parametrize(
    ("name", "text", "has_name"),
    [
        ("s.txt", "name\nNew York\na, b\n42\n", True),
        ("s.csv", '"Name"\n"New York"\n"a, b"\n"42"\n', False),
        ("s.csv", "sep=;\nname;\nNew York;\n;\na, b;\n42;\n", False),
        ("s.tsv", "name\nNew York\t\na, b\n42\n", False),
    ],
)
@pytest.mark.parametrize("declaration", ["const m", 'const m = ["x"]'])
def test_the_file_of_a_set(tmp_path, name, text, has_name, declaration):
    (path := tmp_path / name).write_text(text)
    words = ["New York", "a, b", "42", "New", "name", "Name"]
    assert value_of(declaration, "2**t * (word[t] in m)", words, consts={"m": path}) == 7 + 16 * has_name


@pytest.mark.parametrize(("name", "text"), [("s.txt", "a\nParis\tLOC\n"), ("s.csv", "a\nParis,3\n")])
def test_a_set_has_one_column(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(DataError, match=":2: a set has one entry a line, but this line has 2 cells"):
        value_of("const m", "word[t] in m", [], consts={"m": path})


def test_a_set_of_numbers(tmp_path):
    (path := tmp_path / "s.csv").write_text("1\n3\n")
    assert value_of("const m", "len(word[t]) in m", ["a", "bb", "ccc"], consts={"m": path}) == 2
    assert value_of('const m = [""]', "word[t] in m", ["1", "2"], consts={"m": path}) == 1
    with pytest.raises(ebmdsl.ModelError, match="reads a file of numbers as text"):
        value_of("const m", "word[t] in m", [], consts={"m": path})
    path.write_text("1\n1.50\n")
    assert value_of('const m = [""]', "2**t * (word[t] in m)", ["1", "1.50", "1.5"], consts={"m": path}) == 3


@pytest.mark.parametrize("expression", ["word[t] in m", "word[t] in m[:2]", "word[t] == m[t]"])
def test_numbers_that_are_given_for_texts_become_texts(expression):
    assert value_of('const m = [""]', expression, ["10", "3", "x"], consts={"m": [10, 3, 7]}) == 2


def test_a_files_name_does_not_pass_for_a_set(tmp_path):
    (path := tmp_path / "s.txt").write_text("Paris\n")
    with pytest.raises(UsageError, match="--set m=@FILE"):
        value_of("const m", "word[t] in m", [], consts={"m": str(path)})
    with pytest.warns(EbmWarning, match="finds substrings"):
        assert value_of("const m", "word[t] in m", ["a", "b"], consts={"m": "aeiou"}) == 1
    assert value_of('const m = ""', "word[t] in m", ["a", "b"], consts={"m": "aeiou"}) == 1


def test_a_key_that_comes_again_keeps_its_first_value(tmp_path):
    (tmp_path / "m.txt").write_text("a 1\nb 2\na 3\n")
    with pytest.warns(EbmWarning, match=":3: 'a' has had another value"):
        assert table_in(tmp_path / "m.txt", "int") == {"a": 1, "b": 2}


@pytest.mark.parametrize(
    ("declaration", "value", "message"),
    [
        ("const m[text] : real[3]", {"a": [1, 2]}, r"to real\[3\], but the given values are real\[2\]|are int\[2\]"),
        ("const m[text] : int", {"a": "b"}, "the given values are text"),
        ("const m[text] : int", [1, 2], "give it a dict"),
        ("const m[text] : real", {"a": np.inf}, "finite"),
        ("const m[text] : real", {1: 2}, "all strings"),
        ("const m", {"a": 1}, "declare it as in"),
    ],
)
def test_faulty_values(declaration, value, message):
    with pytest.raises(UsageError, match=message):
        ebmdsl.compile(source=f"{declaration}\noutput y : 2", consts={"m": value})


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("word[t+d-1] for d in 3", "word[t+0-1], word[t+1-1], word[t+2-1]"),
        ("1, (word[t+d] for d in 3 if d != 1), word[t] in m", "1, word[t+0], word[t+2], word[t] in m"),
        ("(word[t+d], prefix(word[t], n)) for d in 3, n in d", "(word[t+1], prefix(word[t], 0)), "
         "(word[t+2], prefix(word[t], 0)), (word[t+2], prefix(word[t], 1))"),
        ("word[t] == name(k) for k in K, 1", "word[t] == name('ab'), word[t] == name('c'), 1"),
    ],
)  # fmt: skip
def test_a_comprehension_is_its_templates_written_out(short, long):
    def features(templates):
        source = f'{WORDS}domain K = {{ab, c}}\nconst m = ["c"]\nfeatures f[t in T] = {{{templates}}}\nparam W[f]\n'
        model = ebmdsl.compile(source=f"{source}factor g for t in T: y * dot(f[t], W)\nloss nll()", backend="numpy")
        model.fit([{"word": ["ab", "c", "de"], "y": 1}, {"word": ["c"], "y": 0}], epochs=1)
        return model.vocabulary("f")

    assert features(short) == features(long)
