"""Writing one sample's factor graph as a UAI file, for other solvers.

The graph may have auxiliary variables beside the model's own. These *running totals* hold the partial sums of a long
sum of variables, so that a factor on that sum becomes a chain of small factors.
"""

from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.data.formats import uai
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.errors import UsageError, warn
from ebmdsl.inference.graph.solver import GraphSolver
from ebmdsl.inference.layout import FactorTables


def write_uai(energy: FactorTables, path: files.PathLike, clamp: bool) -> dict[str, Any]:
    """Writes the graph of the one sample in `energy`, and with `clamp` its given labels as PATH.evid.

    Variables are numbered as declared, each array row-major, and the running totals follow them. Returns a dict with
    the paths ("output" and "evidence"), each variable's half-open range of numbers ("variables"), and "shift". That is
    the constant which the file leaves out: a configuration's energy is the shift minus the log of the product of the
    file's tables.
    """
    if clamp and energy.layout.has_sets:
        raise UsageError(f"{path}: a file of evidence cannot hold a label that is a set")
    solver, layout = GraphSolver.of(energy), energy.layout
    graphs, structure = solver.task.graphs.on_host, solver.task.structure
    fields = layout.batch.vocabulary.schema.with_role("output", "latent")
    named = {field.name: solver.variables[layout.positions[field.name]] for field in fields}
    # `order` lists the solver's variables in the file's order, and `numbers` is its inverse.
    order = np.concatenate([*named.values(), np.flatnonzero(solver.task.is_running_total)])
    numbers, factors = np.argsort(order), range(len(structure.table_at))
    scopes = [*([n] for n in range(len(order))), *(numbers[structure.scope(f)].tolist() for f in factors)]
    tables = [
        *(graphs.energies[graphs.unary_entries(v)].astype(np.float64) for v in order),
        *map(graphs.table, factors),
    ]
    # `offsets[0]` is the sum of the sample's terms that read no variable. It goes into the shift, unless it is inf:
    # then a factor with an empty scope forbids every configuration.
    is_forbidden = bool(solver.offsets[0] == np.inf)
    if is_forbidden:
        scopes, tables = [*scopes, []], [*tables, np.array(np.inf)]
    text, shift = uai.write(FactorList(structure.counts[order].tolist(), scopes, tables))
    files.write_atomically(path, text.encode())
    if any(np.ptp(t[t < np.inf]) > uai.LARGEST_PLAIN_ENERGY for t in tables if t.min() < np.inf):
        warn(f"{path}: some weights are below 1e-304; ebmdsl reads them in full, but other tools may take them for 0")
    ends = np.cumsum([len(variables) for variables in named.values()]).tolist()
    result: dict[str, Any] = {
        "output": str(path),
        "shift": shift + (0 if is_forbidden else float(solver.offsets[0])),
        "variables": {name: [end - len(named[name]), end] for name, end in zip(named, ends, strict=True)},
    }
    if clamp:
        given = solver.given[order]
        evidence = {v: int(given[v]) for v in np.flatnonzero(given >= 0).tolist()}
        result["evidence"] = f"{path}.evid"
        files.write_atomically(result["evidence"], uai.write_evidence(evidence).encode())
    return result
