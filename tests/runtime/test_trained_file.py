"""Saving and loading."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from tests.support.paths import STORED

VERSION_1 = STORED / "version1.safetensors"
EXPECTED = json.loads((STORED / "version1.json").read_text(encoding="utf-8"))


def rewritten(path, tensors=None, **metadata):
    with safetensors.safe_open(VERSION_1, "np") as file:
        metadata = file.metadata() | metadata
    safetensors.numpy.save_file(safetensors.numpy.load_file(VERSION_1) | (tensors or {}), path, metadata)
    return path


def test_version_1_opens_whole_and_saves_again(backend, dtype, tmp_path):
    ebmdsl.load(VERSION_1, backend, dtype).save(tmp_path / "again")
    assert [path.name for path in tmp_path.iterdir()] == ["again"]
    for model in (ebmdsl.load(VERSION_1, backend, dtype), ebmdsl.load(tmp_path / "again", backend)):
        assert model.params["W"].dtype == dtype
        assert {name: model.vocabulary(name) for name in EXPECTED["vocabulary"]} == EXPECTED["vocabulary"]
        assert model.predict(EXPECTED["samples"]) == EXPECTED["predict"]
        assert model.free_energy(EXPECTED["samples"]) == pytest.approx(EXPECTED["free_energy"], abs=1e-5)
        assert model.evaluate(EXPECTED["samples"])["loss"] == pytest.approx(EXPECTED["loss"], abs=1e-5)


def test_cut_short_and_newer_are_different_errors(tmp_path):
    content, path = VERSION_1.read_bytes(), tmp_path / "m.safetensors"
    for length in (0, 5, 100, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(ebmdsl.DamagedFileError, match="cut short"):
            ebmdsl.load(path)
    with pytest.raises(ebmdsl.NewerFileError, match="format version 2.*upgrade"):
        ebmdsl.load(rewritten(path, format_version="2"))
    with pytest.raises(ebmdsl.DamagedFileError, match="not written by ebmdsl"):
        ebmdsl.load(rewritten(path, format="pt"))


def test_tensors_that_do_not_fit_never_reach_native_code(tmp_path):
    keys = safetensors.numpy.load_file(VERSION_1)["entries/W"]
    for change in ({"entries/W": keys + 10**6}, {"entries/W": keys[::-1].copy()}, {"param/A": np.zeros((9, 9))}):
        with pytest.raises(ebmdsl.DamagedFileError):
            ebmdsl.load(rewritten(tmp_path / "m", change))


def test_vocabularies_that_do_not_fit_are_damage(tmp_path):
    tensors = safetensors.numpy.load_file(VERSION_1)
    text = tensors["text"].tobytes()
    changes = [{name: tensors[name] + step} for name in ("features/f/1/0", "features/f/3/1") for step in (99, 99 << 32)]
    changes += [{"text": np.frombuffer(text.replace(b'"B"', label), np.uint8)} for label in (b"null", b"NaN", b"[]")]
    for change in changes:
        with pytest.raises(ebmdsl.DamagedFileError):
            ebmdsl.load(rewritten(tmp_path / "m", change))


def test_no_text_of_a_trained_file_runs_as_code(tmp_path):
    marker = tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w')"
    text = "".join(f"{way_out}+{code}+{way_out}{end}{code}#" for way_out in ("'", '"', '"""') for end in "\n\r\f")
    source = f"""
        const given
        domain D = {{{text!r}, b}}
        input word : text
        output y : D
        param w[D]
        features f = {{word == {text!r}}}
        factor e: w[y] + (name(y) == given) + 2 * (word == {text!r})  # \f{code}
        loss nll() + 0 * len({text!r})
    """
    model = ebmdsl.compile(source=source, backend="numpy", consts={"given": text})
    model.fit([{"word": text, "y": "b"}], epochs=0)
    model.save(tmp_path / "m")
    with safetensors.safe_open(tmp_path / "m", "np") as file:
        metadata = file.metadata() | {"source_name": text}
    del metadata["checksum"]
    safetensors.numpy.save_file(safetensors.numpy.load_file(tmp_path / "m"), tmp_path / "other", metadata)
    loaded = ebmdsl.load(tmp_path / "other", "numpy")
    assert list(loaded.energy([{"word": text, "y": text}])) == [3] and loaded.evaluate([{"word": "", "y": "b"}])["loss"]
    assert not marker.exists()


@settings(max_examples=150)
@given(st.randoms(use_true_random=False))
@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_a_changed_byte_gives_answers_or_a_message(tmp_path, random):
    content = bytearray(VERSION_1.read_bytes())
    content[random.randrange(len(content))] = random.randrange(256)
    (tmp_path / "m").write_bytes(content)
    try:
        assert len(ebmdsl.load(tmp_path / "m").predict(EXPECTED["samples"])) == len(EXPECTED["samples"])
    except ebmdsl.EbmError as error:
        assert str(error)


def test_a_model_can_be_saved_before_it_has_a_vocabulary(tmp_path):
    model = ebmdsl.compile(source="domain D = auto\noutput y : D\nparam b[D]\nparam c\nfactor f: b[y] + c\nloss nll()")
    model.params["c"] = 2
    model.save(tmp_path / "m")
    loaded = ebmdsl.load(tmp_path / "m")
    loaded.fit([{"y": "a"}], epochs=0)
    assert list(loaded.energy([{"y": "a"}])) == [2]


def test_an_interrupted_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    (tmp_path / "m").write_text("old")

    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = ebmdsl.load(VERSION_1)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.save(tmp_path / "m")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
