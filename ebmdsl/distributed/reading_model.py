"""The part of `Model` that takes its data from files, whole or as a stream."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ebmdsl import files
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats.reading import Reading
from ebmdsl.distributed import one_pass
from ebmdsl.distributed.shards import Shards, expand, names_files
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.inference.answers import Answer
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.device_memory import methods_report_full_memory


@methods_report_full_memory
class ReadingModel(CompiledModel):
    def read(
        self,
        data: Any,
        *,
        bind: Mapping[str, str] | None = None,
        columns: str | Sequence[str] | None = None,
        weights: Any = None,
        format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: int | None = None,
        group: str | None = None,
        missing: Any = None,
        comments: bool | None = None,
        totals: str | None = None,
    ) -> Dataset:
        """Check and pack files, a list of dicts or a dict of arrays.

        `bind` maps the model's names to the data's, where they differ. `columns` names those of a column file.
        `weights` are the samples' weights in the loss, or their name in the data. The rest settle what a file leaves
        open: `header` is the number of a table's header line, and `group` the column whose runs of rows are samples.
        `missing` is the mark of a missing label, or a list of them, in place of the format's own. `comments` says
        whether lines that start with # above a sentence are comments, and `totals` is "drop" or "keep".
        """
        reading = Reading(bind, columns, format, encoding, delimiter, decimal, header, group, missing, comments, totals)
        if names_files(data):
            return self.stream(data, weights=weights, **vars(reading)).joined()
        reading.require_fit(None, None)
        if isinstance(data, Shards):
            return super().read(data.weighted(weights).joined(), missing=missing)
        return super().read(data, bind=bind, weights=weights, missing=missing)

    def stream(
        self,
        paths: files.PathLike | Sequence[files.PathLike],
        *,
        weights: Any = None,
        keep: float | None = None,
        **options: Any,
    ) -> Shards:
        """Files, patterns or folders as data that is never in memory whole. The `options` are those of `read`.

        Training holds up to `keep` megabytes of it in memory, and the rest in a temporary file.
        """
        for name in options.keys() - vars(Reading()):
            raise UsageError(unknown_choice("option", name, ["weights", "keep", *vars(Reading())]))
        reading = Reading(**options)
        return Shards(expand(paths, reading.format), self._packer(reading.bind, None), reading, keep=keep).weighted(
            weights
        )

    def _source(self, data: Any, cluster: Any, weights: Any = None) -> Shards | Dataset:
        """Files stay where they are if they are large, or for workers to read."""
        if isinstance(data, Shards):
            return data.read_by(self._packer(None, None)).weighted(weights)
        if not names_files(data):
            return self.read(data, weights=weights)
        shards = self.stream(data, weights=weights)
        return shards if cluster is not None else shards.or_joined()

    def predict(
        self,
        data: Any,
        clamp: bool = False,
        latents: str | None = None,
        beta: float | None = None,
        *,
        cluster: Any = None,
    ) -> list[Answer]:
        """The best answer for each sample. `clamp` holds the given labels fixed; `cluster` is as in `fit`.

        `latents` is "min" or "sum"; by default, the model's `latents`. With "sum", the answer's outputs have the
        least free energy over the latents, at `beta`, which is by default that of the loss.
        """
        if isinstance(source := self._source(data, cluster), Dataset) and cluster is None:
            return super().predict(source, clamp, latents, beta)
        parts = one_pass.each_piece(
            self, source, functools.partial(one_pass.predicted, self, clamp, latents, beta), cluster
        )
        return [answer for part in parts for answer in part]
