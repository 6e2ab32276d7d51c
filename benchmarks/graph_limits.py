"""How near the kernels for general graphs come to one core's limits."""

import math

import numpy as np

from benchmarks import stereo
from benchmarks.machine import least_cpu_seconds, near_limit, store_for
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import Question
from ebmdsl.inference.graph.wiring import Group, Wiring
from ebmdsl.inference.layout import Table
from ebmdsl.inference.stencils import Listing

FLOAT = np.dtype(np.float32)
# For each label of a truncated linear message: 1 to find the least, 3 for the neighbours, and 2 to lower and cap it.
MESSAGE_OPERATIONS = 6


def grid(own, table):
    """The kernels, and a grid with these energies for each cell and one table for all neighbours."""
    height, width, labels = own.shape
    cells, kernels = np.arange(height * width).reshape(height, width), choose_kernels("c", FLOAT)
    sides = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    pairs = np.concatenate([np.stack(side, -1).reshape(-1, 2) for side in sides])
    groups = [
        Group(Listing(np.zeros(cells.size, np.int64), cells.reshape(-1, 1)), (labels,), shared=False),
        Group(Listing(np.zeros(len(pairs), np.int64), pairs), table.shape, shared=True),
    ]
    wiring = Wiring(np.array([0, cells.size]), np.full(cells.size, labels), groups)
    return graph_kernels(kernels), wiring.graphs([Table(own.reshape(-1, labels)), Table(table)], FLOAT, kernels)


def sweeps(data):
    costs = stereo.match_costs(**stereo.read_pair(data))
    kernels, graphs = grid(costs, stereo.SMOOTHNESS)
    own, pairs = costs.size, len(graphs.structure.table_at) * len(stereo.LEVELS)  # entries, at a row for each
    free, active = np.full(len(graphs.structure.counts), -1, np.int32), np.ones(1, bool)

    def rows(name, seconds, operations, held, moved):
        yield near_limit(f"{name}, by arithmetic", seconds, operations, "add/min")
        yield near_limit(f"{name}, by rows read and written", seconds, 4 * moved, store_for(4 * held))

    dual, beliefs = (kernels.sweeper(graphs, free, active) for _ in range(2))
    seconds = least_cpu_seconds(lambda: dual.tighten(active))
    # Each way, a pair's row is added to two beliefs, taken out of one's share, and sent on.
    operations = 2 * pairs * (2 + 2 + MESSAGE_OPERATIONS)
    yield from rows("A TRW-S iteration on Tsukuba", seconds, operations, own + pairs, 2 * (own + 2 * pairs))
    seconds = least_cpu_seconds(lambda: beliefs.propagate(active, math.inf, 0.5, True, np.ones(1)))
    # A message is also taken out of a belief, compared with the old one, damped, and added to a belief.
    operations = 2 * pairs * (1 + MESSAGE_OPERATIONS + 5 + 2 + 1)
    yield from rows("A loopy iteration on Tsukuba", seconds, operations, 2 * own + 2 * pairs, 3 * own + 4 * pairs)


def elimination():
    random = np.random.default_rng(0)
    kernels, graphs = grid(random.normal(size=(16, 40, 2)), random.normal(size=(2, 2)))
    free = np.full(len(graphs.structure.counts), -1, np.int32)
    (plan,) = Planner(graphs.structure, kernels).plans(free < 0, None, np.ones(1, bool), 2.0**28)
    question, name = Question([plan], free), "Min-sum elimination of a binary 16 x 40 grid"
    seconds = least_cpu_seconds(lambda: kernels.eliminate(graphs, question, math.inf, math.inf, False))
    yield near_limit(f"{name}, by arithmetic", seconds, 2 * plan.steps, "add/min")  # the least that a step takes
    # Memory is recycled, so about two messages are held at a time.
    yield near_limit(f"{name}, by messages written and read", seconds, 8 * plan.entries, store_for(8 * 2**plan.width))


def graph_limits(data, threads):
    """Always on one thread."""
    yield from sweeps(data)
    yield from elimination()
