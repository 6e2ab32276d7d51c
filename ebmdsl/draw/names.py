"""What a diagram writes for the names in a model: the name itself, its form as mathematics, or the user's label."""

import re
from collections.abc import Collection, Mapping, Sequence

from ebmdsl.draw import markup
from ebmdsl.draw.scene import printable
from ebmdsl.errors import UsageError, unknown_choice

# What `hide` can leave out. "names" are those of the factors.
HIDEABLE = ("title", "caption", "names", "parameters")
_MAX_LABEL = 200  # characters
# A letter or a Greek letter's name, and then digits or a short subscript: y, theta, z1, W_out.
_SYMBOL = re.compile(rf"({'|'.join(markup.LETTERS)}|[A-Za-zα-ωΑ-Ω])(?:([0-9]{{1,6}})|_([A-Za-z0-9]{{1,8}}))?")


class Names:
    """The marked-up text of each name; see `markup.py`.

    `labels` maps names to the user's labels, in which a formula stands between dollar signs. With `is_math`, other
    names become mathematics where they look like it. `hidden` holds some of `HIDEABLE`.
    """

    def __init__(
        self, labels: Mapping[str, str] | None = None, is_math: bool = False, hide: str | Collection[str] = ()
    ) -> None:
        if not isinstance(labels, Mapping | None) or not all(isinstance(text, str) for text in (labels or {}).values()):
            raise UsageError(f"labels maps names to texts, as in {{'y': 'tag'}}; not {labels!r:.60}")
        self.hidden = tuple(hide) if isinstance(hide, list | tuple | set) else (hide,)
        for part in self.hidden:
            if part not in HIDEABLE:
                raise UsageError(unknown_choice("part to hide", part, HIDEABLE))
        self._labels, self._is_math = {name: _marked_up(text) for name, text in (labels or {}).items()}, is_math

    def require_known(self, known: Collection[str]) -> None:
        """Raises UsageError if a label is for none of the `known` names, nor for an element of one, such as y[2]."""
        for name in self._labels:
            if name not in known and re.sub(r"\[[0-9]+(,[0-9]+)*\]$", "", str(name)) not in known:
                raise UsageError(unknown_choice("name", name, known))

    def of(self, name: str, most: int = 24) -> str:
        """The text for a name. One with no label is cut to `most` characters."""
        if name in self._labels:
            return self._labels[name]
        if self._is_math and (match := _SYMBOL.fullmatch(name)):
            return markup.formula(markup.LETTERS.get(match[1], match[1]), match[2] or match[3] or "")
        return printable(name, most)

    def factor(self, name: str, most: int = 24) -> str:
        """The text for a factor's name; empty if those are hidden."""
        return "" if "names" in self.hidden else self.of(name, most)

    def weights(self, weights: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
        """The kind and the text of each parameter or net that is shown, given its kind and its name."""
        return [(kind, self.of(name)) for kind, name in weights if self.of(name) and "parameters" not in self.hidden]

    def indexed(self, name: str, indices: str, most: int = 24) -> str:
        """A name with these indices: as a subscript for mathematics, and otherwise in square brackets."""
        if (label := self._labels.get(f"{name}[{indices}]")) is not None:
            return label
        if not (text := self.of(name, most)) or not indices:
            return text
        return markup.subscripted(text, indices) if self._is_math or markup.has_math(text) else f"{text}[{indices}]"

    def element(self, element: tuple[str, tuple[int, ...]], most: int = 14) -> str:
        """The text for one element of an array, given the array's name and the index."""
        return self.indexed(element[0], ",".join(map(str, element[1])), most)

    def has_label(self, name: str) -> bool:
        """Whether the user gave a label for it."""
        return name in self._labels

    def expression(self, text: str) -> str:
        """An expression in indices and sizes, such as "t-1" or "t in T"."""
        text = printable(text, 60)
        return markup.formula(text.replace(" in ", " ∈ ")) if self._is_math and text else text


def _marked_up(label: str) -> str:
    """A user's label. As in Matplotlib, pairs of dollar signs hold formulas, and `\\$` is a dollar sign."""
    if len(label) > _MAX_LABEL:
        raise UsageError(f"a label has at most {_MAX_LABEL} characters, and one has {len(label)}")
    parts = [printable(part, 10 * _MAX_LABEL) if part.strip(" ") else part for part in re.split(r"(?<!\\)\$", label)]
    if len(parts) % 2 == 0:
        parts = ["$".join(parts)]
    return "".join(markup.from_tex(part) if n % 2 else part.replace("\\$", "$") for n, part in enumerate(parts))
