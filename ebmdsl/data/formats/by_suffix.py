"""Reading a data file, or the file of a constant or a network, in the format that its name shows.

A data file is read as *chunks*, each some consecutive samples. A `Reading` holds the user's options, and a `Packer`
checks samples against the model.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ebmdsl import files
from ebmdsl.backends.threads import recycle_freed_memory
from ebmdsl.data.formats.chunk import FileChunk, Start
from ebmdsl.data.formats.reading import TABLE_ORDERS, Reading
from ebmdsl.data.packing import Packer
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Schema

if TYPE_CHECKING:
    from ebmdsl.data.formats.factors import FactorList

NETWORK_SUFFIXES = (".bif", ".uai")
FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".npz": "npz",
    ".txt": "conll",
    ".conll": "conll",
    ".conllu": "conllu",
    ".csv": "csv",
    ".tsv": "tsv",
    ".crfsuite": "crfsuite",
}
# Pillow's names for the formats of images that can be written, since they keep every grey level.
IMAGE_FORMATS = {".png": "PNG", ".bmp": "BMP", ".pgm": "PPM", ".tif": "TIFF", ".tiff": "TIFF"}
TABLE_DELIMITERS = {"csv": ",", "tsv": "\t"}


def suffix_of(path: files.PathLike) -> str:
    """The file's suffix in lower case, ignoring a last ".gz"."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def format_of(path: files.PathLike, reading: Reading, schema: Schema) -> str:
    """The name of the file's format: the one that the user stated, or the suffix's. Raises a DataError if neither."""
    if reading.format is None and suffix_of(path) not in FORMATS:
        raise DataError(
            f"{path}: cannot tell the format; a data file's name ends in {', '.join(FORMATS)}, or that and .gz "
            "(or give --format)"
        )
    format = reading.format or FORMATS[suffix_of(path)]
    takes_features = any(field.kind == "features" for field in schema.with_role("input"))  # which no column holds
    return "crfsuite" if takes_features and not reading.format and suffix_of(path) == ".txt" else format


def read_chunks(path: files.PathLike, packer: Packer, reading: Reading, size: int | None = None) -> Iterator[FileChunk]:
    """Reads a file as one or more chunks, in order. Each ends with the sample in which it reaches `size` characters.

    With no size there is one chunk, and an .npz file is always one.
    """
    files.as_path(path)
    recycle_freed_memory()
    format = format_of(path, reading, packer.schema)
    reading.require_fit(path, format)
    packer = dataclasses.replace(packer, missing=reading.missing)
    return _reader(format)(Start(str(path), packer, reading), size)


def _reader(format: str) -> Callable[[Start, int | None], Iterator[FileChunk]]:
    """Each format but the tables has a module of its name, which is imported when it is used."""
    if format in TABLE_DELIMITERS:
        from ebmdsl.data.formats import table

        return functools.partial(table.read_chunks, TABLE_DELIMITERS[format])
    return importlib.import_module(f"ebmdsl.data.formats.{format}").read_chunks  # type: ignore[no-any-return]


def network_name(path: files.PathLike) -> str:
    """The name of a network's file, without its folder and its suffixes."""
    return Path(Path(path).name.removesuffix(".gz")).stem


def read_network(path: files.PathLike, table_order: str | None = None) -> FactorList:
    """Reads a .bif file, or else a UAI file whose tables are in `table_order`, which is one of `TABLE_ORDERS`."""
    from ebmdsl.data.formats import bif, uai

    is_bif = suffix_of(files.as_path(path)) == ".bif"
    if suffix_of(path) in (".ebm", ".safetensors"):
        raise UsageError(f"{path} is an ebmdsl model, not a UAI or BIF file; use predict, or export it")
    if table_order not in (None, *TABLE_ORDERS):
        raise UsageError(unknown_choice("table order", table_order, TABLE_ORDERS))
    if is_bif and table_order:
        raise UsageError(f"{path}: the table order applies to UAI files, not to BIF")
    return bif.read(path) if is_bif else uai.read(path, table_order)


def read_constant(path: files.PathLike, table_kind: str | None = None) -> Any:
    """Reads a constant's value from .npy, .npz, JSON, or text: a table of numbers, or else one string a line.

    With a `table_kind`, text is a look-up table whose values are "text", "int", "real" or "vector". Or it is a
    "set", which holds numbers if the file has nothing else, or a "text_set".
    """
    from ebmdsl.data.formats import constants, lookup_tables, npz

    if suffix_of(path) == ".npz":
        return npz.read_constant(str(path), files.read_bytes(path))
    if suffix_of(path) == ".npy":
        return npz.read_array(io.BytesIO(files.read_bytes(path)), str(path))
    if suffix_of(path) != ".json" and table_kind in ("set", "text_set"):
        return lookup_tables.read_set(path, suffix_of(path), is_text=table_kind == "text_set")
    if suffix_of(path) != ".json" and table_kind:
        return lookup_tables.read_table(path, table_kind, is_csv=suffix_of(path) == ".csv")
    if suffix_of(path) != ".json":
        return constants.read_lines(path, is_table=suffix_of(path) in (".csv", ".tsv"))
    try:
        return json.loads(files.read_text(path))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: this is not JSON ({error})") from None
