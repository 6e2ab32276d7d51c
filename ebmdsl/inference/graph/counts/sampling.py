"""Random configurations of one sample of a `CountGraph`: exact on a forest, and otherwise from Markov chains.

A change of one variable breaks a hard count or a parity. So a chain may pass through forbidden totals, at a penalty for
their distance from an allowed one, and then mostly proposes to change a variable of a broken factor. This *excursion*
ends once no factor is broken, and is undone if it grows too long. It counts as one step. A reversible chain that is
watched only on a set of states keeps its distribution on that set, so the penalty affects only how well it mixes.
"""

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.agreement import chains_agree
from ebmdsl.inference.graph import gibbs
from ebmdsl.inference.graph.counts import estimates, ordered_statistics
from ebmdsl.inference.graph.counts.diagrams import layers_of
from ebmdsl.inference.graph.counts.interface import Chain
from ebmdsl.inference.graph.counts.kernels import propagation_kernel, sequential_kernels
from ebmdsl.inference.graph.counts.propagation import Samples
from ebmdsl.inference.graph.counts.queries import Queries
from ebmdsl.inference.graph.kernels.interface import Search
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

NAME = "Markov chains that keep each sum's total"
_FIRST_PENALTY, _CHECKS = 4.0, 25  # the second half of the burn-in counts the labels so often, to compare the chains


def draw(queries: Queries, sample: Samples, beta: float, count: int, random: np.random.Generator) -> Outcome:
    """An outcome with a row for each draw of the only sample."""
    graph = sample.graph
    if graph.is_forest:
        labels = sample.exact_beliefs(propagation_kernel(queries.backend), beta).drawn(count, random)
        outcome = Outcome.exactly(estimates.energies_of(graph, sample.energies, labels), labels)
    else:
        outcome = _by_chains(queries, sample, beta, count, random)
    outcome.bounds[:] = -np.inf
    return outcome


def _start(queries: Queries, sample: Samples, costs: Array) -> tuple[Search, Array]:
    """Allowed labels, near those of least cost."""
    none = np.zeros(len(sample.graph.counts), np.int32)
    if sample.floor(0) == np.inf:  # a constant may forbid everything
        return Search.NONE_EXISTS, none
    if sample.is_hard_code and len(sample.graph.table_at) <= ordered_statistics.MOST_CHECKS:
        is_open = (costs.reshape(-1, 2) < np.inf).any(1).all()
        found = sample.codeword_near(0, costs) if is_open else None
        return (Search.NONE_EXISTS, none) if found is None else (Search.FOUND, found)
    decomposition = queries.decomposition(sample, 0, np.inf)
    return decomposition.search(costs) if decomposition else (Search.GAVE_UP, none)


def _by_chains(queries: Queries, sample: Samples, beta: float, count: int, random: np.random.Generator) -> Outcome:
    """Each chain starts near its own draw from the marginals of belief propagation."""
    graph, options, layers = sample.graph, queries.options, layers_of(sample.graph)
    kernels, size = sequential_kernels(queries.backend), len(graph.counts)
    energies = sample.energies[0].astype(np.float64)
    beliefs = Queries(Inference(memory=options.memory), queries.backend).propagate(sample, beta).beliefs
    assert beliefs is not None
    is_named = options.method == "gibbs"
    sweeps = (is_named and options.iterations) or gibbs.SWEEPS
    chains = (is_named and options.draws) or min(max(count, gibbs.FEWEST_CHAINS), gibbs.MOST_CHAINS)
    tuning, gap = (max(1, round(share * sweeps)) * size for share in (gibbs.BURN_IN / 2, gibbs.THINNING))
    outcome = Outcome.unknown(count, np.zeros((count, size), np.int32))
    longest = 64 + 4 * int(np.diff(graph.slot_starts).max())  # enough to try each variable of a broken factor
    frequencies, first, is_scattered = np.zeros((chains, len(beliefs[0]))), None, True
    for number in range(chains):
        if is_scattered:
            result, labels = _start(queries, sample, beliefs[0] - random.gumbel(0, 1 / beta, len(beliefs[0])))
            is_scattered = result == Search.FOUND
        if first is None and not is_scattered:
            outcome.exact[:] = outcome.converged[:] = result != Search.GAVE_UP
            return outcome
        first = labels.copy() if first is None else first
        chain = Chain(beta, longest, np.array([_FIRST_PENALTY]), labels if is_scattered else first.copy())
        rows = outcome.labels[number::chains]  # the chains take turns, so that any run of draws comes from many
        for stage, steps in enumerate([tuning, *[-(-tuning // _CHECKS)] * _CHECKS, *[gap] * len(rows)]):
            kernels.metropolis(layers, energies, chain, int(random.integers(2**63)), steps, is_tuning=not stage)
            frequencies[number, graph.value_starts[:-1] + chain.labels] += bool(stage)
            if stage > _CHECKS:
                rows[stage - _CHECKS - 1] = chain.labels
        frequencies[number] /= _CHECKS + len(rows)
    between, within = frequencies.var(0) * chains / max(chains - 1, 1), (frequencies * (1 - frequencies)).mean(0)
    outcome.converged[:] = is_scattered and chains_agree(between, within, chains, np.zeros(len(within), np.int64), 1)[0]
    outcome.values = estimates.energies_of(graph, sample.energies, outcome.labels)
    return outcome
