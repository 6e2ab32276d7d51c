"""The directed and undirected views, which have a node for each variable and none for a factor.

The directed view is the graph of a Bayesian network. The undirected view joins any two variables that share a factor,
so of a Bayesian network it is the moral graph. Arrays lie in rows and grids, as in the unrolled view; a network of
single variables gets a layout of its own. An *element* is a field's name with an index.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from ebmdsl.data.formats.factors import FactorList
from ebmdsl.draw import stress, sugiyama
from ebmdsl.draw.annotation import annotate
from ebmdsl.draw.conditionals import parents_of
from ebmdsl.draw.ground import Element, Ground, element_name
from ebmdsl.draw.names import Names
from ebmdsl.draw.notation import NORMAL, RING_GAP
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Node, Scene, square, text_extent
from ebmdsl.draw.thinning import IN_GRID, IN_ROW, bipartite_links, drawn_factors, frame_slices
from ebmdsl.draw.variable_nodes import VariableNodes
from ebmdsl.errors import UsageError

_MAX_VARIABLES, _MAX_EDGES = 120, 400  # of a network of single variables
_MAX_FIELDS = 2000
_SLIDE = 16 / 9  # the ratio of width to height that a layout aims at
_Pair = tuple[int, int]


def directed(sample: Sample) -> Scene:
    """Lay out a sample's Bayesian network. Raises UsageError if its factors are not conditional distributions."""
    ground = Ground(sample, IN_ROW, IN_GRID, most_fields=_MAX_FIELDS)
    arcs = [(parent, child) for child, parents in parents_of(ground).items() for parent in parents]
    return _of_sample(ground, sorted(arcs, key=lambda arc: arc[1][1]))


def undirected(sample: Sample) -> Scene:
    """Lay out a sample's Markov network."""
    return _of_sample(Ground(sample, IN_ROW, IN_GRID, most_fields=_MAX_FIELDS), None)


def of_file(network: FactorList, variables: Sequence[str], names: Names, is_directed: bool) -> Scene:
    """Lay out the network of a BIF or UAI file, whose variables have these names."""
    if is_directed and not network.is_bayesian:
        raise UsageError("this network's tables are not conditional distributions; try the view undirected")
    if is_directed:
        pairs = [(parent, child) for n, child in enumerate(network.children) for parent in network.conditional(n)[0]]
    else:
        pairs = [pair for scope in network.scopes for pair in itertools.combinations(sorted({*scope}), 2)]
    scene = Scene(meanings={"output": "variable"})
    nodes = [_oval("output", names.of(name), name) for name in variables]
    _draw_network(scene, nodes, list(dict.fromkeys(pairs)), is_directed)
    return scene


def _of_sample(ground: Ground, arcs: Sequence[tuple[Element, Element]] | None) -> Scene:
    """`arcs` lead from parents to children, and are None for the undirected view."""
    scene = Scene(notes=ground.sample.notes(counts_labels=False), omissions=ground.omissions)
    has_arrays = any(window.ranges for window in ground.windows.values() if window.is_variable)
    factors, stubs = drawn_factors(scene, ground) if has_arrays else (ground.factors, [])
    pairs = [pair for factor in factors for pair in itertools.combinations(factor.variables, 2)]
    pairs += [pair for factor in factors for pair in itertools.product(factor.inputs, factor.variables)]
    if not has_arrays:
        elements = [element for window in ground.windows.values() for element in window.elements]
        numbers = {element: number for number, element in enumerate(elements)}
        joined = [(numbers[a], numbers[b]) for a, b in (pairs if arcs is None else arcs) if {a, b} <= numbers.keys()]
        nodes = [_oval_of(ground, element) for element in elements]
        _draw_network(scene, nodes, list(dict.fromkeys(joined)), arcs is not None)
        return scene
    circles = VariableNodes(scene, ground, factors, has_squares=False, arcs=arcs or ())
    frame_slices(scene, ground, circles.nodes)
    for element, direction in stubs:
        scene.stub(circles.nodes[element], direction)
    if arcs is not None:
        shown = {*pairs, *(pair[::-1] for pair in pairs)}
        pairs = [(a, b) for a, b in arcs if (a, b) in shown or not (ground.is_variable(a) or ground.is_variable(b))]
    pairs = [pair for pair in pairs if {*pair} <= circles.nodes.keys()]
    near = [(a, b) for a, b in pairs if a[1] == b[1] or not {a[0], b[0]} & circles.site_inputs]
    if len(near) < len(pairs):
        scene.notes.append("An input is joined only to the variables of its own site.")
    ends = dict.fromkeys((circles.nodes[a], circles.nodes[b]) for a, b in near)
    if arcs is None and bipartite_links(factors):
        for first, second in ends:
            scene.edge(first, second, "pair")
        ends = {}
    circles.label(_join(scene, ends, arcs is not None))
    return scene


def _oval(kind: str, text: str, key: str, has_ring: bool = False) -> Node:
    """A circle around a short text, or an ellipse around a longer one."""
    inside = text_extent(text, NORMAL)
    extent = complex(1.08 * inside.real + 12, 1.3 * inside.imag + 11) + square(2 * RING_GAP * has_ring)
    extent = square(max(extent.real, extent.imag, 27)) if extent.real < extent.imag + 8 else extent
    return Node(kind, 0j, extent, text, has_ring=has_ring, key=key)


def _oval_of(ground: Ground, element: Element) -> Node:
    """An element's node, with its value and that value's marginal."""
    window = ground.windows[element[0]]
    annotation = annotate(ground.sample, window, element[1])
    value = f"{annotation.value} ({annotation.confidence})" if annotation.confidence else annotation.value
    lines = [ground.sample.names.element(element, 24), value, f"label: {annotation.truth}" if annotation.truth else ""]
    kind = "input" if annotation.is_clamped or not window.is_variable else window.field.role
    has_ring = window.is_variable and window.field.kind == "real"
    return _oval(
        "mistake" if annotation.truth else kind, "\n".join(filter(None, lines)), element_name(element), has_ring
    )


def _draw_network(scene: Scene, nodes: Sequence[Node], pairs: Sequence[_Pair], is_directed: bool) -> None:
    """Place the nodes and join the pairs of them. Of a large network, only a connected part is drawn."""
    kept = _breadth_first(len(nodes), pairs)
    if len(kept) < len(nodes):
        scene.omissions.append(f"{len(kept)} of {len(nodes)} variables are drawn")
    cut = {number for pair in pairs for number in pair if number in kept and not {*pair} <= kept.keys()}
    pairs = [(kept[a], kept[b]) for a, b in pairs if a in kept and b in kept]
    scene.nodes += (drawn := [nodes[number] for number in kept])
    if not drawn:
        return
    extents = [node.extent for node in drawn]
    layout = _layered(extents, pairs) if is_directed else sugiyama.Layout(stress.lay_out(extents, pairs), [])
    for node, centre in zip(drawn, layout.centres, strict=True):
        node.at = centre
    for number in sorted(cut):
        scene.stub(nodes[number], 1 + 0.6j, 16)
    _join(scene, [(drawn[a], drawn[b]) for a, b in pairs], is_directed, layout.routes)


def _breadth_first(count: int, pairs: Sequence[_Pair]) -> Mapping[int, int]:
    """The variables that fit, found breadth first from the first one. Each maps to its number among them."""
    neighbours = [list[int]() for _ in range(count)]
    for a, b in pairs:
        neighbours[a].append(b)
        neighbours[b].append(a)
    kept, edges = set[int](), 0
    for root in range(count):
        for number in (queue := [root]):
            if number not in kept and len(kept) < _MAX_VARIABLES and edges < _MAX_EDGES:
                edges += sum(other in kept for other in neighbours[number])
                kept.add(number)
                queue += neighbours[number]
    return {number: place for place, number in enumerate(sorted(kept))}


def _layered(extents: Sequence[complex], arcs: Sequence[_Pair]) -> sugiyama.Layout:
    """Parents above their children, or to the left of them if that is much larger on a slide."""

    def flipped(points: Iterable[complex]) -> list[complex]:
        return [complex(point.imag, point.real) for point in points]

    def slide_width(layout: sugiyama.Layout) -> float:
        xs, ys = zip(*((at.real, at.imag) for at in layout.centres), strict=True)
        return float(max(max(xs) - min(xs), _SLIDE * (max(ys) - min(ys)), 600))

    down, turned = sugiyama.lay_out(extents, arcs, 14 + 21j), sugiyama.lay_out(flipped(extents), arcs, 9 + 30j)
    across = sugiyama.Layout(flipped(turned.centres), list(map(flipped, turned.routes)))
    return across if slide_width(across) < 0.85 * slide_width(down) else down


def _join(
    scene: Scene, ends: Iterable[tuple[Node, Node]], has_arrows: bool, routes: Sequence[Sequence[complex]] = ()
) -> OccupancyGrid:
    """Add an edge for each pair of nodes. It follows its route if it has one, or else bends around other nodes."""
    occupancy = OccupancyGrid(scene)
    for (first, second), route in zip(ends, routes or itertools.repeat(()), strict=False):
        edge = scene.edge(first, second)
        edge.has_arrow, span = has_arrows, second.at - first.at
        if occupancy.runs_through_node(edge):
            edge.via = route
            if not span.imag and not route:  # an arch, above the row
                edge.control = first.at + span / 2 - 1j * (first.extent.imag + 0.25 * abs(span))
        if not edge.via:
            occupancy.bend(edge)
        occupancy.add_edge(edge)
    return occupancy
