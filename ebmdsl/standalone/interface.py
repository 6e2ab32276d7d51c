"""What a standalone library shows to its user: the structs of its header, and the names of its labels.

The templates in `library/` have the rest of the header, and the public functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.compiler.loops.blocks import c_comment
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.program.schema import Extent, Field
from ebmdsl.runtime.entities import taggings
from ebmdsl.standalone.c_text import Members, braced, c_array, c_name, c_string
from ebmdsl.standalone.program import Program
from ebmdsl.standalone.solver import Solver

# A library's header must not hide one of these from a program that has its folder among those to search.
_HEADERS = "assert complex ctype errno fenv float limits locale math memory signal stdio stdlib string time"
_INPUT_TYPES = {"real": "double", "int": "int64_t", "index": "int64_t", "label": "int64_t", "text": "const char *"}


class Member(NamedTuple):
    """A member of one of the header's structs."""

    c_type: str
    name: str
    comment: str = ""


def _pointer_to(c_type: str) -> str:
    return f"{c_type}const *" if c_type.endswith("*") else f"const {c_type} *"


def declared(c_type: str, name: str) -> str:
    """A declaration, with no space after an asterisk."""
    return f"{c_type}{'' if c_type.endswith('*') else ' '}{name}"


class Interface:
    """The structs "input", "answer" and "probabilities", by name, with the member for each name in the model.

    A member's key is that name, and whether it holds that thing's length. The key of a struct's own member is "".
    """

    def __init__(self, program: Program, graph: Graph, solver: Solver) -> None:
        self._program, name = program, c_name(graph.name)
        self.name = f"{name}_ebm" if name.lower() in _HEADERS.split() else name
        self.structs: dict[str, dict[tuple[str, bool], Member]] = {"input": {}, "answer": {}, "probabilities": {}}
        self._names = {struct: Members() for struct in self.structs}
        self._offsets: dict[str, str] = {}
        self.path = solver.path
        self.path_axes = [axis.name for axis in graph.path_indices]
        found = taggings(program.engine)
        self.tagging = found[0] if len(found) == 1 and solver.weighs_spans(found[0]) else None
        self._add("answer", "", "double", "energy")
        self._add("probabilities", "", "double", "free_energy")
        for size in program.sizes:
            self._add("input", size, "size_t")
        for field in program.schema.with_role("input"):
            self._add_input(field)
        for field in program.unknowns:
            self._add_unknown(field)
        if self.path:
            length = self._add("answer", self.path, "size_t", is_length=True)
            comment = f"[{length}, {len(self.path_axes)}]: the states ({', '.join(self.path_axes)}) of the lattice"
            self._add("answer", self.path, "const int32_t *", comment=comment)
            comment = f"[{', '.join(self.path_axes)}]: how often a path or derivation has each state"
            self._add("probabilities", self.path, "const double *", comment=comment)

    def member(self, struct: str, name: str, is_length: bool = False) -> str:
        """The C name of a member."""
        return self.structs[struct][name, is_length].name

    def offset(self, struct: str, name: str, is_length: bool = False) -> str:
        """A constant that holds a member's offset. `offsets` defines it."""
        expression = f"offsetof({self.name}_{struct}, {self.member(struct, name, is_length)})"
        return self._offsets.setdefault(expression, f"OFFSET_{len(self._offsets) + 1}")

    def offsets(self) -> str:
        """The C that goes before the library's macros, which could have the names of members."""
        return "enum {\n" + "".join(f"  {name} = {value},\n" for value, name in self._offsets.items()) + "};"

    def labels_name(self, field: Field) -> str | None:
        """The public array with the text of a variable's labels, if they are not the numbers from 0."""
        has_names = self._program.label_names(field) is not None
        return f"{self.name}_{self.member('answer', field.name)}_labels" if has_names else None

    def _add(
        self, struct: str, key: str, c_type: str, wish: str = "", comment: str = "", is_length: bool = False
    ) -> str:
        name = self._names[struct].add(f"{key}_length" if is_length else wish or key)
        self.structs[struct][key, is_length] = Member(c_type, name, comment)
        return name

    def _add_input(self, field: Field) -> None:
        program, what = self._program, {"text": "UTF-8"}.get(field.kind, "")
        c_type = _INPUT_TYPES.get(field.kind, f"{self.name}_features")
        if names := program.label_names(field):
            c_type, what = "const char *", f'labels of {field.values}, such as "{names[0][:20]}"'
        elif field.kind in ("label", "index"):
            what = f"from 0 to below {program.value_count(field)}"
        comment = _described(field.shape, what)
        self._add("input", field.name, _pointer_to(c_type) if field.shape else c_type, comment=comment)

    def _add_unknown(self, field: Field) -> None:
        count, shape = self._program.value_count(field), field.shape
        if field.is_sequence:
            shape = (self._add("answer", field.name, "size_t", is_length=True),)
        else:
            self._add("probabilities", field.name, "const double *", comment=_described((*shape, count), ""))
        self._add("answer", field.name, "const int32_t *" if shape else "int32_t")
        what = f"a place in {labels}" if (labels := self.labels_name(field)) else f"from 0 to below {count}"
        members = self.structs["answer"]
        members[field.name, False] = members[field.name, False]._replace(comment=_described(shape, what))

    # The text.

    def struct(self, struct: str) -> str:
        """The lines between the braces of a struct."""
        members = self.structs[struct].values() or [Member("char", "unused", "the model has no input")]
        lines = [f"  {declared(member.c_type, member.name)};" for member in members]
        width = max(map(len, lines))
        pairs = zip(lines, members, strict=True)
        return "\n".join(f"{line:<{width}} {c_comment(m.comment)}" if m.comment else line for line, m in pairs)

    def label_arrays(self) -> dict[str, list[str]]:
        """The public arrays of strings, by name."""
        arrays = {self.labels_name(field): self._program.label_names(field) for field in self._program.unknowns}
        arrays |= {f"{self.name}_kinds": self.kinds} if self.tagging else {}
        return {name: texts for name, texts in arrays.items() if name and texts}

    def label_definitions(self) -> str:
        """The C that defines the `label_arrays`."""
        arrays = self.label_arrays().items()
        return "\n".join(c_array(f"char *const {name}[]", map(c_string, texts), True) for name, texts in arrays)

    @property
    def kinds(self) -> list[str]:
        """The kinds of the spans, in the order of their first tags."""
        assert self.tagging is not None
        return list(dict.fromkeys(self.tagging.tags.kinds[self.tagging.tags.is_inside].tolist()))

    def tag_records(self) -> list[str]:
        """A `Tag` of description.h for each label of the output that has spans."""
        assert self.tagging is not None
        tags, numbers = self.tagging.tags, {kind: number for number, kind in enumerate(self.kinds)}
        columns = (column.tolist() for column in (tags.kinds, tags.is_inside, tags.may_go_on, tags.may_join))
        rows = zip(*columns, strict=True)
        return [braced([numbers[kind] if inside else -1, int(on), int(joins)]) for kind, inside, on, joins in rows]


def _described(shape: Sequence[Extent], what: str) -> str:
    return ": ".join(filter(None, [f"[{', '.join(map(str, shape))}]" if shape else "", what]))
