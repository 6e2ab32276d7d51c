"""What --data or --input names, and how to read it."""

from pathlib import Path
from typing import Annotated

from ebmdsl.cli.options import labels_of, pairs
from ebmdsl.cli.signature import Option, one_of
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.formats import image
from ebmdsl.formats.by_suffix import read_constant, suffix_of
from ebmdsl.formats.reading import OPTIONS, Reading
from ebmdsl.model import Model
from ebmdsl.runtime.dataset import Dataset

_WAYS = "give either --data FILE, perhaps with --bind or --columns, or --input NAME=FILE for each input"


class Samples:
    def __init__(
        self,
        # A list, so that a second file is refused rather than silently taking the place of the first.
        paths: Annotated[
            list[Path] | None,
            Option("FILE", "A .jsonl, .npz, .csv, .tsv, .txt, .conll, .conllu or .crfsuite file.", ["--data"]),
        ] = None,
        inputs: Annotated[
            list[str] | None,
            Option("NAME=FILE", "Instead of --data: one sample's images, or .npy arrays.", ["--input"]),
        ] = None,
        bind: Annotated[list[str] | None, Option("NAME=KEY", "Read an input or output from another name.")] = None,
        columns: Annotated[str | None, Option("A,_,B", "What a column file's columns hold; _ skips one.")] = None,
        format: Annotated[str | None, one_of(list(OPTIONS), "The data's format; by default its name tells.")] = None,
        encoding: Annotated[str | None, Option("NAME", "The data's encoding, if it is not UTF-8.")] = None,
        delimiter: Annotated[str | None, Option("CHARACTER", "Between the data's columns; or tab, or space.")] = None,
        decimal: Annotated[str | None, Option(".|,", "The decimal mark of the data's numbers.")] = None,
        header: Annotated[int | None, Option("LINE", "The line of a table's header, counted from 1.")] = None,
        group: Annotated[str | None, Option("COLUMN", "In a table, rows that share this are one sample.")] = None,
    ) -> None:
        if len(paths or ()) > 1:
            raise UsageError("--data takes one file; join the files first")
        self.reading = Reading(pairs("--bind", bind), columns, format, encoding, delimiter, decimal, header, group)
        if inputs if paths else self.reading.given:
            raise UsageError(_WAYS)
        self.path = paths[0] if paths else None
        self.inputs = pairs("--input", inputs)

    @property
    def are_given(self) -> bool:
        return bool(self.files)

    @property
    def files(self) -> list[Path]:
        return [self.path] if self.path else list(map(Path, self.inputs.values()))

    def require(self) -> None:
        if not self.are_given:
            raise UsageError(_WAYS)

    def validation(self, model: Model, valid: str | None) -> Dataset | float | None:
        """A share to hold out, or a file like this one."""
        try:
            return None if valid is None else float(valid)
        except ValueError:
            return model.read(valid, **vars(self.reading))

    def read(self, model: Model, weights: str | None = None) -> Dataset:
        """A model with no input needs no data: it gets one sample, which is empty."""
        given = read_constant(weights[1:]) if weights and weights.startswith("@") else weights
        if self.path:
            return model.read(self.path, **vars(self.reading), weights=given)
        fields = {field.name: field for field in model._program.schema.with_role("input", "output")}
        if any(field.role == "input" for field in fields.values()):
            self.require()
        for name, field in fields.items():
            if field.role == "input" and name not in self.inputs and self.inputs.keys() <= fields.keys():
                raise UsageError(f"{field} needs a file too: --input {name}=FILE")
        sample = {}
        for name, path in self.inputs.items():
            if name not in fields:
                raise UsageError(f"--input: {unknown_choice('input or output', name, fields)}")
            is_array = suffix_of(path) in (".npy", ".json")
            sample[name] = (
                read_constant(path) if is_array else image.read(path, fields[name], labels_of(model, fields[name]))
            )
        return model.read([sample], weights=given)
