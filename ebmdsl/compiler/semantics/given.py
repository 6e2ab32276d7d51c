"""The values of constants that are given from outside the source."""

import os
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.foreign import own_array
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.data.sparse_matrix import SparseMatrix, is_scipy_sparse
from ebmdsl.errors import Source, UsageError, warn


def given_constants(constants: Mapping[str, Any], source: Source) -> dict[str, Constant]:
    """A copy of each value, as a look-up table, a sparse matrix or an array. Raises `UsageError` otherwise.

    A path stands for its file's content, as does a string for a constant that `source` declares to be a map.
    """
    if not isinstance(constants, Mapping):
        raise UsageError(f"consts maps names to values; it cannot be {constants!r}")
    kinds = _table_kinds(source) if any(isinstance(value, str | os.PathLike) for value in constants.values()) else {}
    found = {}
    for name, value in constants.items():
        if isinstance(value, str) and kinds.get(name) in ("set", "text_set"):
            _check_single_text(name, value)
        elif isinstance(value, os.PathLike) or (isinstance(value, str) and name in kinds):
            from ebmdsl.data.formats.by_suffix import read_constant

            value = read_constant(value, kinds.get(name))
        found[name] = _as_constant(name, value)
    return found


def _check_single_text(name: str, text: str) -> None:
    """`in` searches a single text for a substring, so a file's name would silently give a set with no entries."""
    problem = f"the constant '{name}' is given the single text {text!r:.80}, in which 'in' finds substrings"
    for_file = f"to read a file, write --set {name}=@FILE, or in Python give a pathlib.Path"
    if os.path.isfile(text):  # noqa: PTH113, since Path.is_file raises for a long text
        raise UsageError(f"{problem}; {for_file}")
    warn(f'{problem}; {for_file}. If substrings are meant, declare it as const {name} = ""')


def _table_kinds(source: Source) -> dict[str, str]:
    """What each look-up table holds, as `read_constant` names it. A set is a list that `in` searches."""
    from ebmdsl.compiler.syntax import tree
    from ebmdsl.compiler.syntax.parser import parse_model

    statements = parse_model(source).statements
    searched = set()
    pending: list[tree.Node] = list(statements)
    while pending:
        node = pending.pop()
        pending += node.children()
        if isinstance(node, tree.Binary) and node.operator in ("in", "not in") and isinstance(node.right, tree.Name):
            searched.add(node.right.text)
    kinds = {}
    for node in statements:
        if not isinstance(node, tree.Const):
            continue
        if node.type is not None:
            is_vector = isinstance(node.type, tree.Subscript)
            word = node.type.span.text
            kinds[node.name.text] = "vector" if is_vector else word if word in ("int", "real") else "text"
        elif node.name.text in searched and isinstance(node.value, tree.Collection | None):
            first = node.value.items[0] if node.value and node.value.items else None
            is_text = isinstance(first, tree.Literal) and isinstance(first.value, str)
            kinds[node.name.text] = "text_set" if is_text else "set"
    return kinds


def _as_constant(name: str, value: Any) -> Constant:
    if isinstance(value, LookupTable | SparseMatrix):
        return value
    if is_scipy_sparse(value):
        return _as_sparse(name, value) if value.ndim == 2 else _as_array(name, value.toarray())
    if isinstance(value, Mapping):
        return _as_table(name, value)
    if isinstance(value, Set) and all(isinstance(member, str) for member in value):
        return np.array(sorted(value), str)
    return _as_array(name, value)


def _as_sparse(name: str, matrix: Any) -> SparseMatrix:
    rows, columns = map(int, matrix.shape)
    if rows * columns >= 2**62:
        raise UsageError(f"the constant '{name}' has too many rows and columns; their product must be below 2**62")
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    places = entries.row.astype(np.int64) * columns + entries.col
    order = np.argsort(places)
    return SparseMatrix((rows, columns), places[order], _as_array(name, entries.data[order]))


def _as_table(name: str, entries: Mapping[Any, Any]) -> LookupTable:
    if not entries or not all(isinstance(key, str) for key in entries):
        raise UsageError(f"a table for the constant '{name}' needs one or more keys, which are all strings")
    keys, values = list(map(str, entries)), list(entries.values())
    if all(isinstance(value, str) for value in values):
        return LookupTable.of(keys, list(map(str, values)))
    numbers = _as_array(name, values)
    if numbers.dtype.kind == "U" or not np.isfinite(numbers).all():
        raise UsageError(f"the values for the constant '{name}' must be all strings, or all finite numbers or vectors")
    is_single = all(getattr(value, "dtype", None) == np.float32 for value in values)
    return LookupTable(keys, numbers.astype(np.float32) if is_single else numbers)


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.array(to_host(own_array(value, f"the constant '{name}'")))
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "biufU" or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise UsageError(f"the constant '{name}' takes a number, text, or a rectangular list of them, without NaN")
    if array.dtype.kind == "U":
        return array
    with np.errstate(over="ignore"):  # from a long double
        return array.astype(np.float64 if array.dtype.kind == "f" or array.max(initial=0) > 2**62 else np.int64)
