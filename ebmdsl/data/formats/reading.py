"""The user's choices about how a data file is read."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ebmdsl import files
from ebmdsl.data.missing import stated_marks
from ebmdsl.errors import UsageError, unknown_choice

_TABLE_OPTIONS = ("columns", "encoding", "delimiter", "decimal", "header", "group", "totals")
# The options that each format takes, besides `bind` and `missing`.
OPTIONS = {
    "jsonl": ("encoding",),
    "npz": (),
    "conll": ("columns", "encoding", "delimiter", "decimal", "comments"),
    "conllu": ("encoding",),
    "csv": _TABLE_OPTIONS,
    "tsv": _TABLE_OPTIONS,
    "crfsuite": ("encoding",),
}
MASK_ENCODINGS = ("numbers", "greys")  # what the pixels of an image of labels are
TOTALS = ("drop", "keep")
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}

# In which order a UAI file's tables list their entries: the format's, or that of a tool which departs from it.
TABLE_ORDERS = ("standard", "pgmpy", "pyagrum")


@dataclass(frozen=True)
class Reading:
    """The options for reading a data file. Those that are None are inferred from the file.

    Raises a UsageError for an invalid value.
    """

    bind: Mapping[str, str] | None = None  # the data's name for a field, where it differs
    columns: str | Sequence[str] | None = None  # the names of columns that have none
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None  # the decimal mark
    header: int | None = None  # its line, counted from 1
    group: str | None = None  # the column that tells which rows are one sample
    missing: Any = None  # the values that stand for a missing label, in place of the format's own
    comments: bool | None = None  # whether each line that starts with # above a sentence is a comment
    totals: str | None = None  # what to do with rows that look like a spreadsheet's totals

    def __post_init__(self) -> None:
        object.__setattr__(self, "missing", stated_marks(self.missing))
        if not isinstance(self.comments, bool | None):
            raise UsageError(f"comments is True or False, not {self.comments!r}")
        if self.totals not in (None, *TOTALS):
            raise UsageError(f"totals is 'drop' or 'keep', not {self.totals!r}")
        for name in ("format", "encoding", "delimiter", "decimal", "group"):
            if not isinstance(value := getattr(self, name), str | None):
                raise UsageError(f"{name} is a text, not {value!r}")
        if self.format is not None and self.format not in OPTIONS:
            raise UsageError(unknown_choice("format", self.format, OPTIONS))
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise UsageError(f"the delimiter is one character, or tab or space; not {self.delimiter!r}")
        if self.decimal not in (None, ".", ","):
            raise UsageError(f"the decimal mark is '.' or ',', not {self.decimal!r}")
        if self.header is not None and not (isinstance(self.header, int) and self.header > 0):
            raise UsageError(f"header is the number of a line, counted from 1; not {self.header!r}")
        try:
            if self.encoding:
                io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, ValueError):
            raise UsageError(f"unknown encoding {self.encoding!r}; try cp1252, latin-1 or utf-16-le") from None

    @property
    def separator(self) -> str | None:
        """The delimiter as a character, where it was given by a name such as "tab"."""
        return _DELIMITERS.get(self.delimiter or "", self.delimiter)

    @property
    def column_names(self) -> list[str] | None:
        """The option `columns` as a list."""
        names = self.columns.split(",") if isinstance(self.columns, str) else self.columns
        return None if names is None else [str(name).strip() for name in names]

    @property
    def given(self) -> list[str]:
        """The names of the options that the user set."""
        return [name for name, value in vars(self).items() if value is not None and value != {}]

    def require_fit(self, path: files.PathLike | None, format: str | None) -> None:
        """Raises a UsageError for an option that the format would ignore. Data in memory has no path or format."""
        known = ("bind", "missing", *(("format", *OPTIONS[format]) if format else ()))
        if name := next((name for name in self.given if name not in known), None):
            problem = f"{name} does not apply to {f'the format {format}' if format else 'data that is not in a file'}"
            if name == "columns":
                problem = "only a column file has columns to name; use bind for other names"
            raise UsageError(f"{path}: {problem}" if path else problem)
