"""Names, completion and positions, on the bundled models and on models that are half typed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pygls.workspace import PositionCodec

from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import UsageError
from ebmdsl.lsp import rename
from ebmdsl.lsp.completion import completions
from ebmdsl.lsp.document import Document
from ebmdsl.lsp.hover import describe
from ebmdsl.lsp.planner import Planned
from tests.support.paths import ROOT

MODELS = {path.stem: path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("models/*.ebm"))}


def opened(text):
    return Document("m.ebm", text, PositionCodec())


def with_cursor(text):
    document = opened(text.replace("$", ""))
    return document, text.index("$")


@pytest.mark.parametrize("text", MODELS.values(), ids=MODELS)
def test_a_model_checks_alike_with_every_name_renamed(text):
    document, numbers = opened(text), {}
    for occurrence in sorted(document.bindings.occurrences, key=lambda found: -found.name.span.start):
        name, binder = occurrence
        assert binder is None or describe(document, occurrence, None)
        if binder and not isinstance(document.bindings.owners[binder], tree.Collection):
            text = f"{text[: name.span.start]}n{numbers.setdefault(binder, len(numbers))}{text[name.span.end :]}"
    before, after = document.analysis, opened(text).analysis
    assert len(after.diagnostics) == len(before.diagnostics), after.diagnostics
    assert before.graph is None or len(after.graph.terms) == len(before.graph.terms)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(list(MODELS.values())), st.randoms(use_true_random=False))
def test_a_model_that_is_being_edited_still_gets_answers(text, random):
    cut = random.randrange(len(text))
    typed = random.choice(["", "≤", "😀", "\r", "(", "\ufeff", "“a", "\nloss "])
    document = opened(text[:cut] + typed + text[cut + random.choice([0, 3, 9999]) :])
    assert all(item.label for item in completions(document, min(cut, len(document.source.text))))
    assert all(
        document.range(d.span).start <= document.range(d.span).end for d in document.analysis.diagnostics if d.span
    )
    for occurrence in document.bindings.occurrences:
        assert document.name_at(document.position(occurrence.name.span.start)) == occurrence
        assert occurrence.binder is None or describe(document, occurrence, Planned())


HEAD = "domain D = {a, b}\nsize T\ninput text[T] : text\noutput y[T] : D\n"


@pytest.mark.parametrize(
    ("text", "offered", "withheld"),
    [
        ("fa$", "factor", "sum"),
        ("latent z : $", "D real", "y sum"),
        ("cost c: truth.$", "y", "text"),
        ("loss min(E over w$", "wrong all", "y"),
        ("fn f(first, second = 2) = $", "first second y", "factor"),
        ("factor f: sum($ for k in T, j in k)", "k j a", "factor"),
        ("lattice p for t in T:\n  $", "arc node", "y"),
        ("# the $", "", "y sum"),
    ],
)
def test_completion_fits_the_place(text, offered, withheld):
    labels = {item.label for item in completions(*with_cursor(HEAD + text))}
    assert labels >= set(offered.split()) and labels.isdisjoint(withheld.split())


def renamed(text, new):
    document, offset = with_cursor(HEAD + text)
    spans, result = rename.places(document, document.name_at(document.position(offset))), document.source.text
    rename.require_same_meaning(document, spans, new)
    for span in reversed(spans):
        result = result[: span.start] + new + result[span.end :]
    return result


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("factor text: len($text[0])", "input N[T] : text\noutput y[T] : D\nfactor text: len(N[0])"),
        ("cost c for t in T: $y[t] != truth.y[t]  # y", "N[t] != truth.N[t]  # y"),
        ("fn f($k) = k + sum(k for k in k)\nlet v = f(k = 1)", "fn f(N) = N + sum(k for k in N)\nlet v = f(N = 1)"),
        ("lattice p for t in T:\n  arc t - $d for d in 2: d", "arc t - N for N in 2: N"),
    ],
)
def test_renaming_follows_scopes(text, expected):
    assert renamed(text, "N").endswith(expected)


@pytest.mark.parametrize(
    ("text", "new", "message"),
    [
        ("factor f: $sum(y)", "total", "only a name that the model declares"),
        ("factor f: y[0] == $a", "c", "is a label"),
        ("let $v = 1\nfactor f: v +", "w", "line 6 may use 'v'"),
        ("let $v = abs(1)", "abs", "already means"),
        ("let $v = 1", "T", "already means"),
        ("let $v = 1", "not", "already means"),
        ("let $v = 1", "a b", "not a name"),
    ],
)
def test_renames_that_would_change_the_model_are_refused(text, new, message):
    with pytest.raises(UsageError, match=message):
        renamed(text, new)
