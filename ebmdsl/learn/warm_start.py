"""Warm starts: a model inherits another's labels and features, and copies its weights.

The two may number their labels and features differently, so entries are matched by name, and not by position.

A parameter's `Pattern` is its shape, with `keys`: the row-major positions of the entries that a sparse one stores, or
None if it is dense. A vocabulary is *open* while labels and features may still be added.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.distinct import union
from ebmdsl.data.encoding import add_features, add_labels, names_on
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import UsageError
from ebmdsl.program.program import Program
from ebmdsl.program.schema import Extent
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.sparse import Pattern


@dataclass(frozen=True)
class Weights:
    """A program's parameters, with the vocabulary that names the indices on their axes."""

    program: Program
    vocabulary: Vocabulary
    params: Parameters

    @staticmethod
    def of(engine: Engine) -> "Weights":
        """A model's present parameters, which are not copied."""
        return Weights(engine.program, engine.vocabulary, engine.params)


def inherit_vocabulary(source: Weights, program: Program, vocabulary: Vocabulary) -> None:
    """Adds to the program's open `vocabulary` the labels and features that `copy_parameters` has weights for."""
    if not source.vocabulary.is_learned:
        return
    domains, source_domains = ({domain.name: domain for domain in p.schema.domains} for p in (program, source.program))
    for old, new in dict.fromkeys(_corresponding_axes(source.program, program)):
        if new in domains and old in source_domains:
            # A domain of BIO tags is derived from the domain of span kinds that `tags_of` names, so that is filled.
            kinds, source_kinds = domains[new].tags_of, source_domains[old].tags_of
            if domains[new].values is None and (source_kinds or not kinds):
                add_labels(vocabulary, kinds or new, source.vocabulary.labels(source_kinds if kinds else old))
        elif new not in domains and (features := source.vocabulary.features.get(old)) is not None:
            if program.schema.field(new).role == "input":
                names = names_on(source.vocabulary, old)
                add_features(vocabulary, new, NamedFeatures(sorted(set(map(str, names)))))
            elif isinstance(features, TemplateFeatures):
                wanted = next(templates.entries for templates in program.templates if templates.name == new)
                add_features(vocabulary, new, features.for_templates(wanted))


def _corresponding_axes(source: Program, target: Program) -> Iterator[tuple[str, str]]:
    """Pairs of names of a domain or a set of features that play the same part in the source and in the target."""
    for _, before, after in _shared_parameters(source, target):
        pairs = zip(before, after, strict=False)
        yield from ((old, new) for old, new in pairs if isinstance(old, str) and isinstance(new, str))
    weighted = {extent for parameter in target.schema.parameters for extent in parameter.shape}
    yield from ((domain.name, domain.name) for domain in target.schema.domains if domain.name not in weighted)


def _shared_parameters(source: Program, target: Program) -> list[tuple[str, Sequence[Extent], Sequence[Extent]]]:
    """Each one's name, and its declared shapes in the source and in the target."""
    in_source, in_target = (
        {parameter.name: parameter.shape for parameter in program.schema.parameters} for program in (source, target)
    )
    if not in_source.keys() & in_target.keys():
        raise UsageError(
            f"cannot start from the model {source.name}: it has none of the parameters {', '.join(in_target)}"
        )
    return [(name, in_source[name], shape) for name, shape in in_target.items() if name in in_source]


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
        index_maps = [
            _new_indices(source, str(a), target, str(b)) if named else np.arange(length)
            for a, b, length, named in zip(before, after, old.shape, is_named, strict=True)
        ]
        target.params.store(name, *_overlaid(old, values, new, kept.astype(np.result_type(kept, values)), index_maps))


def _new_indices(source: Weights, old: str, target: Weights, new: str) -> Array:
    """For each index on the source's axis `old`, that of the same label or feature on the target's `new`, or -1."""
    in_source, in_target = source.vocabulary.features.get(old), target.vocabulary.features.get(new)
    if isinstance(in_source, TemplateFeatures) and isinstance(in_target, TemplateFeatures):
        return in_target.numbers_of(in_source)
    names = names_on(target.vocabulary, new)
    lookup = LabelIndex(names)
    # An axis may have one more index than it has names, for the values that training never saw.
    unknown_index = len(names) if target.vocabulary.extent(new) > len(names) else None
    indices = [*map(lookup.find, names_on(source.vocabulary, old)), unknown_index]
    return np.array([-1 if index is None else index for index in indices[: source.vocabulary.extent(old)]], np.int64)


def _overlaid(
    old: Pattern, values: Array, new: Pattern, kept: Array, index_maps: Sequence[Array]
) -> tuple[Pattern, Array]:
    """Writes the source's `values` over the target's entries `kept`, and returns the target's pattern and entries.

    A sparse target gains the entries that it lacks. `index_maps` holds the result of `_new_indices` for each axis.
    """
    if old.keys is None and new.keys is None:
        known = [np.flatnonzero(index_map >= 0) for index_map in index_maps]
        kept[np.ix_(*(index_map[index_map >= 0] for index_map in index_maps))] = values[np.ix_(*known)]
        return new, kept
    keys = np.flatnonzero(values) if old.keys is None else old.keys
    values = values.reshape(-1)[keys] if old.keys is None else values
    if index_maps:
        indices = [
            index_map[axis] for index_map, axis in zip(index_maps, np.unravel_index(keys, old.shape), strict=True)
        ]
        is_known = np.min(indices, axis=0) >= 0
        keys, values = np.ravel_multi_index([axis[is_known] for axis in indices], new.shape), values[is_known]
    if new.keys is None:
        kept.reshape(-1)[keys] = values
        return new, kept
    all_keys = union([new.keys, keys])
    merged = np.zeros(len(all_keys), kept.dtype)
    merged[np.searchsorted(all_keys, new.keys)] = kept
    merged[np.searchsorted(all_keys, keys)] = values
    return Pattern(new.shape, all_keys), merged
