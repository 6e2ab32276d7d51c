"""The syntax tree."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from ebmdsl.errors import Span


@dataclass(frozen=True)
class Node:
    span: Span

    def children(self) -> Iterator["Node"]:
        for field in fields(self):
            value = getattr(self, field.name)
            yield from (item for item in (value if isinstance(value, tuple) else (value,)) if isinstance(item, Node))


@dataclass(frozen=True)
class Literal(Node):
    value: int | float | str


@dataclass(frozen=True)
class Name(Node):
    text: str


@dataclass(frozen=True)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(frozen=True)
class Binary(Node):
    operator: str
    left: Node
    right: Node


@dataclass(frozen=True)
class Conditional(Node):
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
    function: Node
    arguments: tuple[Node, ...]


@dataclass(frozen=True)
class Slice(Node):
    start: Node | None
    stop: Node | None


@dataclass(frozen=True)
class Subscript(Node):
    array: Node
    indices: tuple[Node, ...]


@dataclass(frozen=True)
class Attribute(Node):
    owner: Node
    name: Name


@dataclass(frozen=True)
class Collection(Node):
    kind: str  # "list", "tuple" or "set"
    items: tuple[Node, ...]


@dataclass(frozen=True)
class Loop(Node):
    name: Name
    over: Node


@dataclass(frozen=True)
class Comprehension(Node):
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
    name: Name


@dataclass(frozen=True)
class ModelName(Node):
    name: Name


@dataclass(frozen=True)
class Size(Declaration):
    pass


@dataclass(frozen=True)
class Const(Declaration):
    value: Node | None


@dataclass(frozen=True)
class Domain(Declaration):
    values: Node


@dataclass(frozen=True)
class Variable(Declaration):
    role: str  # "input", "output" or "latent"
    axes: tuple[Node, ...]
    type: Node


@dataclass(frozen=True)
class Param(Declaration):
    sparse: bool
    axes: tuple[Node, ...]
    start: Node | None


@dataclass(frozen=True)
class Let(Declaration):
    loops: tuple[Loop, ...]
    body: Node


@dataclass(frozen=True)
class Net(Declaration):
    body: Node


@dataclass(frozen=True)
class Function(Declaration):
    formals: tuple[Keyword, ...]
    body: Node


@dataclass(frozen=True)
class Features(Declaration):
    loops: tuple[Loop, ...]
    entries: Node


@dataclass(frozen=True)
class Rule(Declaration):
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
class Clause(Node):
    """A line of a lattice. A start has no source and an end no target; an arc without one leads to every state."""

    kind: str  # "node", "arc", "start" or "end"
    source: Node | None = None
    target: Node | None = None
    loops: tuple[Loop, ...] = ()
    condition: Node | None = None
    emission: Emission | None = None
    energy: Node | None = None


@dataclass(frozen=True)
class Lattice(Node):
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
    body: Node


@dataclass(frozen=True)
class Regularizer(Node):
    body: Node


@dataclass(frozen=True)
class Broken(Node):
    """A statement that could not be parsed."""
