"""Writing a network from a BIF or UAI file as the text of a model, whose parameters start at the file's tables."""

import itertools
import json
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.formats.factors import FactorList

# The words that a variable may not hide, since the model uses them or the grammar would misread them.
_RESERVED = "conditional log logsumexp nll inf not and or if else for in over where"
_CONDITIONAL = """
# The energy of a value, given a row of logarithms. It normalises the row, so training keeps each row a distribution.
fn conditional(row, value) = logsumexp(row) - row[value]"""


def identifiers(names: Sequence[str], taken: set[str]) -> list[str]:
    """A distinct name of the language for each of these, which is itself where that is possible. It adds to `taken`."""
    kept = {name for name in names if _as_identifier(name) == name} - taken
    taken |= kept
    found = []
    for name in names:
        candidate = _as_identifier(name)
        while name not in kept and candidate in taken:
            candidate += "_"
        taken.add(candidate)
        found.append(candidate)
    return found


def model_name(title: str) -> str:
    """A valid name for a `model` statement, which is the title itself where that is possible."""
    return "not_" if title == "not" else _as_identifier(title)


def _as_identifier(name: str) -> str:
    plain = "".join(c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFC", name))
    return plain if plain.isidentifier() else f"_{plain}"


def _quoted(text: str) -> str:
    """The text as a literal of the language, with nothing in it that could end a line."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


class NetworkSource:
    """The model of a network. `variables` has their names in it, in the network's order."""

    def __init__(self, network: FactorList, title: str) -> None:
        self._network, self._title = network, title
        taken = set(_RESERVED.split())
        self.variables = identifiers(network.names or [f"x{n}" for n in range(len(network.counts))], taken)
        states = identifiers([f"{name}_states" for name in self.variables], taken)
        self._types = states if network.states else list(map(str, network.counts))
        self.is_bayesian = network.is_bayesian
        factors = [self.variables[child] for child in network.children] if self.is_bayesian else None
        self._factors = factors or [f"f{n}" for n in range(len(network.scopes))]
        self._tables = identifiers([f"{name}_table" for name in self._factors], taken)

    def __str__(self) -> str:
        network = self._network
        name = model_name(self._title)
        if self.is_bayesian:
            lines = ["# A Bayesian network. Each table has a row of probabilities for each setting of the parents."]
            lines += [f"model {name}", _CONDITIONAL]
            for factor in sorted(range(len(network.scopes)), key=network.children.__getitem__):
                lines += ["", *self._variable(network.children[factor]), *self._conditional(factor)]
        else:
            lines = ["# A Markov network. Each table holds energies: minus the logarithms of the file's weights."]
            lines += [f"model {name}", "", *(line for n in range(len(network.counts)) for line in self._variable(n))]
            lines += (line for factor in range(len(network.scopes)) for line in ("", *self._potential(factor)))
        return "\n".join([*lines, "", "loss nll()", ""])

    def _variable(self, number: int) -> Iterator[str]:
        network, name, type = self._network, self.variables[number], self._types[number]
        if network.states:
            yield f"domain {type} = {{{', '.join(map(_quoted, network.states[number]))}}}"
        is_renamed = network.names and network.names[number] != name
        yield f"output {name} : {type}" + (f"  # {_quoted(network.names[number])} in the file" if is_renamed else "")

    def _conditional(self, factor: int) -> Iterator[str]:
        parents, table = self._network.conditional(factor)
        child, name = self._network.children[factor], self._tables[factor]
        yield f"{self._parameter(name, [*parents, child])} = log({self._rows(np.exp(-table), parents)})"
        row = self._subscripted(name, parents)
        yield f"factor {self._factors[factor]}: conditional({row}, {self.variables[child]})"

    def _potential(self, factor: int) -> Iterator[str]:
        scope, name = self._network.scopes[factor], self._tables[factor]
        yield f"{self._parameter(name, scope)} = {self._rows(self._network.tables[factor], scope[:-1])}"
        yield f"factor {self._factors[factor]}: {self._subscripted(name, scope)}"

    def _parameter(self, name: str, scope: Sequence[int]) -> str:
        return f"param {name}" + (f"[{', '.join(self._types[v] for v in scope)}]" if scope else "")

    def _subscripted(self, name: str, scope: Sequence[int]) -> str:
        return name + (f"[{', '.join(self.variables[v] for v in scope)}]" if scope else "")

    def _rows(self, table: Array, outer: Sequence[int]) -> str:
        """Nested lists, with a line for each row and a comment that gives its values of the `outer` variables."""
        rows = [
            ", ".join(f"{number + 0.0:.12g}" for number in row) for row in table.reshape(-1, *table.shape[-1:] or (1,))
        ]
        if not outer:
            return f"[{rows[0]}]" if table.ndim else rows[0]
        lines, shape, network = [], table.shape[:-1], self._network
        for row, place in zip(rows, itertools.product(*map(range, shape)), strict=True):
            opened = 1 + len(list(itertools.takewhile(lambda at: at == 0, reversed(place[1:]))))
            to_go = [length - 1 - at for at, length in zip(place, shape, strict=True)]
            closed = 1 + len(list(itertools.takewhile(lambda left: left == 0, reversed(to_go[1:]))))
            states = (
                f"{self.variables[v]} = {_quoted(network.states[v][at]) if network.states else at}"
                for v, at in zip(outer, place, strict=True)
            )
            lines.append((f"{'[' * opened:>{len(shape) + 2}}{row}{']' * closed},", ", ".join(states)))
        width = max(len(code) for code, _ in lines)
        return "\n".join(["[", *(f"{code:<{width}}  # {comment}" for code, comment in lines), "]"])
