"""N-best: the best configurations with distinct outputs, by partitioning each sample's set of configurations.

Each *part* of the set knows its best configuration, which has been listed, and its runner-up: the best with other
outputs, which has not. The least runner-up is listed next. An output in which it differs from its part's best then
splits that part in two.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import mixed
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome

# Takes the forbidden entries of the unary energies, the marks of the samples to solve, and a label for each variable.
# Gives each such sample's best configuration in which some output differs from its label.
RunnersUp = Callable[[Array, Array, Array], Outcome]


@dataclass(frozen=True)
class _Part:
    """A subset of one sample's configurations. `best` and `runner_up` hold a label for each variable of that sample."""

    forbidden: Array  # the labels that the subset excludes, as indices into the unary energies
    best: Array
    runner_up: Array
    energy: float  # of the runner-up


def best_distinct(task: Task, is_output: Array, count: int, latent_beta: float = math.inf) -> list[Outcome]:
    """An outcome for each rank, with the value inf where a sample has no more.

    The variables that are no outputs are summed out at `latent_beta`; for inf, they are minimised.
    """

    def runners_up(forbidden: Array, chosen: Array, avoided: Array) -> Outcome:
        return mixed.minimise_some_wrong(task.forbidding(forbidden), chosen, is_output, latent_beta, avoided)

    first, structure = mixed.minimise_some(task, is_output, latent_beta), task.structure
    return ranks_after(first, runners_up, structure.starts, structure.value_starts, is_output, count)


def ranks_after(
    first: Outcome, runners_up: RunnersUp, starts: Array, value_starts: Array, is_output: Array, count: int
) -> list[Outcome]:
    """Up to `count` ranks from `first` on. `starts` has each sample's variables, and `value_starts` their values."""
    if count == 1:
        return [first]
    ranks, spans = [first], [slice(*ends) for ends in itertools.pairwise(starts)]
    parts: list[list[_Part]] = [[] for _ in spans]
    # The new parts, whose runners-up are not known yet. Each dict is solved as one batch, and maps a sample to
    # (forbidden, best).
    fresh = [
        {n: (np.zeros(0, np.int64), first.labels[span]) for n, span in enumerate(spans) if first.values[n] < np.inf}
    ]
    while len(ranks) < count:
        last = ranks[-1]
        rank = Outcome(np.full(len(spans), np.inf), last.labels.copy(), first.bounds, last.exact, last.converged)
        rank.approximations |= last.approximations
        for batch in fresh:
            chosen, avoided = np.zeros(len(spans), bool), np.full(len(is_output), -1)
            for n, (_, best) in batch.items():
                chosen[n], avoided[spans[n]] = True, best
            entries = np.concatenate([np.zeros(0, np.int64), *(part[0] for part in batch.values())])
            found = runners_up(entries, chosen, avoided)
            rank.exact, rank.converged = (
                rank.exact & (found.exact | ~chosen),
                rank.converged & (found.converged | ~chosen),
            )
            rank.approximations |= found.approximations
            for n, (forbidden, best) in batch.items():
                if found.values[n] < np.inf:
                    parts[n].append(_Part(forbidden, best, found.labels[spans[n]].copy(), found.values[n]))
        if not any(parts):
            break
        fresh = [{}, {}]
        for n, candidates in enumerate(parts):
            if candidates:
                part = candidates.pop(int(np.argmin([part.energy for part in candidates])))
                rank.values[n], rank.labels[spans[n]] = part.energy, part.runner_up
                place = np.argmax(is_output[spans[n]] & (part.best != part.runner_up))
                values = np.arange(*value_starts[spans[n].start + place :][:2])
                is_new = values == values[part.runner_up[place]]
                fresh[0][n] = np.append(part.forbidden, values[is_new]), part.best
                fresh[1][n] = np.append(part.forbidden, values[~is_new]), part.runner_up
        ranks.append(rank)
    return ranks
