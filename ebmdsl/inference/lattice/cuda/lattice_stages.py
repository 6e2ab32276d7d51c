"""Which cells of a lattice a CUDA thread block can work on at once.

A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every step,
and closing states only at the last. An arc's `back` is how many steps earlier its source lies.

A *stage* is a run of states with no arc between them within a step. A *front* is the cells between two barriers. In
general it is one stage at one step. But if each arc's source is fewer than `back` stages after its target, all the
running stages go together as a *wavefront*, each a step behind the one before. Time warping of T steps and S states
then takes T + S fronts, and not T * S.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends.cuda.device import WARP
from ebmdsl.backends.cuda.runs import once_for_each, segment_ids
from ebmdsl.backends.interface import Array
from ebmdsl.inference.lattice.kernels.interface import Automata

_MOST_THREADS = 512  # lattice_passes.cuh has the same
_ARCS_A_THREAD = 4  # in sizing a block, a thread is wanted for each state, or for this many arcs if that gives more


class Stages(NamedTuple):
    """The stages of all automata, numbered across them.

    An automaton's first state is a stage that is never run, and that `firsts`, `running` and `counts` leave out.
    """

    starts: Array  # int64 [stages + 1]: the first state of each
    of_states: Array  # int64 [states + 1]: the stage of each
    firsts: Array  # [automata], like all below: the number of its first stage
    running: Array  # how many of its stages are of running states
    counts: Array  # how many stages it has
    allows_wavefront: Array
    widest_stage: Array  # the most threads that one of its stages can use
    widest_wavefront: Array  # the threads that all its running stages together can use

    def threads(self, automaton_of: Array, is_wavefront: Array) -> int:
        """The size of a block that suits the widest front of these samples."""
        widths = np.where(is_wavefront, self.widest_wavefront[automaton_of], self.widest_stage[automaton_of])
        return min(_MOST_THREADS, -(-int(widths.max(initial=1)) // WARP) * WARP)


@once_for_each
def stages_of(automata: Automata) -> Stages:
    """Cuts the states of each automaton into stages, and finds whether they can run as a wavefront."""
    firsts, backs = automata.state_starts[:-1], automata.backs
    closing, targets = firsts + automata.running, segment_ids(automata.arc_starts)
    of_arcs = segment_ids(automata.state_starts)[targets]
    is_inner = automata.sources > 0  # the first state's values are known from the outset

    # A stage starts at each topological level, but a level with no arc from its own step joins the one before.
    is_cut = np.append(True, automata.levels[1:] != automata.levels[:-1])
    levels = np.cumsum(is_cut)
    waits = np.zeros(len(levels) + 1, bool)
    waits[levels[targets[is_inner & (backs == 0)]]] = True
    is_cut = np.append(is_cut & waits[levels], True)
    is_cut[firsts] = is_cut[firsts + 1] = is_cut[closing] = True
    starts, of_states = np.flatnonzero(is_cut), np.cumsum(is_cut) - 1

    is_ahead = of_states[firsts[of_arcs] + automata.sources] - of_states[targets] >= backs
    allows_wavefront = np.bincount(of_arcs[is_ahead], minlength=len(firsts)) == 0

    def width(first: Array, stop: Array) -> Array:
        """How many threads the states from `first` to `stop` can use."""
        arcs = automata.arc_starts[stop] - automata.arc_starts[first]
        return np.asarray(np.maximum(stop - first, arcs // _ARCS_A_THREAD))

    first_stages = of_states[firsts] + 1
    counts = of_states[closing] - first_stages, of_states[automata.state_starts[1:]] - first_stages
    widest = np.maximum.reduceat(width(starts[:-1], starts[1:]), first_stages - 1)
    return Stages(starts, of_states, first_stages, *counts, allows_wavefront, widest, width(firsts + 1, closing))
