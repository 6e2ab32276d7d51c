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
from ebmdsl.backends.arrays import sent_to
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING
from ebmdsl.data.label_sets import Masks
from ebmdsl.data.packing import Joined
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Extent, Field, Label, Schema, SizeFormula
from ebmdsl.runtime.engine import Engine
from ebmdsl.torch.arguments import is_mask_of_labels
from ebmdsl.torch.arrays import array_of, torch_type

IGNORED = -100  # PyTorch's mark for a label that is not given
# By the names and shapes of a call's tensors: its number of samples, and its sizes' padded lengths.
CheckedShapes = dict[Any, tuple[int, dict[str, int]]]
_MOST_CHECKED = 1024


class PaddedShapes:
    """The batch size and padded lengths of a call, from shapes alone, so that a tracer's fake tensors serve too.

    `given` holds tensors with samples along the first axis, and lists with each sample's own values. `masks` and
    `lengths` are by size, or under "" for the only one. `checked` keeps the results for shapes that come again.
    """

    count: int  # of the samples
    sizes: dict[str, int]  # each size's length in the tensors

    def __init__(
        self,
        engine: Engine,
        given: Mapping[str, Any],
        masks: Mapping[str, Any],
        lengths: Mapping[str, Any],
        checked: CheckedShapes | None = None,
    ) -> None:
        self._engine, self._schema = engine, engine.program.schema
        self._masks, self._stated = self._by_size("mask", masks), self._by_size("lengths", lengths)
        self._lists: list[str] = []
        self._tensors: list[tuple[Field, torch.Tensor]] = []
        shapes: list[Any] = [*self._masks, *self._stated, len(self._masks)]
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                self._tensors.append((self._schema.field(name), value))
                shapes += name, value.shape, value.dtype
            else:
                self._lists.append(name)
        for value in (*self._masks.values(), *self._stated.values()):
            shapes.append(value.shape)
        key = tuple(shapes) if checked is not None and not self._lists else None
        if checked is not None and (known := checked.get(key)):
            self.count, self.sizes = known[0], known[1].copy()
            return
        self.count, self.sizes = _sample_count(given, self._masks, self._stated), {}
        self._measure()
        if checked is not None and key and len(checked) < _MOST_CHECKED:
            checked[key] = self.count, self.sizes.copy()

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
        for field, tensor in self._tensors:
            shape = tensor.shape[1:-1] if is_mask_of_labels(field, tensor) else tensor.shape[1:]
            if field.kind in ("text", "features"):
                raise DataError(f"{field} is of the type {field.kind}, so it takes a list, not a tensor")
            for extent, length in zip(field.shape, shape, strict=False):
                if isinstance(extent, str):
                    formula = SizeFormula.of(extent)
                    self.sizes.setdefault(formula.size, max(formula.size_for(length), 0))
            self._add_size_formulas()
            if len(shape) != len(field.shape) or shape != self._padded_shape(field.shape):
                known = self.sizes if tensor.ndim == len(field.shape) + 1 else {}
                axes = ["batch", *(f"{e} = {known[str(e)]}" if e in known else str(e) for e in field.shape)]
                raise DataError(f"{field} has shape {list(tensor.shape)}, but needs [{', '.join(axes)}]")
        for size, mask in self._masks.items():
            if size in self._stated:
                raise UsageError(f"give either a mask or lengths for {size}, not both")
            if mask.ndim != 2 or mask.shape[1] != self.sizes.setdefault(size, mask.shape[1]):
                wanted = f"{size} = {self.sizes[size]}" if size in self.sizes else size
                raise DataError(f"the mask has shape {list(mask.shape)}, but needs [batch, {wanted}]")
        self._add_size_formulas()

    def _add_size_formulas(self) -> None:
        for extent, formula in self._schema.size_formulas.items():
            if formula.size in self.sizes:
                self.sizes[extent] = max(formula.length(self.sizes[formula.size]), 0)

    def _padded_shape(self, shape: tuple[int | str, ...]) -> tuple[int, ...]:
        return tuple([self.sizes[extent] if isinstance(extent, str) else extent for extent in shape])


class PaddedBatch(PaddedShapes):
    """A call's arguments, checked and packed as `dataset`, with the masks that put results back in padded form."""

    def __init__(
        self,
        engine: Engine,
        given: Mapping[str, Any],
        masks: Mapping[str, Any],
        lengths: Mapping[str, Any],
        checked: CheckedShapes,
    ) -> None:
        super().__init__(engine, given, masks, lengths, checked)
        self._kept: dict[str, Array] = {}  # [sample, step], for the sizes that have a mask or lengths
        self._row_indices: dict[tuple[Extent, ...], Array | None] = {}  # the results of `_kept_rows`
        self._read_masks()
        self._lengths: dict[str, int | Array] = dict(self.sizes)
        for size, kept in self._kept.items():
            self._lengths[size] = np.add.reduce(kept, 1, np.int64)
        self.has_infinities = False  # whether a real input holds inf, as scores do that forbid a label

        packer, tensors = engine.query_packer, self._tensors
        joined = {name: packer.join_samples(self._schema.field(name), given[name]) for name in self._lists}
        ready: dict[str, Array] = {}  # columns that bypass the packer
        for field, tensor in tensors:
            if is_mask_of_labels(field, tensor):
                joined[field.name] = self._masks_of_labels(field, tensor)
                continue
            rows = self._rows(field, tensor)
            if field.kind == "real":
                joined[field.name] = self._joined(field, rows)
            elif field.role == "output" and self.labels(field) and not field.is_sequence:
                ready[field.name] = self._label_ids(field, rows)  # already as the packer would make them
            else:
                joined[field.name] = self._joined(field, self._plain_values(field, rows))
        try:
            self.dataset = packer.finish(self.count, joined, self._stated_lengths)
        except DataError:  # the packer refuses infinities, which are masks here; it then checks all else
            for field in (f for f, _ in tensors if f.kind == "real" and f.role == "input"):
                values = joined[field.name].values
                if (is_infinite := np.isinf(values)).any():
                    self.has_infinities, ready[field.name] = True, values.reshape(-1, *field.inner)
                    joined[field.name] = self._joined(field, np.where(is_infinite, 0, values))
            if not self.has_infinities:
                raise
        if self.has_infinities:
            self.dataset = packer.finish(self.count, joined, self._stated_lengths)
        if self._lists:
            self._require_same_sizes()
        self.dataset.columns.update(ready)

    def _stated_lengths(self, size: str) -> Sequence[int]:
        return np.broadcast_to(self._lengths[size], self.count).tolist() if size in self._lengths else []

    @property
    def steps(self) -> int:
        """How many elements all samples' outputs have."""
        return sum(int(self.dataset.counts(field.shape).sum()) for field in self._schema.with_role("output"))

    def pad(self, field: Field, values: Array, filler: float) -> Array:
        """The padded array for `values`, which has a row for each element of the field. Masked steps get `filler`."""
        self._add_sizes_of(field)
        shape = (self.count, *self._padded_shape(field.shape), *values.shape[1:])
        if (kept := self._kept_rows(field)) is None:
            return values.reshape(shape)
        padded, inner = np.full(shape, filler, values.dtype), shape[1 + len(field.outer) :]
        padded.reshape(math.prod(shape[: 1 + len(field.outer)]), *inner)[kept] = values.reshape(len(kept), *inner)
        return padded

    def unpad(self, field: Field, padded: Array) -> Array:
        """The inverse of `pad`, for an array with one more axis than the field: a row for each element that is kept."""
        self._add_sizes_of(field)
        rows = padded.reshape(math.prod(padded.shape[: 1 + len(field.outer)]), *padded.shape[1 + len(field.outer) :])
        rows = rows if (kept := self._kept_rows(field)) is None else rows[kept]
        return rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])

    def _add_sizes_of(self, field: Field) -> None:
        """Pads each of the field's sizes that no tensor has shown to its longest."""
        for size in (extent for extent in field.shape if isinstance(extent, str) and extent not in self.sizes):
            self._keep_first(size, self.dataset.sizes[size])

    def value_count(self, field: Field) -> int:
        """The length of the last axis of the field's marginals."""
        if field.kind == "real":
            return 2  # the mean and the variance
        size = str(field.values)
        return len(self.labels(field)) or self.sizes.get(size, int(self.dataset.sizes[size].max(initial=0)))

    def pad_input(self, field: Field, rows: Array, samples: Array) -> Array:
        """Undo the packing of an input's gradient: `rows`, those of these `samples`, with zeros for all others."""
        kept, outer = self._kept_rows(field), (self.count, *self._padded_shape(field.outer))
        if len(samples) < self.count:
            kept = np.arange(math.prod(outer)) if kept is None else kept
            kept = kept[np.isin(kept // max(math.prod(outer[1:]), 1), samples)]
        if kept is not None:
            padded = ops.zeros(rows, (math.prod(outer), *field.inner))
            padded[sent_to(rows, kept)] = rows.reshape(len(kept), *field.inner)
            rows = padded
        return rows.reshape(outer + field.inner)

    def _read_masks(self) -> None:
        """Fill `_kept` from the masks, the lengths, and the padding of sequences that have neither."""
        for size, given in self._masks.items():
            mask = _on_host(given, "mask")
            kept = self._kept[size] = mask.astype(bool)
            if mask.dtype != np.bool_ and (kept != mask).any():
                raise DataError("a mask holds 1 or True for the steps to keep, and 0 or False for the others")
            indices = (field for field in self._schema.fields if field.kind == "index")
            pointer = next((field for field in indices if SizeFormula.of(field.values or 0).size == size), None)
            if pointer and (kept[:, 1:] > kept[:, :-1]).any():
                raise DataError(
                    f"the mask of {size} cannot have holes, since they would shift what {pointer} points to"
                )
        for size, given in self._stated.items():
            lengths = _on_host(given, "lengths")
            if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
                raise DataError("lengths must list a whole number, 0 or more, for each sample")
            if lengths.max(initial=0) > self.sizes.get(size, math.inf):
                raise DataError(f"a length is {lengths.max()}, but the tensors have {size} = {self.sizes[size]}")
            self._keep_first(size, lengths)
        for field, tensor in self._tensors:
            if field.is_sequence and field.shape[0] not in self._kept:
                self._kept[str(field.shape[0])] = _on_host(tensor, str(field)) != IGNORED
        self._add_size_formulas()
        for extent, formula in self._schema.size_formulas.items():
            if (size := formula.size) in self._kept:
                if (self._kept[size][:, 1:] > self._kept[size][:, :-1]).any():
                    raise DataError(f"the mask of {size} cannot have holes, since an axis has the length {extent}")
                lengths = formula.length(self._kept[size].sum(1))
                if (lengths < 0).any():
                    raise DataError(f"sample {lengths.argmin()}: {size} is too small, since {extent} is a length")
                self._keep_first(extent, lengths)

    def _keep_first(self, size: str, lengths: Array) -> None:
        self._row_indices.clear()
        self._kept[size] = np.arange(self.sizes.setdefault(size, int(lengths.max(initial=0)))) < lengths[:, None]

    def _kept_rows(self, field: Field) -> Array | None:
        """The flat indices of the kept rows, over the samples and the field's outer axes; None where all are kept."""
        if not self._kept:
            return None
        if field.outer not in self._row_indices:
            kept, rank = None, len(field.outer)
            for axis, size in enumerate(field.outer):
                if (mask := self._kept.get(str(size))) is not None and np.count_nonzero(mask) < mask.size:
                    mask = mask.reshape(self.count, *(1,) * axis, -1, *(1,) * (rank - axis - 1))
                    kept = mask if kept is None else kept & mask
            if kept is not None and rank > 1:
                kept = np.broadcast_to(kept, (self.count, *self._padded_shape(field.outer)))
            self._row_indices[field.outer] = None if kept is None else kept.ravel().nonzero()[0]
        return self._row_indices[field.outer]

    def _rows(self, field: Field, tensor: torch.Tensor) -> Array:
        """The tensor's rows without the padding, end to end, as [rows, *field.inner]. Only reals stay on a device."""
        if field.kind == "real":
            dtype = torch_type(self._engine.dtype)
            array = array_of(tensor if tensor.dtype == dtype else tensor.to(dtype), self._engine.kernels)
        else:
            array = _integers(field, tensor)
        rows = array.reshape(math.prod(array.shape[: 1 + len(field.outer)]), *field.inner)
        kept = self._kept_rows(field)
        return rows if kept is None else rows.take(sent_to(rows, kept), axis=0)

    def _joined(self, field: Field, values: Array) -> Joined:
        shape = tuple([self._lengths[extent] if isinstance(extent, str) else extent for extent in field.shape])
        return Joined(values.reshape(-1), self.count, shape)

    def _masks_of_labels(self, field: Field, tensor: torch.Tensor) -> Joined:
        """The values that each element may take, from bools with a last axis over the values."""
        masks, width = tensor.numpy(force=True), tensor.shape[-1]
        if (count := len(self.labels(field))) and count != width:
            raise DataError(f"{field} has {count} values, but its tensor of bools has {width} along its last axis")
        rows = masks.reshape(math.prod(masks.shape[: 1 + len(field.outer)]), math.prod(field.inner), width)
        rows = rows if (kept := self._kept_rows(field)) is None else rows[kept]
        return Joined(
            Masks(rows.reshape(len(rows) * rows.shape[1], width)), self.count, self._joined(field, rows).shape
        )

    def _label_ids(self, field: Field, ids: Array) -> Array:
        """The labels' indices in their domain, checked, with MISSING for those that are not given."""
        count, unsigned = len(self.labels(field)), ids.view(np.uint64)
        if not ids.size or unsigned.item(unsigned.argmax()) < count:
            return ids.copy()  # the caller may change its tensor before a backward pass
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

    def _plain_values(self, field: Field, rows: Array) -> Array:
        """The rows' values as a data file would have them, for the packer to check."""
        if labels := self.labels(field):
            ids = self._label_ids(field, rows)
            if isinstance(labels, range) and ids.min(initial=0) >= 0:
                return ids
            return np.array([*labels, None], object)[ids]
        is_missing = (rows == IGNORED) & (field.role == "output")
        return np.where(is_missing, np.array(None), rows) if is_missing.any() else rows

    def _require_same_sizes(self) -> None:
        """Raise DataError if a value that was given as a list has another length than the tensors."""
        for size, lengths in self._lengths.items():
            lengths = np.broadcast_to(lengths, self.count)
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


def _sample_count(given: Mapping[str, Any], masks: Mapping[str, Any], lengths: Mapping[str, Any]) -> int:
    counts, named = dict[str, int](), dict(given)
    for what, by_size in (("mask", masks), ("lengths", lengths)):
        for size, value in by_size.items():
            named[f"the {what} of {size}"] = value
    for name, value in named.items():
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
    if rows.dtype != torch.int64:
        if rows.is_floating_point() or rows.is_complex():
            raise DataError(f"{field} takes whole numbers, not {rows.dtype}; convert it with .long()")
        rows = rows.long()
    return np.ascontiguousarray(rows.numpy(force=True))
