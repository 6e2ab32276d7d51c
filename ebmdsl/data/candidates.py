"""Candidate answers, each as the labels of a copy of its sample, so that any query can score them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.packing import Packer
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Schema


@dataclasses.dataclass(frozen=True)
class _Candidates(Origin):
    """Names each copy in messages, by the sample that it copies and its index among that sample's candidates."""

    samples: Sequence[int] = ()
    ranks: Sequence[int] = ()

    def of(self, sample: int, row: int = 0) -> str:
        return f"sample {self.samples[sample]}, candidate {self.ranks[sample]}"


def with_candidates(schema: Schema, dataset: Dataset, candidates: Any) -> tuple[Dataset, list[int]]:
    """A dataset with a labelled sample for each candidate, and the number of candidates of each sample.

    `candidates` has a list for each sample. A candidate maps the outputs' names to values, or is the only output's
    value. Raises a DataError for one that does not fit its sample.
    """
    candidates = candidates.tolist() if hasattr(candidates, "tolist") else candidates
    is_nested = isinstance(candidates, list | tuple) and all(
        isinstance(c, list | tuple | np.ndarray) for c in candidates
    )
    if not is_nested or len(candidates) != len(dataset):
        raise UsageError(f"the candidates are a list for each of the {len(dataset)} samples")
    outputs, counts = schema.with_role("output"), np.array(list(map(len, candidates)), np.int64)
    names, segment_ids = [field.name for field in outputs], ops.segment_ids(counts)
    origin, samples = _Candidates(samples=segment_ids.tolist(), ranks=ops.ordinals(counts).tolist()), []
    for number, candidate in enumerate(candidate for listed in candidates for candidate in listed):
        if not isinstance(candidate, Mapping) and len(names) != 1:
            raise DataError(f"{origin.of(number)}: a candidate maps the outputs' names to their values")
        labels = candidate if isinstance(candidate, Mapping) else {names[0]: candidate}
        if unknown := labels.keys() - {field.name for field in schema.with_role("output", "latent")}:
            raise DataError(f"{origin.of(number)}: {unknown_choice('output', next(iter(unknown)), names)}")
        samples.append(
            {**labels, **{size: int(lengths[segment_ids[number]]) for size, lengths in dataset.sizes.items()}}
        )
    packed = Packer(dataclasses.replace(schema, fields=tuple(outputs)), np.dtype(float), origin, {}).from_samples(
        samples
    )
    copies = dataset[segment_ids]
    for size, lengths in ((size, copies.sizes[size]) for size in schema.sizes):
        differs = (packed.sizes[size] != lengths) & (packed.counts([size]) + lengths > 0)
        if differs.any():
            number = int(differs.argmax())
            raise DataError(
                f"{origin.of(number)}: {size} is {packed.sizes[size][number]}, but {lengths[number]} in the sample"
            )
    labelled = copies.with_columns(copies.fields, copies.columns | packed.columns)
    labelled = labelled.resized(labelled.columns, packed.sizes, packed.label_sets)  # a sequence has a size of its own
    return dataclasses.replace(labelled, numbers=packed.numbers, origin=origin), counts.tolist()
