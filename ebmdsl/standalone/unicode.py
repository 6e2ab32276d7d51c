"""The tables that `library/letters.h` reads, made by asking this Python about every character."""

import functools
import sys
import unicodedata
from collections.abc import Callable

from ebmdsl.data.text import TEXT_FUNCTIONS
from ebmdsl.standalone.c_text import braced, c_array, c_string, utf8

# The operations of TEXT_OPERATIONS that need them.
NEED_TABLES = frozenset(["lower", "upper", "shape", "isupper", "islower", "istitle", "isdigit", "isalpha"])
_FLAGS = ("IS_LOWER", "IS_UPPER", "IS_TITLE", "IS_DIGIT", "IS_ALPHA", "IS_IGNORED_BY_CASE")
_SHAPES = "?Xxad"  # a character's kind of shape is a place here, or the next for none. At 0 it keeps its own.
_PLAIN = ("Cn", "Co", "Cs")  # unassigned, private and surrogate code points have no flags


def _is_ignored_by_case(character: str, is_cased: bool) -> bool:
    """Python shows this property only in whether a capital sigma after the character ends a word."""
    return f"{character}Σ".lower()[-1] == "σ" if is_cased else f"A{character}Σ".lower()[-1] == "ς"


def _flags(character: str, category: str) -> int:
    cases = character.islower(), character.isupper(), category == "Lt"
    flags = (*cases, character.isdigit(), character.isalpha(), _is_ignored_by_case(character, any(cases)))
    return sum(flag << bit for bit, flag in enumerate(flags)) | _kind_of_shape(category) << len(_FLAGS)


@functools.cache
def _kind_of_shape(category: str) -> int:
    """The category alone decides it. It is asked of a character beyond ASCII, which cannot be its own mark."""
    example = next(c for c in map(chr, range(0x80, sys.maxunicode)) if unicodedata.category(c) == category)
    shape = TEXT_FUNCTIONS["shape"].apply(example)
    return 0 if shape == example else _SHAPES.index(shape) if shape else len(_SHAPES)


def _case_table(name: str, mapping: dict[str, str]) -> str:
    return c_array(f"int32_t {name}[][4]", (braced(map(ord, old + new)) for old, new in mapping.items()))


@functools.cache
def unicode_tables() -> str:
    """The C text of the tables, and of the constants that explain them."""
    characters = list(map(chr, range(sys.maxunicode + 1)))
    known = {
        c: kind for c, kind in zip(characters, map(unicodedata.category, characters), strict=True) if kind not in _PLAIN
    }
    flags = {ord(character): _flags(character, category) for character, category in known.items()}
    starts = sorted(
        c for c in {*flags, *(code + 1 for code in flags)} if not c or flags.get(c, 0) != flags.get(c - 1, 0)
    )

    def changed_by(function: Callable[[str], str]) -> dict[str, str]:
        return {old: new for old, new in zip(known, map(function, known), strict=True) if new != old}

    lower, upper = changed_by(str.lower), changed_by(str.upper)
    growth = max(-(-len(utf8(new)) // len(utf8(old))) for old, new in [*lower.items(), *upper.items()])
    constants = {name: 1 << bit for bit, name in enumerate(_FLAGS)}
    constants |= {"SHAPE_SHIFT": len(_FLAGS), "KEEPS_ITS_SHAPE": 0, "HAS_NO_SHAPE": len(_SHAPES), "CASE_GROWTH": growth}
    return "\n".join(
        [
            f"/* Unicode {unicodedata.unidata_version}. */",
            "enum {\n" + "".join(f"  {name} = {value},\n" for name, value in constants.items()) + "};",
            f"static const char SHAPES[8] = {c_string(_SHAPES)};",
            c_array("uint16_t ASCII_FLAGS[]", (flags[code] for code in range(0x80))),
            c_array("int32_t RUN_STARTS[]", starts),
            c_array("uint16_t RUN_FLAGS[]", (flags.get(start, 0) for start in starts)),
            _case_table("TO_LOWER", lower),
            _case_table("TO_UPPER", upper),
        ]
    )
