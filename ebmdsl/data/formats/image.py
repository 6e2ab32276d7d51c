"""Images as the arrays of one sample, and a grid of labels or reals as an image.

A *field* is an input or output of the model. A *mask* is an image of labels. Its *encoding* is "numbers" if a pixel is
a label's index, or "greys" if the indices are spread out to be seen. A *mark* is a pixel value for a missing label.
"""

import functools
import io
import struct
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import parsed_number
from ebmdsl.data.formats import masks
from ebmdsl.data.formats.by_suffix import IMAGE_FORMATS
from ebmdsl.data.formats.reading import MASK_ENCODINGS
from ebmdsl.errors import DataError, UsageError, warn
from ebmdsl.program.schema import Field, Label

if TYPE_CHECKING:
    from PIL.Image import Image

_READABLE = ["PNG", "JPEG", "BMP", "PPM", "TIFF", "GIF", "WEBP"]
_MODES = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}  # Pillow's mode for each shape of a pixel
# The comment by which a mask that we write says what its pixels are.
_SIGNATURE = "ebmdsl mask of {}"


class Wanted(NamedTuple):
    """An image file and the field that it fills. `labels` is the field's domain, or None to take the pixel values."""

    path: files.PathLike
    field: Field
    labels: Sequence[Label] | None


def read_all(
    wanted: Sequence[Wanted], encoding: str | None = None, missing: Sequence[Label] | None = None
) -> list[Array]:
    """The arrays of one sample's images.

    `encoding` is that of the masks among them, one of `MASK_ENCODINGS`, and `missing` has the pixels of no label.
    """
    found = [_opened(image, encoding, missing) for image in wanted]
    all_masks = [item for item in found if isinstance(item, masks.Mask)]
    return [item.read(encoding, all_masks) if isinstance(item, masks.Mask) else item for item in found]


def _opened(wanted: Wanted, encoding: str | None, missing: Sequence[Label] | None) -> Array | masks.Mask:
    """The image's pixels; or for a field of labels a `Mask`, whose encoding is yet to be decided."""
    from PIL import Image, ImageOps  # slow to import

    path, field, labels = wanted
    if len(field.shape) < 2 or field.shape[2:] not in _MODES or field.kind in ("text", "features"):
        raise UsageError(
            f"{path}: an image fills an array [H, W] of numbers or labels, or one of 1, 3 or 4 channels; not {field}"
        )
    content = files.read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata and transparency
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=_READABLE))
            if labels is None:
                return _pixels(_opaque(image) if field.shape[2:] != (4,) else image, field)
            signed = next((name for name in MASK_ENCODINGS if _SIGNATURE.format(name).encode() in content), None)
            return _mask(image, wanted, signed, encoding, _marks(field, missing))
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise DataError(f"{path}: this image has too many pixels; the limit is {Image.MAX_IMAGE_PIXELS:,}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError, struct.error):
        raise DataError(f"{path}: this is damaged, or is none of {', '.join(_READABLE)}") from None


def _is_deep(image: "Image") -> bool:
    """Whether the image has more than 8 bits a pixel, which Pillow's conversions would clip."""
    return image.mode.startswith(("I", "F"))


def _pixels(image: "Image", field: Field) -> Array:
    channels: Any = field.shape[2:]
    return _in_channels(np.asarray(image if _is_deep(image) else image.convert(_MODES[channels])), field)


def _in_channels(pixels: Array, field: Field) -> Array:
    """The pixels, with a grey image repeated in each channel that the field has."""
    channels: Any = field.shape[2:]
    return np.repeat(pixels[:, :, None], channels[0], 2) if channels and pixels.ndim == 2 else pixels


def _opaque(image: "Image") -> "Image":
    """The image composited on white; or on black, if all that it shows is white."""
    from PIL import Image

    if _is_deep(image) or not image.has_transparency_data:
        return image
    drawing = image.convert("RGBA")
    on_white, on_black = (Image.alpha_composite(Image.new("RGBA", image.size, c), drawing) for c in ("white", "black"))
    return on_black if np.asarray(on_white).min() == 255 and np.asarray(drawing)[..., 3].any() else on_white


def _on_background(image: "Image") -> tuple["Image", bool]:
    """A mask with 0 for each pixel that is over half transparent, and whether that hides all that it shows.

    Nothing is blended, which would make other labels.
    """
    from PIL import Image

    if image.mode in ("1", "L") or _is_deep(image) or not image.has_transparency_data:
        return image, False  # a grey that is only shown as transparent is still a label's
    drawing = np.asarray(image.convert("RGBA"))
    is_shown = drawing[..., 3:] >= 128
    colours = drawing[..., :3] * is_shown
    return Image.fromarray(colours), bool(is_shown.any() and not is_shown.all() and not colours.any())


def _has_colours(colours: Any) -> bool:
    return bool(np.ptp(np.reshape(colours, (-1, 3)), axis=1).any())


def _marks(field: Field, missing: Sequence[Label] | None) -> Sequence[float]:
    if field.role != "output":
        return ()
    return masks.USUAL_MARKS if missing is None else [n for n in map(parsed_number, missing) if not isinstance(n, str)]


def _mask(image: "Image", wanted: Wanted, signed: str | None, stated: str | None, marks: Sequence[float]) -> masks.Mask:
    """The image as a `Mask`. `signed` is the encoding that the file's comment names, and `stated` the user's."""
    assert wanted.labels is not None
    mask = functools.partial(masks.Mask, str(wanted.path), wanted.field, wanted.labels, marks=marks)
    shown, is_hidden = _on_background(image)
    is_coloured = not _is_deep(image) and _has_colours(shown.convert("RGB"))
    if image.mode == "1" or (image.mode == "P" and stated != "greys" and _has_colours(image.getpalette())):
        # A palette's colours only show the labels. But a stock palette may also hold a picture in black and white.
        indexed = mask(pixels=_in_channels(np.asarray(image).astype(np.uint8), wanted.field), declared="numbers")
        if is_coloured or not indexed.strays("numbers"):
            return indexed
    if is_coloured and stated == "numbers":
        raise DataError(f"{wanted.path}: it has colours, not the labels' numbers; save it as greys, or with a palette")
    return mask(pixels=_pixels(shown, wanted.field), declared=signed, is_coloured=is_coloured, is_hidden=is_hidden)


def write(grid: Any, labels: Sequence[Label], suffix: str, encoding: str = "greys") -> bytes:
    """The bytes of an image of a grid of labels, [H, W], with a comment that names its encoding."""
    places = {label: place for place, label in enumerate(labels)}
    pixels = np.array([[places[label] for label in row] for row in grid]) * masks.step(encoding, len(labels))
    if len(labels) > (256 if suffix == ".bmp" else 65536):
        remedy = ".png" if len(labels) <= 65536 else ".jsonl"
        raise DataError(f"this answer has too many labels for an image in {suffix}; write {remedy}")
    return _encoded(pixels.astype(np.uint8 if len(labels) <= 256 else np.uint16), suffix, _SIGNATURE.format(encoding))


def write_reals(grid: Any, suffix: str) -> bytes:
    """The bytes of an image whose pixel values are the grid's numbers, rounded and clipped to 0 to 255."""
    pixels = np.round(np.array(grid, float))
    if clipped := int(((pixels < 0) | (pixels > 255)).sum()):
        warn(f"the image clips {clipped} of {pixels.size} values to the range 0 to 255; .npz keeps them")
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return _encoded(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, suffix)


def can_hold(field: Field, suffix: str) -> bool:
    """Whether the field's shape can be written as an image with this suffix."""
    channels: Any = field.shape[2:]
    if field.kind != "real" or len(field.shape) < 2:
        return len(field.shape) == 2
    return channels in _MODES and (channels != (4,) or IMAGE_FORMATS[suffix] in ("PNG", "TIFF"))  # others drop alpha


def _encoded(pixels: Array, suffix: str, comment: str = "") -> bytes:
    from PIL import Image, PngImagePlugin

    if not pixels.size:
        raise DataError("this answer is empty, so it makes no image; write .jsonl")
    buffer, format, notes = io.BytesIO(), IMAGE_FORMATS[suffix], PngImagePlugin.PngInfo()
    notes.add_text("Comment", comment)
    Image.fromarray(pixels).save(buffer, format, **({"pnginfo": notes, "description": comment} if comment else {}))
    content = buffer.getvalue()
    if comment and format == "PPM":  # Pillow writes no comment here
        return content.replace(b"\n", f"\n# {comment}\n".encode(), 1)
    if comment and format == "BMP":  # which has no place for one but after the pixels; its header states the size
        return content[:2] + struct.pack("<I", len(content) + len(comment)) + content[6:] + comment.encode()
    return content
