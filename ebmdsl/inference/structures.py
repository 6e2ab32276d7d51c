"""The list of structures, and the two ways into it: for the compiler, and for the runtime.

A structure is a kind of model with algorithms of its own, and has a folder beside this file. Its `recognise.py` defines
`recognise(graph)` (see recognition.py), and its `plan.py` defines `PLAN`, a subclass of `Plan` (see plan.py). At run
time only those that a model takes are imported.

It *covers* a model if its algorithms can take that model's energy.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ebmdsl.compiler.semantics.graph import Graph
    from ebmdsl.inference.plan import Plan
    from ebmdsl.inference.recognition import Recognition
    from ebmdsl.program.options import Inference
    from ebmdsl.program.program import Program

# The most specific come first. The last covers any graph of discrete variables.
STRUCTURES = ("tree", "projective_tree", "matching", "chart", "lattice", "continuous", "dense", "chain", "graph")
SPECIALISED = STRUCTURES[:-1]


def _module(structure: str, name: str) -> ModuleType:
    return importlib.import_module(f"ebmdsl.inference.{structure}.{name}")


def recognise(graph: Graph) -> Recognition:
    """Asks each structure whether it covers the energy of a checked graph."""
    from ebmdsl.inference.recognition import Match, Recognition

    found = {}
    for name in STRUCTURES:
        found[name] = match = _module(name, "recognise").recognise(graph)
        if isinstance(match, Match) and match.is_exclusive:
            break
    matches = {name: match for name, match in found.items() if isinstance(match, Match)}
    obstacles = {name: reason for name, reason in found.items() if isinstance(reason, str)}
    as_declared = tuple((field.name, None) for field in graph.schema.discrete)
    return Recognition(matches, obstacles, next((m.order for m in matches.values() if m.order), as_declared))


def choose_plan(program: Program, options: Inference) -> Plan:
    """The plan of the first structure that covers the program and accepts the options.

    Raises a UsageError if the options ask for something that this plan lacks.
    """
    plan = _first_plan(program, options, program.structures)
    plan.check_options()
    return plan


def _first_plan(program: Program, options: Inference, names: Sequence[str]) -> Plan:
    name, *others = names
    plan_class: type[Plan] = _module(name, "plan").PLAN
    make_fallback = functools.partial(_first_plan, program, options, others)
    if not plan_class.accepts(options):
        return make_fallback()
    return plan_class.for_program(name, program, options, make_fallback)
