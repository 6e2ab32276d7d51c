"""Rendering a term as a `value` of whichever semiring the code is built for; see `inference/generated/semirings.h`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.layout import Layout, of_frame
from ebmdsl.compiler.recurrences.operands import TAME, is_square
from ebmdsl.compiler.recurrences.system import Entry, Item, Term
from ebmdsl.compiler.recurrences.vectors import Access, VectorRenderer
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored


@dataclasses.dataclass
class Needs:
    """What the code wants prepared for its operands."""

    weights: set[Stored] = dataclasses.field(default_factory=set)  # each entry as a value of the semiring
    lane_sums: set[Stored] = dataclasses.field(default_factory=set)  # of a shared one, a gradient in whole vectors


class TermRenderer(VectorRenderer):
    """Adds the entries of items, and products."""

    def __init__(self, layout: Layout, header: str, needs: Needs) -> None:
        super().__init__(layout, header)
        self.needs, self.items = needs, [sweep.own.item for sweep in layout.sweeps]
        self._weighed: dict[Index, str] = {}  # for a loop along a row, the variable with the weights of its turns

    def storage(self, item: Item, field: str) -> str:
        """A variable for the start of the item's "states" or "marginals"."""
        wish = item.name if field == "states" else f"{item.name} {field}"
        return self.field("real *", f"{field}_of(f, {self.items.index(item)})", wish)

    def place(self, entry: Entry, is_own: bool = False) -> Access:
        """How to reach an entry, among the item's states and among its marginals."""
        layout, axes = self.layout, self.layout.axes(entry.item)
        places, lengths = layout.places(entry, is_own), layout.lengths(entry.item)
        rolls = bool(layout.window) and not entry.item.is_local
        if self.lane is not None:
            found = self.locate(axes, lengths, places, may_run=True, row_mask=of_frame("row_mask") if rolls else None)
            return Access("lone", found.offset) if is_own and layout.is_lone(entry.item) else found
        places[0:rolls] = [ex.apply(Op.BITWISE_AND, place, of_frame("row_mask")) for place in places[0:rolls]]
        # The branches around it keep it in range.
        return Access("lanes" if layout.form == "samples" else "one", self.scalar(self.offset(places, lengths)))

    def load(self, entry: Entry, is_own: bool = False) -> str:
        """The text of an entry's value."""
        way, offset = self.place(entry, is_own)
        return f"values_{way}({self.storage(entry.item, 'states')}, {self.plane}, {offset})"

    @property
    def plane(self) -> str:
        """A variable for the distance between the parts of a stored value."""
        return self.field("i64 ", "f->plane", "plane")

    @property
    def beta(self) -> str:
        """A variable for the inverse temperature."""
        return self.field("real ", "f->beta", "beta")

    def row_weights(self, term: Term) -> str:
        """A variable for the weights of all turns of a sum along a row, which `weights` reads from now on."""
        (loop,), number = term.loops, list(self.layout.along_rows).index(term)
        _, entry = self.place(self.layout.along_rows[term].own, is_own=True)
        text = f"row_weights(f, {number}, {entry}, {self.scalar(loop.extent)})"
        self._weighed[loop] = self.variable("RowWeights *const", "weights", text)
        return self._weighed[loop]

    def weights(self, energies: Sequence[Expr]) -> list[str]:
        """Values whose product stands for the sum of the energies."""
        for loop, row in self._weighed.items():
            if moving := [energy for energy in energies if loop in energy.free]:
                weight = self._marked(f"weight_in({row}, {self.names[loop]}, {self.beta})", moving)
                return [*self.weights([energy for energy in energies if energy not in moving]), weight]
        tabled = [energy for energy in energies if self._has_table(energy)]
        found = [self.once(energy, "value", functools.partial(self._tabled, energy)) for energy in tabled]
        others = sorted((energy for energy in energies if energy not in tabled), key=self.level)
        for _, group in itertools.groupby(others, self.level):
            key = ex.node(Op.ADD, "real", *(parts := tuple(group)))
            found.append(self.once(key, "value", functools.partial(self._weight, parts)))
        return found

    def _has_table(self, energy: Expr) -> bool:
        """Whether a read's weights are worth computing in advance: if the samples share it, or a loop repeats it."""
        if energy.op != Op.READ or not energy.free or self.layout.form == "threads":
            return False
        if energy.data in self.layout.by_rows:
            return False
        if energy.data.is_per_sample and (energy.data in self.recurrence.optional or not self.is_repeated(energy)):
            return False
        return energy not in self.layout.profiled and self.access(energy).way != "each"

    def _tabled(self, read: Expr) -> str:
        self.needs.weights.add(read.data)
        number, (way, offset) = self.recurrence.operands.index(read.data), self.access(read)
        plane = self.field("i64 ", f"f->weight_planes[{number}]", "plane")
        return f"values_{way}({self.pointer(read.data, 'weights')}, {plane}, {offset})"

    def _weight(self, energies: Sequence[Expr]) -> str:
        return self._marked(f"weight_of({' + '.join(map(self.reals, energies))}, {self.beta})", energies)

    def _marked(self, text: str, energies: Sequence[Expr]) -> str:
        """The text of their weight, with the mistakes of what they set."""
        for read in energies:
            if read.op == Op.READ and (mistakes := self.recurrence.mistakes.get(read.data)):
                text = f"marked({text}, {self.reals(ex.read(mistakes, *read.args))})"
        return text

    def check(self, energies: Sequence[Expr]) -> None:
        """Notes a fault in each lane where a formula gives NaN or -inf."""
        for energy in (energy for energy in energies if not _is_tame(energy)):
            self.emit(f"note_faults(f, {self.vector(energy)}, {self.vector(ex.all_of(self.masks))});")

    def product(self, term: Term, masks: Sequence[Expr]) -> str:
        """The text of the term's value at one turn of its loops."""
        return self.only_where(masks, product_of([*map(self.load, term.entries), *self.weights(term.energies)]))

    def only_where(self, masks: Sequence[Expr], text: str) -> str:
        """The text of a value that is zero in the lanes which the masks leave out."""
        return f"only_where({self.vector(self._conjunction(masks))}, {text})" if masks else text

    def _conjunction(self, masks: Sequence[Expr]) -> Expr:
        """With the outermost innermost, so that their part is hoisted."""
        return functools.reduce(lambda outer, inner: ex.node(Op.IF, "bool", inner, outer, ex.FALSE), masks)

    @contextlib.contextmanager
    def each_turn(self, term: Term, lane: Index | None = None, skips: bool = False) -> Iterator[str]:
        """Opens the term's loops, and gives the text of its value."""
        with self.scan(term.loops, term.conditions, lane, skips=skips) as masks:
            yield self.product(term, masks)


def product_of(factors: Sequence[str]) -> str:
    """The text of the semiring's product."""
    return functools.reduce("times({}, {})".format, factors) if factors else "one_value()"


def _is_tame(energy: Expr) -> bool:
    """Whether it is a number or inf for any operands that the runtime lets through."""
    if energy.op == Op.IF:
        return all(arg is ex.INF or _is_tame(arg) for arg in energy.args[1:])
    if energy.op == Op.CONST:
        return bool(abs(energy.data) < float("inf"))
    if energy.op in (Op.READ, Op.TO_REAL):
        return True
    args = energy.args[1:] if energy.op == Op.SUM else energy.args
    is_finite = ex.INF not in ex.parts(energy)
    return is_finite and (energy.op in (*TAME, Op.SUM) or is_square(energy)) and all(map(_is_tame, args))
