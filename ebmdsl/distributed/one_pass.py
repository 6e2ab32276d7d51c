"""Going through data once, a chunk at a time, as prediction and evaluation do.

A chunk is some consecutive samples, which `packed` parses into a `Dataset`. `Shards` is data that stays in its files.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from ebmdsl.data.dataset import Dataset
from ebmdsl.distributed.shards import Packable, Shards, packed, shares_of
from ebmdsl.distributed.warning_filter import WarningFilter
from ebmdsl.inference.answers import Answer
from ebmdsl.inference.result_arrays import ResultArrays
from ebmdsl.runtime.compiled import CompiledModel

Result = TypeVar("Result")


def map_chunks(
    model: CompiledModel, data: Shards | Dataset, work: Callable[[Packable], Result], cluster: Any = None
) -> Iterator[Result]:
    """Yield `work` of each chunk in order, here or on a Dask `cluster`. Only a few results are in memory at once."""
    if cluster is None:
        yield from WarningFilter().filter_while(work(chunk) for _, chunk in shares_of(data, 1, False)[0])
        return
    from ebmdsl.distributed.cluster import Workers  # Dask is optional

    with contextlib.closing(Workers(model, data, cluster)) as workers:
        yield from workers.map_chunks(work)


def predict_chunk(model: CompiledModel, options: Mapping[str, Any], chunk: Packable) -> list[Answer] | ResultArrays:
    """`Model.predict` on one chunk, with the chunk last for `functools.partial`."""
    found: list[Answer] | ResultArrays = model.predict(packed(chunk), **options)
    return found


def score_chunk(model: CompiledModel, scorer: Callable[[Any, int], Result], chunk: Packable) -> Result:
    """Prepare one chunk for the model, and call `scorer` with it and the number of threads."""
    return scorer(model.engine.prepare(packed(chunk), uses_labels=False), model.engine.threads)
