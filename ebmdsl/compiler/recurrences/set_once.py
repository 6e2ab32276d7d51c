"""Proving that every derivation sets each element at most once, and sets all that have no default, at any size.

The proof is by induction over derivations, with linear invariants from templates. A *form* is a linear function of an
element's indices, and a *measure* one of a state's coordinates.

- For each form and measure, an item gets the least value of their sum over all elements that its derivations set.
  In a chart of spans, that says that the elements lie between i and j. The parts of an arc must then not overlap.
- For each measure, an item gets the least amount by which the number of such elements exceeds it.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import is_linear, minus, plus, replaced, simplified
from ebmdsl.compiler.recurrences.recurrence import Recurrence
from ebmdsl.compiler.recurrences.system import Entry, Item, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import lower_bound
from ebmdsl.compiler.semantics.expr import Expr, Stored
from ebmdsl.compiler.semantics.lattice.checked import Assigned

_Form = tuple[int, ...]  # a coefficient for each index
_Bounds = dict[Item, float]  # inf where there is nothing to bound, and -inf where there is no bound


class _Arc(NamedTuple):
    """A term, with the indices of the elements that it sets in one variable. An end has no target."""

    target: Item | None
    sources: tuple[Entry, ...]
    facts: tuple[Expr, ...]
    elements: tuple[tuple[Expr, ...], ...]


def sets_once(recurrence: Recurrence, assigned: Assigned) -> bool:
    """True only if no derivation sets an element of the variable twice, or leaves alone one that needs a value."""
    proof = _Proof(recurrence, assigned.variable)
    return proof.never_twice() and (assigned.default is not None or proof.sets_all())


class _Proof:
    def __init__(self, recurrence: Recurrence, variable: Stored) -> None:
        system, choices = recurrence.unfactored, recurrence.choices.get(variable.name)

        def arc(target: Item | None, term: Term) -> _Arc:
            elements = tuple(e.args[:-1] for e in term.energies if e.op == Op.READ and e.data is choices)
            return _Arc(target, term.entries, (*(target.domain if target else ()), *term.conditions), elements)

        self._variable, self._items = variable, [equation.item for equation in system.equations]
        self._arcs = [arc(equation.item, term) for equation in system.equations for term in equation.terms]
        self._ends = [arc(None, term) for term in system.ends]
        self._least = functools.cache(lower_bound)
        axes = [axis for axis in self._items[0].axes if axis not in recurrence.rules.variables] if self._items else []
        measures = [_applied(signs, list(map(ex.index, axes))) for signs in _signs(len(axes), 3)]
        measures += [minus(axis.extent, ex.index(axis)) for axis in axes]
        for place in (place for each in self._arcs for element in each.elements for place in element):
            measures += [place, minus(ex.ZERO, place)] if is_linear(place) and place.free <= {*axes} else []
        self._measures = list(dict.fromkeys(measures))

    def never_twice(self) -> bool:
        """Whether the elements that an arc sets, and those of each of its sources, are sure to be distinct."""
        forms = _signs(len(self._variable.axes), 2)
        invariants = [
            (form, measure, bounds) for measure in self._measures for form, bounds in self._of(measure, forms)
        ]
        for arc in (*self._arcs, *self._ends):
            # For each part, and each form, some lower bounds on the form's value at any of the part's elements.
            parts = [{form: [_applied(form, element)] for form in forms} for element in arc.elements]
            for source in arc.sources:
                if all(bounds[source.item] < math.inf for _, _, bounds in invariants):
                    parts.append({form: [] for form in forms})
                    for form, measure, bounds in invariants:
                        if (bound := bounds[source.item]) > -math.inf:
                            parts[-1][form].append(minus(ex.const(int(bound)), replaced(measure, source.places)))
            for first, second in itertools.combinations(parts, 2):
                pairs = (itertools.product(first[form], second[tuple(-n for n in form)]) for form in forms)
                if not any(self._least(arc.facts, plus(*pair)) > 0 for pair in itertools.chain(*pairs)):
                    return False
        return True

    def _of(self, measure: Expr, forms: Sequence[_Form]) -> Iterator[tuple[_Form, _Bounds]]:
        """For each form, each item's least sum of it and the measure. Nothing if the measure can fall without end."""
        steps = [
            (arc.target, self._least(arc.facts, minus(measure, replaced(measure, source.places))), (source.item,))
            for arc in self._arcs
            for source in arc.sources
        ]
        if all(n == -math.inf for n in self._solved([*steps, *((item, 0, ()) for item in self._items)]).values()):
            return
        for form in forms:
            starts = [
                (arc.target, self._least(arc.facts, plus(measure, _applied(form, element))), ())
                for arc in self._arcs
                for element in arc.elements
            ]
            yield form, self._solved([*starts, *steps])

    def sets_all(self) -> bool:
        """Whether each derivation sets at least as many elements as there are."""
        extents = [axis.extent for axis in self._variable.axes]
        fixed = ex.product([extent for extent in extents if extent.op == Op.CONST])
        total = simplified(ex.product([fixed, *(extent for extent in extents if extent.op != Op.CONST)]))
        scaled = (simplified(ex.apply(Op.MULTIPLY, fixed, measure)) for measure in self._measures)
        return any(self._counts_to(total, measure) for measure in dict.fromkeys([*self._measures, *scaled]))

    def _counts_to(self, total: Expr, measure: Expr) -> bool:
        def gain(arc: _Arc, goal: Expr) -> float:
            below = functools.reduce(plus, (replaced(measure, source.places) for source in arc.sources), ex.ZERO)
            return len(arc.elements) + self._least(arc.facts, minus(below, goal))

        if any(gain(end, total) == -math.inf for end in self._ends):
            return False
        bounds = self._solved([(a.target, gain(a, measure), tuple(s.item for s in a.sources)) for a in self._arcs])
        return all(_total([gain(end, total), bounds[end.sources[0].item]]) >= 0 for end in self._ends)

    def _solved(self, rules: Sequence[tuple[Item | None, float, tuple[Item, ...]]]) -> _Bounds:
        """Bounds such that each rule's first item has at most its number plus those of the others (Bellman-Ford)."""
        bounds = dict.fromkeys(self._items, math.inf)
        for turn in itertools.count():
            before = bounds.copy()
            for target, number, sources in rules:
                if target and (value := _total([number, *(bounds[source] for source in sources)])) < bounds[target]:
                    bounds[target] = value if turn <= len(self._items) else -math.inf
            if bounds == before:
                break
        return bounds


def _total(numbers: Sequence[float]) -> float:
    return math.inf if math.inf in numbers else sum(numbers)


def _signs(count: int, most: int) -> list[_Form]:
    """All tuples of -1, 0 and 1 in which at most so many are not 0, the sparsest first."""
    found = []
    for size in range(most + 1):
        for slots in itertools.combinations(range(count), size):
            for signs in itertools.product((1, -1), repeat=size):
                found.append(tuple(dict(zip(slots, signs, strict=True)).get(slot, 0) for slot in range(count)))
    return found


def _applied(form: _Form, places: Sequence[Expr]) -> Expr:
    parts = (ex.apply(Op.MULTIPLY, ex.const(n), place) for n, place in zip(form, places, strict=True) if n)
    return functools.reduce(plus, parts, ex.ZERO)
