"""The options that name a command's data and say how to read it.

A `Dataset` holds samples in memory. `Shards` are data files that are read a piece at a time.
"""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from ebmdsl.cli.options import Scheduler, labels_of, pairs
from ebmdsl.cli.signature import Option, one_of
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats.by_suffix import read_constant, suffix_of
from ebmdsl.data.formats.reading import MASK_ENCODINGS, OPTIONS, TOTALS, Reading
from ebmdsl.distributed.shards import Shards, expand
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.model import Model

_DATA_USAGE = "give either --data FILE, perhaps with --bind or --columns, or --input NAME=FILE for each input"


class Spread(NamedTuple):
    """The options for data too large for memory: a Dask scheduler, or a limit for streaming."""

    scheduler: Scheduler = None
    keep: Annotated[float | None, Option("MB", "Stream the data, and keep this much of it in a process's memory.")] = (
        None
    )


def _held_out_share(valid: list[str]) -> float | None:
    """The share that `--valid` gives, or None if it names files. Of several shares, the last counts."""
    try:
        return list(map(float, valid))[-1]
    except ValueError:
        return None


def _weights(option: str | None) -> Any:
    """The value of `--weights`: the numbers in the file for `@FILE`, or else the name of a key in the data."""
    return read_constant(option[1:]) if option and option.startswith("@") else option


class Samples:
    """The samples named by `--data` or `--input`, with the options for reading them."""

    def __init__(
        self,
        paths: Annotated[
            list[Path] | None,
            Option(
                "FILE",
                "A .jsonl, .npz, .csv, .tsv, .txt, .conll, .conllu or .crfsuite file; a folder or pattern; or several.",
                ["--data"],
            ),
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
        missing: Annotated[
            list[str] | None, Option("MARK", "What stands for a missing label, in place of the format's own marks.")
        ] = None,
        comments: Annotated[
            bool | None, Option(None, "Whether a line that starts with # above a sentence is a comment.")
        ] = None,
        totals: Annotated[str | None, one_of(TOTALS, "What to do with a table's rows that look like totals.")] = None,
        masks: Annotated[str | None, one_of(MASK_ENCODINGS, "What the pixels are in an image of labels.")] = None,
    ) -> None:
        self.reading = Reading(
            pairs("--bind", bind),
            columns,
            format,
            encoding,
            delimiter,
            decimal,
            header,
            group,
            missing,
            comments,
            totals,
        )
        # `--data` excludes `--input`. Without `--data`, the only option of `Reading` that applies is `--missing`.
        if inputs if paths else set(self.reading.given) - {"missing"}:
            raise UsageError(_DATA_USAGE)
        self.masks = masks
        self.paths = expand(paths, format) if paths else []
        self.inputs = pairs("--input", inputs)

    @property
    def are_given(self) -> bool:
        """Whether any data was named."""
        return bool(self.files)

    @property
    def files(self) -> list[Path]:
        """The files that the samples are read from."""
        return list(map(Path, self.paths or self.inputs.values()))

    def require(self) -> None:
        """Raise UsageError if no data was named."""
        if not self.are_given:
            raise UsageError(_DATA_USAGE)

    def validation_files(self, valid: list[str] | None) -> list[Path]:
        """The files that `--valid` names; none if it gives a share."""
        return (
            []
            if not valid or _held_out_share(valid) is not None
            else list(map(Path, expand(valid, self.reading.format)))
        )

    def validation(
        self, model: Model, valid: list[str] | None, spread: Spread | None = None
    ) -> Shards | Dataset | float | None:
        """`Model.fit`'s `valid`: a share to hold out, or files read with the same options as the samples."""
        if not valid or _held_out_share(valid) is not None:
            return _held_out_share(valid) if valid else None
        return self._opened(model, valid, None, spread)

    def stream(self, model: Model) -> Shards:
        """The data files as shards that are read on demand."""
        return model.stream(self.paths, **vars(self.reading))

    def source(self, model: Model, spread: Spread, weights: str | None = None) -> Shards | Dataset:
        """Like `read`, but large files, and those for a cluster's workers, are returned as shards."""
        return self._opened(model, self.paths, weights, spread) if self.paths else self.read(model, weights)

    def _opened(self, model: Model, paths: list[str], weights: str | None, spread: Spread | None) -> Shards | Dataset:
        """The files' samples: in memory without `spread`; else as shards if there is a scheduler or they are large."""
        shards = model.stream(paths, weights=_weights(weights), keep=spread and spread.keep, **vars(self.reading))
        return shards.joined() if spread is None else shards.joined_if_small() if spread.scheduler is None else shards

    def read(self, model: Model, weights: str | None = None) -> Dataset:
        """All the samples in memory. A model with no input needs no data, and gets one empty sample."""
        given = _weights(weights)
        if self.paths:
            return model.read(self.paths, **vars(self.reading), weights=given)
        from ebmdsl.data.formats import image

        fields = {field.name: field for field in model.engine.program.schema.with_role("input", "output")}
        if any(field.role == "input" for field in fields.values()):
            self.require()
        for name, field in fields.items():
            if field.role == "input" and name not in self.inputs and self.inputs.keys() <= fields.keys():
                raise UsageError(f"{field} needs a file too: --input {name}=FILE")
        sample, images = {}, []
        for name, path in self.inputs.items():
            if name not in fields:
                raise UsageError(f"--input: {unknown_choice('input or output', name, fields)}")
            if suffix_of(path) in (".npy", ".json"):
                sample[name] = read_constant(path)
            else:
                images.append(image.Wanted(path, fields[name], labels_of(model, fields[name])))
        arrays = image.read_all(images, self.masks, self.reading.missing)
        sample |= {wanted.field.name: array for wanted, array in zip(images, arrays, strict=True)}
        return model.read([sample], weights=given, missing=self.reading.missing)
