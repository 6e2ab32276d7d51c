"""The syntax tree."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from ebmdsl.errors import Span


@dataclass(frozen=True)
class Node:
    """A node of the tree, with the part of the source that it covers."""

    span: Span

    def children(self) -> Iterator["Node"]:
        """The nodes directly below it."""
        for field in fields(self):
            value = getattr(self, field.name)
            yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Node))


@dataclass(frozen=True)
class Literal(Node):
    """A number or a quoted text."""

    value: int | float | str


@dataclass(frozen=True)
class Name(Node):
    """An identifier."""

    text: str


@dataclass(frozen=True)
class Unary(Node):
    """`operator operand`."""

    operator: str
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    """`left operator right`."""

    operator: str
    left: Node
    right: Node


@dataclass(frozen=True)
class Conditional(Node):
    """`then if condition else otherwise`."""

    then: Node
    condition: Node
    otherwise: Node


@dataclass(frozen=True)
class Keyword(Node):
    """`name = value` in a call, or a function's formal argument with its default."""

    name: Name
    value: Node | None


@dataclass(frozen=True)
class Call(Node):
    """`function(arguments)`."""

    function: Node
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Slice(Node):
    """`start:stop`, in a subscript."""

    start: Node | None
    stop: Node | None


@dataclass(frozen=True)
class Subscript(Node):
    """`array[indices]`."""

    array: Node
    indices: tuple[Node, ...]


@dataclass(frozen=True)
class Attribute(Node):
    """`owner.name`."""

    owner: Node
    name: Name


@dataclass(frozen=True)
class Collection(Node):
    """Items in square brackets, round ones or braces."""

    kind: str  # "list", "tuple" or "set"
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Mapping(Node):
    """`{key: value, ...}`."""

    keys: tuple[Node, ...]
    values: tuple[Node, ...]


@dataclass(frozen=True)
class Loop(Node):
    """`name in over`, after `for`."""

    name: Name
    over: Node


@dataclass(frozen=True)
class Comprehension(Node):
    """`body for ... if ...`, which `is_list` if it stands in square brackets."""

    clauses: tuple[Node, ...]  # loops and conditions, in order
    body: Node
    is_list: bool = False


@dataclass(frozen=True)
class Over(Node):
    """`energy over configurations(arguments)`."""

    energy: Node
    configurations: Name
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Declaration(Node):
    """A statement that gives something a name."""

    name: Name


@dataclass(frozen=True)
class ModelName(Node):
    """`model name`."""

    name: Name


@dataclass(frozen=True)
class Size(Declaration):
    """`size name`."""


@dataclass(frozen=True)
class Const(Declaration):
    """`const name = value`, or the table `const name[key] : type = value`. The value may be given from outside."""

    key: Node | None
    type: Node | None
    value: Node | None


@dataclass(frozen=True)
class Domain(Declaration):
    """`domain name = values`."""

    values: Node


@dataclass(frozen=True)
class Variable(Declaration):
    """`role name[axes] : type = default`."""

    role: str  # "input", "output" or "latent"
    axes: tuple[Node, ...]
    type: Node
    default: Node | None = None


@dataclass(frozen=True)
class Param(Declaration):
    """`param name[axes] = start`, perhaps sparse."""

    sparse: bool
    axes: tuple[Node, ...]
    start: Node | None


@dataclass(frozen=True)
class Let(Declaration):
    """`let name = body`, with an axis for each of its loops."""

    loops: tuple[Loop, ...]
    body: Node


@dataclass(frozen=True)
class Net(Declaration):
    """`net name = body`."""

    body: Node


@dataclass(frozen=True)
class Function(Declaration):
    """`fn name(formals) = body`."""

    formals: tuple[Keyword, ...]
    body: Node


@dataclass(frozen=True)
class Features(Declaration):
    """A `features` statement, whose entries are its templates."""

    loops: tuple[Loop, ...]
    entries: Node


@dataclass(frozen=True)
class Rule(Declaration):
    """`kind name for loops where condition: body`."""

    kind: str  # "factor", "forbid" or "cost"
    loops: tuple[Loop, ...]
    condition: Node | None
    body: Node


@dataclass(frozen=True)
class Emission(Node):
    """`emits label if condition over start:stop`."""

    label: Node
    condition: Node | None
    start: Node | None
    stop: Node | None


@dataclass(frozen=True)
class Assignment(Node):
    """`element = value`, after `sets`."""

    element: Node
    value: Node


@dataclass(frozen=True)
class Clause(Node):
    """A line of a lattice. A start has no source and an end no target; an arc without one leads to every state.

    Several sources are one expression, in which `&` joins them.
    """

    kind: str  # "node", "arc", "start" or "end"
    source: Node | None = None
    target: Node | None = None
    loops: tuple[Loop, ...] = ()
    condition: Node | None = None
    emission: Emission | None = None
    sets: tuple[Assignment, ...] = ()
    energy: Node | None = None


@dataclass(frozen=True)
class Lattice(Node):
    """A `lattice` statement, with a state for each value of its loops that meets the condition."""

    name: Name
    loops: tuple[Loop, ...]
    condition: Node | None
    clauses: tuple[Clause, ...]


@dataclass(frozen=True)
class Spelling(Node):
    """`output = labels(...)`."""

    name: Name
    body: Node


@dataclass(frozen=True)
class Loss(Node):
    """The `loss` statement."""

    body: Node


@dataclass(frozen=True)
class Regularizer(Node):
    """A statement that adds to the regularizer."""

    body: Node


@dataclass(frozen=True)
class Broken(Node):
    """A statement that could not be parsed."""
