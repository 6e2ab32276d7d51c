"""The metrics of `Model.evaluate`: accuracy, span F1, attachment, error rates, regression errors and the mean loss.

The data may lie in many shards. So `ShardScorer` turns each shard into `MetricSums`, those are added up, and the
ratios are taken at the end.

A *shard* is a part of the data, prepared for the model and cut into *blocks* of samples. *Given* labels are the true
ones. A *span* is a run of tags such as B-PER, I-PER; it is *strict* if its tags are well formed. `Cases` counts some
samples, and names one of them for a message.
"""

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
from ebmdsl.data.dataset import MISSING, ONE_OF, Coded
from ebmdsl.data.label_sets import resolved
from ebmdsl.data.span_tags import Scheme, Span
from ebmdsl.errors import DataError, NumericError
from ebmdsl.learn.edit_distance import sequence_metrics, sequence_sums
from ebmdsl.learn.per_label import LabelCounts
from ebmdsl.learn.predictions import NO_ANSWER, predict_shard
from ebmdsl.program.schema import Field
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import UNKNOWN_LABELS_COUNT, Cases, Census, OnceEach, Prepared, added

# If a smaller fraction of the true spans is well formed, the tags follow another scheme, such as IOB1, and strict F1
# means nothing.
_MIN_WELL_FORMED = 0.1


def require_labelled(census: Census, prefix: str) -> None:
    """Raises a DataError if the data has no labels. `prefix` names the data in the message."""
    if census.lacks_labels:
        raise DataError(f"{prefix}there are no {'labels' if census.samples else 'samples'} to evaluate on")


@dataclass(frozen=True)
class MetricSums:
    """The counts behind the metrics, which add up over shards with `+`.

    `census` counts the samples and their labels. The sums have only the keys that suit the model's outputs.
    """

    census: Census = dataclasses.field(default_factory=Census)
    sums: Mapping[str, float] = dataclasses.field(default_factory=dict)  # over all outputs
    output_sums: Mapping[tuple[str, str], float] = dataclasses.field(default_factory=dict)  # by output and name
    # Keyed by "labels" or "spans", and the output's name.
    label_counts: Mapping[tuple[str, str], LabelCounts] = dataclasses.field(default_factory=dict)
    forbidden: Cases = dataclasses.field(default_factory=Cases)  # samples whose labels have infinite energy
    loss_error: str | None = None  # why the loss could not be computed
    pathless: Cases = dataclasses.field(default_factory=Cases)  # samples whose lattice has no path

    def __add__(self, other: "MetricSums") -> "MetricSums":
        return MetricSums(
            self.census + other.census,
            added(self.sums, other.sums),
            added(self.output_sums, other.output_sums),
            added(self.label_counts, other.label_counts),
            self.forbidden + other.forbidden,
            self.loss_error or other.loss_error,
            self.pathless + other.pathless,
        )

    def metrics(self, prefix: str, warn_once: OnceEach) -> dict[str, Any]:
        """The result of `Model.evaluate`, with a warning for each kind of sample that is left out or counts as wrong.

        `prefix` names the data in messages. Raises a DataError if there are no labels.
        """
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
        metrics: dict[str, Any] = {"samples": self.census.samples, **_accuracy_metrics(self.sums)}
        if skipped := sum(self.census.missing.values()):
            metrics["skipped"] = skipped
        if self.sums["approximate"]:
            metrics["approximate"] = self.sums["approximate"]
        metrics["loss"] = self._mean_loss(warn_once)
        if self.output_sums:
            metrics["outputs"] = {name: self._of_output(name) for name in self.census.given}
        for (kind, name), label_counts in self.label_counts.items():
            metrics.setdefault(kind, {})[name] = label_counts.scores()
        return metrics

    def _of_output(self, name: str) -> dict[str, Any]:
        sums = {key: value for (output, key), value in self.output_sums.items() if output == name}
        return {"labelled": self.census.given[name], "skipped": self.census.missing[name], **_accuracy_metrics(sums)}

    def _mean_loss(self, warn_once: OnceEach) -> float | None:
        if self.loss_error:  # the other metrics still hold
            warn_once(f"{self.loss_error}, so there is no mean loss", "loss")
            return None
        if count := self.forbidden.count:
            problem = f"{self.forbidden.example}: its labels are forbidden"
            warn_once(f"{problem}; such samples ({count} in all) are left out of the loss", "forbidden")
        return _ratio(self.sums.get("loss", 0), self.sums.get("weight", 0))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _accuracy_metrics(sums: Mapping[str, float]) -> dict[str, Any]:
    """The metrics that compare answers with labels, for one output or for all."""
    metrics: dict[str, Any] = {}
    if "labels" in sums:
        metrics["accuracy"] = _ratio(sums["right labels"], sums["labels"])
        metrics["exact_match"] = _ratio(sums["right samples"], sums["samples with labels"])
    if "heads" in sums:
        metrics["uas"] = _ratio(sums["right heads"], sums["heads"])
    if "labelled heads" in sums:
        metrics["las"] = _ratio(sums["right labelled heads"], sums["labelled heads"])
    if "right marks" in sums:
        metrics["f1"] = _f1(sums, "marks")
    if sums.get("tags"):
        metrics["f1"] = _f1(sums, "spans")
        is_followed = sums["given strict spans"] >= _MIN_WELL_FORMED * sums["given spans"]
        metrics["strict_f1"] = _f1(sums, "strict spans") if is_followed else None
    if "sequences" in sums:
        metrics = sequence_metrics(sums, metrics)
    if "reals" in sums:
        square = _ratio(sums["squared errors"], sums["reals"])
        metrics |= {"mae": _ratio(sums["absolute errors"], sums["reals"]), "rmse": square and math.sqrt(square)}
    return metrics


def _f1(sums: Mapping[str, float], name: str) -> float:
    count = sums[f"predicted {name}"] + sums[f"given {name}"]
    return 2 * sums[f"right {name}"] / count if count else 1.0


@dataclass(frozen=True)
class ShardScorer:
    """Calling it on a shard predicts the samples at the parameters `point`, and counts the results against the labels.

    With an `objective` it adds up the loss too. `per_label` and `per_output` ask for those breakdowns.
    """

    objective: Objective | None
    point: ParameterValues
    latent_beta: float = math.inf  # at which latents are summed out; inf minimises them
    per_label: bool = False
    per_output: bool = False

    def __call__(self, prepared: Prepared, threads: int) -> MetricSums:
        if not prepared.blocks:
            return MetricSums()
        outputs = prepared.outputs
        found = predict_shard(prepared, self.point, self.latent_beta, threads)
        arrays = dict(zip((field for field in outputs if not field.is_sequence), found.arrays, strict=True))
        discrete = {field: predictions for field, predictions in arrays.items() if field.kind != "real"}
        as_given, prepared = prepared, _without_sets(prepared, discrete)

        def sums_of(field: Field, other_outputs: Mapping[Field, Array]) -> dict[str, float]:
            if field.is_sequence:
                return sequence_sums(prepared, field, found.sequences, other_outputs)
            if field.kind == "real":
                return _real_sums(prepared, field, arrays[field])
            return _span_sums(prepared, field, arrays[field]) or _mark_sums(prepared, field, arrays[field])

        by_output = {field: sums_of(field, discrete) for field in outputs}
        sums: dict[str, float] = {"approximate": int(found.is_approximate.sum())}
        sums |= _label_sums(prepared, discrete) if discrete or not outputs else {}
        sums = functools.reduce(added, by_output.values(), sums) | _attachment_sums(prepared, discrete)
        output_sums: dict[tuple[str, str], float] = {}
        if self.per_output:
            for field in outputs:
                alone = sums_of(field, {}) if field.is_sequence and discrete else by_output[field]
                alone = alone | (_label_sums(prepared, {field: discrete[field]}) if field in discrete else {})
                output_sums |= {(field.name, name): value for name, value in alone.items()}
        label_counts = _by_label(prepared, discrete) if self.per_label else {}
        totals = MetricSums(as_given.census, sums, output_sums, label_counts, pathless=found.pathless)
        return totals + _losses(as_given, self.point, self.objective) if self.objective else totals


def _without_sets(prepared: Prepared, by_output: Mapping[Field, Array]) -> Prepared:
    """The shard with one label in place of each set: the prediction if that is a member, and else the first."""
    data, as_read = prepared.batch.data, dict(prepared.columns)
    if not data.label_sets:
        return prepared
    columns = dict(data.columns)
    for output in (output for output in by_output if output.name in data.label_sets):
        name, column = output.name, data.columns[output.name]
        columns[name] = resolved(column, data.label_sets[name], by_output[output]).reshape(column.shape)
        if isinstance(coded := as_read[name], Coded):
            codes = np.where(column == ONE_OF, len(coded.values) + columns[name], coded.codes)
            as_read[name] = Coded(codes, [*coded.values, *prepared.batch.vocabulary.labels(output.values)])
        else:
            as_read[name] = columns[name]
    batch = dataclasses.replace(prepared.batch, data=data.resized(columns, data.sizes, {}))
    return Prepared(as_read, batch, prepared.blocks)


def _by_label(prepared: Prepared, by_output: Mapping[Field, Array]) -> dict[tuple[str, str], LabelCounts]:
    """`MetricSums.label_counts` for one shard, given each discrete output's predictions."""
    label_counts = {}
    for output, predictions in by_output.items():
        if output.constraint and output.kind == "index":  # its values are places, and no classes
            continue
        is_given = prepared.batch.column(output.name).reshape(-1) != MISSING
        predicted, true = (_names(tags)[is_given] for tags in _tags(output, prepared, predictions))
        is_answered = predictions[is_given] != NO_ANSWER
        label_counts["labels", output.name] = LabelCounts.of(
            true[is_answered & (true == predicted)], predicted[is_answered], true
        )
        if spans := _span_sets(prepared, output, predictions):
            found, given = spans["spans"]
            label_counts["spans", output.name] = LabelCounts.of(
                *([kind for *_, kind in span_set] for span_set in (found & given, found, given))
            )
    return label_counts


def _tags(field: Field, prepared: Prepared, predictions: Array) -> tuple[Coded, Coded]:
    """The predicted labels and the true ones, among which may be some that training never saw."""
    column = prepared.columns[field.name]
    if field.kind == "label":
        names = prepared.batch.vocabulary.labels(field.values)
    else:
        names = range(1 + max(predictions.max(initial=0), column.max(initial=0)))
    predicted = Coded(np.where(predictions == NO_ANSWER, len(names), predictions), [*names, ""])
    return predicted, column if isinstance(column, Coded) else Coded(np.maximum(column, 0), names)


def _names(tags: Coded) -> Array:
    return np.asarray(np.array(list(map(str, tags.values)), str)[tags.codes.reshape(-1)])


def _losses(prepared: Prepared, point: ParameterValues, objective: Objective) -> MetricSums:
    """The weighted sum of a shard's losses. A NaN loss marks a sample whose labels are forbidden, which is left out."""
    try:
        losses = objective.losses(prepared.blocks, point, strict=False)
    except NumericError as error:
        return MetricSums(loss_error=str(error))
    data, forbidden = prepared.batch.data, np.flatnonzero(np.isnan(losses))
    weights = np.where(np.isnan(losses), 0, data.weight_of_each)
    return MetricSums(
        sums={"loss": float(weights @ np.nan_to_num(losses)), "weight": float(weights.sum())},
        forbidden=Cases(len(forbidden), data.where(forbidden[0]) if len(forbidden) else ""),
    )


def _real_sums(prepared: Prepared, field: Field, predictions: Array) -> dict[str, float]:
    """The sums of absolute and squared errors, over the elements that have a true value."""
    errors = (predictions - to_host(prepared.batch.column(field.name)).reshape(-1)).astype(np.float64)
    errors = errors[~np.isnan(errors)]
    return {
        "reals": len(errors),
        "absolute errors": float(np.abs(errors).sum()),
        "squared errors": float(np.square(errors).sum()),
    }


def _label_sums(prepared: Prepared, by_output: Mapping[Field, Array]) -> dict[str, float]:
    """`by_output` holds each output's label numbers, joined across samples. Missing labels are left out."""
    dataset = prepared.batch.data
    mistakes, labels = np.zeros(len(dataset), np.int64), np.zeros(len(dataset), np.int64)
    for output, predictions in by_output.items():
        given, counts = dataset.columns[output.name].reshape(-1), dataset.counts(output.shape)
        is_given = given != MISSING
        mistakes += ops.segment_sum((is_given & (given != predictions)).astype(np.int64), counts)
        labels += ops.segment_sum(is_given.astype(np.int64), counts)
    return {
        "labels": int(labels.sum()),
        "right labels": int(labels.sum() - mistakes.sum()),
        "samples with labels": int((labels > 0).sum()),
        "right samples": int(((labels > 0) & (mistakes == 0)).sum()),
    }


def _attachment_sums(prepared: Prepared, by_output: Mapping[Field, Array]) -> dict[str, float]:
    """For a tree, the words whose head is given and those where it is right; and the same with all their labels."""
    sums: dict[str, float] = {}
    for tree in (output for output in by_output if output.is_tree):
        for name, outputs in (("heads", [tree]), ("labelled heads", list(by_output)))[: min(len(by_output), 2)]:
            given = np.array([prepared.batch.column(output.name) for output in outputs])
            is_given = (given != MISSING).all(0)
            is_right = (given == [by_output[output] for output in outputs]).all(0)
            sums |= {name: int(is_given.sum()), f"right {name}": int((is_given & is_right).sum())}
    return sums


def _mark_sums(prepared: Prepared, field: Field, predictions: Array) -> dict[str, float]:
    """For an output with a default, counts of its *marks*: the labels that differ from that, such as phrases."""
    by_block = [block.plan.defaults(block.layout, block.cache) for block in prepared.blocks]
    if field.name not in by_block[0]:
        return {}
    defaults = np.concatenate([by_name[field.name] for by_name in by_block])
    given = prepared.batch.column(field.name).reshape(-1)
    is_given, is_predicted = given != MISSING, (predictions != defaults) & (predictions != NO_ANSWER)
    return {
        "right marks": int((is_predicted & (predictions == given)).sum()),
        "predicted marks": int((is_predicted & is_given).sum()),
        "given marks": int((is_given & (given != defaults)).sum()),
    }


def _span_sums(prepared: Prepared, field: Field, predictions: Array) -> dict[str, float]:
    sums: dict[str, float] = {}
    for name, (predicted, given) in _span_sets(prepared, field, predictions).items():
        sums |= {
            f"right {name}": len(predicted & given),
            f"predicted {name}": len(predicted),
            f"given {name}": len(given),
        }
    return sums and sums | {"tags": prepared.census.given[field.name]}


def _span_sets(prepared: Prepared, field: Field, predictions: Array) -> dict[str, tuple[set[Span], set[Span]]]:
    """The predicted and the given "spans" and "strict spans"; empty unless the labels are tags of spans."""
    names = prepared.batch.vocabulary.labels(field.values) if field.kind == "label" and len(field.shape) == 1 else ()
    if (scheme := Scheme.of(names)) is None:
        return {}
    is_given, starts = prepared.batch.column(field.name).reshape(-1) != MISSING, prepared.batch.data.starts(field.shape)
    predicted, given = (scheme.spans(tags, is_given, starts) for tags in _tags(field, prepared, predictions))
    return {"spans": (predicted[0], given[0]), "strict spans": (predicted[1], given[1])}
