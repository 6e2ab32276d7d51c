"""The scikit-learn estimator, under scikit-learn's own tools."""

import pickle

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("sklearn")  # `make test-gpu` collects this file without it
import pandas
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import ebmdsl
from ebmdsl.sklearn import Estimator, samples
from tests.support.paths import MODELS

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(90, 4))
Y = (X[:, :3] + 0.3 * RANDOM.normal(size=(90, 3))).argmax(1)
NAMED = """
const epochs = 1
domain Size = {small, medium, large}
input  x : real[2, 2]
output y : Size
param W[Size, 2, 2]
factor score: epochs * dot(W[y], x)
loss nll()
"""
RIDGE = """
input  x : real[4]
output y : real
param w[4]
param b
factor fit: (dot(w, x) + b - y) ** 2
loss energy_loss()
regularizer 0.1 * sqnorm(w)
"""
TEXTS = ["Ann met Bob", "Bob ran", "we met Ann Lee", "Cy Lee ran home", "they ran", "we met Cy"] * 2
SENTENCES = [[{"word": word.lower(), "title": word.istitle(), "bias": 1.0} for word in s.split()] for s in TEXTS]
TAGS = [["PER" if word.istitle() else "O" for word in text.split()] for text in TEXTS]
NEED_AN_EXACT_OPTIMUM = [f"check_sample_weight_equivalence_on_{form}_data" for form in ("dense", "sparse")]


def classifier(**options):
    return Estimator("multiclass", classes=3, inputs=4, **options)


@pytest.mark.filterwarnings("ignore:training changed no parameter")  # on a single class
@pytest.mark.parametrize(("model", "is_of_its_kind"), [("multiclass", is_classifier), ("least_squares", is_regressor)])
def test_it_passes_the_checks_of_scikit_learn(model, is_of_its_kind, monkeypatch):
    monkeypatch.setattr(ebmdsl.Model, "_advice", lambda *_: [])  # it only warns, and would be most of the time
    results = estimator_checks.check_estimator(Estimator(model), on_fail=None, on_skip=None)
    failed = {own["check_name"]: own["exception"] for own in results if own["status"] == "failed"}
    assert {name: error for name, error in failed.items() if name not in NEED_AN_EXACT_OPTIMUM} == {}
    assert is_of_its_kind(Estimator(model)) and sum(own["status"] == "passed" for own in results) > 50
    for name in NEED_AN_EXACT_OPTIMUM:
        getattr(estimator_checks, name)("Estimator", Estimator(model, decay=1.0, dtype="float64", tolerance=1e-14))


@pytest.mark.parametrize("names", [[0, 1, 2], [1, 2, 40], ["c", "a", "b"]])
def test_the_data_gives_the_columns_and_the_classes(names):
    y = np.array(names)[Y]
    ours = Estimator("multiclass", decay=1 / (2 * len(X)), dtype="float64", tolerance=1e-10).fit(X, y)
    theirs = LogisticRegression(tol=1e-10).fit(X, y)
    assert ours.classes_.tolist() == sorted(names) and ours.consts == {"decay": 1 / (2 * len(X))}
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-4)
    assert [own["y"] for own in ours.model_.predict({"x": X})] == theirs.predict(X).tolist()
    known = Y < 2
    resumed = Estimator("multiclass", start=ours.model_, epochs=0).fit(X[known], pandas.Categorical(y[known]))
    assert resumed.predict_proba(X) == pytest.approx(ours.predict_proba(X), abs=1e-5)
    assert ours.fit(X[known, :2], y[known]).score(X[:, :2], y) == (ours.predict(X[:, :2]) == y).mean()


def test_only_constants_that_are_free_follow_the_data():
    head, tail = "const k\nconst n\ndomain C = k\n", "output y : C\nparam b[C]\nloss nll()\nfactor f: b[y] - "
    free = Estimator(f"{head}input x : real[n]\n{tail}sum(x) * b[y]", epochs=1)
    assert is_classifier(free) and free.fit(X, Y).predict_proba(X).shape == (90, 3)
    assert clone(free).set_params(k=5).fit(X, Y).predict_proba(X).shape == (90, 5)
    scores = Estimator(f"{head}input x : real[C]\n{tail}x[y]", n=1, epochs=1)
    assert scores.fit(X, Y).classes_.tolist() == [0, 1, 2, 3]
    numbers = Estimator(f"{head}input x : real[n]\n{tail}x[y]", k=4, epochs=1)
    assert numbers.fit(X, Y).classes_.tolist() == [0, 1, 2, 3]


def test_one_against_the_rest():
    names = np.array(["c", "a", "b"])[Y]
    binary = Estimator("binary", loss="nll()", decay=1 / (2 * len(X)), dtype="float64", tolerance=1e-10)
    ours, theirs = (OneVsRestClassifier(own).fit(X, names) for own in (binary, LogisticRegression(tol=1e-10)))
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-4)
    assert (ours.predict(X) == theirs.predict(X)).all()
    words = np.where(Y == 0, "yes", "no")
    assert binary.fit(X, words).predict_proba(X) == pytest.approx(ours.estimators_[2].predict_proba(X))
    assert binary.score(X, words) == (binary.predict(X) == words).mean() > 0.8
    assert set(binary.predict_marginals(X)[0]) == {"no", "yes"}


def test_cross_validated_predictions():
    names, estimator = np.array(["small", "medium", "large"])[Y], Estimator(NAMED, epochs=10)
    chances = cross_val_predict(estimator, X, names, cv=2, method="predict_proba")
    assert (np.unique(names)[chances.argmax(1)] == cross_val_predict(estimator, X, names, cv=2)).all()
    assert cross_val_predict(Estimator("crfsuite"), SENTENCES, TAGS, cv=2).tolist() == TAGS
    assert np.array(Estimator("crfsuite").fit(SENTENCES, TAGS).predict(SENTENCES[:1])).shape == (1, 3)


def test_the_columns_of_a_data_frame():
    frame, y = pandas.DataFrame(X, columns=list("abcd")), pandas.Series(Y, dtype="Int64").mask(np.arange(90) == 3)
    estimator = classifier(epochs=5).fit(frame, y)
    assert estimator.feature_names_in_.tolist() == list("abcd") and estimator.score(frame, y) > 0.8
    for method in (estimator.predict, estimator.predict_proba, lambda x: estimator.score(x, y)):
        with pytest.raises(ValueError, match="must be in the same order"):
            method(frame[list("bacd")])
    assert not hasattr(estimator.fit(X, Y), "feature_names_in_")
    named = Estimator("input a : real\ninput b : real\noutput y : 2\nfactor f: y * (a - b)").fit(frame)
    assert named.predict(frame[["b", "a"]]).tolist() == (frame.a < frame.b).tolist()


def test_warnings_point_at_the_users_call_through_scikit_learn():
    ring = "input x : real\noutput s[3] : 2\nfactor f for i in 3: x * (s[i] == s[(i + 1) % 3])"
    with pytest.warns(ebmdsl.EbmWarning, match="approximate") as seen:
        cross_val_predict(Estimator(ring, inference="loopy"), np.ones((2, 1)), cv=2)
    assert {own.filename for own in seen} == {__file__}


def test_a_weighted_classifier_is_logistic_regression():
    weights = 1.0 + Y
    ours = classifier(decay=0.01, dtype="float64", tolerance=1e-10).fit(X, Y, weights)
    theirs = LogisticRegression(tol=1e-10).fit(X, Y, weights / (2 * 0.01 * weights.sum()))
    assert is_classifier(ours) and ours.classes_.tolist() == [0, 1, 2] and ours.n_features_in_ == 4
    assert ours.predict_proba(X) == pytest.approx(theirs.predict_proba(X), abs=1e-4)
    assert (ours.predict(X) == theirs.predict(X)).all()
    assert ours.score(X, Y, weights) == pytest.approx(theirs.score(X, Y, weights))


def test_a_real_output_is_regression():
    y = X @ [1, 2, 0, -1] + 3 + Y
    ours, theirs = Estimator(RIDGE, dtype="float64", tolerance=1e-10).fit(X, y), Ridge(0.1 * len(X)).fit(X, y)
    assert is_regressor(ours) and not hasattr(ours, "predict_proba") and not hasattr(ours, "classes_")
    assert ours.predict(X) == pytest.approx(theirs.predict(X), abs=1e-4)
    assert ours.score(X, y, 1 + Y) == pytest.approx(theirs.score(X, y, 1 + Y), abs=1e-5)
    two = Estimator("input x : real[4]\noutput y : real[2]\nfactor f: sqnorm(y - x[:2])").fit(X)
    assert two.score(X, X[:, :2] * [2, 9]) == pytest.approx(r2_score(X[:, :2] * [2, 9], two.predict(X)))


def test_a_grid_searches_constants_and_options_inside_a_pipeline():
    grid = {"estimator__decay": [100.0, 1e-3], "estimator__epochs": [0, 20]}
    search = GridSearchCV(make_pipeline(StandardScaler(), classifier()), grid, cv=2, scoring="neg_log_loss").fit(X, Y)
    assert search.best_params_ == {"estimator__decay": 1e-3, "estimator__epochs": 20}
    assert (pickle.loads(pickle.dumps(search)).predict_proba(X) == search.predict_proba(X)).all()
    assert "multiclass" in search._repr_html_()


def test_the_number_of_starts_reaches_training():
    assert clone(classifier().set_params(starts=2)).starts == 2
    with pytest.warns(ebmdsl.EbmWarning, match="every start would be the same"):
        classifier().set_params(starts=2, epochs=2).fit(X, Y)


def test_clones_keep_the_options_and_nothing_learned():
    consts = {"classes": 3, "inputs": 4}
    first = Estimator(MODELS / "multiclass.ebm", consts, epochs=3).set_params(consts__decay=0.5).fit(X, Y)
    second = clone(first)
    assert second.get_params() == first.get_params() and second.get_params()["decay"] == 0.5 and len(consts) == 2
    with pytest.raises(NotFittedError):
        second.predict(X)
    lent = clone(Estimator(first.model_, epochs=3))
    for other in (second.set_params(**first.get_params()), lent, first):
        assert other.fit(X, Y).history_[-1]["objective"] == first.history_[-1]["objective"]


def test_named_classes_are_sorted_and_flat_rows_take_the_declared_shape():
    names = np.array(["small", "medium", "large"])[Y]
    estimator = Estimator(NAMED, {"epochs": 2}, epochs=10).fit(X, names, X_val=X[:9], y_val=names[:9])
    assert estimator.classes_.tolist() == ["large", "medium", "small"] and "valid" in estimator.history_[0]
    assert (estimator.classes_[estimator.predict_proba(X).argmax(1)] == estimator.predict(X.reshape(-1, 2, 2))).all()
    assert (estimator.get_params()["epochs"], estimator.get_params()["consts__epochs"]) == (10, 2)
    assert estimator.predict(X[:0]).shape == (0,) and estimator.predict_proba(X[:0]).shape == (0, 3)


def test_sequences_of_feature_dicts():
    search = GridSearchCV(Estimator("crfsuite"), {"c1": [0, 0.01], "c2": [0.01]}, cv=2).fit(SENTENCES, TAGS)
    tagger = pickle.loads(pickle.dumps(search.best_estimator_))
    assert tagger.predict([*SENTENCES, []]) == [*TAGS, []]
    assert tagger.classes_.tolist() == ["O", "PER"] and not is_classifier(tagger)
    ((first, second),) = tagger.predict_marginals([[{"word": "new", "title": True}, {"title": False, "bias": 1}]])
    assert first["PER"] > 0.5 > second["PER"] and sum(first.values()) == pytest.approx(1)
    assert tagger.score(SENTENCES[:2], [["PER", None, "never met"], ["PER", "O"]], [1, 3]) == 7 / 8


def test_feature_dicts_follow_python_crfsuite():
    items = [
        {"w": "a:b", "on": True, "off": False, "n": 2, "f": np.float32(0.5), "np": np.True_, b"raw": b"x"},
        {"up": {"w": "é", "deep": {"n": -1.5}, "list": ["a", "b", "a"]}, "set": {"c"}, "none": []},
        ["plain", ("paired", 3)],
    ]
    rows = samples.read(ebmdsl.compile(MODELS / "crfsuite.ebm"), [items]).columns["x"]
    assert rows.counts.tolist() == [7, 6, 2]
    assert [(rows.names[at], value) for at, value in zip(rows.ids, rows.values, strict=True)] == [
        *[("w:a:b", 1), ("on", 1), ("off", 0), ("n", 2), ("f", 0.5), ("np", 1), ("raw:x", 1)],
        *[("up:w:é", 1), ("up:deep:n", -1.5), ("up:list:a", 1), ("up:list:b", 1), ("up:list:a", 1), ("set:c", 1)],
        *[("plain", 1), ("paired", 3)],
    ]


def test_a_classifier_takes_dicts_and_sparse_matrices():
    source = "domain C = auto\ninput x : features\noutput y : C\nparam W[x, C]\nfactor f: dot(x, W[:, y])\nloss nll()"
    words, tags = ([own for row in rows for own in row] for rows in (SENTENCES, TAGS))
    for estimator in (Estimator(source, epochs=9), make_pipeline(DictVectorizer(), Estimator(source, epochs=9))):
        assert cross_val_score(estimator, words, tags, cv=2).tolist() == [1, 1]


def test_several_inputs_and_outputs_go_by_name():
    source = """
        size T
        input  x[T] : real
        input  flip : real
        output y[T] : 2
        output any : 2
        param w
        factor each for t in T: w * flip * x[t] * y[t]
        forbid agree for t in T: y[t] > any
        factor few: 0.01 * any
        loss nll()
    """
    inputs = [{"x": [1, -1], "flip": 1}, {"x": [1], "flip": -1}]
    outputs = [{"y": [1, 0], "any": 1}, {"y": [0], "any": 0}]
    estimator = Estimator(source, epochs=5).fit(inputs, outputs)
    assert estimator.predict(inputs) == estimator.predict({"x": [[1, -1], [1]], "flip": [1, -1]}) == outputs
    assert estimator.score([x | y for x, y in zip(inputs, outputs, strict=True)]) == 1
    with pytest.raises(ebmdsl.DataError, match="list of dicts with the keys x, flip"):
        estimator.predict(X)
    with pytest.raises(ebmdsl.DataError, match="list of dicts with the keys y, any"):
        estimator.fit(inputs, [0, 1])
    with pytest.raises(ebmdsl.UsageError, match="one discrete output"):
        estimator.predict_marginals(inputs)


def test_a_sequence_output_is_scored_whole():
    logits = [9 * np.eye(3)[frames] for frames in ([1, 1, 0, 1], [2, 0], [0], [1])]
    estimator = Estimator("ctc", symbols=3).fit(logits)
    assert estimator.predict(logits) == [[1, 1], [2], [], [1]]
    assert estimator.score(logits, [[1, 1], [2, 1], [], None]) == 2 / 3


def test_faults_are_named():
    fitted, tagger = classifier(epochs=1).fit(X, Y), Estimator("crfsuite")
    faults = {
        "did you mean 'decay'": lambda: fitted.set_params(decai=1),
        "did you mean 'epochs'": lambda: Estimator("crfsuite", epoch=1),
        "did you mean 'crfsuite'": lambda: Estimator("crfsuit").fit(X, Y),
        "an .ebm file": lambda: Estimator(3).fit(X, Y),
        "consts maps": lambda: Estimator("crfsuite", [1]).fit(X, Y),
        "unknown name 'z'": lambda: cross_val_score(Estimator("output y : 2\nfactor f: z"), X, Y, error_score="raise"),
        "not fitted": lambda: tagger.predict(SENTENCES),
        "X has 90 samples, but y has 5": lambda: fitted.fit(X, Y[:5]),
        "X has 3 features, but Estimator is expecting 4": lambda: fitted.predict(X[:, :3]),
        r"has shape \[3\]": lambda: fitted.fit(X[:, :3], Y),
        "did you mean 'large'": lambda: Estimator(NAMED).fit(X, np.array(["small", "medium", "lrge"])[Y]),
        "has the values 0 to 2": lambda: classifier().fit(X, np.arange(90) % 4),
        "looks continuous": lambda: Estimator("multiclass").fit(X, Y / 4),
        "an entry for each sample": lambda: fitted.predict(None),
        "no labels to train on": lambda: fitted.fit(X),
        "no labels to score": lambda: fitted.score(X),
        "if X is one sequence, put it in a list": lambda: tagger.fit(SENTENCES[0], TAGS[0]),
        "y_val needs X_val": lambda: fitted.fit(X, Y, y_val=Y),
        r"sample 0: input x\[1\] feature 'a:b' is None": lambda: tagger.fit([[{}, {"a": {"b": None}}]], [["O", "O"]]),
        "feature 'a' is nan": lambda: tagger.fit([[{"a": np.nan}]], [["O"]]),
        "under 'a'.*write a vector as a dict": lambda: tagger.fit([[{"a": [0.5, 1.5]}]], [["O"]]),
        "must be a dict of features": lambda: tagger.fit([["word"]], [["O"]]),
        "T is 1 in input 'x', but 2": lambda: tagger.fit([[{}]], [["O", "O"]]),
    }
    for message, call in faults.items():
        with pytest.raises(ebmdsl.EbmError, match=message):
            call()
    assert fitted.n_features_in_ == 4 and fitted.score(X, Y) > 0.5  # a fit that failed changed nothing


def test_a_column_that_happens_to_have_the_inputs_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(12, 3)), columns=list("xyz"))
    y, renamed = (frame.z > 0) * 1, frame.set_axis(list("abc"), axis=1)
    expected = Estimator("multiclass", backend="numpy", epochs=2).fit(renamed, y).predict_proba(renamed)
    with pytest.warns(UserWarning, match="column-vector y") as seen:
        fitted = Estimator("multiclass", backend="numpy", epochs=2).fit(frame, y.to_frame())
    assert seen[0].filename == __file__
    np.testing.assert_allclose(fitted.predict_proba(frame), expected)
