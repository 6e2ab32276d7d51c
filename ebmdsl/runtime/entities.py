"""The spans in predicted tags, such as named entities, each with its probability.

A span's probability is that of all the tag sequences that hold exactly this span with this kind, as `eval` reads them:
its tags continue each other, the first does not continue the tag before it, and the tag after it does not continue the
last. If the tags form a Markov chain, that follows from the marginals of neighbours. Otherwise the event is cut into
sets of partial labels, and each is scored as any labels are.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.candidates import with_candidates
from ebmdsl.data.dataset import Coded, Dataset
from ebmdsl.data.span_tags import Scheme, Tags
from ebmdsl.errors import UsageError
from ebmdsl.inference.answers import Answer, Entity, answers, elements_of
from ebmdsl.inference.layout import Instances
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.program.schema import Field, Label
from ebmdsl.runtime.engine import Engine

_TAGS_AT_ONCE = 1 << 18  # in the copies of samples that are scored together


@dataclass(frozen=True)
class Tagging:
    """An output whose labels are tags of spans."""

    field: Field
    labels: Sequence[Label]
    scheme: Scheme
    tags: Tags
    is_well_formed: bool  # its model gives a span no first tag but B


def predict_with_spans(
    engine: Engine, dataset: Dataset, latent_beta: float, probability: Callable[[Dataset], Array]
) -> list[Answer]:
    """The best answers, with their `spans`. `probability` gives that of each sample's labels.

    Raises UsageError unless just one output is a row of such tags.
    """
    tagging = _tagging(engine)

    def query(problem: Problem, over: Over) -> tuple[list[Answer], list[Outcome]]:
        layout, best = problem.layout, problem.predict(over, latent_beta)
        tags, starts = elements_of(layout, best, tagging.field), layout.batch.data.starts(tagging.field.shape)
        spans = sorted(tagging.scheme.spans(Coded(tags, tagging.labels), np.ones(len(tags), bool), starts)[0])
        firsts, lasts = (np.array([span[end] for span in spans], np.int64) for end in (0, 1))
        found, outcomes, chances = answers(layout, best), [], np.full(len(spans), np.nan)
        if spans and _is_markov_chain(problem):
            outcome, pairs = _neighbours(problem, tagging.field, starts)
            outcomes, chances = [outcome], _from_neighbours(pairs, tagging.tags, tags, starts, firsts, lasts)
        for answer in found:
            answer.spans = []
        samples = (np.searchsorted(starts, firsts, "right") - 1).tolist()
        for (first, last, kind), sample, chance in zip(spans, samples, chances.tolist(), strict=True):
            start = int(starts[sample])
            found[sample].spans.append(Entity(first - start, last + 1 - start, kind, chance))
        return found, outcomes

    found = engine.run_query(dataset, False, query, "the spans' probabilities are", beta=1.0)
    _from_partial_labels(engine, dataset, found, tagging, probability)
    return found


def taggings(engine: Engine) -> list[Tagging]:
    """The outputs that are rows of tags."""
    schema, found = engine.program.schema, []
    for field in schema.with_role("output"):
        if field.kind == "label" and len(field.shape) == 1 and not field.is_sequence:
            labels = engine.axis_labels(str(field.values))
            if scheme := Scheme.of(labels):
                is_well_formed = bool(schema.domain(field.values).tags_of)
                found.append(Tagging(field, labels, scheme, scheme.tags(labels), is_well_formed))
    return found


def _tagging(engine: Engine) -> Tagging:
    if len(found := taggings(engine)) != 1:
        wanted = "one output whose labels are tags such as B-PER, I-PER and O"
        raise UsageError(f"spans need {wanted}; the model {engine.name} has {len(found) or 'none'}")
    return found[0]


def _is_markov_chain(problem: Problem) -> bool:
    """Whether the model has one variable, whose factors join only neighbours."""
    factors = problem.factor_tables
    if factors is None or len(problem.layout.fields) > 1:
        return False
    return all(
        not term.sums and (len(term.elements) < 2 or (len(term.elements) == 2 and (abs(_gaps(term)) == 1).all()))
        for term in factors.terms
    )


def _gaps(instances: Instances) -> Array:
    return np.asarray(to_host(instances.elements[1]) - to_host(instances.elements[0]))


def _neighbours(problem: Problem, field: Field, starts: Array) -> tuple[Outcome, Array]:
    """The joint probabilities of each position's tag and the one before it, as [positions, before, tag].

    Where no factor joins the two, they are independent.
    """
    solved = problem.solver.reduce("all", 1.0, differentiable=True)
    singles = to_host(problem.solver.marginals(solved)[field.name])
    pairs = np.roll(singles, 1, 0)[:, :, None] * singles[:, None, :]
    outcome, terms = problem.factor_marginals("all", 1.0)
    for instances, joint in terms:
        if len(instances.elements) == 2:
            is_forward = _gaps(instances) > 0
            later = starts[to_host(instances.samples)] + to_host(instances.elements[0]) + is_forward
            joint = joint[:, : singles.shape[1], : singles.shape[1]]
            pairs[later] = (
                joint if is_forward.all() else np.where(is_forward[:, None, None], joint, joint.swapaxes(1, 2))
            )
    return outcome, pairs


def _from_neighbours(pairs: Array, tags: Tags, best: Array, starts: Array, firsts: Array, lasts: Array) -> Array:
    """The probabilities of the spans of the `best` tags, by a forward pass along all of them at once."""

    def step(mass: Array, positions: Array, allowed: Array) -> Array:
        """From the mass of each tag before these positions to that of each tag at them."""
        joint = pairs[positions].astype(np.float64)
        shares = np.divide(mass, total := joint.sum(2), out=np.zeros_like(mass), where=total > 0)
        return np.asarray(np.einsum("sa,sab,ab->sb", shares, joint, allowed))

    continues = tags.continues
    may_open = np.isin(firsts, starts)[:, None, None] | ~continues
    is_of_kind = tags.is_inside & (tags.kinds == tags.kinds[best[firsts], None])
    mass = (pairs[firsts] * may_open).sum(1, np.float64) * is_of_kind
    for offset in range(1, int((lasts - firsts).max()) + 1):
        going = np.flatnonzero(lasts - firsts >= offset)
        mass[going] = step(mass[going], firsts[going] + offset, continues)
    followed = np.flatnonzero(~np.isin(lasts + 1, starts))
    mass[followed] = step(mass[followed], lasts[followed] + 1, ~continues)
    return np.asarray(np.minimum(mass.sum(1), 1))


def _from_partial_labels(
    engine: Engine, dataset: Dataset, found: list[Answer], tagging: Tagging, probability: Callable[[Dataset], Array]
) -> None:
    """Fills in the probabilities that are NaN."""
    waiting = [(n, k) for n, answer in enumerate(found) for k, s in enumerate(answer.spans) if np.isnan(s.probability)]
    name = tagging.field.name
    sizes = np.cumsum([len(found[n][name]) for n, _ in waiting]) // _TAGS_AT_ONCE
    for _, group in itertools.groupby(zip(sizes.tolist(), waiting, strict=True), lambda item: item[0]):
        spans = [place for _, place in group]
        cases = [[{name: case} for case in _cases(tagging, found[n].spans[k], len(found[n][name]))] for n, k in spans]
        copies, counts = with_candidates(engine.program.schema, dataset[np.array([n for n, _ in spans])], cases)
        chances = ops.segment_sum(to_host(probability(copies)), np.array(counts))
        for (n, k), chance in zip(spans, chances.tolist(), strict=True):
            found[n].spans[k] = found[n].spans[k]._replace(probability=min(chance, 1.0))


def _cases(tagging: Tagging, span: Entity, length: int) -> Iterator[list[set[Label] | None]]:
    """Partial labels that exclude each other, and together are the event of the span.

    They differ in whether its first tag could continue another, and whether its last could be continued.
    """
    tags = tagging.tags
    of_kind = tags.is_inside & (tags.kinds == span.kind)
    goes_on, joins = of_kind & tags.may_go_on, of_kind & tags.may_join
    openings = (False,) if tagging.is_well_formed else (False, True)
    for first_joins, last_goes_on in itertools.product(openings, (False, True)):
        allowed = dict.fromkeys(range(span.start, span.stop), of_kind)
        for position in range(span.start + 1, span.stop):
            allowed[position - 1], allowed[position] = allowed[position - 1] & goes_on, joins
        allowed[span.start] = allowed[span.start] & (joins == first_joins)
        allowed[span.stop - 1] = allowed[span.stop - 1] & (goes_on == last_goes_on)
        if first_joins and span.start > 0:
            allowed[span.start - 1] = ~goes_on
        if last_goes_on and span.stop < length:
            allowed[span.stop] = ~joins
        if all(mask.any() for mask in allowed.values()):
            yield [set(itertools.compress(tagging.labels, allowed[t])) if t in allowed else None for t in range(length)]
