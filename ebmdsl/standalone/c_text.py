"""Pieces of C text: literals, initialisers, and identifiers made from the user's names."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable

_WIDTH = 118
# The keywords of C and C++, and the macros of standard headers and compilers that a name may well be.
_RESERVED_WORDS = """
alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char class compl complex concept const
consteval constexpr constinit continue decltype default delete do double else enum errno explicit export extern false
far float for friend goto i386 if imaginary inline int interface linux long mutable namespace near new noexcept noreturn
not not_eq nullptr offsetof operator or or_eq private protected public register requires restrict return short signed
sizeof small static static_assert stderr stdin stdout struct switch template this thread_local throw true try typedef
typeid typename typeof union unix unsigned using virtual void volatile while xor xor_eq I
"""
_RESERVED = frozenset(_RESERVED_WORDS.split())


def c_name(name: str) -> str:
    """The name's ASCII letters, digits and single underscores, starting with a letter."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    words = "_".join(re.findall("[A-Za-z0-9]+", plain))[:48].rstrip("_")
    return words if words[:1].isalpha() else f"x{words}"


class Members:
    """Distinct names for the members of a struct."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def add(self, wish: str) -> str:
        """The name, with underscores after it if it is taken, or could be a keyword, a type or a macro."""
        name = c_name(wish)
        may_be_macro = name.isupper() and len(name) > 2
        name += "_" if name in _RESERVED or may_be_macro or re.fullmatch(r"(size|u?int\d+)_t", name) else ""
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


def utf8(text: str) -> bytes:
    """The text's bytes. A lone surrogate is encoded as any other code point."""
    return text.encode("utf-8", "surrogatepass")


def c_string(text: str) -> str:
    """A string literal, in which every byte that could end it or start a trigraph is an octal escape."""
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in utf8(text)) + '"'


def c_integer(value: int) -> str:
    """A literal for any 64-bit integer."""
    return "INT64_MIN" if value == -(2**63) else f"({value})" if value < 0 else str(int(value))


def braced(items: Iterable[object]) -> str:
    """An initialiser on one line. C has no empty one."""
    return "{" + (", ".join(map(str, items)) or "0") + "}"


def c_array(declaration: str, items: Iterable[object], is_public: bool = False) -> str:
    """A constant array's definition, as in `c_array("int PRIMES[]", [2, 3])`. With no items it has one of zeros."""
    texts, opening = [f"{item}," for item in items], f"{'' if is_public else 'static '}const {declaration}"
    if not texts:
        return f"{opening.replace('[]', '[1]')};"
    lines = [""]
    for text in texts:
        lines += [""] if lines[-1] and len(lines[-1]) + len(text) > _WIDTH else []
        lines[-1] += f" {text}"
    return f"{opening} = {{\n" + "".join(f" {line}\n" for line in lines) + "};"


def c_definition(header: str, lines: Iterable[str]) -> str:
    """A function with these lines as its body."""
    return f"{header} {{\n" + "".join(textwrap.indent(line, "  ") + "\n" for line in lines) + "}"
