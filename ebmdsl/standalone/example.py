"""The model's own lines in a standalone library's example program, which `library/example.c.in` surrounds.

The program reads samples from its standard input. Where every input lies along one size, a sample has a line for each
position, as in a column file. Otherwise it is a list of words: the sizes, and then the elements of each input.
"""

import math
import textwrap
from collections.abc import Sequence

from ebmdsl.compiler.loops.blocks import c_comment
from ebmdsl.program.schema import Extent, Field, SizeFormula
from ebmdsl.standalone.c_text import c_string
from ebmdsl.standalone.interface import Interface, declared
from ebmdsl.standalone.program import Program

_READERS = {"double": "next_real(text)", "int64_t": "next_integer(text)", "const char *": "next_word(text)"}


def example_parts(program: Program, interface: Interface) -> dict[str, str]:
    """The text for the template's `format`, `reading` and `printing`."""
    inputs, sizes = program.schema.with_role("input"), program.sizes
    is_columns = len(sizes) == 1 and bool(inputs) and all(field.outer == (sizes[0],) for field in inputs)
    is_columns &= all(field.kind != "features" for field in inputs[:-1])
    names = ", ".join(field.name for field in inputs)
    if is_columns:
        layout = f"A sample has a line for each position, with its {names} as words. Any further words are ignored."
    else:
        words = ", ".join([*sizes, names] if inputs else sizes) or "any"
        layout = f"A sample is some words: {words}, with arrays row-major."
        layout += " Features are their number, then their names." * any(field.kind == "features" for field in inputs)
    writer = _Writer(program, interface)
    reading = writer.columns(inputs) if is_columns else writer.words(inputs)
    return {
        "format": c_comment(*textwrap.wrap(f"{layout} A blank line ends a sample.", 114)),
        "reading": textwrap.indent("\n".join(reading), "  "),
        "printing": textwrap.indent("\n".join(writer.printing()), "  "),
    }


class _Writer:
    def __init__(self, program: Program, interface: Interface) -> None:
        self._program, self._interface = program, interface

    def _member(self, name: str) -> str:
        return f"input->{self._interface.member('input', name)}"

    def _count(self, shape: Sequence[Extent]) -> str:
        """The C for the number of elements, as a real number that cannot wrap."""
        formulas = [SizeFormula.of(extent) for extent in shape if isinstance(extent, str)]
        lengths = [str(formula._replace(size=f"(double){self._member(formula.size)}")) for formula in formulas]
        fixed = math.prod(extent for extent in shape if isinstance(extent, int))
        return " * ".join([*(f"({n})" if " " in n else n for n in lengths), *([str(fixed)] * (fixed != 1))]) or "1"

    def _element(self, field: Field, is_rest_of_line: bool) -> tuple[str, str]:
        """The type of an input's element, and the C that reads one."""
        if field.kind == "features":
            count = "words_on_line(text)" if is_rest_of_line else "(size_t)next_integer(text)"
            return f"{self._interface.name}_features", f"next_names(text, {count})"
        is_text = field.kind == "text" or self._program.label_names(field) is not None
        c_type = "const char *" if is_text else "double" if field.kind == "real" else "int64_t"
        return c_type, _READERS[c_type]

    def _array(self, field: Field, c_type: str, name: str) -> list[str]:
        room = f"room(text, {self._count(field.shape)}, sizeof *{name})"
        return [f"{declared(c_type, f'*{name}')} = {room};", f"{self._member(field.name)} = {name};"]

    def columns(self, inputs: Sequence[Field]) -> list[str]:
        size = self._member(self._program.sizes[0])
        lines, each = [f"{size} = text->lines;"], []
        for number, field in enumerate(inputs, 1):
            (c_type, reader), name, width = self._element(field, True), f"column_{number}", math.prod(field.inner)
            lines += self._array(field, c_type, name)
            several = f"  for (size_t n = 0; n < {width}; n++) {name}[t * {width} + n] = {reader};"
            each.append(several if width != 1 else f"  {name}[t] = {reader};")
        return [*lines, f"for (size_t t = 0; t < {size}; t++, next_line(text)) {{", *each, "}"]

    def words(self, inputs: Sequence[Field]) -> list[str]:
        lines = [
            "join_lines(text);",
            *(f"{self._member(size)} = (size_t)next_integer(text);" for size in self._program.sizes),
        ]
        for number, field in enumerate(inputs, 1):
            (c_type, reader), name = self._element(field, False), f"array_{number}"
            if field.shape:
                lines += self._array(field, c_type, name)
                lines.append(f"for (size_t n = 0; n < {self._count(field.shape)}; n++) {name}[n] = {reader};")
            else:
                lines.append(f"{self._member(field.name)} = {reader};")
        return [*lines, "end_sample(text);"] if inputs or self._program.sizes else lines

    def printing(self) -> list[str]:
        interface, lines = self._interface, []
        for field in self._program.schema.with_role("output"):
            values = f"{'' if field.shape else '&'}answer->{interface.member('answer', field.name)}"
            if field.is_sequence:
                count = f"answer->{interface.member('answer', field.name, is_length=True)}"
            else:
                count = f"(size_t)({self._count(field.shape)})"
            lines.append(
                f"print_values({c_string(field.name)}, {values}, {count}, {interface.labels_name(field) or 'NULL'});"
            )
        if interface.path and not lines:
            states, length = (f"answer->{interface.member('answer', interface.path, flag)}" for flag in (False, True))
            lines.append(
                f"print_values({c_string(interface.path)}, {states}, {length} * {len(interface.path_axes)}, NULL);"
            )
        return lines
