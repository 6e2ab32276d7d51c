"""Whether the energy is made of pairs of variables, with a product that joins most pairs of two arrays.

A *term* is the part of a rule that reads one tuple of variables, its *scope*, and has an *instance* for each turn of
its loops. An *element* is one scalar of a variable.
"""

import math
from collections.abc import Mapping

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.array_terms import ArrayTerm, array_term
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.inference.recognition import Match

# A product is dense if its tables have as many entries as so many pairs of bits, and it has so many pairs for each
# element, which is more than a chain can have. Smaller ones are as quick when their pairs are listed.
FEWEST_PAIRS, FEWEST_NEIGHBOURS = 512, 10
# The matrices may have this many entries for each pair of the dense products.
_MOST_ENTRIES_A_PAIR = 16
_ASSUMED_VALUES = 16  # of an auto domain


def recognise(graph: Graph) -> Match | None:
    """A match if the discrete variables have constant shapes, and matrices hold all terms that join two."""
    schema, pairs = graph.schema, [term for term in graph.terms if len(term.scope) > 1 or term.totals]
    if graph.lattice or schema.continuous or not pairs:
        return None
    elements = {}
    for field in schema.discrete:
        lengths = [extent for extent in field.shape if isinstance(extent, int)]
        if (
            len(lengths) < len(field.shape)
            or 0 in lengths
            or not (field.kind == "label" or isinstance(field.values, int))
        ):
            return None
        elements[field.name] = math.prod(lengths)
    if max(elements.values()) < FEWEST_NEIGHBOURS:
        return None
    products = [product for product in map(array_term, pairs) if product]
    if len(products) < len(pairs):
        return None
    dense_pairs = sum(product.instances for product in products if _is_dense(product))
    entries = sum(_entries(product, elements) for product in products)
    return Match(takes_stencils=True, takes_arrays=True) if 0 < entries <= _MOST_ENTRIES_A_PAIR * dense_pairs else None


def _is_dense(product: ArrayTerm) -> bool:
    """Whether it joins many pairs, and forbids none: search among hard constraints needs the plan for any graph."""
    forbids = any(part.op == Op.CONST and part.data == math.inf for part in ex.parts(product.term.body, into_lets=True))
    bounds = [read.data.bound for read in product.scope]
    entries = math.prod(bound.data if bound.op == Op.CONST else _ASSUMED_VALUES for bound in bounds)
    fewest = max(FEWEST_PAIRS * 4 / max(entries, 4), FEWEST_NEIGHBOURS * max(map(product.elements_read, range(2))))
    return not forbids and not product.is_masked_by_data and product.instances >= fewest


def _entries(product: ArrayTerm, elements: Mapping[str, int]) -> int:
    return math.prod(elements[read.data.name] for read in product.scope)
