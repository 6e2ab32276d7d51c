"""Every bundled model either gives Python's answers as standalone C, or is refused with the reason."""

import warnings

import pytest

import ebmdsl
from tests.support.paths import ROOT
from tests.support.standalone import Case, check, randomise, synthetic, with_vocabulary

WORDS = {"word": ["a", "B", "cd", "a"], "pos": ["a", "a", "B", "cd"]}
TAGS = ["B-NP", "I-NP", "O", "B-VP"]
# Enough to learn a vocabulary from.
TRAINING = {
    "chunk": [
        WORDS | {"tag": TAGS},
        WORDS | {"tag": ["I-VP", "B-PP", "I-PP", "B-ADJP"]},
        WORDS | {"tag": ["I-ADJP"] * 4},
    ],
    "semi_markov": [WORDS | {"chunk": TAGS}],
    "crfsuite": [{"x": [["a"], ["B", "a"], ["cd"]], "y": ["N", "V", "D"]}],
    "cky": [{"word": ["a", "B"], "label": [["NP", "S"], ["none", "VP"]]}],
    "g2p": [{"letter": ["a", "B", "cd"], "phones": ["AH", "B", "K"]}],
    "grammar": [{"word": ["a", "B", "cd"]}],
}
SMALLER = {"next_word": {"words": 30}, "hybrid": {"S": 2}, "ocr_net": {"hidden": 9}, "faces": {"side": 21}}
REFUSED = {
    "is real": "circle kalman kernel_regression least_squares regressor restoration two_nets",
    "is no chain": "boltzmann denoise horses parity_code stereo sudoku tree_tagger",
    "is a (tree|matching)": "matching parser",
    "the data decides the states": "reader",
}
REASONS = {name: reason for reason, names in REFUSED.items() for name in names.split()}
SERVED = """binary chunk cky crfsuite ctc digits faces figure19 g2p gaussian_hmm global_alignment grammar hmm hybrid
label_bias letters local_alignment multiclass next_word ocr ocr_net rna rnnt scores semi_markov siamese spoken_word
vowels warp"""


def bundled(name):
    with warnings.catch_warnings(action="ignore"):
        model = ebmdsl.compile(ROOT / f"models/{name}.ebm", "numpy", "float64", consts=SMALLER.get(name, {}))
    model = randomise(with_vocabulary(model, TRAINING.get(name)))
    return Case(model, synthetic(model, [6, 3, 1, 0] if model.engine.program.schema.sizes else [1]))


def test_the_served_ones_link_into_one_program_that_gives_pythons_answers(tmp_path):
    assert all(check(list(map(bundled, SERVED.split())), tmp_path))


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("models/*.ebm")} - {*SERVED.split()}))
def test_any_other_is_refused_with_the_reason(name, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        model = ebmdsl.compile(ROOT / f"models/{name}.ebm", "numpy")
    with pytest.raises(ebmdsl.PlanError, match=f"cannot be written as standalone C, because .*{REASONS.get(name, '')}"):
        model.write_c(tmp_path / "library")
    assert not any(tmp_path.iterdir())
