"""One sample's best derivation in a chart whose arcs have several sources, as a tree with its root on top.

Each box is a state. Its children are the sources of the arc that leads to it, and it shows what that arc sets.
Positions are complex numbers x + iy, in points, with y pointing down.
"""

import collections
from dataclasses import dataclass, field

from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Node, Scene, printable, text_extent
from ebmdsl.errors import UsageError
from ebmdsl.inference.answers import answers

_MAX_STATES = 60  # by default; those nearest the root are kept
_GAP, _LEVEL_GAP = 10, 16  # between neighbouring boxes, and between levels


@dataclass(eq=False)
class _Branch:
    """A state of the derivation, with all below it."""

    text: str
    sources: int
    marginal: str
    children: list["_Branch"] = field(default_factory=list)  # none if they are cut
    width: float = 0  # of the branch as it is drawn

    @property
    def extent(self) -> complex:
        return text_extent(self.text, SMALL) + 12 + 8j


def derivation(sample: Sample) -> Scene:
    """Lay out a sample's best derivation; without an answer, one that shows what the rules allow."""
    if sample.starts:
        raise UsageError("a derivation is drawn from its root, and takes no start; limit sets the number of states")
    scene = Scene(notes=sample.notes())
    branches = _branches(sample)
    levels = _cropped(branches[0], sample.limit or _MAX_STATES)
    if (drawn := sum(map(len, levels))) < len(branches):
        scene.omissions.append(f"of {len(branches):,} states, the {drawn} nearest the root are drawn")
    leaves = [branch for branch in branches if not branch.sources]
    words = dict(zip(leaves, _words(sample, len(leaves)), strict=False))
    for branch in (branch for level in reversed(levels) for branch in level):
        needed = max(branch.extent.real + 40 * bool(branch.marginal), text_extent(words.get(branch, ""), NORMAL).real)
        branch.width = max(needed + _GAP, sum(child.width for child in branch.children))
    nodes = _place(scene, levels, "chosen" if sample.has_answer else "value")
    bottom = scene.bounds()[1].imag + _LEVEL_GAP
    for leaf in (leaf for leaf in words if leaf in nodes):
        scene.edge(nodes[leaf], scene.node("point", complex(nodes[leaf].at.real, bottom), 1 + 1j), "derives")
        scene.write(words[leaf], complex(nodes[leaf].at.real, bottom + 9))
    scene.notes += _remarks(sample, has_words=bool(words))
    scene.meanings |= {"chosen": "state, with its marginal", "path": "to an arc's source", "derives": "to its token"}
    return scene


def _branches(sample: Sample) -> list[_Branch]:
    """The states in preorder, each with its children."""
    problem = sample.solved[0] if sample.has_answer else sample.problem()
    lattice, branches, unfinished = sample.engine.program.lattice, list[_Branch](), list[_Branch]()
    assert lattice is not None
    marginals = sample.marginals if sample.has_answer else None
    counts = marginals[0][lattice.name].reshape(problem.further_shapes[lattice.name][0]) if marginals else None
    for step in problem.steps("truth" if sample.has_answer and sample.summed else sample.over):
        places = zip(step.state, lattice.axes, strict=True)
        state = ", ".join(printable([*sample.vocabulary.labels(d), "?"][at] if d else at, 14) for at, d in places)
        lines = [f"({state})", *(f"{printable(name)} = {printable(value, 14)}" for name, value in step.sets.items())]
        marginal = "" if counts is None else f"{counts[step.state]:.2f}".removesuffix(".00").removeprefix("0")
        branches.append(_Branch("\n".join(lines), step.sources, marginal))
        if unfinished:
            unfinished[-1].children.append(branches[-1])
            if len(unfinished[-1].children) == unfinished[-1].sources:
                unfinished.pop()
        unfinished += [branches[-1]] if step.sources else []
    return branches


def _cropped(root: _Branch, most: int) -> list[list[_Branch]]:
    """The branches to draw, by depth. Those whose children would make more than `most` states lose them."""
    levels, count = [[root]], 1
    while levels[-1]:
        for branch in levels[-1]:
            branch.children = branch.children if count + len(branch.children) <= most else []
            count += len(branch.children)
        levels.append([child for branch in levels[-1] for child in branch.children])
    return levels[:-1]


def _place(scene: Scene, levels: list[list[_Branch]], kind: str) -> dict[_Branch, Node]:
    """Give each branch a strip as wide as it is, within its parent's, and join it to its children."""
    lefts, nodes, top = collections.defaultdict[_Branch, float](float), dict[_Branch, Node](), 0.0
    for level in levels:
        height = max(branch.extent.imag for branch in level)
        for branch in level:
            left = lefts[branch] + (branch.width - sum(child.width for child in branch.children)) / 2
            for child in branch.children:
                lefts[child], left = left, left + child.width
            at = complex(lefts[branch] + branch.width / 2, top + height / 2)
            nodes[branch] = scene.node(kind, at, branch.extent, branch.text, SMALL)
        top += height + _LEVEL_GAP
    for branch in (branch for level in reversed(levels) for branch in level):
        node, below = nodes[branch], [nodes[child] for child in branch.children]
        if below and branch.width == sum(child.width for child in branch.children):
            margin = branch.extent.real / 2 + 20
            middle = (below[0].at.real + below[-1].at.real) / 2
            across = min(max(middle, lefts[branch] + margin), lefts[branch] + branch.width - margin)
            node.at = complex(across, node.at.imag)
        for source in below:
            scene.edge(node, source, "path" if kind == "chosen" else "arc")
        if branch.sources and not below:
            scene.stub(node, 1j, 14 + (node.extent.imag - node.extent.real) / 2)
        if branch.marginal:
            scene.write_from(branch.marginal, node.at + node.extent.real / 2 + 3 - 4j, SMALL, "muted")
    return nodes


def _words(sample: Sample, leaves: int) -> list[str]:
    """The first row of words or labels that has a token for each leaf; empty if there is none."""
    return next((row for _, row in sample.rows() if len(row) == leaves), [])


def _remarks(sample: Sample, has_words: bool) -> list[str]:
    """For the caption: what the boxes hold, the input unless the leaves show it, and the single variables."""
    lattice = sample.graph.lattice
    assert lattice is not None
    names = ", ".join(printable(axis.name) for axis in lattice.axes)
    remarks = [f"{'Its' if sample.has_answer else 'This is one derivation; its'} states are ({names})."]
    rows = [] if has_words else list(sample.rows())[:1]
    remarks += [f"{printable(each.name)} = {printable(' '.join(row), 120)}" for each, row in rows]
    if sample.has_answer and lattice.variables:
        answer = answers(sample.solved[0].layout, sample.solved[1])[0]
        settings = (f"{printable(each.name)} = {printable(answer[each.name])}" for each in lattice.variables)
        remarks.append(f"It has {', '.join(settings)}.")
    return remarks
