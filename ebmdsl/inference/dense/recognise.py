"""Whether the energy is made of pairs of variables, with a product that joins most pairs of two arrays.

A *term* is the part of a rule that reads one tuple of variables, its *scope*, and has an *instance* for each turn of
its loops. An *element* is one scalar of a variable.
"""

import math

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
_ASSUMED_ELEMENTS = 256  # of a variable that sizes shape
_LEAST_SHARE_KEPT = 0.8  # of the share of all pairs that a dense product joins, when the sizes double


def recognise(graph: Graph) -> Match | None:
    """A match if each discrete variable has a fixed number of values, and matrices hold all terms that join two."""
    schema, pairs = graph.schema, [term for term in graph.terms if len(term.scope) > 1 or term.totals]
    if graph.lattice or schema.continuous or not pairs:
        return None
    if any(
        0 in field.shape or not (field.kind == "label" or isinstance(field.values, int)) for field in schema.discrete
    ):
        return None
    rank = max(sum(isinstance(extent, str) for extent in field.shape) for field in schema.discrete)
    size = round(_ASSUMED_ELEMENTS ** (1 / max(rank, 1)))
    elements = {f.name: math.prod(size if isinstance(n, str) else n for n in f.shape) for f in schema.discrete}
    if max(elements.values()) < FEWEST_NEIGHBOURS:
        return None
    products = [product for product in map(array_term, pairs) if product]
    if len(products) < len(pairs):
        return None
    dense_pairs = sum(_dense_pairs(product, size) for product in products)
    entries = sum(math.prod(elements[read.data.name] for read in product.scope) for product in products)
    return Match(takes_stencils=True, takes_arrays=True) if 0 < entries <= _MOST_ENTRIES_A_PAIR * dense_pairs else None


def _dense_pairs(product: ArrayTerm, size: int) -> int:
    """How many pairs it joins, where every size has this value; or 0 if they are few, or it forbids some.

    Search among hard constraints needs the plan for any graph.
    """
    forbids = any(part.op == Op.CONST and part.data == math.inf for part in ex.parts(product.term.body, into_lets=True))
    if forbids or product.is_masked_by_data:
        return 0
    if product.is_sized and math.prod(product.lengths(size).values()) > _MOST_ENTRIES_A_PAIR * _ASSUMED_ELEMENTS**2:
        return 0  # it reads each pair many times
    bounds = [read.data.bound for read in product.scope]
    entries = math.prod(bound.data if bound.op == Op.CONST else _ASSUMED_VALUES for bound in bounds)
    neighbours = FEWEST_NEIGHBOURS * max(product.elements_read(slot, size) for slot in range(2))
    if (pairs := product.instances(size)) < max(FEWEST_PAIRS * 4 / max(entries, 4), neighbours):
        return 0
    # A band is a large part of a small matrix, but an ever smaller part as the sizes grow.
    return (
        pairs if not product.is_sized or _share(product, size) >= _LEAST_SHARE_KEPT * _share(product, size // 2) else 0
    )


def _share(product: ArrayTerm, size: int) -> float:
    return product.instances(size) / math.prod(product.lengths(size).values())
