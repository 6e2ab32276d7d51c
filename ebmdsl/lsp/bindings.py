"""Which declaration each name refers to, from the syntax alone, so that it serves a model with faults too."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ebmdsl.compiler.syntax import tree

# The names in scope, each with the name that declares it.
Names = Mapping[str, tree.Name]
BUILT_IN_TYPES = ("real", "int", "text", "features", "sequence", "spans", "tree", "projective_tree", "matching")


class Occurrence(NamedTuple):
    """A name in the source."""

    name: tree.Name
    binder: tree.Name | None  # the name that declares it, perhaps itself; None for a built-in or an unknown one


class Bindings:
    """The `occurrences` of names in a model's statements, in an order that depends only on the shape of the tree."""

    def __init__(self, statements: Sequence[tree.Node]) -> None:
        self.occurrences: list[Occurrence] = []
        # The node that each binder belongs to: a statement, a loop, a function's formal, or a domain's braces.
        self.owners: dict[tree.Name, tree.Node] = {}
        self._declarations: dict[str, tree.Declaration] = {}
        self._lattices = {node.name.text: node.name for node in statements if isinstance(node, tree.Lattice)}
        self._rules: dict[str, tree.Name] = {}  # factors have names of their own
        self._labels: dict[str, tree.Name] = {}
        for node in statements:
            if isinstance(node, tree.Declaration) and not _is_factor(node):
                self._declarations.setdefault(node.name.text, node)
            if isinstance(node, tree.Domain) and isinstance(node.values, tree.Collection):
                for label in (item for item in node.values.items if isinstance(item, tree.Name)):
                    self.owners[self._labels.setdefault(label.text, label)] = node.values
        self.globals: Names = self._labels | {name: node.name for name, node in self._declarations.items()}
        for node in statements:
            self._statement(node)

    def _note(self, name: tree.Name, binder: tree.Name | None, owner: tree.Node | None = None) -> None:
        self.occurrences.append(Occurrence(name, binder))
        if owner:
            self.owners[name] = owner

    def _statement(self, node: tree.Node) -> None:
        names = self.globals
        if isinstance(node, tree.Declaration):
            first = self._rules.setdefault(node.name.text, node.name) if _is_factor(node) else names[node.name.text]
            self._note(node.name, first, node)
        match node:
            case tree.ModelName() | tree.Lattice():
                self._note(node.name, node.name, node)
                if isinstance(node, tree.Lattice):
                    self._below(node, self._with_loops(node.loops, names))
            case tree.Spelling():
                self._visit(node.name, names)
                self._visit(node.body, {**names, **self._lattices})
            case tree.Domain(values=tree.Collection(items=items)):
                for item in items:
                    self._visit(item, self._labels if isinstance(item, tree.Name) else names)
            case tree.Variable() | tree.Const():
                self._type(node.type, names)
                self._below(node, names, but=[node.type, node.key if isinstance(node, tree.Const) else None])
            case tree.Function():
                formals: dict[str, tree.Name] = {}
                for formal in node.formals:
                    self._note(formal.name, formals.setdefault(formal.name.text, formal.name), formal)
                    self._below(formal, names)
                self._visit(node.body, {**names, **formals})
            case tree.Let() | tree.Features() | tree.Rule():
                self._below(node, self._with_loops(node.loops, names))
            case _:
                self._below(node, names)

    def _type(self, node: tree.Node | None, names: Names) -> None:
        """A built-in type is hidden only by a domain or a size."""
        match node:
            case tree.Binary(operator="in"):
                self._type(node.left, names)
                self._visit(node.right, names)
            case tree.Subscript():
                self._type(node.array, names)
                self._below(node, names, but=[node.array])
            case tree.Name() if node.text in BUILT_IN_TYPES:
                is_hidden = isinstance(self._declarations.get(node.text), tree.Domain | tree.Size)
                self._visit(node, names if is_hidden else {})
            case tree.Node():
                self._visit(node, names)

    def _with_loops(self, loops: Iterable[tree.Loop], names: Names) -> Names:
        for loop in loops:
            self._visit(loop.over, names)
            self._note(loop.name, loop.name, loop)
            names = {**names, loop.name.text: loop.name}
        return names

    def _below(self, node: tree.Node, names: Names, but: Sequence[tree.Node | None] = ()) -> None:
        """Visits the node's expressions, which leaves out its own name and its loops."""
        for child in node.children():
            is_skipped = any(child is other for other in (*but, getattr(node, "name", None)))
            if not (is_skipped or isinstance(child, tree.Loop)):
                self._visit(child, names)

    def _visit(self, node: tree.Node, names: Names) -> None:
        match node:
            case tree.Name():
                self._note(node, names.get(node.text))
            case tree.Clause():
                self._below(node, self._with_loops(node.loops, names))
            case tree.Comprehension():
                for clause in node.clauses:
                    if isinstance(clause, tree.Loop):
                        names = self._with_loops([clause], names)
                    else:
                        self._visit(clause, names)
                self._visit(node.body, names)
            case tree.Attribute():
                self._visit(node.owner, names)
                is_truth = isinstance(node.owner, tree.Name) and node.owner.text == "truth" and "truth" not in names
                self._visit(node.name, self.globals if is_truth else {})
            case tree.Over():
                self._visit(node.energy, {name: binder for name, binder in names.items() if name != "E"})
                self._below(node, names, but=[node.energy, node.configurations])
            case tree.Call():
                callee = names.get(node.function.text) if isinstance(node.function, tree.Name) else None
                function = self._declarations.get(callee.text) if callee else None
                is_declared = isinstance(function, tree.Function) and function.name is callee
                formals = function.formals if isinstance(function, tree.Function) and is_declared else ()
                for keyword in (argument for argument in node.arguments if isinstance(argument, tree.Keyword)):
                    self._visit(keyword.name, {formal.name.text: formal.name for formal in formals})
                self._below(node, names)
            case _:
                self._below(node, names)


def _is_factor(node: tree.Node) -> bool:
    return isinstance(node, tree.Rule) and node.kind != "cost"
