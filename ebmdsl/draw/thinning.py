"""Which of a ground graph's factors are drawn, so that dense graphs and volumes stay readable.

An *element* is one entry of a variable or input. A *link* is a factor with two or more drawn variables, and a factor's
`hidden` variables are those that were cropped. A *slice* of a volume is its grid at one index of the leading axes, and
a *site* is one position of that grid. Directions are complex numbers x + iy, with y pointing down.
"""

import itertools
from collections.abc import Mapping, Sequence

from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.scene import Node, Scene, bounding_box, corners_of, printable

IN_ROW, IN_GRID = 10, 9  # by default, the most elements along a 1-D array, and along each axis of a grid
# With more links than this in all, and than this for each variable, only one variable's links are drawn.
_FEW_LINKS, _LINKS_FOR_EACH = 30, 4
_FACTORS_FOR_EACH = 6  # each variable raises the limit on drawn factors by this much
_SLICE_PADDING = 16 + 16j
Stub = tuple[Element, complex]  # where a stub starts, and its direction


def drawn_factors(scene: Scene, ground: Ground) -> tuple[list[Factor], list[Stub]]:
    """The factors to draw, and the stubs that lead to cropped variables. The scene's caption says what is left out."""
    candidates = _within_slices(scene, ground)
    factors = [factor for factor in candidates if _is_drawn(factor)]
    if bipartite_links(factors):
        rows = (window for window in ground.windows.values() if window.is_variable and window.ranges)
        return factors, [(row.elements[-1], 1) for row in rows if row.ranges[0].stop < row.lengths[0]]
    links = [factor for factor in factors if len(factor.variables) > 1]
    if is_dense := len(links) > max(_FEW_LINKS, _LINKS_FOR_EACH * len(ground.variables)):
        factors = [f for f in factors if len(f.variables) < 2] + _factors_of_one_variable(scene, ground, links)
    if len(factors) > (most := 2 * _FEW_LINKS + _FACTORS_FOR_EACH * len(ground.variables)):
        scene.omissions.append(f"{most} of {len(factors)} factors are drawn")
        factors = factors[:most]
    return factors, _cropped_edges(candidates, has_far_ones=not is_dense)


def bipartite_links(factors: Sequence[Factor]) -> list[Factor]:
    """The links, if each joins one row to one other and they form cycles, as in a Boltzmann machine; else none."""
    links = [factor for factor in factors if len(factor.variables) > 1]
    kinds = {tuple((name, len(index)) for name, index in link.variables) for link in links}
    if len(kinds) != 1 or any(link.inputs or link.hidden for link in links):
        return []
    (kind,) = kinds
    joins_two_rows = len(kind) == len(dict(kind)) == 2 and all(rank == 1 for _, rank in kind)
    return links if joins_two_rows and len(links) >= len({v for link in links for v in link.variables}) else []


def frame_slices(scene: Scene, ground: Ground, nodes: Mapping[Element, Node]) -> None:
    """Draw a frame around each slice of a volume, with its name."""
    for volume in [window for window in ground.windows.values() if window.is_variable and len(window.ranges) > 2][:1]:
        for leading in itertools.product(*volume.ranges[:-2]) if volume.elements else ():
            inside = [node for (_, index), node in nodes.items() if index[:-2] == leading]
            low, high = bounding_box(corners_of(inside, _SLICE_PADDING))
            scene.node("plate", (low + high) / 2, high - low)
            name = ground.sample.names.indexed(volume.field.name, ", ".join([*map(str, leading), ":", ":"]))
            scene.write(name, complex((low + high).real / 2, low.imag - 11))
        scene.meanings["plate"] = "slice"


def _within_slices(scene: Scene, ground: Ground) -> list[Factor]:
    """The factors, less those that join the slices of a volume anywhere but at its bottom left site."""
    kept, rules = [], dict[str, None]()
    for factor in ground.factors:
        in_volumes = sorted(element for element in factor.variables + factor.hidden if len(element[1]) > 2)
        if len({index[:-2] for _, index in in_volumes}) > 1 and in_volumes[0][0] in ground.windows:
            name, index = in_volumes[0]
            *_, rows, columns = ground.windows[name].ranges
            if index[-2:] != (rows[-1], columns[0]):
                rules[printable(factor.rule.name)] = None
                continue
        kept.append(factor)
    if rules:
        scene.omissions.append(f"the factors between slices ({', '.join(rules)}) are drawn at one site only")
    return kept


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


def _cropped_edges(factors: Sequence[Factor], has_far_ones: bool) -> list[Stub]:
    """Where to draw stubs: towards a cropped neighbour, or diagonally for a more distant variable."""
    found: dict[Stub, None] = {}
    for factor in (candidate for candidate in factors if not _is_drawn(candidate)):
        for name, index in in_arrays(factor.variables) or factor.variables:
            other = next((its_index for its_name, its_index in factor.hidden if its_name == name), ())
            steps = [0, 0, *(b - a for a, b in zip(index, other, strict=False))]
            direction = complex(steps[-1], steps[-2])
            if 0 < abs(direction) < 1.5:
                found[(name, index), direction] = None
            elif has_far_ones:
                found[(name, index), 0.4 - 1j] = None
    return list(found)
