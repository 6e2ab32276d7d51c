"""Converting padded tensors to a `Dataset`, whose samples are concatenated with no padding, and results back.

A *field* is an input, output or latent of the model. A *size* is a named length, such as T, that differs by sample, and
a *step* is an index along it. A field's `outer` axes, those up to its last size, count its *rows*; the `inner` ones are
a row's shape. A *sequence* is an output with a size of its own. The *packer* checks values and builds the `Dataset`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING
from ebmdsl.data.packing import Joined
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Field, Label, Schema
from ebmdsl.runtime.engine import Engine
from ebmdsl.torch.arrays import array_of, torch_type

IGNORED = -100  # PyTorch's mark for a label that is not given


class PaddedShapes:
    """The batch size and padded lengths of a call, from shapes alone, so that a tracer's fake tensors serve too.

    `given` holds tensors with samples along the first axis, and lists with each sample's own values. `masks` and
    `lengths` are by size, or under "" for the only one.
    """

    def __init__(
        self, engine: Engine, given: Mapping[str, Any], masks: Mapping[str, Any], lengths: Mapping[str, Any]
    ) -> None:
        self._engine, self._schema = engine, engine.program.schema
        self._masks, self._stated = self._by_size("mask", masks), self._by_size("lengths", lengths)
        self.count = _sample_count({**given, **{f"the mask of {s}": m for s, m in self._masks.items()}}, self._stated)
        self._tensors = {
            self._schema.field(name): value for name, value in given.items() if isinstance(value, torch.Tensor)
        }
        self.sizes: dict[str, int] = {}  # each size's length in the tensors
        self._measure()

    def labels(self, field: Field) -> Sequence[Label]:
        """The field's domain. It is empty for integers with no bound, or with a bound that differs by sample."""
        if field.kind == "label":
            return self._engine.vocabulary.labels(field.values)
        return range(field.values if isinstance(field.values, int) else 0)

    def _by_size(self, what: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """The masks or the lengths, by the schema's name for each size. Messages call them `what`."""
        if not given:
            return {}
        sizes = _size_names(self._schema)
        if "" in given:
            declared = [name for name, size in sizes.items() if name == size]
            if len(declared) != 1:
                example = f"say which it is for, as in {what}={{{declared[0]!r}: ...}}" if declared else "leave it out"
                raise UsageError(f"{what}: the model {self._engine.name} has {len(declared) or 'no'} sizes; {example}")
            given = {declared[0]: given[""]}
        for name in given:
            if name not in sizes:
                raise UsageError(f"{what}: {unknown_choice('size', name, sizes)}")
        return {
            sizes[name]: value if isinstance(value, torch.Tensor) else _on_host(value, what)
            for name, value in given.items()
        }

    def _measure(self) -> None:
        """Fill `sizes` from the tensors and masks, and check that their shapes agree."""
        for field, tensor in self._tensors.items():
            if field.kind in ("text", "features"):
                raise DataError(f"{field} is of the type {field.kind}, so it takes a list, not a tensor")
            for extent, length in zip(field.shape, tensor.shape[1:], strict=False):
                if isinstance(extent, str):
                    self.sizes.setdefault(extent, length)
            if tensor.ndim != len(field.shape) + 1 or tensor.shape[1:] != self._padded_shape(field.shape):
                known = self.sizes if tensor.ndim == len(field.shape) + 1 else {}
                axes = ["batch", *(f"{e} = {known[str(e)]}" if e in known else str(e) for e in field.shape)]
                raise DataError(f"{field} has shape {list(tensor.shape)}, but needs [{', '.join(axes)}]")
        for size, mask in self._masks.items():
            if size in self._stated:
                raise UsageError(f"give either a mask or lengths for {size}, not both")
            if mask.ndim != 2 or mask.shape[1] != self.sizes.setdefault(size, mask.shape[1]):
                wanted = f"{size} = {self.sizes[size]}" if size in self.sizes else size
                raise DataError(f"the mask has shape {list(mask.shape)}, but needs [batch, {wanted}]")

    def _padded_shape(self, shape: tuple[int | str, ...]) -> tuple[int, ...]:
        return tuple(self.sizes[extent] if isinstance(extent, str) else extent for extent in shape)


class PaddedBatch(PaddedShapes):
    """A call's arguments, checked and packed as `dataset`, with the masks that put results back in padded form."""

    def __init__(
        self, engine: Engine, given: Mapping[str, Any], masks: Mapping[str, Any], lengths: Mapping[str, Any]
    ) -> None:
        super().__init__(engine, given, masks, lengths)
        self._kept: dict[str, Array] = {}  # [sample, step], for the sizes that have a mask or lengths
        self._read_masks()
        self._lengths = {size: np.full(self.count, length) for size, length in self.sizes.items()}
        self._lengths |= {size: kept.sum(1) for size, kept in self._kept.items()}
        self.has_infinities = False  # whether a real input holds inf, as scores do that forbid a label

        fields, tensors = {self._schema.field(name): value for name, value in given.items()}, self._tensors
        packer = engine.packer()
        joined = {f.name: packer.join_samples(f, value) for f, value in fields.items() if f not in tensors}
        ready: dict[str, Array] = {}  # columns that bypass the packer
        for field, tensor in tensors.items():
            rows = self._rows(field, tensor)
            if field.kind == "real":
                joined[field.name] = self._joined(field, array_of(rows.to(torch_type(engine.dtype)), engine.kernels))
            elif field.role == "output" and self.labels(field) and not field.is_sequence:
                ready[field.name] = self._label_ids(field, rows)  # already as the packer would make them
            else:
                joined[field.name] = self._joined(field, self._plain_values(field, rows))
        try:
            self.dataset = packer.finish(self.count, joined, self._stated_lengths)
        except DataError:  # the packer refuses infinities, which are masks here; it then checks all else
            for field in (f for f in tensors if f.kind == "real" and f.role == "input"):
                values = joined[field.name].values
                if (is_infinite := np.isinf(values)).any():
                    self.has_infinities, ready[field.name] = True, values.reshape(-1, *field.inner)
                    joined[field.name] = self._joined(field, np.where(is_infinite, 0, values))
            if not self.has_infinities:
                raise
        if self.has_infinities:
            self.dataset = packer.finish(self.count, joined, self._stated_lengths)
        self._require_same_sizes()
        self.dataset.columns.update(ready)

    def _stated_lengths(self, size: str) -> Sequence[int]:
        return self._lengths[size].tolist() if size in self._lengths else []

    @property
    def steps(self) -> int:
        """How many elements all samples' outputs have."""
        return sum(int(self.dataset.counts(field.shape).sum()) for field in self._schema.with_role("output"))

    def pad(self, field: Field, values: Array, filler: float) -> Array:
        """The padded array for `values`, which has a row for each element of the field. Masked steps get `filler`."""
        for size in (extent for extent in field.shape if isinstance(extent, str) and extent not in self.sizes):
            self._keep_first(size, self.dataset.sizes[size])
        shape = (self.count, *self._padded_shape(field.shape), *values.shape[1:])
        if (kept := self._kept_rows(field)) is None:
            return values.reshape(shape)
        padded = np.full(shape, filler, values.dtype)
        padded[kept] = values.reshape(-1, *shape[kept.ndim :]) if values.size else filler
        return padded

    def value_count(self, field: Field) -> int:
        """The length of the last axis of the field's marginals."""
        if field.kind == "real":
            return 2  # the mean and the variance
        size = str(field.values)
        return len(self.labels(field)) or self.sizes.get(size, int(self.dataset.sizes[size].max(initial=0)))

    def pad_input(self, field: Field, rows: torch.Tensor, samples: Array) -> torch.Tensor:
        """Undo the packing of an input's gradient: `rows`, those of these `samples`, with zeros for all others."""
        kept = self._kept_rows(field)
        if len(samples) < self.count:
            is_chosen = np.isin(np.arange(self.count), samples).reshape(-1, *(1,) * len(field.outer))
            kept = np.broadcast_to(is_chosen, (self.count, *self._padded_shape(field.outer))) & (kept is None or kept)
        if kept is None:
            return rows
        indices = torch.from_numpy(np.flatnonzero(kept)).to(rows.device)
        return rows.new_zeros((kept.size, *field.inner)).index_copy_(
            0, indices, rows.reshape(len(indices), *field.inner)
        )

    def _read_masks(self) -> None:
        """Fill `_kept` from the masks, the lengths, and the padding of sequences that have neither."""
        for size, mask in ((size, _on_host(given, "mask")) for size, given in self._masks.items()):
            kept = self._kept[size] = mask.astype(bool)
            if mask.dtype != bool and (kept != mask).any():
                raise DataError("a mask holds 1 or True for the steps to keep, and 0 or False for the others")
            pointer = next((f for f in self._schema.fields if f.kind == "index" and f.values == size), None)
            if pointer and (kept[:, 1:] > kept[:, :-1]).any():
                raise DataError(
                    f"the mask of {size} cannot have holes, since they would shift what {pointer} points to"
                )
        for size, lengths in ((size, _on_host(given, "lengths")) for size, given in self._stated.items()):
            if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
                raise DataError("lengths must list a whole number, 0 or more, for each sample")
            if lengths.max(initial=0) > self.sizes.get(size, math.inf):
                raise DataError(f"a length is {lengths.max()}, but the tensors have {size} = {self.sizes[size]}")
            self._keep_first(size, lengths)
        for field, tensor in self._tensors.items():
            if field.is_sequence and field.shape[0] not in self._kept:
                self._kept[str(field.shape[0])] = _on_host(tensor, str(field)) != IGNORED

    def _keep_first(self, size: str, lengths: Array) -> None:
        self._kept[size] = np.arange(self.sizes.setdefault(size, int(lengths.max(initial=0)))) < lengths[:, None]

    def _kept_rows(self, field: Field) -> Array | None:
        """A mask over the samples and the field's axes of varying length; None where all rows are kept."""
        masked = [(axis, self._kept[str(size)]) for axis, size in enumerate(field.outer) if size in self._kept]
        if all(mask.all() for _, mask in masked):
            return None
        if len(field.outer) == 1:
            return masked[0][1]
        kept = np.ones((self.count, *self._padded_shape(field.outer)), bool)
        for axis, mask in masked:
            kept &= np.expand_dims(mask, tuple(1 + other for other in range(len(field.outer)) if other != axis))
        return kept

    def _rows(self, field: Field, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor's rows without the padding, end to end, as [rows, *field.inner]."""
        if field.kind != "real":
            tensor = tensor.cpu()  # where they are checked
        rows = tensor.flatten(0, len(field.outer))
        kept = self._kept_rows(field)
        return rows if kept is None else rows.index_select(0, torch.from_numpy(np.flatnonzero(kept)).to(rows.device))

    def _joined(self, field: Field, values: Array) -> Joined:
        shape = tuple(self._lengths[extent] if isinstance(extent, str) else extent for extent in field.shape)
        return Joined(values.reshape(-1), self.count, shape)

    def _label_ids(self, field: Field, rows: torch.Tensor) -> Array:
        """The labels' indices in their domain, checked, with MISSING for those that are not given."""
        ids, count = _integers(field, rows), len(self.labels(field))
        may_miss = field.role == "output" and not field.is_sequence
        is_missing = (ids == IGNORED) & may_miss
        is_outside = ((ids < 0) | (ids >= count)) & ~is_missing
        if is_outside.any():
            element = is_outside.argmax()
            counts = np.prod([np.broadcast_to(n, self.count) for n in (1, *self._joined(field, ids).shape)], axis=0)
            allowed = f"0 to {count - 1}" + (f", or {IGNORED} for none" if may_miss else "")
            raise DataError(
                f"sample {ops.segment_ids(counts)[element]}: {field} holds {ids.flat[element]}, "
                f"but a tensor holds a label's place in its domain: {allowed}"
            )
        return np.where(is_missing, MISSING, ids)

    def _plain_values(self, field: Field, rows: torch.Tensor) -> Array:
        """The rows' values as a data file would have them, for the packer to check."""
        if labels := self.labels(field):
            ids = self._label_ids(field, rows)
            if isinstance(labels, range) and ids.min(initial=0) >= 0:
                return ids
            return np.array([*labels, None], object)[ids]
        numbers = _integers(field, rows)
        is_missing = (numbers == IGNORED) & (field.role == "output")
        return np.where(is_missing, np.array(None), numbers) if is_missing.any() else numbers

    def _require_same_sizes(self) -> None:
        """Raise DataError if a value that was given as a list has another length than the tensors."""
        for size, lengths in self._lengths.items():
            if (differs := self.dataset.sizes[size] != lengths).any():
                sample = differs.argmax()
                raise DataError(
                    f"sample {sample}: {size} is {self.dataset.sizes[size][sample]} in a list, but {lengths[sample]} "
                    "by the tensors and their mask or lengths; a list holds only the steps that are kept"
                )


def _size_names(schema: Schema) -> dict[str, str]:
    """What the user calls each size. A sequence output has one of its own, under its name."""
    sequences = {str(field.shape[0]): field.name for field in schema.fields if field.is_sequence}
    return {sequences.get(size, size): size for size in (*schema.sizes, *sequences)}


def _sample_count(given: Mapping[str, Any], lengths: Mapping[str, Any]) -> int:
    counts: dict[str, int] = {}
    for name, value in {**given, **{f"the lengths of {size}": stated for size, stated in lengths.items()}}.items():
        if getattr(value, "ndim", 1) == 0:
            raise DataError(f"{name} is a single value, but needs a first axis with an entry for each sample")
        counts[name] = value.shape[0] if isinstance(value, torch.Tensor) else len(value)  # len would fix a traced size
    first, *rest = counts.values() or [None]
    if first is None or any(count != first for count in rest):
        found = ", ".join(f"{name} has {count}" for name, count in counts.items()) or "nothing is given"
        raise DataError(f"cannot tell how many samples there are: {found}; the batch is the first axis")
    return first


def _on_host(value: Any, what: str) -> Array:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    try:
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    except (ValueError, TypeError, RuntimeError):
        pass
    raise DataError(f"{what} must be a tensor, or a rectangular list of numbers")


def _integers(field: Field, rows: torch.Tensor) -> Array:
    if rows.is_floating_point() or rows.is_complex():
        raise DataError(f"{field} takes whole numbers, not {rows.dtype}; convert it with .long()")
    return rows.long().numpy()
