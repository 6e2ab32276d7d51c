"""Markov networks as UAI text, and as tasks for the solver."""

import numpy as np

import ebmdsl
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.graph.wiring import Group, Wiring
from ebmdsl.inference.layout import Table
from ebmdsl.inference.stencils import Listing


def network(tmp_path, text, name="m.uai", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ebmdsl.load_network(tmp_path / name, **options)


def uai_text(counts, factors):
    """A factor is its scope and its table of weights."""
    lines = [[len(counts), *counts], [len(factors)], *([len(scope), *scope] for scope, _ in factors)]
    lines += [[np.size(table), *np.ravel(table).tolist()] for _, table in factors]
    return "MARKOV\n" + "\n".join(" ".join(map(str, line)) for line in lines)


def spin_glass(side, seed=0):
    """On a torus."""
    random, cells = np.random.default_rng(seed), np.arange(side * side).reshape(side, side)
    pairs = [pair for axis in (0, 1) for pair in zip(cells.flat, np.roll(cells, 1, axis).flat, strict=True)]
    tables = [[w, 1 / w, 1 / w, w] for w in np.exp(random.normal(size=len(pairs)))]
    return uai_text([2] * cells.size, list(zip(pairs, tables, strict=True)))


def dense_task(seed, backend, dtype, scale=1, hard=0, count=2):
    """`count` graphs with messages of thousands of entries, each with a clamped variable. A share `hard` is inf."""
    random, kernels = np.random.default_rng(seed), choose_kernels(backend, np.dtype(dtype))
    samples = [random.choice(kinds, size) for kinds, size in [([2], 17), ([2, 3, 5], 10)][-count:]]
    counts, starts, groups, tables = np.concatenate(samples), np.cumsum([0, *map(len, samples)]), [], []
    for sample, arity in [(sample, arity) for sample in range(count) for arity in [1] * 5 + [2] * 20 + [3] * 15]:
        scope = random.choice(np.arange(*starts[sample : sample + 2]), arity, replace=False)
        groups.append(Group(Listing(np.array([sample]), scope[None]), shape := tuple(counts[scope]), False))
        energies = np.where(random.random(shape) < hard, np.inf, scale * random.normal(size=shape))
        tables.append(Table(energies[None].astype(dtype)))
    graphs, kernels = Wiring(starts, counts, groups).graphs(tables, np.dtype(dtype), kernels), graph_kernels(kernels)
    fixed = np.where(np.isin(np.arange(len(counts)), [3, 20]), 1, -1).astype(np.int32)
    return Task(graphs, kernels, Planner(graphs.structure, kernels), ebmdsl.Inference(), str, fixed, fixed < -1)
