"""Rendering the forward pass, which fills in the states' inside values.

With a sample in each lane and two or more loops over cells, the innermost loop is written as a specialist would:

- An entry that is just one vector is *carried* to the next cell in a variable, since memory would delay that. So is the
  entry above it, if the layout overwrites a row in place.
- The *interior*, where no arc leads off the lattice's first rows or columns, has a loop of its own with no branches.
- A read such as `sub[a[i], b[j]]` comes from a query profile, and not from a gather; see `generated/profiles.h`.
"""

import contextlib
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.loops.blocks import source_of
from ebmdsl.compiler.recurrences.inequalities import can_hold, follows, minus, ranges, slack
from ebmdsl.compiler.recurrences.layout import Layout, padded
from ebmdsl.compiler.recurrences.sweeps import SweepRenderer
from ebmdsl.compiler.recurrences.system import Entry, Item, Term
from ebmdsl.compiler.recurrences.terms import Needs, product_of
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.expr import Expr, Index


def forward(layout: Layout, needs: Needs) -> str:
    """The function that fills the states, and for each row the sum of its ends."""
    return _Forward(layout, "FUNCTION void forward(Frame *f)", needs).write()


class _Forward(SweepRenderer):
    def __init__(self, layout: Layout, header: str, needs: Needs) -> None:
        super().__init__(layout, header, needs)
        self._carried: dict[tuple[Item, int, int], str] = {}  # by how many rows and cells back the entry lies
        self._profiles: dict[Expr, str] = {}
        limits = layout.in_stripe(layout.sweeps[0])
        self._cell_limits = [c for c in limits if c.free <= {axis for axis, _ in layout.cell}]
        self._lane_limits = [c for c in limits if c not in self._cell_limits]
        self._running: dict[Term, str] = {}  # for some ends, the variable that sums their entries in a row

    def write(self) -> str:
        self.emit("START_POLLING();")
        self._profiles = {read: self._profile(read) for read in self.layout.profiled}
        with self.cells(slice(1), 1, self._cell_limits):
            running = filter(self._lies_anywhere, (end for end, _ in self.layout.ends))
            self._running = {end: self.variable("value", "running", "zero_value()") for end in running}
            self._solve_row()
            total = self.variable("value", "ends", "zero_value()")
            for end, lane in self.layout.ends:
                self.name_arc(end)
                with self._each_end(end, lane) as value:
                    self.check(end.energies)
                    self.emit(f"{total} = plus({total}, {value});")
            self.emit(f"keep_ends(f, {self.names[self.layout.row]}, {total});")
        return source_of(self.function)

    # Ends.

    def _lies_anywhere(self, end: Term) -> bool:
        """Whether all of an item's entries in a row are ends alike, so that the cells can keep a running sum."""
        if not self.layout.has_plain_cells or len(end.loops) > 1 or any(energy.free for energy in end.energies):
            return False
        return all(follows(end.entries[0].item.domain, condition) for condition in end.conditions)

    @contextlib.contextmanager
    def _each_end(self, end: Term, lane: Index | None) -> Iterator[str]:
        """As `each_turn`, for one row's."""
        if end not in self._running:
            with self.each_turn(end, lane, skips=True) as value:
                yield value
            return
        with self.scan((), [c for c in end.conditions if c.free.isdisjoint(end.loops)], skips=True) as masks:
            yield self.only_where(masks, product_of([self._running[end], *self.weights(end.energies)]))

    # Query profiles.

    def _profile(self, read: Expr) -> str:
        """Builds the profile of a read, and returns its variable."""
        (column, _), axis = self.layout.cell[-1], self.layout.last_axes[read.data]
        lengths = (self.scalar(padded(each.extent)) for each in (read.data.axes[axis], self.layout.row, column))
        name = self.variable("Profile", "profile", f"open_profile(f, {self.pointer(read.data)}, {', '.join(lengths)})")
        with self.scan([column], ranges([column])):
            first = ex.read(read.data, *read.args[:axis], ex.ZERO, *read.args[axis + 1 :])
            self.emit(f"{name}.columns[{self.names[column]}] = {self.access(first).offset};")
        self.emit(f"fill_profile({name});")
        return name

    def vector_text(self, expr: Expr) -> str:
        if expr in self._profiles:
            return f"profile_entry(&{self._profiles[expr]}, {self.names[self.layout.cell[-1][0]]})"
        return super().vector_text(expr)

    # A row.

    def _solve_row(self) -> None:
        layout, (column, sign) = self.layout, self.layout.cell[-1]
        is_carried = layout.form == "samples" and len(layout.cell) > 1
        for item in (sweep.own.item for sweep in layout.sweeps if is_carried and not sweep.loops):
            for rows, wishes in enumerate([("here", "before"), ("above", "diagonal")][: 1 + layout.is_in_place]):
                for cells, wish in enumerate(wishes):
                    self._carried[item, rows, cells] = self.variable("value", wish, "zero_value()")
        for read, name in self._profiles.items():
            axis = layout.last_axes[read.data]
            self.emit(f"select_row(&{name}, {self.vector(self.clamped(read.args[axis], read.data.axes[axis]))});")
        if layout.is_in_place:
            first, stop = self.limits(column, [c for c in layout.cell_domain if column in c.free])
            self._load_above(self.clamped(minus(first, ex.ONE) if sign > 0 else stop, column))
        with self.cells(slice(1, None), 1, self._cell_limits):
            if interior := self._interior():
                self._solve_interior(interior)
            self._solve_cell([])
        self._carried, self._profiles = {}, {}

    def _load_above(self, column: Expr) -> None:
        """Loads the entries of the row before. Those that do not exist hold anything, and no term reads them."""
        row, sign = self.layout.cell[0]
        places = {row: self.clamped(minus(ex.index(row), ex.const(sign)), row), self.layout.cell[-1][0]: column}
        for (item, rows, cells), name in self._carried.items():
            if (rows, cells) == (1, 0):
                self.emit(f"{name} = {super().load(Entry(item, tuple(map(places.__getitem__, item.axes))))};")

    def _interior(self) -> list[Expr]:
        """The terms' conditions that a cell's place is at least some constant; none if a cell has loops of its own."""
        layout = self.layout
        if not layout.has_plain_cells or layout.cell[-1][1] < 0:
            return []
        conditions = dict.fromkeys(c for sweep in layout.sweeps for term in sweep.terms for c in term.conditions)
        return [
            condition
            for condition in conditions
            if (value := slack(condition)) is not None
            and any((difference(value, ex.index(axis)) or 0) < 0 for axis, _ in layout.cell)
        ]

    def _solve_interior(self, interior: list[Expr]) -> None:
        """Once a cell meets the conditions, so does the rest of its row."""
        column, _ = self.layout.cell[-1]
        name, stop = self.names[column], self.stops[column]
        with self.opened(f"if ({' && '.join(map(self.scalar, interior))})"):
            loop = self.opened(f"for (; {name} < {stop}; {name}++)", is_branch=False)
            with loop as block, self.binding(column, name, block), self.assuming(interior):
                self._solve_cell(interior)
            self.emit("break;")

    def _solve_cell(self, known: list[Expr]) -> None:
        for (item, rows, cells), name in self._carried.items():
            if cells:
                self.emit(f"{name} = {self._carried[item, rows, 0]};")
        self._load_above(ex.index(self.layout.cell[-1][0]))
        for sweep in self.layout.sweeps:
            sweep = sweep._replace(domain=(*sweep.domain, *self._lane_limits))
            if known:
                sweep = sweep._replace(terms=tuple(t for t in sweep.terms if can_hold([*known, *t.conditions])))
            self.solve(sweep, self._carried.get((sweep.own.item, 0, 0)))
        for end, total in self._running.items():
            with self.scan((), end.conditions, skips=True) as masks:
                masks = [mask for mask in masks if not mask.free.isdisjoint(end.loops)]  # the others wait for the sum
                self.emit(f"{total} = plus({total}, {self.only_where(masks, self.load(end.entries[0]))});")

    def groups(self, terms: Sequence[Term]) -> list[list[Term]]:
        """Last come the terms that wait for the cell before, each alone if no energy is factored out of them."""
        groups = super().groups(terms)
        if not self.layout.has_plain_cells:
            return groups
        groups = [part for g in groups for part in ([g] if any(t.energies for t in g) else ([t] for t in g))]
        return sorted(groups, key=lambda group: any(map(self._waits, group)))

    def _waits(self, term: Term) -> bool:
        """Whether it reads an earlier cell of the current row, or an entry of this cell that reads the row."""
        for entry in term.entries:
            rows, cells = self.layout.lags(entry)
            terms = next(sweep.terms for sweep in self.layout.sweeps if sweep.own.item is entry.item)
            if rows == 0 and (cells != 0 or any(0 in self.layout.lags(e)[:1] for t in terms for e in t.entries)):
                return True
        return False

    def load(self, entry: Entry, is_own: bool = False) -> str:
        if (entry.item, 0, 0) in self._carried:
            *outer, rows, cells = self.layout.lags(entry)
            if set(outer) <= {0} and (name := self._carried.get((entry.item, rows, cells))):  # type: ignore[arg-type]
                return name
        return super().load(entry, is_own)
