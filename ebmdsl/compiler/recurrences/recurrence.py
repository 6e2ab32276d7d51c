"""A lattice's recurrence: its equations, and all that the code for them is given at run time."""

import copy
import itertools
from collections.abc import Iterable, Iterator

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.equations import Equations, width_of
from ebmdsl.compiler.recurrences.factoring import factored
from ebmdsl.compiler.recurrences.inequalities import is_number, minus
from ebmdsl.compiler.recurrences.operands import array
from ebmdsl.compiler.recurrences.order import dependences, ordered
from ebmdsl.compiler.recurrences.product import label_axis, with_bigram, with_sequence
from ebmdsl.compiler.recurrences.system import NotGeneratedError, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.rules import Rules


class Recurrence:
    """Raises `NotGeneratedError` for rules that have none.

    The code takes `numbers`, such as sizes, and `operands`. Those are in turn the `reals` and the `integers`, which
    tabulate the model's own expressions; and then what a query may leave out: the prior, the choices of each output
    that arcs set, and the mistakes of each.
    """

    def __init__(self, rules: Rules) -> None:
        found = Equations(rules)
        self.rules, self.tables, self.outputs = rules, found.operands.tables, tuple(found.choices)
        self.choices = found.choices
        if rules.outputs is not None and not (rules.given or found.choices):
            raise NotGeneratedError("no arc covers a token")
        self.unfactored = ordered(found.equations, found.ends, found.axes[len(rules.variables) :])
        # The lattice's axis that the products with a sequence do without, if there is one.
        self.label_axis = label_axis(self.unfactored, rules.axes) if rules.given else None
        if found.bigram:
            self.unfactored = with_bigram(self.unfactored, self.label_axis, found.bigram)
        self.system = factored(self.unfactored)
        self.mistakes = {c: array(f"{name} mistakes", c.axes, "real", False) for name, c in found.choices.items()}
        self.optional = (found.prior, *self.mistakes, *self.mistakes.values())
        # For each real operand, the signs with which an entry is a whole energy; 0 where it is part of a formula.
        self.signs: dict[Stored, set[int]] = {operand: set() for operand in self.tables if operand.kind == "real"}
        for energy in self._energies():
            for operand, sign in _uses(energy, 1):
                self.signs.get(operand, set()).add(sign)
        self.reals = tuple(sorted(self.signs, key=self.is_data_in_a_formula))
        self.integers = tuple(operand for operand in self.tables if operand.kind != "real")
        self.operands = (*self.reals, *self.integers, *self.optional)
        widths = [width_of(output) for output in self.outputs]
        self.measured = tuple(number for number in _numbers(self._expressions()) if number not in widths)
        self.numbers = (*self.measured, *widths)

    def product(self, agrees: bool) -> "Recurrence":
        """That of the paths which spell a given sequence if `agrees`, and otherwise of the other paths.

        It has one more operand and one more number: the sequence, and its length.
        """
        other, given = copy.copy(self), self.rules.given
        assert given is not None
        axis = label_axis(self.unfactored, [self.rules.bigram.before]) if self.rules.bigram else self.label_axis
        other.unfactored = with_sequence(self.unfactored, axis, given, agrees)
        other.system = factored(other.unfactored)
        other.operands, other.numbers = (*self.operands, given), (*self.numbers, minus(given.axes[0].extent, ex.ONE))
        return other

    @property
    def terms(self) -> list[Term]:
        """Those of all equations, and the ends."""
        return [*(term for equation in self.system.equations for term in equation.terms), *self.system.ends]

    @property
    def indices(self) -> list[Index]:
        """The axes of the lattice, the items and the operands, and the terms' loops."""
        owned = [*(each.item.axes for each in self.system.equations), *(operand.axes for operand in self.operands)]
        return list(itertools.chain(self.rules.axes, *owned, *(term.loops for term in self.terms)))

    @property
    def most_sets(self) -> int:
        """The most elements that one arc sets. A label counts as one."""
        return max((len(line.sets) for line in self.rules.lines), default=0) if self.rules.outputs is None else 1

    @property
    def step_energies(self) -> int:
        """A bound on the energies that a path adds for each step along an axis; 0 if there is none.

        It is also 0 unless each energy is 0, 1, -1 or inf, or an entry of an operand that is shared or optional,
        and no condition compares reals.
        """
        system, found = self.unfactored, dependences(self.unfactored.equations)
        is_path = all(len(term.entries) < 2 for equation in system.equations for term in equation.terms)
        advances = all(step[0] in self.rules.axes and each.never_leads(*step) for step in system.cell for each in found)
        tests = (part for expr in self._expressions() for part in ex.parts(expr) if part.kind == "bool")
        compares_reals = any(arg.kind == "real" for test in tests for arg in test.args)
        if compares_reals or not (is_path and advances and all(map(self._is_table_entry, self._energies()))):
            return 0
        parts = [(each.terms, each.energies) for each in system.equations] + [(system.ends, ())]
        return sum(max((len(term.energies) for term in terms), default=0) + len(own) for terms, own in parts)

    def is_data_in_a_formula(self, operand: Stored) -> bool:
        """Whether the recurrence computes with these numbers from the data, which must then not be rounded."""
        return 0 in self.signs[operand] and self.tables[operand].body.is_fixed

    def _is_table_entry(self, energy: Expr) -> bool:
        if energy.op in (Op.NEGATIVE, Op.IF):
            return all(map(self._is_table_entry, energy.args[energy.op == Op.IF :]))
        if energy.op == Op.READ:
            return not energy.data.is_per_sample or energy.data in self.optional
        return energy is ex.INF or (energy.op == Op.CONST and energy.data in (-1, 0, 1))

    def _energies(self) -> Iterator[Expr]:
        yield from (energy for equation in self.system.equations for energy in equation.energies)
        yield from (energy for term in self.terms for energy in term.energies)

    def _expressions(self) -> Iterator[Expr]:
        yield from self._energies()
        yield from (index.extent for index in self.indices)
        yield from (condition for equation in self.system.equations for condition in equation.item.domain)
        for term in self.terms:
            yield from term.conditions
            yield from itertools.chain(*(term.arc.sets if term.arc else ()))
            yield from (at for entry in (*term.entries, *(term.arc.sources if term.arc else ())) for at in entry.at)


def _uses(energy: Expr, sign: int) -> Iterator[tuple[Stored, int]]:
    if energy.op == Op.READ:
        yield energy.data, sign
    elif energy.op == Op.NEGATIVE:
        yield from _uses(energy.args[0], -sign)
    elif energy.op == Op.IF and sign:
        for arg, own in zip(energy.args, (0, sign, sign), strict=True):
            yield from _uses(arg, own)
    else:
        yield from ((part.data, 0) for part in ex.parts(energy) if part.op == Op.READ)


def _numbers(exprs: Iterable[Expr]) -> list[Expr]:
    """The outermost numbers in the expressions."""
    found: dict[Expr, bool] = {}

    def visit(part: Expr) -> None:
        if part not in found:
            found[part] = is_number(part)
            for arg in () if found[part] else part.args:
                visit(arg)

    for expr in exprs:
        visit(expr)
    return [part for part, is_wanted in found.items() if is_wanted]
