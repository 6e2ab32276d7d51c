"""Copying one model's parameters into another, entry by entry, by the names of labels and features."""

from collections.abc import Sequence

import numpy as np

from ebmdsl.errors import UsageError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.schema import Extent
from ebmdsl.runtime.sparse import Pattern, union


def copy_parameters(source: CompiledModel, target: CompiledModel) -> None:
    """Those that both declare. An entry for a label or feature that the source lacks stays as it is."""
    theirs, ours = ({p.name: p.shape for p in model._program.schema.parameters} for model in (source, target))
    shared = [name for name in ours if name in theirs]
    if not shared:
        raise UsageError(f"cannot start from the model {source.name}: it has none of the parameters {', '.join(ours)}")
    moves = {name: _moves(name, source, theirs[name], target, ours[name]) for name in shared}
    for name in shared:
        (old, values), (new, kept) = source.params.stored(name), target.params.stored(name)
        keys = np.arange(values.size) if old.keys is None else old.keys
        places = [move[axis] for move, axis in zip(moves[name], np.unravel_index(keys, old.shape or 1), strict=False)]
        is_known = np.logical_and.reduce([np.ones(len(keys), bool), *(axis >= 0 for axis in places)])
        is_known &= new.keys is None or old.keys is not None or values.reshape(-1) != 0
        keys = np.ravel_multi_index([axis[is_known] for axis in places], new.shape) if places else keys
        if new.keys is None:
            merged = kept.copy()
        else:
            all_keys = union([new.keys, keys])
            merged, keys = np.zeros(len(all_keys), kept.dtype), np.searchsorted(all_keys, keys)
            merged[np.searchsorted(all_keys, new.keys)], new = kept, Pattern(new.shape, all_keys)
        merged.reshape(-1)[keys] = values.reshape(-1)[is_known]
        target.params.store(name, new, merged)


def _moves(
    name: str, source: CompiledModel, before: Sequence[Extent], target: CompiledModel, after: Sequence[Extent]
) -> list[Array]:
    """For each axis, where each of the source's places goes, or -1."""
    shapes = [model.params.pattern(name).shape for model in (source, target)]
    is_named = [isinstance(a, str) and isinstance(b, str) for a, b in zip(before, after, strict=False)]
    if len(before) != len(after) or any(a != b and not named for a, b, named in zip(*shapes, is_named, strict=True)):
        raise UsageError(
            f"cannot start from {source.name}: there '{name}' has shape {list(shapes[0])}, not {list(shapes[1])}"
        )
    moves = []
    for old, new, length, room, named in zip(before, after, *shapes, is_named, strict=True):
        move = np.arange(length)
        if named:
            places = {label: place for place, label in enumerate(target.vocabulary(str(new)))}
            known = [places.get(label, -1) for label in source.vocabulary(str(old))]
            spare = [len(places) if room > len(places) else -1]  # for inputs that training never met
            move = np.array((known + spare)[:length], np.int64)
        moves.append(move)
    return moves
