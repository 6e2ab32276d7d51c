"""A string as a row of labels, one in each character, as "ACCA" for `x[N] : Base`.

A *field* is an input or output that the model declares. `learned` has the labels of the `auto` domains that training
has met. `Coded` holds values as the distinct ones, and a code for each.
"""

import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.data.columns import parsed_number
from ebmdsl.data.dataset import Coded
from ebmdsl.data.distinct import numbered
from ebmdsl.program.schema import Field, Label, Schema


def why_no_strings(schema: Schema, field: Field, learned: Mapping[str, Sequence[Label]]) -> str | None:
    """Why a string cannot stand for a row of the field, to end a message; None if it can."""
    if field.kind == "index" and isinstance(field.values, int):
        return None if field.values <= 10 else f", since values up to {field.values - 1} have several digits"
    if field.kind != "label":
        return ""
    domain = schema.domain(field.values)
    labels = learned.get(domain.name, ["B-KIND"] if domain.tags_of else ()) if domain.values is None else domain.values
    for label in labels:
        if len(composed(str(label))) != 1:
            return f", since the label {label!r} of {domain.name} is not one character"
    return None


def composed(text: str) -> str:
    """The text with each accent joined to its letter, so that the two are one character."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def labels_in_string(field: Field, text: str) -> list[Label]:
    """The label that each character stands for."""
    return list(map(parsed_number, text)) if field.kind == "index" else list(composed(text))


def coded_characters(field: Field, text: str) -> Coded:
    """`labels_in_string` for `composed` texts end to end, with no Python object for each character.

    The codes of ASCII are bytes.
    """
    if text.isascii():
        raw = text.encode()
        points = bytes(point for point in range(128) if point in raw)
        codes = np.frombuffer(raw.translate(bytes.maketrans(points, bytes(range(len(points))))), np.uint8)
        return Coded(codes, labels_in_string(field, points.decode()))
    code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    distinct, codes = numbered(code_points.astype(np.int64))
    return Coded(codes, [labels_in_string(field, chr(point))[0] for point in distinct.tolist()])
