"""Rendering the forward pass, which fills in the states' inside values.

With a sample in each lane and two or more loops over cells, the innermost loop is written as a specialist would:

- An entry that is just one vector is *carried* to the next cell in a variable, since memory would delay that.
- The *interior*, where no arc leads off the lattice's first rows or columns, has a loop of its own with no branches.
- A read such as `sub[a[i], b[j]]` comes from a query profile, and not from a gather; see `generated/profiles.h`.
"""

from ebmdsl.compiler.loops.blocks import source_of
from ebmdsl.compiler.recurrences.inequalities import can_hold, ranges, slack
from ebmdsl.compiler.recurrences.layout import Layout, padded
from ebmdsl.compiler.recurrences.sweeps import SweepRenderer
from ebmdsl.compiler.recurrences.system import Entry, Item
from ebmdsl.compiler.recurrences.terms import Needs
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.expr import Expr


def forward(layout: Layout, needs: Needs) -> str:
    """The function that fills the states, and for each row the sum of its ends."""
    return _Forward(layout, "FUNCTION void forward(Frame *f)", needs).write()


class _Forward(SweepRenderer):
    def __init__(self, layout: Layout, header: str, needs: Needs) -> None:
        super().__init__(layout, header, needs)
        self._carried: dict[Item, tuple[str, str]] = {}  # the entries of this cell, and of the one before
        self._profiles: dict[Expr, str] = {}
        limits = layout.in_stripe(layout.sweeps[0])
        self._cell_limits = [c for c in limits if c.free <= {axis for axis, _ in layout.cell}]
        self._lane_limits = [c for c in limits if c not in self._cell_limits]

    def write(self) -> str:
        self.emit("START_POLLING();")
        self._profiles = {read: self._profile(read) for read in self.layout.profiled}
        with self.cells(slice(1), 1, self._cell_limits):
            self._solve_row()
            total = self.variable("value", "ends", "zero_value()")
            for end, lane in self.layout.ends:
                self.name_arc(end)
                with self.each_turn(end, lane, skips=True) as value:
                    self.check(end.energies)
                    self.emit(f"{total} = plus({total}, {value});")
            self.emit(f"keep_ends(f, {self.names[self.layout.row]}, {total});")
        return source_of(self.function)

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
        layout = self.layout
        is_carried = layout.form == "samples" and len(layout.cell) > 1
        for item in (sweep.own.item for sweep in layout.sweeps if is_carried and not sweep.loops):
            here, before = (self.variable("value", wish, "zero_value()") for wish in ("here", "before"))
            self._carried[item] = here, before
        for read, name in self._profiles.items():
            axis = layout.last_axes[read.data]
            self.emit(f"select_row(&{name}, {self.vector(self.clamped(read.args[axis], read.data.axes[axis]))});")
        with self.cells(slice(1, None), 1, self._cell_limits):
            if interior := self._interior():
                self._solve_interior(interior)
            self._solve_cell([])
        self._carried, self._profiles = {}, {}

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
        for here, before in self._carried.values():
            self.emit(f"{before} = {here};")
        for sweep in self.layout.sweeps:
            sweep = sweep._replace(domain=(*sweep.domain, *self._lane_limits))
            if known:
                sweep = sweep._replace(terms=tuple(t for t in sweep.terms if can_hold([*known, *t.conditions])))
            self.solve(sweep, self._carried[sweep.own.item][0] if sweep.own.item in self._carried else None)

    def load(self, entry: Entry, is_own: bool = False) -> str:
        if entry.item in self._carried:
            *outer, cells = self.layout.lags(entry)
            if set(outer) <= {0} and cells in (0, 1):
                return self._carried[entry.item][cells == 1]
        return super().load(entry, is_own)
