"""The factor graph with a circle for each element and a square for each instance."""

from collections.abc import Sequence

from ebmdsl.draw.circles import Circles
from ebmdsl.draw.clutter import Clutter
from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Scene, shown
from ebmdsl.draw.squares import Squares

_IN_ROW, _IN_GRID = 10, 9
# Past this many factors between variables, in all and for each variable, only one variable's are drawn.
_FEW_LINKS, _LINKS_FOR_EACH = 30, 4
_FACTORS_FOR_EACH, _MOST_NAMED = 6, 32


def unrolled(sample: Sample) -> Scene:
    ground = Ground(sample, _IN_ROW, _IN_GRID, sample.has_answer)
    scene = Scene(shown(sample.graph.name, 60), notes=sample.notes(counts_labels=False), cuts=ground.cuts)
    factors = [own for own in ground.factors if _is_drawn(own)]
    links = [own for own in factors if len(own.variables) > 1]
    if is_dense := len(links) > max(_FEW_LINKS, _LINKS_FOR_EACH * len(ground.variables)):
        factors = [own for own in factors if len(own.variables) < 2] + _fan(scene, ground, links)
    if len(factors) > (most := 2 * _FEW_LINKS + _FACTORS_FOR_EACH * len(ground.variables)):
        scene.cuts.append(f"{most} of {len(factors)} factors are drawn")
        factors = factors[:most]
    circles = Circles(scene, ground, factors)
    for element, direction in _loose_ends(ground, has_far_ones=not is_dense):
        scene.stub(circles.nodes[element], direction)
    clutter = Clutter(scene)
    squares = Squares(scene, ground, circles, clutter)
    squares.draw(factors)
    circles.label(clutter)
    squares.label(factors, names_all=len(factors) <= _MOST_NAMED and not ground.is_grid and not is_dense)
    scene.meanings |= {"factor": "factor, with its energy"} if sample.has_answer else {}
    return scene


def _is_drawn(factor: Factor) -> bool:
    return not factor.hidden or len(in_arrays(factor.variables)) > 1


def _fan(scene: Scene, ground: Ground, links: Sequence[Factor]) -> list[Factor]:
    """The factors of a grid's corner or of a row's middle; the widest first, since labels have most room there."""
    centre = links[0].variables[0]
    if not ground.is_grid:
        linked = sorted({element for own in links for element in own.variables if element[0] == centre[0]})
        centre = linked[(len(linked) - 1) // 2]
    kept = [own for own in links if centre in own.variables][: 2 * _FEW_LINKS]
    which = f"{len(kept)} that read {element_name(centre)}"
    scene.cuts.append(f"of {len(links)} factors between these variables, {which} are drawn")
    return kept[::-1]


def _loose_ends(ground: Ground, has_far_ones: bool) -> list[tuple[Element, complex]]:
    """Where factors lead out of the picture: towards a neighbour that is cut off, or aslant for any other."""
    found: dict[tuple[Element, complex], None] = {}
    for factor in (own for own in ground.factors if not _is_drawn(own)):
        for name, index in in_arrays(factor.variables) or factor.variables:
            other = next((own for its_name, own in factor.hidden if its_name == name), ())
            steps = [0, 0, *(b - a for a, b in zip(index, other, strict=False))]
            direction = complex(steps[-1], steps[-2])
            if 0 < abs(direction) < 1.5:
                found[(name, index), direction] = None
            elif has_far_ones:
                found[(name, index), 0.4 - 1j] = None
    return list(found)
