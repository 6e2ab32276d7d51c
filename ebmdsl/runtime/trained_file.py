"""The trained file: one safetensors file. `docs/files.md` states the format.

It holds the model's source, constants, parameters and *vocabulary*: the labels and features met in training. A schema
*is open* if it needs data to learn that vocabulary. A feature *template* joins a few *parts*, such as neighbouring
words, and an *atom* is a string that a part may be. A *checkpoint* is a trained file from which training can resume.
"""

import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from ebmdsl.backends.interface import Array
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.data.sparse_matrix import SparseMatrix
from ebmdsl.data.text import MARKS
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DamagedFileError, NewerFileError, Source
from ebmdsl.files import looks_trained
from ebmdsl.program.program import Program
from ebmdsl.program.schema import tags_for
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.sparse import Pattern

FORMAT_VERSION = 1
_SPARSE_PARTS = ("shape", "places", "values")  # the tensors of a sparse constant


def shipped(source: Source) -> Source:
    """The source under its file's name alone, since the names of the author's folders may be private."""
    return Source(re.split(r"[/\\]", source.name)[-1], source.text)


def to_bytes(
    source: Source,
    loss: str | None,
    training: Mapping[str, Any],
    constants: Mapping[str, Constant],
    dtype: np.dtype[Any],
    vocabulary: Vocabulary,
    parameters: Parameters,
    resume: Mapping[str, Array] | None = None,
    latents: Mapping[str, Any] | None = None,
) -> bytes:
    """The content of a trained file.

    `loss` is the one trained with, if not the source's; `constants` are the values given from outside. `resume`
    holds the further tensors of a checkpoint, and `latents` says how the model treats its latents.
    """
    tensors = dict(resume or {})
    text_constants, table_keys = {}, {}
    for name, constant in constants.items():
        if isinstance(constant, LookupTable):
            table_keys[name] = list(constant.keys)
        value = constant.values if isinstance(constant, LookupTable) else constant
        assert value is not None
        if isinstance(value, SparseMatrix):
            tensors |= {f"sparse/{name}/{part}": np.asarray(getattr(value, part)) for part in _SPARSE_PARTS}
        elif value.dtype.kind in "UO":
            text_constants[name] = value.tolist()
        else:
            tensors[f"const/{name}"] = value
    feature_names = {}
    for name, features in vocabulary.features.items():
        if isinstance(features, NamedFeatures):
            feature_names[name] = list(features.names)
            continue
        feature_names[name] = list(features.atoms)
        for entry, tables in enumerate(features.tries):
            tensors |= {f"features/{name}/{entry}/{part}": table for part, table in enumerate(tables)}
    is_open = vocabulary.schema.is_open and not vocabulary.is_learned
    for declared in vocabulary.schema.parameters:
        if not is_open or all(isinstance(extent, int) for extent in declared.shape):
            pattern, tensors[f"param/{declared.name}"] = parameters.stored(declared.name)
            if pattern.keys is not None:
                tensors[f"entries/{declared.name}"] = pattern.keys
    text = {"constants": text_constants, "labels": vocabulary.learned_labels, "features": feature_names}
    text |= {"keys": table_keys} if table_keys else {}
    tensors["text"] = np.frombuffer(json.dumps(text, sort_keys=True).encode(), np.uint8)
    metadata = {
        "format": "ebmdsl",
        "format_version": str(FORMAT_VERSION),
        "source_name": shipped(source).name.encode(errors="replace").decode(),
        "source": source.text,
        "dtype": dtype.name,
        "settings": json.dumps({"loss": loss, "training": training} | ({"latents": latents} if latents else {})),
    }
    tensors = {key: np.asarray(value, order="C") for key, value in tensors.items()}
    return _serialized(tensors, metadata | {"checksum": _checksum(tensors, metadata)})


def _checksum(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> str:
    """A CRC of the content and not of its layout, so that another safetensors library may write the file again."""
    names = sorted(tensors)
    described = [sorted(metadata.items()), [[name, tensors[name].dtype.name, tensors[name].shape] for name in names]]
    crc = zlib.crc32(json.dumps(described).encode())
    for name in names:
        crc = zlib.crc32(tensors[name].data, crc)
    return f"{crc:08x}"


def _serialized(tensors: dict[str, Array], metadata: Mapping[str, str]) -> bytes:
    """The header is written here, because the library lists metadata in an order that changes from call to call."""
    content = safetensors.numpy.save(tensors)
    header_end = _header_end(content)
    entries = json.loads(content[8:header_end]) | {"__metadata__": metadata}
    header = json.dumps(entries, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    header += b" " * (-len(header) % 8)  # which aligns the tensors
    return b"".join([len(header).to_bytes(8, "little"), header, memoryview(content)[header_end:]])


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


@dataclass(frozen=True)
class TrainedFile:
    """A trained file, parsed but not yet checked against its program. `name` is how messages refer to it."""

    name: str
    source: Source
    dtype: str
    loss: str | None
    constants: dict[str, Constant]  # those given from outside the source
    tensors: dict[str, Array]  # all of the file's, by key
    text: dict[str, Any]  # the names of the "labels" and "features", and the "constants" that are strings
    training: dict[str, Any]  # the `options` and `history` of the last run; earlier files have neither
    latents: dict[str, Any] | None  # how the model treats them; earlier files do not say

    @staticmethod
    def parse(content: bytes, name: str) -> "TrainedFile":
        """Raises DamagedFileError if the content is no sound trained file, and NewerFileError for a newer format."""
        if not looks_trained(content):
            raise DamagedFileError(f"{name}: this is not a trained model, or it is cut short")
        with _damage_in(name):
            metadata = json.loads(content[8 : _header_end(content)]).get("__metadata__", {})
            if metadata.get("format") != "ebmdsl":
                raise DamagedFileError(f"{name}: this safetensors file was not written by ebmdsl")
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise NewerFileError(
                    f"{name}: this file has format version {metadata['format_version']}, newer than the "
                    f"{FORMAT_VERSION} that this ebmdsl reads; upgrade ebmdsl"
                )
            tensors = safetensors.numpy.load(content)
            checksum = metadata.pop("checksum", None)  # the first files have none
            if checksum is not None and checksum != _checksum(tensors, metadata):
                raise DamagedFileError(f"{name}: this trained model is damaged: it does not match its checksum")
            text = json.loads(tensors["text"].tobytes())
            constants = _constants(tensors, text)
            source, settings = Source(metadata["source_name"], metadata["source"]), json.loads(metadata["settings"])
            loss, training = settings["loss"], settings.get("training", {})
            _require(isinstance(training.get("options", {}), dict) and all(map(is_record, training.get("history", []))))
            _require(metadata["dtype"] in ("float32", "float64") and isinstance(loss, str | None))
            _require((latents := settings.get("latents")) is None or _are_latent_settings(latents))
            return TrainedFile(name, source, metadata["dtype"], loss, constants, tensors, text, training, latents)

    def restore(self, program: Program, dtype: np.dtype[Any]) -> tuple[Vocabulary, Parameters]:
        """The stored vocabulary and parameters. All is checked against the program, because native code trusts it."""
        with _damage_in(self.name):
            vocabulary = self._vocabulary(program)
            parameters = Parameters(vocabulary, dtype)
            for declared in program.schema.parameters:
                if vocabulary.is_learned or all(isinstance(extent, int) for extent in declared.shape):
                    shape = tuple(vocabulary.extent(extent) for extent in declared.shape)
                    keys = _sorted_keys(self.tensors[f"entries/{declared.name}"]) if declared.sparse else None
                    _require(keys is None or not len(keys) or int(keys[-1]) < math.prod(shape) < 2**63)
                    pattern, values = Pattern(shape, keys), self.tensors[f"param/{declared.name}"]
                    _require(values.shape == pattern.stored_shape and values.dtype.kind == "f")
                    with np.errstate(over="ignore"):  # as when a parameter is set
                        parameters.store(declared.name, pattern, values)
            return vocabulary, parameters

    def _vocabulary(self, program: Program) -> Vocabulary:
        schema, labels, names = program.schema, self.text["labels"], self.text["features"]
        if schema.is_open and not labels and not names:
            return Vocabulary(schema)
        vocabulary = Vocabulary(schema, is_learned=True)
        for domain in schema.domains:
            if domain.values is None:
                values = vocabulary.learned_labels[domain.name] = labels[domain.name]
                _require(isinstance(values, list) and all(map(_is_label, values)))
                _require(len(set(values)) == len(values) > 0)
                _require(not domain.tags_of or values == list(tags_for(labels[domain.tags_of])))
        for field in schema.with_role("input"):
            if field.kind == "features":
                vocabulary.features[field.name] = NamedFeatures(_strings(names[field.name]))
        for templates in program.templates:
            tables = [
                [_sorted_keys(self.tensors[f"features/{templates.name}/{entry}/{n}"]) for n in range(max(1, parts - 1))]
                for entry, (_, parts) in enumerate(templates.entries)
            ]
            atoms = _strings(names[templates.name])
            for levels, (_, parts) in zip(tables, templates.entries, strict=True):
                _require_known_parts(levels, len(MARKS) + len(atoms), parts)
            vocabulary.features[templates.name] = TemplateFeatures(templates.entries, atoms, tables)
        return vocabulary


def _constants(tensors: Mapping[str, Array], text: Mapping[str, Any]) -> dict[str, Constant]:
    numbers = {key.removeprefix("const/"): tensor for key, tensor in tensors.items() if key.startswith("const/")}
    keys = text.get("keys", {})
    constants: dict[str, Constant] = dict(numbers)
    constants |= {name: np.array(value, str) for name, value in text["constants"].items() if name not in keys}
    for name in {key.split("/")[1] for key in tensors if key.startswith("sparse/")}:
        shape, places, values = (tensors[f"sparse/{name}/{part}"] for part in _SPARSE_PARTS)
        _require(shape.dtype == np.int64 and shape.ndim == 1)
        constants[name] = SparseMatrix(tuple(shape.tolist()), places, values)
    for name in keys:
        values = numbers[name] if name in numbers else np.array(_strings(text["constants"][name]), object)
        _require(values.dtype in (object, np.int64, np.float32, np.float64) and len(values) == len(keys[name]) > 0)
        constants[name] = LookupTable(_strings(keys[name]), values)
    return constants


@contextmanager
def _damage_in(name: str) -> Iterator[None]:
    """Turns any error from reading malformed content into a DamagedFileError for the file `name`."""
    try:
        yield
    except (
        ValueError,
        OverflowError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        safetensors.SafetensorError,
    ):
        raise DamagedFileError(f"{name}: this trained model is cut short or damaged") from None


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError


def _are_latent_settings(latents: Any) -> bool:
    return bool(
        latents.keys() == {"beta", "automatic", "chosen"}
        and 1e-30 <= latents["beta"] <= 1e30
        and latents["automatic"] in ("min", "sum")
        and latents["chosen"] in (None, "min", "sum")
    )


def is_record(record: Any) -> bool:
    """Whether a stored record of an epoch has numbers where it should. A missing key raises KeyError."""
    figures = [record["epoch"], record["objective"], *record.get("valid", {}).values()]
    return all(isinstance(figure, int | float | None) for figure in figures)


def _sorted_keys(keys: Array) -> Array:
    _require(keys.dtype == np.int64 and keys.ndim == 1 and (keys >= 0).all() and (keys[1:] > keys[:-1]).all())
    return keys


def _is_label(value: Any) -> bool:
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _require_known_parts(levels: Sequence[Array], atoms: int, parts: int) -> None:
    """Checks a template's tables, which form a trie with a level for each part after the first.

    A key's high 32 bits index the level before (at first, the atoms), and its low 32 bits index the atoms.
    """
    highs = atoms if parts > 1 else 1
    for keys in levels:
        high, low = np.divmod(keys, 1 << 32)
        _require((high < highs).all() and (low < atoms).all())
        highs = len(keys)


def _strings(values: Any) -> list[str]:
    _require(isinstance(values, list) and set(map(type, values)) <= {str})
    return list(values)
