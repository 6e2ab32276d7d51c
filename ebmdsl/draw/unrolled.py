"""The factor graph with a circle for each element and a square for each instance.

An *element* is one entry of a variable or input, and an *instance* is one iteration of a factor's loops.
"""

from collections.abc import Sequence

from ebmdsl.draw import marks
from ebmdsl.draw.factor_nodes import FactorNodes
from ebmdsl.draw.ground import Factor, Ground
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.reads import weights_read
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Scene, printable
from ebmdsl.draw.thinning import IN_GRID, IN_ROW, bipartite_links, drawn_factors, frame_slices
from ebmdsl.draw.variable_nodes import VariableNodes

_MAX_NAMED = 32  # up to this many factors may each show their name


def unrolled(sample: Sample) -> Scene:
    """Lay out the unrolled graph of a sample, with its answer if it has one."""
    ground = Ground(sample, IN_ROW, IN_GRID, sample.has_answer)
    scene = Scene(notes=sample.notes(counts_labels=False), omissions=ground.omissions)
    factors, stubs = drawn_factors(scene, ground)
    lines = bipartite_links(factors)
    circles = VariableNodes(scene, ground, factors, has_squares=not lines)
    frame_slices(scene, ground, circles.nodes)
    for element, direction in stubs:
        scene.stub(circles.nodes[element], direction)
    if lines:
        _draw_as_lines(scene, sample, circles, lines)
        factors = [factor for factor in factors if len(factor.variables) < 2]
    occupancy = OccupancyGrid(scene)
    squares = FactorNodes(scene, ground, circles, occupancy)
    squares.draw(factors)
    circles.label(occupancy)
    is_few = max(len(factors), len(ground.factors) // 2) <= _MAX_NAMED
    squares.label(factors, names_all=is_few and not ground.is_grid and not lines)
    scene.meanings |= {"factor": "factor, with its energy"} if sample.has_answer else {}
    return scene


def _draw_as_lines(scene: Scene, sample: Sample, circles: VariableNodes, links: Sequence[Factor]) -> None:
    """Draw the factors between two rows without their squares. Their names stand to the right, clear of the lines."""
    pairs = dict.fromkeys((circles.nodes[link.variables[0]], circles.nodes[link.variables[1]]) for link in links)
    for pair in pairs:
        scene.edge(*pair, "pair")
    rules = list(dict.fromkeys(link.rule for link in links))
    left = complex(max(node.at.real for pair in pairs for node in pair) + 12, sum(n.at.imag for n in pair) / 2)
    if text := ", ".join(filter(None, (sample.names.factor(rule.name) for rule in rules))):
        left += scene.write_from(text, left).extent.real + 4
    marks.stack_weights(scene, sample.names.weights(weights_read([rule.body for rule in rules], sample.schema)), left)
    scene.notes.append(f"Each line between the rows is a factor: {', '.join(printable(rule.name) for rule in rules)}.")
