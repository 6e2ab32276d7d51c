"""Opening the model that a command names.

It is an .ebm source file, or a *trained file*, which holds a source with its vocabulary and parameters.
"""

import ast
from pathlib import Path
from typing import Any, NamedTuple

import ebmdsl
from ebmdsl.cli import options
from ebmdsl.errors import Source, fault, warn
from ebmdsl.files import is_trained, read_bytes
from ebmdsl.model import Model, read_source
from ebmdsl.program.options import Inference
from ebmdsl.runtime.trained_file import TrainedFile


class Setup(NamedTuple):
    """The options that say how to open a model: constants, back end, dtype, threads and latents."""

    settings: options.Set = None  # the NAME=VALUE items of `--set`
    backend: options.Backend = "auto"
    dtype: options.Dtype = None
    threads: options.Threads = None
    latents: options.Latents = None

    def open(self, path: Path, inference: Inference | str = "auto") -> Model:
        """Compile an .ebm file, or load a trained file."""
        constants = self.constants()
        if is_trained(path):
            model = ebmdsl.load(path, self.backend, self.dtype, self.threads, constants, inference=inference)
        else:
            dtype = self.dtype or "float32"
            model = ebmdsl.compile(path, self.backend, dtype, self.threads, constants, inference=inference)
        if self.latents:
            model.latents = self.latents
        return model

    def open_ready(self, path: Path, inference: Inference | str = "auto") -> Model:
        """Like `open`, but refuse an .ebm file that has a parameter whose entries it does not list."""
        model = self.open(path, inference)
        if is_trained(path) or not len(model.params):
            return model
        if not all(each.is_written_out for each in model.engine.program.schema.parameters):
            hint = f"ebmdsl train {path} --data FILE -o {path.stem}.safetensors"
            raise fault(f"{path} has parameters to learn; train it, and name the trained file", None, hint)
        warn(f"{path} is not trained, so its parameters have the values that it lists")
        return model

    def source_and_constants(self, path: Path) -> tuple[Source, dict[str, Any]]:
        """What the compiler needs of an .ebm file or a trained file, with `--set` applied."""
        if not is_trained(path):
            return read_source(path), self.constants()
        stored = TrainedFile.parse(read_bytes(path), str(path))
        return stored.source, stored.constants | self.constants()

    @property
    def files(self) -> list[Path]:
        """The files that `--set NAME=@FILE` reads."""
        return [Path(text[1:]) for text in options.pairs("--set", self.settings).values() if text.startswith("@")]

    def constants(self) -> dict[str, Any]:
        """The values given by `--set`, by name."""
        return {name: _value(text) for name, text in options.pairs("--set", self.settings).items()}


def _value(text: str) -> Any:
    """A constant from the command line: the path of `@FILE`, a Python literal, or else the text itself."""
    from ebmdsl.compiler.syntax.typography import plain_text

    if text.startswith("@"):
        return Path(text[1:])
    plain = plain_text(text).strip()
    try:
        return float(plain) if plain.strip("+- ") == "inf" else ast.literal_eval(plain)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
