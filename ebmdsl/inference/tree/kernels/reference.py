"""Chu-Liu-Edmonds and the matrix-tree theorem in NumPy. chu_liu_edmonds.h and matrix_tree.h explain the methods.

Row m of a sample's matrix is word m + 1, and column h its arc from the head h, where 0 is the root.
"""

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_minimum
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.trees import TreeKernels


class ReferenceTreeKernels(TreeKernels):
    """All its sums are in log space."""

    def best(self, matrices: Matrices, is_multiroot: bool) -> tuple[Array, Array]:
        values, heads = np.full(matrices.samples, np.inf), np.zeros(len(matrices.energies), np.int64)
        for sample in range(matrices.samples):
            energies = matrices.matrix(sample)
            if (found := _best_heads(energies, is_multiroot)) is not None:
                values[sample], heads[matrices.rows(sample)] = energies[np.arange(len(found)), found].sum(), found
        return values, heads

    def log_sums(self, matrices: Matrices, is_multiroot: bool, wants_marginals: bool) -> tuple[Array, Array | None]:
        values, marginals = np.zeros(matrices.samples), np.zeros_like(matrices.energies) if wants_marginals else None
        for samples, rows, energies in matrices.stacks():
            factors, pivots = _eliminated(energies, is_multiroot)
            values[samples] = pivots.sum(1)
            if marginals is not None:
                found = np.exp(-np.maximum(energies + _gradient(factors, pivots, is_multiroot), 0))
                marginals[rows, : energies.shape[2]] = found
        return values, marginals


def _best_heads(energies: Array, is_multiroot: bool) -> Array | None:
    """The heads of a best tree; None if there is no tree. A node is a word, or a cycle of nodes."""
    words = len(energies)
    costs, heads, paid, cycles = list(energies), dict[int, int](), {}, {}
    owners = np.arange(-1, words)  # for each column, the outermost node that holds it
    for start in range(words):
        node, path = start, []
        while node >= 0 and node not in heads:
            check_cancelled()
            outside = np.where(owners == node, np.inf, costs[node])
            skipped = int(not is_multiroot and outside[1:].min() < np.inf)
            heads[node] = head = skipped + int(outside[skipped:].argmin())
            paid[node] = outside[head]
            if paid[node] == np.inf:
                return None
            path.append(node)
            if (node := int(owners[head])) in path:
                path, members = path[: path.index(node)], path[path.index(node) :]
                node = len(costs)
                cycles[node], owners[np.isin(owners, members)] = members, node
                costs.append(np.min([costs[member] - paid[member] for member in members], 0))
    for node, members in reversed(cycles.items()):
        heads[members[np.argmin([costs[member][heads[node]] - paid[member] for member in members])]] = heads[node]
    found = np.array([heads[word] for word in range(words)], np.int64)
    return found if is_multiroot or np.count_nonzero(found == 0) <= 1 else None


def _eliminated(energies: Array, is_multiroot: bool) -> tuple[Array, Array]:
    """The factors of the elimination and its pivots [samples, words], all as energies."""
    factors, pivots = energies.copy(), np.zeros(energies.shape[:2])
    for k in reversed(range(energies.shape[1])):
        check_cancelled()
        heads, remaining = factors[:, k, : k + 1], factors[:, :k, : k + 1]
        pivots[:, k] = soft_minimum(heads[:, int(k and not is_multiroot) :], 1, 1)
        heads -= pivots[:, k, None]
        remaining[:] = -np.logaddexp(-remaining, -factors[:, :k, k + 1, None] - heads[:, None])
    return factors, pivots


def _gradient(factors: Array, pivots: Array, is_multiroot: bool) -> Array:
    """Minus the logarithm of the gradient of log Z for each arc's unnormalised probability."""
    gradient = np.full_like(factors, np.inf)
    gradient[:, 0, 0] = -pivots[:, 0]
    for k in range(1, factors.shape[1]):
        check_cancelled()
        heads, known = factors[:, k, : k + 1], gradient[:, :k, : k + 1]
        gradient[:, :k, k + 1] = soft_minimum(known + heads[:, None], 1, 2)
        through = soft_minimum(known + factors[:, :k, k + 1, None], 1, 1)
        passed = np.exp(-through - heads)
        first = int(not is_multiroot)
        marginals = passed[:, first:] + (1 - passed.sum(1, keepdims=True)) * np.exp(-heads[:, first:])
        is_taken = marginals > 1e-300
        through[:, first:] = np.where(is_taken, -np.log(np.where(is_taken, marginals, 1)) - heads[:, first:], np.inf)
        gradient[:, k, : k + 1] = through - pivots[:, k, None]
    return gradient
