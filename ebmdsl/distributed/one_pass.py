"""Going through data once, a piece at a time, as prediction and evaluation do."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ebmdsl.data.dataset import Dataset
from ebmdsl.distributed.repeats import Repeats
from ebmdsl.distributed.shards import Packable, Shards, packed, shares_of
from ebmdsl.inference.answers import Answer
from ebmdsl.runtime.compiled import CompiledModel

Result = TypeVar("Result")


def each_piece(
    model: CompiledModel, data: Shards | Dataset, work: Callable[[Packable], Result], cluster: Any = None
) -> Iterator[Result]:
    """What `work` makes of each piece, in order. Only a few results are in memory at once."""
    if cluster is None:
        yield from Repeats().through(work(piece) for _, piece in shares_of(data, 1, False)[0])
        return
    from ebmdsl.distributed.cluster import Workers  # Dask is optional

    with contextlib.closing(Workers(model, data, cluster)) as workers:
        yield from workers.each_piece(work)


def predicted(
    model: CompiledModel, clamp: bool, latents: str | None, beta: float | None, piece: Packable
) -> list[Answer]:
    return model.predict(packed(piece), clamp, latents, beta)


def judged(model: CompiledModel, judge: Callable[[Any, int], Result], piece: Packable) -> Result:
    return judge(model.engine.prepare(packed(piece), uses_labels=False), model.engine.threads)
