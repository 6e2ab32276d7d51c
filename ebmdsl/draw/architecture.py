"""The architecture view, as in LeCun et al.'s tutorial: variables at the bottom, and modules up to the energy.

A module (`dataflow.py`) is drawn around 0, as a *block* of nodes and texts, and then moved to its place. Positions and
extents are complex numbers x + iy, in points, with y pointing down.
"""

import itertools
from typing import NamedTuple

from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.draw import marks, sugiyama
from ebmdsl.draw.dataflow import Module, energy_module
from ebmdsl.draw.names import Names
from ebmdsl.draw.notation import LARGE, NODES, NORMAL, SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.scene import Node, Scene, Text, printable, square, text_extent, wrapped

_MAX_FACTORS, _MAX_LAYERS = 12, 12
_LONGEST_FORMULA, _FORMULA_WIDTH = 110, 170  # in characters, and in points
_LAYER_HEIGHT, _LAYER_PITCH = 19, 33
_GAP = 22 + 28j  # between two blocks of a row, and between rows
_NODE_KINDS = {"function": "module", "factor": "term", "forbid": "constraint", "lattice": "graph", "machine": "graph"}


class _Block(NamedTuple):
    """A drawn module. `body` moves it all, arrows arrive at `entry` and leave from `exit`, and `extent` holds it."""

    body: Node
    entry: Node
    exit: Node
    extent: complex


def architecture(graph: Graph, names: Names) -> Scene:
    """Lay out a model's architecture, which needs no data."""
    scene = Scene(meanings={"plate": "net", "uses": "shared parameters"})
    energy, left_out = energy_module(graph, _MAX_FACTORS)
    if left_out:
        scene.omissions.append(f"{_MAX_FACTORS} of {_MAX_FACTORS + left_out} factors are drawn")
    blocks: dict[Module, _Block] = {}

    def draw(module: Module) -> None:
        if module not in blocks:
            for source in module.sources:
                draw(source)
            blocks[module] = _draw_module(scene, graph, names, module)

    draw(energy)
    _give_keys(blocks)
    numbers = {module: number for number, module in enumerate(blocks)}
    flows = [(source, module) for module in blocks for source in module.sources]
    fields = {number for module, number in numbers.items() if module.kind == "field"}
    arcs = [(numbers[source], numbers[module]) for source, module in flows]
    layout = sugiyama.lay_out([block.extent for block in blocks.values()], arcs, _GAP, fields)
    for block, centre in zip(blocks.values(), layout.centres, strict=True):
        block.body.move(centre.conjugate())
    occupancy = OccupancyGrid(scene)
    for (source, module), route in zip(flows, layout.routes, strict=True):
        edge = scene.edge(blocks[source].exit, blocks[module].entry)
        edge.has_arrow, edge.via = True, [point.conjugate() for point in route]
        if not edge.via:
            occupancy.bend(edge)
    nets = [module for module in blocks if module.kind == "net"]
    for name in dict.fromkeys(net.name for net in nets):
        calls = sorted((blocks[net].body for net in nets if net.name == name), key=lambda frame: frame.at.real)
        for left, right in itertools.pairwise(calls):
            ends = [
                scene.node("point", f.at + side * f.extent.real / 2, 1 + 1j) for f, side in ((left, 1), (right, -1))
            ]
            left.parts.append(ends[0])
            right.parts.append(ends[1])
            occupancy.bend(scene.edge(ends[0], ends[1], "uses"))
            scene.notes[:] = ["A dotted line joins two calls of one net, which share its parameters."]
    return scene


def _give_keys(blocks: dict[Module, _Block]) -> None:
    """Name the blocks for pins. A name that is taken, as by an earlier call of a net, gets a number: G, G[1]."""
    taken: set[str] = set()
    for module, block in blocks.items():
        name = module.name or module.details[0].split()[0]
        block.body.key = next(key for n in itertools.count() if (key := f"{name}[{n}]" if n else name) not in taken)
        taken.add(block.body.key)


def _draw_module(scene: Scene, graph: Graph, names: Names, module: Module) -> _Block:
    if module.kind == "field":
        return _draw_field(scene, graph, names, module)
    if module.kind == "energy":
        outputs = graph.schema.with_role("output", "latent") + graph.schema.with_role("input")
        arguments = [names.of(field.name) for field in outputs] if len(outputs) <= 4 else ["…"]
        text = names.of("E") + ("" if names.has_label("E") else f"({', '.join(arguments)})")
        node = scene.node("energy", 0j, text_extent(text, LARGE) + 8 + 6j, text, LARGE)
        return _Block(node, node, node, node.extent)
    block = _draw_net(scene, names, module) if module.kind == "net" else _draw_box(scene, names, module)
    if not (weights := names.weights(module.weights)):
        return block
    with scene.attaching_to(block.body):
        marks.stack_weights(scene, weights, complex(block.body.extent.real / 2 + 4))
    beside = marks.weights_extent(weights, is_stacked=True)
    return block._replace(extent=complex(block.extent.real + 2 * beside.real, max(block.extent.imag, beside.imag)))


def _draw_field(scene: Scene, graph: Graph, names: Names, module: Module) -> _Block:
    field, text = graph.schema.field(module.name), names.of(module.name)
    is_real = field.kind == "real" and field.role != "input"
    node = scene.node(field.role, 0j, square(max(34, marks.diameter_for(text, NORMAL, is_real))), text)
    node.has_ring, shape = is_real, printable(module.shape, 40)
    if shape:
        node.parts.append(scene.write(shape, 1j * (node.extent.imag / 2 + 9), SMALL, "muted"))
    return _Block(node, node, node, complex(max(node.extent.real, text_extent(shape, SMALL).real), node.extent.imag))


def _draw_box(scene: Scene, names: Names, module: Module) -> _Block:
    """A box with the module's name, its formula and its shape. A user's label stands for the first two."""
    kind = _NODE_KINDS.get(module.kind, module.kind)
    title = names.factor(module.name) if module.kind in ("factor", "forbid") else names.of(module.name)
    if module.kind in ("forbid", "lattice") and not names.has_label(module.name):
        title = f"{module.kind} {title}".rstrip()
    details = module.details[1:] if names.has_label(module.name) and module.kind != "lattice" else module.details
    size = NORMAL if module.kind == "operation" else SMALL
    lines = [Text(title)] if title else []
    lines += [
        Text(wrapped(printable(d, _LONGEST_FORMULA).split(" "), _FORMULA_WIDTH, size, " "), 0j, size) for d in details
    ]
    lines += [Text(printable(module.shape, 40), 0j, SMALL, "muted")] if module.shape else []
    extent = complex(max((line.extent.real for line in lines), default=0), sum(line.extent.imag + 1 for line in lines))
    node, top = scene.node(kind, 0j, extent + 16 + 10j), -extent.imag / 2
    with scene.attaching_to(node):
        for line in lines:
            colour = NODES[kind].text if line.colour == "ink" else line.colour
            scene.write(line.text, 1j * (top + (line.extent.imag + 1) / 2), line.size, colour)
            top += line.extent.imag + 1
    return _Block(node, node, node, node.extent)


def _draw_net(scene: Scene, names: Names, module: Module) -> _Block:
    """A frame with the net's name, around a box for each layer with the shape of its result."""
    layers = [(printable(text, 40), printable(shape, 40)) for text, shape in module.layers] or [("", "")]
    if len(layers) > _MAX_LAYERS:
        half = _MAX_LAYERS // 2
        layers[half - 1 : -half] = [(f"{len(layers) - 2 * half + 1} more layers", layers[-half - 1][1])]
    name = names.of(module.name, 40)
    width = max(text_extent(text, NORMAL).real + text_extent(shape, SMALL).real for text, shape in layers) + 26
    width = max(width, 2 * text_extent(name, NORMAL).real + 16)  # the name stands beside the arrow that leaves
    height = _LAYER_PITCH * len(layers) + 16
    frame = scene.node("plate", 0j, complex(width + 16, height))
    with scene.attaching_to(frame):
        scene.write_from(name, complex(-width / 2, 11 - height / 2), NORMAL, "weight").hides_lines = True
        boxes = []
        for number, (text, shape) in enumerate(layers):
            at = 1j * (height / 2 - 9 - _LAYER_HEIGHT / 2 - _LAYER_PITCH * number)
            boxes.append(scene.node("layer", at, complex(width, _LAYER_HEIGHT)))
            scene.write_from(text, at - width / 2 + 6)
            scene.write(shape, at + width / 2 - 6 - text_extent(shape, SMALL).real / 2, SMALL, "weight")
    for lower, upper in itertools.pairwise(boxes):
        scene.edge(lower, upper).has_arrow = True
    return _Block(frame, boxes[0], boxes[-1], frame.extent)
