"""Images as the arrays of one sample, and a grid of labels or reals as an image."""

import io
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, UsageError, warn
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.schema import Field, Label

# Formats that keep every grey level as it is written.
WRITABLE = {".png": "PNG", ".bmp": "BMP", ".pgm": "PPM", ".tif": "TIFF", ".tiff": "TIFF"}
_READABLE = ["PNG", "JPEG", "BMP", "PPM", "TIFF", "GIF", "WEBP"]
_MODES = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}


def grey_step(count: int) -> int:
    """Between one label's grey and the next's."""
    return 255 if count == 2 else max(256 // count, 1)


def read(path: files.PathLike, field: Field, labels: Sequence[Label] | None) -> Array:
    """`labels` are the field's values, unless it takes the pixels' own."""
    from PIL import Image, ImageOps  # slow to import

    channels: Any = field.shape[2:]
    if len(field.shape) < 2 or channels not in _MODES or field.kind in ("text", "features"):
        raise UsageError(
            f"{path}: an image fills an array [H, W] of numbers or labels, or one of 1, 3 or 4 channels; not {field}"
        )
    content = files.read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # about metadata and transparency
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=_READABLE))
            is_deep = image.mode.startswith(("I", "F"))  # Pillow would clip these to 8 bits
            pixels = np.asarray(image if is_deep else image.convert(_MODES[channels]))
            is_coloured = image.mode == "P" and np.ptp(np.asarray(image.convert("RGB")), axis=2).any()
        if labels is not None and is_coloured:
            pixels = np.asarray(image)  # the colours only show the labels, which are the palette's places
            if pixels.max() >= len(labels):
                raise DataError(
                    f"{path}: it uses place {pixels.max()} of its palette, but {field} has {len(labels)} values"
                )
            pixels = pixels.astype(np.int64) * grey_step(len(labels))
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise DataError(f"{path}: this image has too many pixels; the limit is {Image.MAX_IMAGE_PIXELS:,}") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError, struct.error):
        raise DataError(f"{path}: this is damaged, or is none of {', '.join(_READABLE)}") from None
    if channels and pixels.ndim == 2:
        pixels = np.repeat(pixels[:, :, None], channels[0], 2)
    if labels is None:
        return pixels
    if not (pixels.min() >= 0 and pixels.max() < np.inf):
        raise DataError(f"{path}: a pixel is negative or not finite, so it is no label of {field}")
    step = grey_step(len(labels))
    if pixels.max() >= len(labels) or not (pixels % step).any():  # or else it holds the labels' places themselves
        pixels = np.minimum(np.round(pixels / step), len(labels) - 1)
    return np.asarray(np.array(labels, object)[pixels.astype(np.int64)])


def write(grid: Any, labels: Sequence[Label], suffix: str) -> bytes:
    places = {label: place for place, label in enumerate(labels)}
    greys = np.array([[places[label] for label in row] for row in grid]) * grey_step(len(labels))
    if len(labels) > (256 if suffix == ".bmp" else 65536):
        raise DataError("this answer has too many labels for an image; write .jsonl")
    return _encoded(greys.astype(np.uint8 if len(labels) <= 256 else np.uint16), suffix)


def write_reals(grid: Any, suffix: str) -> bytes:
    """The numbers are the pixels' own, as they are in reading."""
    pixels = np.round(np.array(grid, float))
    if clipped := int(((pixels < 0) | (pixels > 255)).sum()):
        warn(f"the image clips {clipped} of {pixels.size} values to the range 0 to 255; .npz keeps them")
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return _encoded(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels, suffix)


def can_hold(field: Field, suffix: str) -> bool:
    channels: Any = field.shape[2:]
    if field.kind != "real" or len(field.shape) < 2:
        return len(field.shape) == 2
    return channels in _MODES and (channels != (4,) or WRITABLE[suffix] in ("PNG", "TIFF"))  # others drop alpha


def _encoded(pixels: Array, suffix: str) -> bytes:
    from PIL import Image

    if not pixels.size:
        raise DataError("this answer is empty, so it makes no image; write .jsonl")
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, WRITABLE[suffix])
    return buffer.getvalue()
