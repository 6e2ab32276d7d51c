"""Images and CoNLL-U, in and out of the commands."""

import json

import numpy as np
import pytest
from PIL import Image

import ebmdsl
from ebmdsl.data.formats import image
from ebmdsl.program.schema import Field
from tests.support.commands import run_ebmdsl
from tests.support.images import read_image
from tests.support.paths import MODELS

TREES = """# text = Don't #stop
1-2 Don't _ _ _ _ _ _ _ _
1 Do do AUX _ _ 3 aux _ _
2 n't not PART _ _ 3 advmod _ _
3 #stop stop VERB _ _ 0 root _ _
3.1 it it PRON _ _ _ _ 3:obj _

1 New~York _ PROPN _ _ 0 root _ _
2 _ _ _ _ _ 1 punct _ _
""".replace(" ", "\t").replace("~", " ")


def test_images_go_in_and_come_out(tmp_path):
    right = np.random.default_rng(0).integers(256, size=(12, 30, 3), dtype=np.uint8)
    Image.fromarray(right).convert("RGBA").save(tmp_path / "r.png")
    np.save(tmp_path / "l.npy", np.roll(right, 3, 1))
    inputs = f"{MODELS / 'stereo.ebm'} --input left=l.npy --input right=r.png"
    result = run_ebmdsl(
        f"predict {inputs} -o d.png --inference loopy --iterations 5 --damping 0.2 --json", cwd=tmp_path
    )
    assert (np.asarray(Image.open(tmp_path / "d.png"))[:, 3:] == 3 * 16).all()
    assert json.loads(result.stdout)["exact"] is False and "the answer is approximate: its energy" in result.stderr
    assert json.loads(run_ebmdsl(f"eval {inputs} --input d=d.png --json", cwd=tmp_path).stdout)["accuracy"] > 0.9
    assert "too wide for 512 MB: width 1" in run_ebmdsl(f"check {inputs}", cwd=tmp_path).stdout
    assert "d: variables 0 to 359" in run_ebmdsl(f"export {inputs} -o m.uai", cwd=tmp_path).stdout
    assert "needs a file too" in run_ebmdsl(f"predict {inputs.rpartition(' --')[0]}", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize("element", ["real", "real[3]"])
def test_real_values_come_out_as_pixels(tmp_path, element):
    pixels = np.array([[10, 50, 90], [130, 0, 7]], np.uint8)
    Image.fromarray(pixels).save(tmp_path / "in.png")
    fields = f"size H, W\ninput x[H, W] : {element}\noutput y[H, W] : {element}\n"
    (tmp_path / "m.ebm").write_text(fields + "factor f for i in H, j in W: sum((y[i, j] - 2 * x[i, j] - 0.2) ** 2)")
    assert "the image clips" in run_ebmdsl("predict m.ebm --input x=in.png -o out.png", cwd=tmp_path).stderr
    assert np.asarray(Image.open(tmp_path / "out.png").convert("L")).tolist() == [[20, 100, 180], [255, 0, 14]]


@pytest.mark.parametrize("labels", [(-1, 1), ("a", "b", "c"), range(200), range(1000)], ids=len)
def test_a_grid_of_labels_survives_an_image(tmp_path, labels):
    grid = [[labels[0], labels[-1]], [labels[1], labels[0]]]
    (tmp_path / "y.png").write_bytes(image.write(grid, labels, ".png"))
    assert read_image(tmp_path / "y.png", Field("y", "output", "label", ("H", "W")), labels).tolist() == grid


@pytest.mark.parametrize("greys", [[0, 1], [0, 255], [9, 140]])
def test_a_mask_reads_however_it_was_saved(tmp_path, greys):
    Image.fromarray(np.array([greys], np.uint8)).convert("P").save(tmp_path / "y.png")
    assert read_image(tmp_path / "y.png", Field("y", "output", "index", ("H", "W")), range(2)).tolist() == [[0, 1]]


def test_a_file_that_is_no_image(tmp_path):
    (tmp_path / "x.png").write_bytes(image.write([[0, 1]] * 50, range(2), ".png")[:45])
    with pytest.raises(ebmdsl.DataError, match="x.png: this is damaged"):
        read_image(tmp_path / "x.png", Field("x", "input", "real", ("H", "W")), None)


def test_a_treebank_comes_back_with_its_answers(tmp_path):
    (tmp_path / "t.conllu").write_text(TREES.replace("\n", "\r\n"))
    model = ebmdsl.compile(MODELS / "tree_tagger.ebm")
    model.fit(tmp_path / "t.conllu")
    assert model.vocabulary("Tag") == [
        "AUX",
        "PART",
        "PROPN",
        "VERB",
    ] and "lower(form[t])=new york" in model.vocabulary("f")
    model.save(tmp_path / "m.safetensors")
    (tmp_path / "blank.conllu").write_text(TREES.replace("AUX", "_").replace("VERB", "PART"))
    lines = run_ebmdsl("predict m.safetensors --data blank.conllu", cwd=tmp_path).stdout.splitlines()
    assert lines[:-1] == TREES.splitlines()[:-1] and lines[-1].split("\t")[3] != "_"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\tdo\t", "\t", "t.conllu:3: a word has 10 fields between tabs, not 9"),
        ("\n\n", "\n", "t.conllu:7: expected word 4, not '1'; a blank line ends each sentence"),
        ("\t3\taux", "\t_\taux", r"t.conllu:3: sample 0: input head\[0\] is '_': it must be a whole number"),
        ("\t3\taux", "\t9\taux", "t.conllu:3: sample 0: .*the index of 'upos' is 8, outside an axis of length 3"),
        ("head[T] : int", "head[T] : T", "head counts words from 1, so it is no index of T"),
        ("input  form[T] : text", "input word[T] : text\nlet form = word", "for input 'word': unknown CoNLL-U field"),
    ],
)
def test_faults_in_a_treebank(tmp_path, old, new, message):
    (tmp_path / "t.conllu").write_text(TREES.replace(old, new))
    source = (MODELS / "tree_tagger.ebm").read_text()
    with pytest.raises(ebmdsl.DataError, match=message):
        ebmdsl.compile(source=source.replace(old, new) if "[T]" in old else source).fit(tmp_path / "t.conllu")


def test_a_palette_of_colours_holds_the_labels_places(tmp_path):
    mask = Image.fromarray(np.array([[0, 1, 2]], np.uint8)).convert("P")
    mask.putpalette([0, 0, 0, 200, 0, 0, 0, 90, 0])
    mask.save(tmp_path / "y.png")
    assert read_image(tmp_path / "y.png", Field("y", "output", "index", ("H", "W")), range(3)).tolist() == [[0, 1, 2]]
