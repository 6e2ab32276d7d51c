"""Training on from a model: its labels and features are inherited, and its weights are copied by their names."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.distinct import union
from ebmdsl.data.encoding import add_features, add_labels, entries_of, names_on
from ebmdsl.data.vocabulary import NamedFeatures, TemplateFeatures, Vocabulary
from ebmdsl.errors import UsageError
from ebmdsl.program.program import Program
from ebmdsl.program.schema import Extent
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.sparse import Pattern


@dataclass(frozen=True)
class Weights:
    """A program's parameters, with the vocabulary that names the places on their axes."""

    program: Program
    vocabulary: Vocabulary
    params: Parameters

    @staticmethod
    def of(engine: Engine) -> "Weights":
        return Weights(engine.program, engine.vocabulary, engine.params)


def inherit_vocabulary(source: Weights, program: Program, vocabulary: Vocabulary) -> None:
    """Adds to the program's open `vocabulary` the labels and features that `copy_parameters` has weights for."""
    if not source.vocabulary.is_learned:
        return
    domains, source_domains = ({own.name: own for own in p.schema.domains} for p in (program, source.program))
    for old, new in dict.fromkeys(_corresponding_axes(source.program, program)):
        if new in domains and old in source_domains:
            kinds, source_kinds = domains[new].tags_of, source_domains[old].tags_of
            if domains[new].values is None and (source_kinds or not kinds):
                add_labels(vocabulary, kinds or new, source.vocabulary.labels(source_kinds if kinds else old))
        elif new not in domains and (features := source.vocabulary.features.get(old)) is not None:
            if program.schema.field(new).role == "input":
                names = names_on(source.program, source.vocabulary, old)
                add_features(program, vocabulary, new, NamedFeatures(sorted(set(map(str, names)))))
            elif isinstance(features, TemplateFeatures):
                matched = features.for_entries(entries_of(source.program, old), entries_of(program, new))
                add_features(program, vocabulary, new, matched)


def _corresponding_axes(source: Program, target: Program) -> Iterator[tuple[str, str]]:
    """The names of a domain or of features, in the source and in the target."""
    for _, before, after in _shared_parameters(source, target):
        pairs = zip(before, after, strict=False)
        yield from ((old, new) for old, new in pairs if isinstance(old, str) and isinstance(new, str))
    weighted = {extent for parameter in target.schema.parameters for extent in parameter.shape}
    yield from ((domain.name, domain.name) for domain in target.schema.domains if domain.name not in weighted)


def _shared_parameters(source: Program, target: Program) -> list[tuple[str, Sequence[Extent], Sequence[Extent]]]:
    """Each one's name, and its declared shapes in the source and in the target."""
    theirs, ours = ({own.name: own.shape for own in program.schema.parameters} for program in (source, target))
    if not theirs.keys() & ours.keys():
        raise UsageError(f"cannot start from the model {source.name}: it has none of the parameters {', '.join(ours)}")
    return [(name, theirs[name], shape) for name, shape in ours.items() if name in theirs]


def copy_parameters(source: Weights, target: Weights) -> None:
    """Copies the parameters that both declare. An entry for a label or feature that the source lacks stays as it is.

    Raises a UsageError if they share none, or the shapes of one disagree.
    """
    for name, before, after in _shared_parameters(source.program, target.program):
        (old, values), (new, kept) = source.params.stored(name), target.params.stored(name)
        is_named = [isinstance(a, str) and isinstance(b, str) for a, b in zip(before, after, strict=False)]
        lengths = zip(old.shape, new.shape, is_named, strict=False)
        if len(before) != len(after) or any(a != b and not named for a, b, named in lengths):
            problem = f"there '{name}' has shape {list(old.shape)}, not {list(new.shape)}"
            raise UsageError(f"cannot start from {source.program.name}: {problem}")
        moves = [
            _new_places(source, str(a), target, str(b)) if named else np.arange(length)
            for a, b, length, named in zip(before, after, old.shape, is_named, strict=True)
        ]
        target.params.store(name, *_overlaid(old, values, new, kept.astype(np.result_type(kept, values)), moves))


def _new_places(source: Weights, old: str, target: Weights, new: str) -> Array:
    """For each place on the source's axis `old`, that of the same label or feature on the target's `new`, or -1."""
    theirs, ours = source.vocabulary.features.get(old), target.vocabulary.features.get(new)
    if isinstance(theirs, TemplateFeatures) and isinstance(ours, TemplateFeatures):
        return ours.places_of(entries_of(target.program, new), theirs, entries_of(source.program, old))
    names = names_on(target.program, target.vocabulary, new)
    index = LabelIndex(names)
    spare = len(names) if target.vocabulary.extent(new) > len(names) else None  # for inputs that training never met
    places = [*map(index.find, names_on(source.program, source.vocabulary, old)), spare]
    return np.array([-1 if place is None else place for place in places[: source.vocabulary.extent(old)]], np.int64)


def _overlaid(old: Pattern, values: Array, new: Pattern, kept: Array, moves: Sequence[Array]) -> tuple[Pattern, Array]:
    """Writes `values` over the entries `kept`, to which a sparse parameter adds those that it lacks.

    `moves` gives each axis's new places.
    """
    if old.keys is None and new.keys is None:
        known = [np.flatnonzero(move >= 0) for move in moves]
        kept[np.ix_(*(move[move >= 0] for move in moves))] = values[np.ix_(*known)]
        return new, kept
    keys = np.flatnonzero(values) if old.keys is None else old.keys
    values = values.reshape(-1)[keys] if old.keys is None else values
    if moves:
        places = [move[axis] for move, axis in zip(moves, np.unravel_index(keys, old.shape), strict=True)]
        is_known = np.min(places, axis=0) >= 0
        keys, values = np.ravel_multi_index([axis[is_known] for axis in places], new.shape), values[is_known]
    if new.keys is None:
        kept.reshape(-1)[keys] = values
        return new, kept
    all_keys = union([new.keys, keys])
    merged = np.zeros(len(all_keys), kept.dtype)
    merged[np.searchsorted(all_keys, new.keys)] = kept
    merged[np.searchsorted(all_keys, keys)] = values
    return Pattern(new.shape, all_keys), merged
