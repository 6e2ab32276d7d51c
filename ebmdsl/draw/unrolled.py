"""The factor graph with a circle for each element and a square for each instance.

An *element* is one entry of a variable or input, and an *instance* is one iteration of a factor's loops. A *link* is a
factor with two or more drawn variables. A factor's `hidden` variables are those that were cropped. Directions are
complex numbers x + iy, with y pointing down.
"""

from collections.abc import Sequence

from ebmdsl.draw.factor_nodes import FactorNodes
from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Scene, printable
from ebmdsl.draw.variable_nodes import VariableNodes

_IN_ROW, _IN_GRID = 10, 9  # by default, the most elements along a 1-D array, and along each axis of a grid
# With more links than this in all, and than this for each variable, only one variable's links are drawn.
_FEW_LINKS, _LINKS_FOR_EACH = 30, 4
# Each variable raises the limit on drawn factors by this much. Up to this many factors may each show their name.
_FACTORS_FOR_EACH, _MAX_NAMED = 6, 32


def unrolled(sample: Sample) -> Scene:
    """Lay out the unrolled graph of a sample, with its answer if it has one."""
    ground = Ground(sample, _IN_ROW, _IN_GRID, sample.has_answer)
    scene = Scene(printable(sample.graph.name, 60), notes=sample.notes(counts_labels=False), omissions=ground.omissions)
    factors = [factor for factor in ground.factors if _is_drawn(factor)]
    links = [factor for factor in factors if len(factor.variables) > 1]
    if is_dense := len(links) > max(_FEW_LINKS, _LINKS_FOR_EACH * len(ground.variables)):
        factors = [factor for factor in factors if len(factor.variables) < 2] + _factors_of_one_variable(
            scene, ground, links
        )
    if len(factors) > (most := 2 * _FEW_LINKS + _FACTORS_FOR_EACH * len(ground.variables)):
        scene.omissions.append(f"{most} of {len(factors)} factors are drawn")
        factors = factors[:most]
    circles = VariableNodes(scene, ground, factors)
    for element, direction in _cropped_edges(ground, has_far_ones=not is_dense):
        scene.stub(circles.nodes[element], direction)
    occupancy = OccupancyGrid(scene)
    squares = FactorNodes(scene, ground, circles, occupancy)
    squares.draw(factors)
    circles.label(occupancy)
    squares.label(factors, names_all=len(factors) <= _MAX_NAMED and not ground.is_grid and not is_dense)
    scene.meanings |= {"factor": "factor, with its energy"} if sample.has_answer else {}
    return scene


def _is_drawn(factor: Factor) -> bool:
    """Whether none of a factor's variables is cropped, or it still joins two array elements."""
    return not factor.hidden or len(in_arrays(factor.variables)) > 1


def _factors_of_one_variable(scene: Scene, ground: Ground, links: Sequence[Factor]) -> list[Factor]:
    """Thin a dense graph to the factors of a grid's corner or a row's middle, with the widest first."""
    centre = links[0].variables[0]
    if not ground.is_grid:
        linked = sorted({element for factor in links for element in factor.variables if element[0] == centre[0]})
        centre = linked[(len(linked) - 1) // 2]
    kept = [factor for factor in links if centre in factor.variables][: 2 * _FEW_LINKS]
    which = f"{len(kept)} that read {element_name(centre)}"
    scene.omissions.append(f"of {len(links)} factors between these variables, {which} are drawn")
    return kept[::-1]


def _cropped_edges(ground: Ground, has_far_ones: bool) -> list[tuple[Element, complex]]:
    """Where to draw stubs: towards a cropped neighbour, or diagonally for a more distant variable."""
    found: dict[tuple[Element, complex], None] = {}
    for factor in (candidate for candidate in ground.factors if not _is_drawn(candidate)):
        for name, index in in_arrays(factor.variables) or factor.variables:
            other = next((its_index for its_name, its_index in factor.hidden if its_name == name), ())
            steps = [0, 0, *(b - a for a, b in zip(index, other, strict=False))]
            direction = complex(steps[-1], steps[-2])
            if 0 < abs(direction) < 1.5:
                found[(name, index), direction] = None
            elif has_far_ones:
                found[(name, index), 0.4 - 1j] = None
    return list(found)
