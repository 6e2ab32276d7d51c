"""`ebmdsl solve`: inference on a Markov or Bayesian network in a file.

The tasks are those of the UAI competitions: the partition function (PR), marginals (MAR), the best assignment (MAP or
MPE), and marginal MAP (MMAP).
"""

import itertools
import math
import sys
from pathlib import Path
from typing import Annotated, Any

from ebmdsl.cli import options
from ebmdsl.cli.signature import Option, flag, one_of
from ebmdsl.data.formats import jsonl
from ebmdsl.errors import UsageError
from ebmdsl.network import Network, Solution, load_network


def solve(
    path: options.NetworkFile,
    task: Annotated[str, Option("PR|MAR|MAP|MPE|MMAP", "What to compute. MPE is another name for MAP.")] = "MAR",
    evidence: Annotated[Path | None, Option("FILE", "A UAI evidence file.")] = None,
    observe: Annotated[list[str] | None, Option("NAME=STATE", "Evidence by name.")] = None,
    likelihood: Annotated[list[str] | None, Option("NAME=P,Q", "Soft evidence: a likelihood for each state.")] = None,
    query: Annotated[Path | None, Option("FILE", "For MAR and MMAP: a UAI query file.")] = None,
    ask: Annotated[list[str] | None, Option("NAME", "For MAR and MMAP: a variable to report, by name.")] = None,
    joint: Annotated[bool, flag("--joint", "For MAR: the joint posterior of the chosen variables.")] = False,
    time_limit: Annotated[float | None, Option("SECONDS", "Then print the best answer so far.")] = None,
    table_order: options.TableOrder = None,
    backend: options.Backend = "auto",
    dtype: Annotated[str | None, one_of(["float32", "float64"], "By default float64, if it fits.")] = None,
    threads: options.Threads = None,
    *,
    inference: options.Method,
    as_json: options.Json = False,
) -> None:
    """Answer a standard task on a UAI or BIF file: in the UAI result format, or by name with --ask."""
    if (evidence and (observe or likelihood)) or (query and ask):
        raise UsageError("give evidence, or a query, either as a file or by name; not both")
    observed = options.pairs("--observe", observe)
    soft = {name: text.split(",") for name, text in options.pairs("--likelihood", likelihood).items()}
    if len(observed | soft) < len({*(observe or ())}) + len({*(likelihood or ())}):
        raise UsageError("--observe or --likelihood names a variable twice")
    network = load_network(path, backend, dtype, threads, table_order=table_order)
    solution = network.solve(task, evidence or observed | soft, query or ask, time_limit, inference, joint=joint)
    if as_json:
        print(jsonl.write([_record(solution)]), end="")
    elif (
        joint or (solution.task == "MAR" and (ask or query)) or (ask and isinstance(next(iter(network.variables)), str))
    ):
        print(*_by_name(network, solution), sep="\n")
    else:
        print(solution.task, " ".join(map(str, _result_tokens(network, solution))), sep="\n")
    if not solution.exact:
        low, high = solution.bounds
        convergence = "" if solution.converged else ", and not known to have converged"
        message = (
            f"this answer is approximate, by {solution.method}{convergence}. Its log10 value is {solution.log10:.8g}"
        )
        print(f"warning: {message}; the true one is between {low:.8g} and {high:.8g}", file=sys.stderr)


def _by_name(network: Network, solution: Solution) -> list[str]:
    """A line for each state of each chosen variable, for each of their joint settings, or for each one's best state."""
    from ebmdsl.explain.entries import columns  # which imports the compiler

    if solution.joint is not None:
        settings = itertools.product(*(network.variables[name] for name in solution.marginals))
        rows = [[*setting, f"{p:.6g}"] for setting, p in zip(settings, solution.joint.flat, strict=True)]
        rows.insert(0, [*solution.marginals, "probability"])
    elif solution.task == "MAR":
        rows = [
            [name, state, f"{probability:.6g}"]
            for name, probabilities in solution.marginals.items()
            for state, probability in zip(network.variables[name], probabilities, strict=True)
        ]
    else:
        rows = [list(pair) for pair in solution.assignment.items()]
    return columns(rows, justify=str.ljust)


def _result_tokens(network: Network, solution: Solution) -> list[Any]:
    """The second line of a UAI result, as a list of its numbers."""
    if solution.task == "PR":
        return [f"{solution.log10:.12g}"]
    if solution.task == "MAR":
        rows = [[len(row), *(f"{probability:.9g}" for probability in row)] for row in solution.marginals.values()]
        return [len(rows), *(word for row in rows for word in row)]
    numbers = {name: number for number, name in enumerate(network.variables)}
    pairs = [(numbers[name], network.variables[name].index(state)) for name, state in solution.assignment.items()]
    return [len(pairs), *(word for pair in pairs for word in (pair if solution.task == "MMAP" else pair[1:]))]


def _record(solution: Solution) -> dict[str, Any]:
    """The solution for `--json`. Infinite values become null, since JSON has no infinity."""
    value, *bounds = (number if math.isfinite(number) else None for number in (solution.log10, *solution.bounds))
    unused = {"MAR": ["assignment"], "PR": ["assignment", "marginals"]}.get(solution.task, ["marginals"])
    unused += ["joint"] if solution.joint is None else []
    return {key: entry for key, entry in vars(solution).items() if key not in unused} | {
        "log10": value,
        "bounds": bounds,
    }
