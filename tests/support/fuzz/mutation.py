"""Changing a word at a time, which passes a parser far more often than changing bytes does."""

import re

_WORD = re.compile(rb'"(?:\\.|[^"\\\n])*"|-?\d+(?:\.\d+)?|[A-Za-z_\x80-\xff][\w\x80-\xff]*|[ ]+|.', re.DOTALL)
_NUMBERS = b"0 1 2 3 -1 0.5 7 64 255 2147483648 4294967297 9223372036854775807 99999999999999999999 1e999 1e-999 -0.0"
_TEXTS = [b'""', b'"a"', b'"1"', b'"\\ud800"', b'"\\u0000"', b'"\\n\\"\'); import os #"', b'"{0}"', b'"<eps>"', b'"B-"']
_OTHERS = [
    *b'null true NaN Infinity inf nan [] {} [[]] [0] {"a":1}'.split(),
    *b"( ) [ ] , ; : - + * / ** // % @ ? _ # ' \" \\ . = < ==".split(),
    *"− “ \u00a0 \ufeff ² ٣ \u2028".encode().split(b" "),
    *(b"\n", b"\n\n", b"\t", b"\r", b" "),
]


def _kind(word):
    return (
        "number"
        if word[-1:].isdigit() and not word[:1].isalpha()
        else "text"
        if word[1:] and word[:1] == b'"'
        else ("name" if word[:1].isalpha() else "other")
    )


def mutated(content, other, random):
    """`other` is a second sample, from which words and lines are borrowed."""
    words, borrowed = _WORD.findall(content) or [b""], _WORD.findall(other) or [b""]
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at, move = random.randrange(len(words)), random.random()
        if move < 0.6:
            at = random.choice([n for n, word in enumerate(words) if _kind(word) != "other"] or [at])
            kind = _kind(words[at])
            own = [word for word in (words if random.random() < 0.7 else borrowed) if _kind(word) == kind]
            words[at] = random.choice({"number": _NUMBERS.split(), "text": _TEXTS + own}.get(kind) or own or _OTHERS)
        elif move < 0.75:
            words[at] = random.choice([*_OTHERS, *_NUMBERS.split(), *_TEXTS]) + random.choice([b"", words[at]])
        elif move < 0.85:
            words[at : at + random.choice([1, 2, 5])] = [b""]
        elif move < 0.92:
            first = random.randrange(len(borrowed))
            words[at : at + random.randrange(4)] = borrowed[first : first + random.randrange(1, 8)]
        else:
            lines = b"".join(words).split(b"\n")
            at = random.randrange(len(lines))
            lines[at : at + random.randrange(2)] = [random.choice([b"", *lines, *other.split(b"\n")])]
            words = _WORD.findall(b"\n".join(lines)) or [b""]
    return b"".join(words)
