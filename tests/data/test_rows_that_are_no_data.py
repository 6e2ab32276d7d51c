"""Comments in column files, and totals and decimal marks in tables; each in a whole file and in pieces."""

import pytest

import ebmdsl
from ebmdsl.data.formats.reading import Reading
from tests.support.file_pieces import pieces_of

TAGGER = "domain Tag = auto\nsize T\ninput word[T] : text\noutput tag[T] : Tag\nfactor f for t in T: len(word[t])"
SHOPS = "input shop : text\ninput x : real\noutput y : real\nfactor f: (y - x - len(shop)) ** 2"
ROWS = "shop,x,y\nA,1,4\nB,2,7\nC,3,10\nD,4,13\n"


@pytest.fixture(params=[None, 1], ids=["whole", "pieces"])
def column(request, tmp_path):
    def read(source, name, text, field, **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        model = ebmdsl.compile(source=source, backend="numpy")
        parts = [piece.pack() for piece in pieces_of(model, tmp_path / name, Reading(**options), request.param)]
        assert [number for part in parts for number in part.numbers] == list(range(sum(map(len, parts))))
        columns = [part.columns[field] for part in parts if len(part)]
        if field == "word":
            return [coded.values[code] for coded in columns for code in coded.codes]
        return [value for values in columns for value in values.tolist()]

    return read


@pytest.mark.parametrize(
    ("text", "columns", "words"),
    [
        ("# id 1f\tdomain=en\na _ _ B\n\n# id 2\tdomain=en\n# _ _ O\n", "word,_,_,tag", ["a", "#"]),
        ("# newdoc id = 7\n# text = a\n1\ta\tB\t-\n\n# text = b\n1\tb c\tO\t-", "_,word,tag,_", ["a", "b c"]),
        ("# made by a script\n\n# a b\n# first one here\na O\n", None, ["a"]),
        ("#begin document (a); part 0\na O\n\n#end document\n", None, ["a"]),
        ("# # I-NP\n5 CD I-NP\n# # I-NP\n\n# # B-NP\n", "word,_,tag", ["#", "5", "#", "#"]),
        ("#tbt\tO\n#id\tO\n\n#\tO\n\n#a\tO\nb c\tO\n", None, ["#tbt", "#id", "#", "#a", "b c"]),
    ],
    ids=["MultiCoNER", "Universal NER", "free text", "CoNLL-2012", "CoNLL-2000", "hashtags"],
)
def test_comments_and_tokens_that_look_like_them(column, text, columns, words):
    assert column(TAGGER, "d.conll", text, "word", columns=columns) == words


@pytest.mark.parametrize("comment", ["# second", "# Second", "# 2"])
def test_a_comment_that_fits_the_columns(column, comment):
    text = f"a O\n\n{comment}\nb O\n"
    with pytest.warns(ebmdsl.EbmWarning, match="d.conll:3: .*--comments or --no-comments"):
        column(TAGGER, "d.conll", text, "word")
    assert column(TAGGER, "d.conll", text, "word", comments=True) == ["a", "b"]
    assert column(TAGGER, "d.conll", text, "word", comments=False) == ["a", "#", "b"]
    with pytest.raises(ebmdsl.DataError, match="d.conll:2: .* a comment must stand above its sentence"):
        column(TAGGER, "d.conll", "a O\n# in the middle\nb O\n", "word")


def test_comments_come_back_unchanged(tmp_path):
    (tmp_path / "d.conll").write_text("# id 1\na O\n")
    (piece,) = pieces_of(ebmdsl.compile(source=TAGGER, backend="numpy"), tmp_path / "d.conll", Reading())
    assert piece.with_answers([{"tag": ["B"]}]) == b"# id 1\na O B\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (ROWS + "Total,10,34\n", 6),
        (ROWS + "Summe:,10,\n\n", 6),
        (ROWS.replace("C,", "North total,3,11\nC,") + "South total,7,23\nGrand Total,10,34\n", 4),
    ],
)
def test_totals_that_add_up_are_left_out(column, text, line):
    with pytest.warns(ebmdsl.EbmWarning, match=f"d.csv:{line}: .* left out; .*--totals keep"):
        assert column(SHOPS, "d.csv", text, "x") == [1, 2, 3, 4]
    assert column(SHOPS, "d.csv", text, "x", totals="drop") == [1, 2, 3, 4]
    assert column(SHOPS, "d.csv", text, "x", totals="keep")[-1] == 10


@pytest.mark.parametrize("last", [",10,34", "Yhteensä,10,34", ",10,8.5"])
def test_a_last_row_that_adds_up_is_pointed_out(column, last):
    with pytest.warns(ebmdsl.EbmWarning, match="d.csv:6: .* read as data; .*--totals drop"):
        assert column(SHOPS, "d.csv", ROWS + last, "x") == [1, 2, 3, 4, 10]
    assert column(SHOPS, "d.csv", ROWS + last, "x", totals="drop") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "text", [ROWS + "Total,5,16\n", "shop,x,y\nA,1,2\nB,2,4\nC,3,6\n", "shop,x,y\n" + "A,0,0\n" * 9]
)
def test_ordinary_rows_are_no_totals(column, text):
    assert len(column(SHOPS, "d.csv", text, "x")) == text.count("\n") - 1


def test_only_the_columns_that_are_read_show_the_decimal_mark(column):
    assert column(SHOPS, "d.csv", 'shop,x,floors\nA,1.250,"2,3"\n', "x") == [1.25]
    with pytest.raises(ebmdsl.DataError, match="d.csv:2: .*--decimal"):
        column(SHOPS, "d.csv", 'shop,x,floors\nA,"1,250","2,3"\n', "x")


def test_a_decimal_mark_holds_for_the_whole_table(column):
    assert column(SHOPS, "d.tsv", "shop\tx\nA\t1,5\nB\t1,250\n", "x") == [1.5, 1.25]
    with pytest.raises(ebmdsl.DataError, match="d.tsv:2: .*1.250.*--decimal"):
        column(SHOPS, "d.tsv", "shop\tx\nA\t1.250\nB\t1,5\n", "x")
