"""Every tree and every matching, listed straight from the definitions."""

import functools
import itertools

import numpy as np

TREES = ["tree", "tree(multiroot = 1)", "projective_tree", "projective_tree(multiroot = 1)"]


def _ancestors(heads, word):
    found = []
    while word and word not in found:
        found.append(word)
        word = heads[word - 1]
    return [*found, word]


def is_tree(heads, kind):
    """Projective: every word between the two ends of an arc descends from its head."""
    lines = [_ancestors(heads, word) for word in range(1, len(heads) + 1)]
    if any(line[-1] for line in lines) or (list(heads).count(0) > 1 and "multiroot" not in kind):
        return False
    between = (
        (head, other) for word, head in enumerate(heads, 1) for other in range(min(word, head) + 1, max(word, head))
    )
    return "projective" not in kind or all(head in lines[other - 1] for head, other in between)


@functools.cache
def listed(kind, items, columns):
    """[configurations, items]: the column of each item. `kind` is the type as it is declared."""
    if kind.startswith("matching"):
        found = list(itertools.permutations(range(columns), items))
    else:
        found = [heads for heads in itertools.product(range(columns), repeat=items) if is_tree(heads, kind)]
    return np.array(found, np.int64).reshape(len(found), items)


def scorer(kind):
    """The source of a model whose energies are its input; inf where `barred` is 1."""
    columns = "M" if kind.startswith("matching") else "T + 1"
    return f"""size T{", M" if columns == "M" else ""}
input score[T, {columns}] : real
input barred[T, {columns}] : 2
output y[T] : {kind}
param w = 1
factor arc for t in T: w * score[t, y[t]]
forbid bar for t in T: barred[t, y[t]]
loss nll()"""


def as_sample(energies):
    """For `scorer`."""
    return {"score": np.where(energies < np.inf, energies, 0), "barred": (energies == np.inf).astype(int)}
