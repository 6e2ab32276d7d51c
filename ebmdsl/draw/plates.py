"""The factor graph in plate notation: variables on top, factors below them, and inputs at the bottom.

A *plate* is a frame around whatever is repeated along some axes. A *field* is an input, a set of features, an output or
a latent. A factor's *weights* are the parameters and nets that it reads, and its *subscripts* are the indices at which
it reads a field, such as "t-1". Positions and extents are complex numbers x + iy, in points, with y pointing down.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.draw import marks
from ebmdsl.draw.layered_layout import Frame, Item, lay_out
from ebmdsl.draw.markup import has_math
from ebmdsl.draw.names import Names
from ebmdsl.draw.notation import LARGE, NORMAL, SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.reads import fields_read, length_of, subscript, weights_read
from ebmdsl.draw.scene import Edge, Node, Scene, Text, printable, square, text_extent
from ebmdsl.program.schema import Field

# The rows, from the top. Sources are the inputs that factors read only by way of features.
_VARIABLES, _FACTORS, _INPUTS, _SOURCES = range(4)
MAX_FACTORS, _MAX_FIELDS = 16, 24
# More or longer subscripts than this are listed under their factor, and not written along edges.
_LONGEST_EDGE_LABEL, _MAX_LISTED = 10, 4
_MIN_DIAMETER, _TO_WEIGHTS = 36, 20  # of a field's circle; and from a factor's centre to its list of weights


@dataclass(eq=False)
class _Plate:
    lengths: tuple[str, ...]  # the length of each axis, as text such as "T"
    indices: tuple[str, ...] = ()  # the name of each axis's index, once a factor has given them
    frame: Frame = field(default_factory=Frame)
    outer: "_Plate | None" = None  # the plate around it

    @property
    def caption(self) -> str:
        """Text such as "t in T", for the axes that the plate around it lacks."""
        named = list(zip(self.indices or [""] * len(self.lengths), self.lengths, strict=True))
        for length in self.outer.lengths if self.outer else ():
            named.remove(next(pair for pair in named if pair[1] == length))
        if self.indices:
            return printable(", ".join(f"{index} in {length}" for index, length in named), 60)
        return printable(" × ".join(length for _, length in named), 60)


@dataclass(eq=False)
class _Factor:
    kind: str  # "factor", "forbid" for a hard constraint, or "lattice"
    name: str
    text: str  # what is written for it
    loops: tuple[Index, ...]
    exprs: Sequence[Expr]  # all its expressions
    reads: list[Expr]  # the reads of fields in those
    writes: Sequence[str] = ()  # the variables that a lattice spells or sets
    weights: Sequence[marks.Weight] = ()
    subscripts: dict[str, list[str]] = field(default_factory=dict)  # by field; "" where an edge needs no label
    listing: str = ""  # the subscripts that are written under the factor, and not on its edges


def plates(graph: Graph, names: Names) -> Scene:
    """Lay out a model's plate diagram, which needs no data."""
    return _Plates(graph, names).scene


def _factors_of(graph: Graph, names: Names) -> list[_Factor]:
    """The factors to draw. All the rules of a lattice count as one."""
    found = []
    for rule in graph.rules:
        if rule.kind in ("factor", "forbid") and not ex.is_const(rule.body, 0):  # or a constant has switched it off
            exprs = [rule.condition, rule.body]
            found.append(_Factor(rule.kind, rule.name, names.factor(rule.name), rule.loops, exprs, fields_read(exprs)))
    if lattice := graph.lattice:
        exprs = [table.body for table in lattice.tables]
        exprs += [part for arc in lattice.arcs for part in (*arc.conditions, *arc.columns)]
        lines = [
            f"lattice {names.factor(lattice.name)}".rstrip(),
            names.expression(printable(", ".join(f"{a.name} in {length_of(a, {})}" for a in lattice.axes), 44)),
        ]
        lines += [printable(f"with {', '.join(m.kind for m in lattice.machines)}", 44)] if lattice.machines else []
        text = "\n".join(lines)
        writes = [lattice.output] if lattice.output else [each.variable.name for each in lattice.assigned]
        found.insert(0, _Factor("lattice", lattice.name, text, (), exprs, fields_read(exprs), writes))
        found[0].subscripts = {variable.name: [""] for variable in lattice.variables}
    return found


def _is_numeric(lengths: Sequence[str]) -> bool:
    return any(length[0].isdigit() for length in lengths)


class _Plates:
    """Builds the diagram, in `scene`. `_items` and `_nodes` are keyed by a field's name, or by a factor."""

    def __init__(self, graph: Graph, names: Names) -> None:
        self.scene, self._schema, self._names = Scene(), graph.schema, names
        factors = _factors_of(graph, names)
        self._factors = factors[:MAX_FACTORS]
        while self._factors[1:] and len({r.data.name for factor in self._factors for r in factor.reads}) > _MAX_FIELDS:
            self._factors.pop()
        # For each set of features, the inputs that it is computed from.
        self._sources = {
            features.name: [read.data.name for read in fields_read([p for _, entry in features.entries for p in entry])]
            for features in graph.features
        }
        self._reads = [read for factor in self._factors for read in factor.reads]
        used = {read.data.name for read in self._reads} | {name for factor in self._factors for name in factor.writes}
        used |= {name for factor in self._factors for name in factor.subscripts}
        fields = sorted(graph.schema.fields, key=lambda field: field.name not in used)
        if len(self._factors) < len(factors):
            self.scene.omissions.append(f"{len(self._factors)} of {len(factors)} factors are drawn")
            fields = [field for field in fields if field.name in used]
        self._fields = {field.name: field for field in graph.schema.fields if field in fields[:_MAX_FIELDS]}
        if len(self._fields) < len(graph.schema.fields):
            self.scene.omissions.append(
                f"{len(self._fields)} of {len(graph.schema.fields)} variables and inputs are drawn"
            )
        self._page = _Plate(())  # the outermost plate, which is not drawn
        # A plate that may be shared is keyed by its lengths, and any other by the one field or factor in it.
        self._plates: dict[object, _Plate] = {(): self._page}
        self._items: dict[str | _Factor, Item] = {}
        self._nodes: dict[str | _Factor, Node] = {}
        for drawn in self._fields.values():
            self._add_field(drawn, used)
        factor_plates = [self._describe(factor) for factor in self._factors]
        for factor, plate in zip(self._factors, factor_plates, strict=True):
            self._add_factor(factor, plate)
        self._nest()
        links = [(name, factor) for factor in self._factors for name in factor.subscripts]
        pairs = [(a, b) for a, sources in self._sources.items() for b in dict.fromkeys(sources)]
        self._derived = [pair for pair in pairs if {*pair} <= self._fields.keys()]
        ends = [(self._items[a], self._items[b]) for a, b in (*links, *self._derived)]
        if self._items:
            lay_out(self._page.frame, ends)
        self._draw()

    def _lengths(self, field: Field) -> tuple[str, ...]:
        """The lengths of the axes over which a field is repeated. A vector that is read whole has none."""
        rank = len(field.outer if field.role == "input" else field.shape)
        reads = [(read, factor) for factor in self._factors for read in factor.reads if read.data.name == field.name]
        if field.kind == "real":
            rank = len(field.outer)
            while rank < len(field.shape) and any(
                r.args[rank].is_fixed and r.args[rank].free & {*f.loops} for r, f in reads
            ):
                rank += 1
        if reads:
            return tuple(length_of(axis, {}) for axis in reads[0][0].data.axes[:rank])
        return tuple(map(str, field.shape[:rank]))

    def _add_field(self, field: Field, used: set[str | None]) -> None:
        text, is_real = self._names.of(field.name), field.kind == "real" and field.role != "input"
        size = LARGE if len(text) <= 2 or has_math(text) else NORMAL
        extent = square(max(_MIN_DIAMETER, marks.diameter_for(text, size, is_real)))
        if field.kind == "features":
            extent = complex(max(_MIN_DIAMETER, text_extent(text, size).real + 16), 28)
        node = self._nodes[field.name] = self.scene.node(
            "features" if field.kind == "features" else field.role, 0, extent
        )
        node.text, node.size, node.has_ring, node.key = text, size, is_real, field.name
        is_source = field.name not in used and any(field.name in names for names in self._sources.values())
        row = _VARIABLES if field.role in ("output", "latent") else _SOURCES if is_source else _INPUTS
        self._items[field.name] = Item(row, extent / 2, extent / 2, _INPUTS if row == _VARIABLES else None)
        lengths = self._lengths(field)
        # A lattice stands between its output and its inputs, so one plate cannot hold both.
        key = field.name if lengths and any(field.name in factor.writes for factor in self._factors) else lengths
        self._plates.setdefault(key, _Plate(lengths)).frame.children.append(self._items[field.name])

    def _describe(self, factor: _Factor) -> _Plate:
        """Set a factor's weights and subscripts, the latter in its plate's indices, and return that plate."""
        lengths, indices = tuple(length_of(axis, {}) for axis in factor.loops), tuple(map(ex.index, factor.loops))
        # Two lengths that are the same number are the same axis only if the factor runs along it.
        is_shared = not _is_numeric(lengths) or any(read.args[: len(indices)] == indices for read in factor.reads)
        plate = self._plates.setdefault(lengths if is_shared else factor, _Plate(lengths))
        plate.indices = plate.indices or tuple(axis.name for axis in factor.loops)
        names = dict(zip(factor.loops, plate.indices, strict=True))
        factor.weights = self._names.weights(weights_read(factor.exprs, self._schema))
        factor.subscripts = {name: texts for name, texts in factor.subscripts.items() if name in self._fields}
        for read in factor.reads:
            if read.data.name in self._fields:
                text = subscript(read.args[: len(self._lengths(self._fields[read.data.name]))], names)
                text = "" if factor.kind == "lattice" else text
                texts = factor.subscripts.setdefault(read.data.name, [])
                if text not in texts:
                    texts.append(text)
        for name, texts in factor.subscripts.items():
            is_input = self._fields[name].role in ("input", "features")
            if (len(texts) == 1 and {*texts[0].split(", ")} <= {"", ":", *plate.indices}) or (
                is_input and len(texts) > 1
            ):
                texts[:] = texts if not is_input and self._is_transposed(texts[0], plate) else [""]
        factor.subscripts |= {name: [""] for name in factor.writes if name in self._fields}
        return plate

    @staticmethod
    def _is_transposed(text: str, plate: _Plate) -> bool:
        """Whether a subscript has the plate's indices in another order, as "j, i" does, and so needs to be shown."""
        named = [index for index in text.split(", ") if index not in ("", ":")]
        return named != [index for index in plate.indices if index in named]

    def _is_listed(self, name: str) -> bool:
        """Whether a variable's subscripts are listed under its factors, and not written on the edges."""
        is_variable = self._fields[name].role in ("output", "latent")
        lists = [factor.subscripts.get(name, []) for factor in self._factors if is_variable]
        return any(
            len(texts) > _MAX_LISTED or any(len(text) > _LONGEST_EDGE_LABEL for text in texts) for texts in lists
        )

    def _add_factor(self, factor: _Factor, plate: _Plate) -> None:
        """Reserve space in the plate for a factor: its name to the left, weights to the right and listing below."""
        reads = [(n, t) for n, texts in factor.subscripts.items() if self._is_listed(n) for t in texts if t]
        listed = [self._names.indexed(name, printable(text, 40)) for name, text in reads]
        if len(listed) > _MAX_LISTED:
            listed[_MAX_LISTED - 1 :] = [f"and {len(listed) - _MAX_LISTED + 1} more"]
        factor.listing = "\n".join(listed)
        name, weights = text_extent(factor.text, NORMAL), marks.weights_extent(factor.weights, True)
        below = text_extent(factor.listing, SMALL) + 4j if listed else 0j
        half = marks.FACTOR_SIDE / 2
        left, right = half + 5 + name.real, _TO_WEIGHTS + weights.real if factor.weights else half
        if factor.kind == "lattice":
            half, left = name.imag / 2 + 7, name.real / 2 + 12
            right = left + (right - marks.FACTOR_SIDE / 2)
        if any(len(texts) > 1 and not self._is_listed(name) for name, texts in factor.subscripts.items()):
            longest = max(text_extent(text, SMALL).real for texts in factor.subscripts.values() for text in texts)
            left, right = (max(side, longest + 12) for side in (left, right))  # room for the edges' labels
        height = max(half, weights.imag / 2)
        before = complex(max(left, below.real / 2), height)
        self._items[factor] = Item(_FACTORS, before, complex(max(right, below.real / 2), height + below.imag))
        plate.frame.children.append(self._items[factor])

    def _nest(self) -> None:
        """Each plate goes into the largest one whose axes are some of its own."""
        shared = [plate for key, plate in self._plates.items() if isinstance(key, tuple)]
        for plate in self._plates.values():
            if plate is not self._page:
                inside = collections.Counter(plate.lengths)
                around = (o for o in shared if collections.Counter(o.lengths) < inside and not _is_numeric(o.lengths))
                plate.outer = max(around, key=lambda other: len(other.lengths))
                plate.outer.frame.children.append(plate.frame)
                plate.frame.least_width = text_extent(plate.caption, NORMAL).real + 16

    def _draw(self) -> None:
        scene = self.scene
        frames = [plate for plate in self._plates.values() if plate is not self._page]
        outlines = {}
        for plate in frames:
            outlines[plate] = scene.node(
                "plate", (plate.frame.low + plate.frame.high) / 2, plate.frame.high - plate.frame.low
            )
        for name in self._fields:
            self._nodes[name].at = self._items[name].at
        for factor in self._factors:
            self._draw_factor(factor, self._items[factor])
        occupancy = OccupancyGrid(scene)
        for factor in self._factors:
            if name_beside := self._nodes[factor].name:
                occupancy.add_box(name_beside.at, name_beside.extent)
        labels = self._draw_edges(occupancy)
        for plate in frames:
            caption = self._names.expression(plate.caption)
            extent, low, high = text_extent(caption, NORMAL), plate.frame.low, plate.frame.high
            ends = (high.real - 7 - extent.real / 2, low.real + 7 + extent.real / 2)
            height = low.imag + 10 if plate.frame.has_caption_on_top else high.imag - 10
            at = occupancy.choose([complex(end, height) for end in ends], extent)
            with scene.attaching_to(outlines[plate]):
                scene.write(caption, at, NORMAL, "muted").hides_lines = True
        for edge, (text, away) in labels.items():
            occupancy.label(edge, Text(text, size=SMALL), (0.6, 0.7, 0.5, 0.78, 0.4), away)

    def _draw_factor(self, factor: _Factor, item: Item) -> None:
        scene, name = self.scene, Text(factor.text)
        if factor.kind == "lattice":
            node = scene.node("lattice", item.at, name.extent + 24 + 14j, name.text)
        else:
            node = marks.factor(scene, factor.kind, item.at)
            name.at, node.name = item.at - node.extent.real / 2 - 5 - name.extent.real / 2, name
        self._nodes[factor], node.key = node, factor.name
        with scene.attaching_to(node):
            if factor.weights:
                left = item.at + (node.extent.real - marks.FACTOR_SIDE) / 2 + _TO_WEIGHTS
                marks.stack_weights(scene, factor.weights, left)
                scene.edge(node, scene.node("point", left, 1 + 1j), "uses")
            if factor.listing:
                at = item.at + 1j * (item.after.imag - text_extent(factor.listing, SMALL).imag / 2)
                scene.write(factor.listing, at, SMALL).hides_lines = True

    def _draw_edges(self, occupancy: OccupancyGrid) -> Mapping[Edge, tuple[str, complex]]:
        """Draw the edges. Returns each one's label, with the direction away from its parallel edges."""
        scene, labels = self.scene, dict[Edge, tuple[str, complex]]()
        for factor in self._factors:
            for name, texts in factor.subscripts.items():
                texts, first, second = [""] if self._is_listed(name) else texts, self._nodes[name], self._nodes[factor]
                texts = list(map(self._names.expression, texts))
                texts = texts if len(texts) < 3 else ["\n".join(texts)]  # two edges have two sides
                first, second = (second, first) if name in factor.writes else (first, second)
                span = second.at - first.at
                # An edge that comes from far to one side may have to turn in, to keep clear of names and nodes.
                fractions = [(0.5, 0.5), (0.62, 0.4), (0.8, 0.35), (0.9, 0.2), (0.95, 0.5), (0.3, 0.6)]
                controls = [first.at + complex(x * span.real, y * span.imag) for x, y in fractions]
                costs = [
                    occupancy.edge_cost(Edge(first, second, control=point), counts_lines=False) for point in controls
                ]
                costs = [cost + 8 * rank for rank, cost in enumerate(costs)]
                costs[0] += 70 * (abs(span.real) > 2.2 * abs(span.imag)) - 50
                control = controls[costs.index(min(costs))]
                for place, text in enumerate(texts):
                    aside = 1j * span / abs(span) * 22 * ((len(texts) - 1) / 2 - place) * (1 if span.imag > 0 else -1)
                    edge = scene.edge(
                        first, second, control=None if control + aside == controls[0] else control + aside
                    )
                    edge.has_arrow = name in factor.writes
                    labels |= {edge: (text, aside)} if text else {}
        for features, source in self._derived:
            occupancy.bend(scene.edge(self._nodes[features], self._nodes[source], "derives"))
        for edge in scene.edges:
            occupancy.add_edge(edge)
        return labels
