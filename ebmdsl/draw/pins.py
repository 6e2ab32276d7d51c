"""Moving the nodes that the user has pinned, once a scene is laid out.

Positions and extents are complex numbers x + iy, in points, with y pointing down.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.scene import Node, Scene, bounding_box, corners_of
from ebmdsl.errors import UsageError, unknown_choice, warn

_FARTHEST = 3000  # points, along either axis
_PLATE_PADDING = 11 + 11j


def pin(scene: Scene, pins: Mapping[str, Any] | None) -> None:
    """Move each named node's centre to its (x, y), measured from the top left corner of the unpinned diagram."""
    if not isinstance(pins, Mapping | None):
        raise UsageError(f"pins maps names of nodes to positions, as in {{'y': (40, 0)}}; not {pins!r:.60}")
    if not pins:
        return
    named = {node.key: node for node in scene.nodes[::-1] if node.key}
    if not named:
        raise UsageError("this view has no nodes that can be pinned")
    for name in pins:
        if name not in named:
            raise UsageError(unknown_choice("node", name, reversed(named)))
    corner, moved = scene.bounds()[0], [named[name] for name in pins]
    plates = [node for node in scene.nodes if node.kind == "plate" and not node.key]
    contents = {plate: [node for node in scene.nodes if _holds(plate, node)] for plate in plates}
    for name, position in pins.items():
        named[name].move(corner + _position(name, position) - named[name].at)
    with_parts = {part for node in moved for part in (node, *node.parts) if isinstance(part, Node)}
    for plate in sorted(plates, key=lambda plate: abs(plate.extent)):  # an inner plate grows first
        _grow(plate, [node for node in contents[plate] if node in with_parts or node.kind == "plate"])
    _route_again(scene, with_parts)
    for node in moved:
        others = (other for other in named.values() if other is not node and other.kind != "plate")
        if covered := [other.key for other in others if other.contains(np.array(node.at), node.extent.imag / 2)]:
            warn(f"{node.key} is pinned on top of {covered[0]}")


def _position(name: str, position: Any) -> complex:
    is_pair = isinstance(position, tuple | list) and len(position) == 2
    if not is_pair or not all(isinstance(x, numbers.Real) and -_FARTHEST <= float(x) <= _FARTHEST for x in position):
        raise UsageError(f"the position of {name} is two numbers of points, up to {_FARTHEST}; not {position!r:.40}")
    return complex(*position)


def _holds(plate: Node, node: Node) -> bool:
    return node is not plate and bool(plate.contains(np.array(corners_of([node]))).all())


def _grow(plate: Node, nodes: list[Node]) -> None:
    """Enlarge a plate until it holds these nodes again."""
    outside = [node for node in nodes if not _holds(plate, node)]
    low, high = bounding_box(corners_of([plate]) + corners_of(outside, _PLATE_PADDING))
    for caption in plate.parts if outside else ():  # it keeps its corner
        side = complex(*np.sign([(caption.at - plate.at).real, (caption.at - plate.at).imag]))
        growth = (high - low - plate.extent) / 2
        caption.at += (low + high) / 2 - plate.at + complex(side.real * growth.real, side.imag * growth.imag)
    plate.at, plate.extent = (low + high) / 2, high - low


def _route_again(scene: Scene, moved: set[Node]) -> None:
    """Straighten the edges of the moved nodes, then bend them around what is in the way, and place their labels."""
    edges = [edge for edge in scene.edges if {edge.first, edge.second} & moved]
    for edge in edges:
        edge.control, edge.via = None, ()
    occupancy = OccupancyGrid(scene)
    for edge in edges:
        twins = [other for other in edges if {other.first, other.second} == {edge.first, edge.second}]
        if not (span := edge.second.at - edge.first.at):
            continue
        aside = 22j * span / abs(span) * ((len(twins) - 1) / 2 - twins.index(edge))
        if aside:
            edge.control = edge.first.at + span / 2 + aside
        occupancy.bend(edge)
        occupancy.add_edge(edge)
        if edge.label:
            occupancy.label(edge, edge.label, away=aside)
