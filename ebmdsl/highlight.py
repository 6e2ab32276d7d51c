"""A Pygments lexer for `.ebm`. `grammars/ebm.tmLanguage.json` is the same for editors."""

from typing import Any, ClassVar

from pygments.lexer import RegexLexer, bygroups, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

# These are keywords only at the start of a line.
STATEMENTS = (
    *("model", "size", "const", "domain", "input", "output", "latent", "sparse", "param", "let", "net", "fn"),
    *("features", "factor", "forbid", "cost", "lattice", "loss", "regularizer", "node", "arc", "start", "end"),
)
CONNECTIVES = ("for", "in", "where", "over", "if", "else", "from", "to", "emits", "sets")
LOGIC = ("and", "or", "not")
TYPES = ("real", "int", "text", "features", "auto", "sequence", "spans", "tree", "projective_tree", "matching")
CONSTANTS = ("inf", "truth", "all", "wrong", "hamming")


class EbmLexer(RegexLexer):
    """Highlights `.ebm` source for Pygments."""

    name = "ebmdsl"
    aliases: ClassVar[list[str]] = ["ebm"]
    filenames: ClassVar[list[str]] = ["*.ebm"]
    tokens: ClassVar[dict[str, Any]] = {
        "root": [
            (r"#.*", Comment.Single),
            (
                r"^([^\S\n]*)(sparse)([^\S\n]+)(param)\b",
                bygroups(Whitespace, Keyword.Declaration, Whitespace, Keyword.Declaration),
            ),
            (rf"^([^\S\n]*)({'|'.join(STATEMENTS)})\b(?!\[|\s*=)", bygroups(Whitespace, Keyword.Declaration)),
            (r"\n|[^\S\n]+", Whitespace),
            (r""""(\\.|[^"\\\n])*"|'(\\.|[^'\\\n])*'""", String),
            (words(CONNECTIVES, suffix=r"\b"), Keyword),
            (words(LOGIC, suffix=r"\b"), Operator.Word),
            (words(TYPES, suffix=r"\b(?!\()"), Keyword.Type),
            (words(CONSTANTS, suffix=r"\b"), Keyword.Constant),
            (r"(\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?", Number),
            (r"[^\W\d]\w*(?=\()", Name.Function),
            (r"(\w|[^\x00-\x7f\s])+", Name),
            (r"[-+*/%@<>=!&|^~]+", Operator),
            (r"[()\[\]{},:.]", Punctuation),
        ]
    }
