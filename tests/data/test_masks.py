"""Images of labels, and images with transparency."""

import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import ebmdsl
from ebmdsl.data.formats import image
from ebmdsl.program.schema import Field
from tests.support.commands import run_ebmdsl
from tests.support.images import read_image

LABELS, GREYS = Field("y", "output", "index", ("H", "W")), Field("x", "input", "real", ("H", "W"))
PALETTE = [0, 0, 0, *[128, 0, 0] * 6, 128, 128, 128, *[0, 64, 128] * 248]  # entry 7 is a grey, as in PASCAL VOC


def saved(path, pixels, palette=None, **options):
    picture = Image.fromarray(np.array([pixels], np.uint8))
    if palette:
        picture.putpalette(palette)
    picture.save(path, **options)
    return path


def labels_in(path, count, *options):
    return image.read_all([image.Wanted(path, LABELS, range(count))], *options)[0][0].tolist()


@pytest.mark.parametrize(
    ("pixels", "count", "expected"),
    [
        ([0, 5, 13, 18, 255], 19, [0, 5, 13, 18, None]),
        ([0, 255], 19, [0, None]),
        ([0, 13, 234], 19, [0, 1, 18]),
        ([0, 255], 2, [0, 1]),
        ([255], 2, [1]),
        ([0, 254, 255], 255, [0, 254, None]),
        ([0, 255], 256, [0, 255]),
        ([0, 255], 1000, [0, 255]),
    ],
)
def test_a_mask_that_reads_one_way(tmp_path, pixels, count, expected):
    assert labels_in(saved(tmp_path / "y.png", pixels), count) == expected


def test_a_palette_holds_numbers_whatever_colours_are_used(tmp_path):
    for pixels, expected in (([0, 7], [0, 7]), ([0, 12, 255], [0, 12, None])):
        assert labels_in(saved(tmp_path / "y.png", pixels, PALETTE, transparency=0), 21) == expected
    with pytest.raises(ebmdsl.DataError, match="row 0, column 1 is 30, .* 21 values; .*--missing 30"):
        labels_in(saved(tmp_path / "y.png", [0, 30], PALETTE), 21)
    assert labels_in(tmp_path / "y.png", 21, None, ["30"]) == [0, None]
    Image.open(saved(tmp_path / "y.png", [[0, 0, 0], [255, 255, 255]])).convert("P").save(tmp_path / "stock.png")
    assert labels_in(tmp_path / "stock.png", 2) == [0, 1]


def test_a_mask_that_reads_two_ways_needs_the_option_or_another_mask(tmp_path):
    path = saved(tmp_path / "y.png", [0, 13])
    with pytest.raises(ebmdsl.DataError, match="y.png: .* is 13, .*--masks numbers or --masks greys"):
        labels_in(path, 19)
    for encoding, other, expected in (("numbers", [5], [0, 13]), ("greys", [26], [0, 1])):
        assert labels_in(path, 19, encoding) == expected
        both = [image.Wanted(file, LABELS, range(19)) for file in (path, saved(tmp_path / "z.png", other))]
        assert image.read_all(both)[0][0].tolist() == expected


@pytest.mark.parametrize(
    ("pixels", "count", "message"),
    [
        ([0, 1, 255], 2, "read as a missing label"),
        ([7, 26, 33], 19, "read as the nearest grey"),
        ([0, 2], 2, "read as the nearest grey"),
        ([[0, 0, 0], [128, 0, 0]], 150, "by their brightness"),
    ],
)
def test_a_doubtful_mask_is_pointed_out(tmp_path, pixels, count, message):
    with pytest.warns(ebmdsl.EbmWarning, match=f"y.png: .*{message}.*--masks"):
        labels_in(saved(tmp_path / "y.png", pixels), count)


@given(st.integers(2, 256), st.lists(st.integers(0, 255), min_size=1, max_size=3))
@example(19, [0, 1])
@example(256, [255])
@example(2, [1])
@pytest.mark.parametrize("suffix", [".png", ".bmp", ".pgm", ".tif"])
def test_a_mask_that_we_write_reads_back_in_silence(tmp_path, suffix, count, numbers):
    row, path = [number % count for number in numbers], tmp_path / f"y{suffix}"
    for encoding in ("numbers", "greys"):
        path.write_bytes(image.write([row], range(count), suffix, encoding))
        assert labels_in(path, count) == row == labels_in(path, count, "numbers")


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ([[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 51]], [255, 0, 204]),
        ([[0, 0], [0, 255]], [255, 0]),
        ([[255, 255, 255, 0], [255, 255, 255, 255]], [0, 255]),
    ],
    ids=["black ink", "grey and alpha", "white ink"],
)
def test_a_transparent_ground(tmp_path, pixels, expected):
    assert read_image(saved(tmp_path / "x.png", pixels), GREYS, None).tolist() == [expected]


def test_four_channels_keep_their_alpha(tmp_path):
    field, pixels = Field("x", "input", "real", ("H", "W", 4)), [[1, 2, 3, 0]]
    assert read_image(saved(tmp_path / "x.png", pixels), field, None).tolist() == [pixels]


def test_the_command_writes_the_encoding_that_it_was_given(tmp_path):
    (tmp_path / "m.ebm").write_text("size H, W\noutput y[H, W] : 19\nfactor f for i in H, j in W: y[i, j] != 2")
    saved(tmp_path / "y.png", [0, 13, 255])
    run_ebmdsl("predict m.ebm --input y=y.png --masks numbers --clamp -o out.png --backend numpy", tmp_path)
    assert np.asarray(Image.open(tmp_path / "out.png")).tolist() == [[0, 13, 2]]
    result = run_ebmdsl("predict m.ebm --input y=out.png --clamp --backend numpy", tmp_path)
    assert json.loads(result.stdout)["y"] == [[0, 13, 2]] and not result.stderr


@pytest.mark.parametrize(
    ("count", "shown", "expected"),
    [(2, [], []), (2, [255], [1]), (2, [255, 254], [1, 1]), (3, [1, 2], [1, 2])],
)
def test_a_transparent_pixel_is_the_first_label_whatever_else_is_shown(tmp_path, count, shown, expected):
    pixels = [[0, 0, 0, 0], [255, 9, 9, 20], *([grey, grey, grey, 200] for grey in shown)]
    assert labels_in(saved(tmp_path / "y.png", pixels), count) == [0, 0, *expected]


def test_a_mask_in_black_on_a_transparent_ground_is_pointed_out(tmp_path):
    with pytest.warns(ebmdsl.EbmWarning, match="black on a transparent ground"):
        assert labels_in(saved(tmp_path / "y.png", [[0, 0], [0, 255]]), 2) == [0, 0]


def test_too_many_labels_for_a_bitmap():
    with pytest.raises(ebmdsl.DataError, match="write .png"):
        image.write([[0]], range(300), ".bmp")
