"""Laying diagrams out, and looking at what they hold."""

import functools
import itertools

import ebmdsl
from ebmdsl.draw.notation import NODES
from ebmdsl.draw.render import Request, scene_of
from tests.support.paths import ROOT, TESTS


@functools.cache
def bundled(name, **consts):
    path = TESTS / "cases/graph" / f"{name}.ebm"
    return ebmdsl.compile(path if path.exists() else ROOT / "models" / f"{name}.ebm", consts=consts)


def draw(model, view=None, **options):
    return scene_of(model.compilation.graph, Request(view, **options), model)


def nodes(scene, *kinds):
    return [node for node in scene.nodes if node.kind in kinds]


def words(scene):
    labels = [*scene.texts, *(node.name for node in scene.nodes), *(edge.label for edge in scene.edges)]
    return [own.text for own in (*filter(None, labels), *scene.nodes) if own.text]


def overlaps(scene):
    """Of any two nodes, and of a factor's name with a node."""
    solid = [node for node in scene.nodes if node.kind not in ("plate", "point")]

    def meet(a, b):
        apart, reach = a.at - b.at, (a.extent + b.extent) / 2
        if any(hasattr(own, "kind") and NODES[own.kind].shape == "circle" for own in (a, b)):
            return abs(apart) < min(reach.real, reach.imag) - 1
        return abs(apart.real) < reach.real - 1 and abs(apart.imag) < reach.imag - 1

    pairs = [*itertools.combinations(solid, 2), *itertools.product([n.name for n in solid if n.name], solid)]
    return [(a.text, b.text) for a, b in pairs if meet(a, b)]
