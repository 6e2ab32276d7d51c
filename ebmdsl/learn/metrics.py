"""How good predictions are. Each shard gives a `Tally`, and the figures come from the sum of those."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING, Coded
from ebmdsl.errors import DataError, NumericError
from ebmdsl.learn.edit_distance import sequence_figures, sequence_sums
from ebmdsl.learn.guesses import NO_ANSWER, guesses_of
from ebmdsl.learn.per_label import Hits
from ebmdsl.learn.span_tags import Scheme, Span
from ebmdsl.program.schema import Field
from ebmdsl.runtime.device_memory import each_block
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import UNKNOWN_LABELS_COUNT, Cases, Census, OnceEach, Prepared, added

# Where a smaller share of the given spans is well formed, the tags follow other rules, such as IOB1's.
_LEAST_WELL_FORMED = 0.1


def require_labelled(census: Census, prefix: str) -> None:
    if census.lacks_labels:
        raise DataError(f"{prefix}there are no {'labels' if census.samples else 'samples'} to evaluate on")


@dataclass(frozen=True)
class Tally:
    """Counts that add up over shards. Of the sums, there are only those that suit the model's outputs."""

    census: Census = dataclasses.field(default_factory=Census)
    sums: Mapping[str, float] = dataclasses.field(default_factory=dict)  # over all outputs
    output_sums: Mapping[tuple[str, str], float] = dataclasses.field(default_factory=dict)  # by output and name
    hits: Mapping[tuple[str, str], Hits] = dataclasses.field(default_factory=dict)  # by "labels" or "spans", and output
    forbidden: Cases = dataclasses.field(default_factory=Cases)  # samples that are left out of the loss
    loss_fault: str | None = None
    pathless: Cases = dataclasses.field(default_factory=Cases)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.census + other.census,
            added(self.sums, other.sums),
            added(self.output_sums, other.output_sums),
            added(self.hits, other.hits),
            self.forbidden + other.forbidden,
            self.loss_fault or other.loss_fault,
            self.pathless + other.pathless,
        )

    def figures(self, prefix: str, warn_once: OnceEach) -> dict[str, Any]:
        """The result of `Model.evaluate`. `prefix` names the data in messages."""
        require_labelled(self.census, prefix)
        if unlabelled := self.census.unlabelled_outputs:
            warn_once(
                f"{prefix}{unlabelled}, which the figures therefore leave out{self.census.unread_hint}", "unlabelled"
            )
        if self.census.unknown_labels:
            warn_once(f"{self.census.unknown_labels}; {UNKNOWN_LABELS_COUNT}", "unknown")
        if count := self.pathless.count:
            problem = f"{self.pathless.example}: its lattice has no path"
            warn_once(f"{problem}; such samples ({count} in all) count as wrong", "pathless")
        figures: dict[str, Any] = {"samples": self.census.samples, **_quality(self.sums)}
        if skipped := sum(self.census.missing.values()):
            figures["skipped"] = skipped
        if self.sums["approximate"]:
            figures["approximate"] = self.sums["approximate"]
        figures["loss"] = self._mean_loss(warn_once)
        if self.output_sums:
            figures["outputs"] = {name: self._of_output(name) for name in self.census.given}
        for (kind, name), hits in self.hits.items():
            figures.setdefault(kind, {})[name] = hits.scores()
        return figures

    def _of_output(self, name: str) -> dict[str, Any]:
        sums = {key: value for (output, key), value in self.output_sums.items() if output == name}
        return {"labelled": self.census.given[name], "skipped": self.census.missing[name], **_quality(sums)}

    def _mean_loss(self, warn_once: OnceEach) -> float | None:
        if self.loss_fault:  # the other figures still hold
            warn_once(f"{self.loss_fault}, so there is no mean loss", "loss")
            return None
        if count := self.forbidden.count:
            problem = f"{self.forbidden.example}: its labels are forbidden"
            warn_once(f"{problem}; such samples ({count} in all) are left out of the loss", "forbidden")
        return _share(self.sums.get("loss", 0), self.sums.get("weight", 0))


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _quality(sums: Mapping[str, float]) -> dict[str, Any]:
    """The figures that compare answers with labels, for one output or for all."""
    figures: dict[str, Any] = {}
    if "labels" in sums:
        figures["accuracy"] = _share(sums["right labels"], sums["labels"])
        figures["exact_match"] = _share(sums["right samples"], sums["samples with labels"])
    if sums.get("tags"):
        figures["f1"] = _f1(sums, "spans")
        is_followed = sums["given strict spans"] >= _LEAST_WELL_FORMED * sums["given spans"]
        figures["strict_f1"] = _f1(sums, "strict spans") if is_followed else None
    if "sequences" in sums:
        figures = sequence_figures(sums, figures)
    if "reals" in sums:
        square = _share(sums["squared gaps"], sums["reals"])
        figures |= {"mae": _share(sums["gaps"], sums["reals"]), "rmse": square and math.sqrt(square)}
    return figures


def _f1(sums: Mapping[str, float], name: str) -> float:
    count = sums[f"guessed {name}"] + sums[f"given {name}"]
    return 2 * sums[f"right {name}"] / count if count else 1.0


@dataclass(frozen=True)
class ShardScorer:
    """Predicts a shard, and compares the answers with its labels."""

    objective: Objective | None
    point: ParameterValues
    latent_beta: float = math.inf  # at which latents are summed out; inf minimises them
    per_label: bool = False
    per_output: bool = False

    def __call__(self, prepared: Prepared, threads: int) -> Tally:
        if not prepared.blocks:
            return Tally()
        outputs = prepared.outputs
        parts = each_block(
            lambda block: guesses_of(block, self.point, outputs, self.latent_beta), prepared.blocks, threads
        )
        joined = map(np.concatenate, zip(*(part.arrays for part in parts), strict=True))
        arrays = dict(zip((field for field in outputs if not field.is_sequence), joined, strict=True))
        discrete = {field: guesses for field, guesses in arrays.items() if field.kind != "real"}
        spelled = [own for part in parts for own in part.spelled]

        def sums_of(field: Field, beside: Mapping[Field, Array]) -> dict[str, float]:
            if field.is_sequence:
                return sequence_sums(prepared, field, spelled, beside)
            return (_real_sums if field.kind == "real" else _span_sums)(prepared, field, arrays[field])

        by_output = {field: sums_of(field, discrete) for field in outputs}
        sums: dict[str, float] = {"approximate": sum(part.exactness.approximate for part in parts)}
        sums |= _label_sums(prepared, discrete) if discrete or not outputs else {}
        sums = functools.reduce(added, by_output.values(), sums)
        output_sums: dict[tuple[str, str], float] = {}
        for field in outputs if self.per_output else ():
            alone = sums_of(field, {}) if field.is_sequence and discrete else by_output[field]
            alone = alone | (_label_sums(prepared, {field: discrete[field]}) if field in discrete else {})
            output_sums |= {(field.name, name): value for name, value in alone.items()}
        hits = _by_label(prepared, discrete) if self.per_label else {}
        tally = Tally(prepared.census, sums, output_sums, hits, pathless=sum((p.pathless for p in parts), Cases()))
        return tally + _losses(prepared, self.point, self.objective) if self.objective else tally


def _by_label(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[tuple[str, str], Hits]:
    hits = {}
    for output, guesses in predicted.items():
        is_given = prepared.batch.column(output.name).reshape(-1) != MISSING
        guessed, true = (_names(tags)[is_given] for tags in _tags(output, prepared, guesses))
        is_answered = guesses[is_given] != NO_ANSWER
        hits["labels", output.name] = Hits.of(true[is_answered & (true == guessed)], guessed[is_answered], true)
        if spans := _span_sets(prepared, output, guesses):
            found, given = spans["spans"]
            hits["spans", output.name] = Hits.of(*([kind for *_, kind in own] for own in (found & given, found, given)))
    return hits


def _tags(field: Field, prepared: Prepared, guesses: Array) -> tuple[Coded, Coded]:
    """The predicted labels and the given ones, among which may be some that training never met."""
    column = prepared.columns[field.name]
    if field.kind == "label":
        names = prepared.batch.vocabulary.labels(field.values)
    else:
        names = range(1 + max(guesses.max(initial=0), column.max(initial=0)))
    guessed = Coded(np.where(guesses == NO_ANSWER, len(names), guesses), [*names, ""])
    return guessed, column if isinstance(column, Coded) else Coded(np.maximum(column, 0), names)


def _names(tags: Coded) -> Array:
    return np.asarray(np.array(list(map(str, tags.values)), str)[tags.codes.reshape(-1)])


def _losses(prepared: Prepared, point: ParameterValues, objective: Objective) -> Tally:
    try:
        losses = objective.losses(prepared.blocks, point, strict=False)
    except NumericError as error:
        return Tally(loss_fault=str(error))
    data, forbidden = prepared.batch.data, np.flatnonzero(np.isnan(losses))
    weights = np.where(np.isnan(losses), 0, data.weight_of_each)
    return Tally(
        sums={"loss": float(weights @ np.nan_to_num(losses)), "weight": float(weights.sum())},
        forbidden=Cases(len(forbidden), data.where(forbidden[0]) if len(forbidden) else ""),
    )


def _real_sums(prepared: Prepared, field: Field, guesses: Array) -> dict[str, float]:
    """Over the elements that have a label."""
    gaps = (guesses - to_host(prepared.batch.column(field.name)).reshape(-1)).astype(np.float64)
    gaps = gaps[~np.isnan(gaps)]
    return {"reals": len(gaps), "gaps": float(np.abs(gaps).sum()), "squared gaps": float(np.square(gaps).sum())}


def _label_sums(prepared: Prepared, predicted: Mapping[Field, Array]) -> dict[str, float]:
    """`predicted` holds each output's label numbers, joined across samples. Missing labels are left out."""
    dataset = prepared.batch.data
    mistakes, labels = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.int64)
    for output, guesses in predicted.items():
        given, counts = dataset.columns[output.name].reshape(-1), dataset.counts(output.shape)
        is_given = given != MISSING
        mistakes += ops.segment_sum((is_given & (given != guesses)).astype(np.int64), counts)
        labels += ops.segment_sum(is_given.astype(np.int64), counts)
    return {
        "labels": int(labels.sum()),
        "right labels": int(labels.sum() - mistakes.sum()),
        "samples with labels": int((labels > 0).sum()),
        "right samples": int(((labels > 0) & (mistakes == 0)).sum()),
    }


def _span_sums(prepared: Prepared, field: Field, guesses: Array) -> dict[str, float]:
    sums: dict[str, float] = {}
    for name, (guessed, given) in _span_sets(prepared, field, guesses).items():
        sums |= {f"right {name}": len(guessed & given), f"guessed {name}": len(guessed), f"given {name}": len(given)}
    return sums and sums | {"tags": prepared.census.given[field.name]}


def _span_sets(prepared: Prepared, field: Field, guesses: Array) -> dict[str, tuple[set[Span], set[Span]]]:
    """The predicted and the given "spans" and "strict spans"; empty unless the labels are tags of spans."""
    names = prepared.batch.vocabulary.labels(field.values) if field.kind == "label" and len(field.shape) == 1 else ()
    if (scheme := Scheme.of(names)) is None:
        return {}
    is_given, starts = prepared.batch.column(field.name).reshape(-1) != MISSING, prepared.batch.data.starts(field.shape)
    guessed, given = (scheme.spans(tags, is_given, starts) for tags in _tags(field, prepared, guesses))
    return {"spans": (guessed[0], given[0]), "strict spans": (guessed[1], given[1])}
