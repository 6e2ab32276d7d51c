"""The compiler's passes, from a model's source to the generated Python, C and CUDA.

They branch after `precision`. One branch gives the NumPy program, and the other its *fused* form, which calls generated
loops.

`ebmdsl compile MODEL --show PASS` prints the result of any of them. To add a pass, give it a line in `PASSES`.

A *term* is the part of a rule that reads one tuple of variables. A *structure* is a kind of model with algorithms of
its own, such as a chain; it *covers* an energy that has its form.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebmdsl.compiler import printing
from ebmdsl.compiler.codegen.assemble import lower_loss, lower_program
from ebmdsl.compiler.codegen.fused import fuse, write_fused, write_units
from ebmdsl.compiler.codegen.module import FUNCTION_IMPORTS, Module, write_module
from ebmdsl.compiler.codegen.native import write_native
from ebmdsl.compiler.codegen.python import write_function
from ebmdsl.compiler.codegen.recurrence import recurrence_sources
from ebmdsl.compiler.codegen.summary import Summary, summarise
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.autodiff import differentiate
from ebmdsl.compiler.ir.pieces import with_slicing
from ebmdsl.compiler.ir.placement import with_moves
from ebmdsl.compiler.ir.precision import with_rounding
from ebmdsl.compiler.ir.sizes import with_size_checks
from ebmdsl.compiler.ir.verify import MalformedIRError, verify
from ebmdsl.compiler.semantics import checker
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.syntax.parser import Parsed, parse_model
from ebmdsl.errors import ModelError, Source, UsageError, fault
from ebmdsl.inference.recognition import Recognition
from ebmdsl.inference.structures import recognise

# Whether the verifier runs after every pass that gives IR. The tests turn it on.
VERIFY = False


@dataclass(frozen=True)
class Job:
    """What is to be compiled."""

    source: Source
    constants: Mapping[str, Any]  # in place of the values of `const` statements
    candidates: int = 0  # how many values of a variable importance sampling draws; 0 for none


# The formula of a loss, or None for the model's own; and the inputs that get a gradient, as parameters do.
OtherLoss = tuple[str | None, tuple[str, ...]]


class Recognised(NamedTuple):
    """The result of the front end: the checked graph, and the structures that cover it."""

    graph: Graph
    recognition: Recognition


class Pass(NamedTuple):
    """`run` takes the job and the result of the pass named `after`. `show` turns its own result into text."""

    after: str | None
    summary: str
    run: Callable[[Job, Any], Any]
    show: Callable[[Any], str]


def _show_parsed(parsed: Parsed) -> str:
    if parsed.diagnostics:  # otherwise the checker reports them, along with its own
        raise ModelError(parsed.diagnostics)
    return printing.syntax_tree(parsed.statements)


def _on_functions(after: str, summary: str, transform: Callable[[ArrayFunction], ArrayFunction]) -> Pass:
    return Pass(after, summary, lambda job, module: module.mapped(transform), printing.module)


def _rendering(summary: str, language: str) -> Pass:
    return Pass("fusion", summary, lambda job, module: write_units(module, language), printing.files)


PASSES: dict[str, Pass] = {
    "parse": Pass(None, "Parses the source into a syntax tree", lambda job, _: parse_model(job.source), _show_parsed),
    "check": Pass(
        "parse",
        "Resolves names and types, and splits the rules into terms over scalar expressions",
        lambda job, parsed: checker.check_model(job.source, job.constants, parsed),
        printing.graph,
    ),
    "recognise": Pass(
        "check",
        "Finds the structures that cover the energy",
        lambda job, graph: Recognised(graph, recognise(graph)),
        lambda result: printing.recognition(result.recognition),
    ),
    "lower": Pass(
        "recognise",
        "Turns the terms and formulas into functions of whole-batch tensors",
        lambda job, result: lower_program(result.graph, result.recognition, job.candidates),
        printing.module,
    ),
    "autodiff": _on_functions("lower", "Adds each function's backward pass", differentiate),
    "sizes": _on_functions("autodiff", "Adds checks that refuse loops and arrays that cannot fit", with_size_checks),
    "precision": _on_functions("sizes", "Rounds real data to the model's dtype, as late as possible", with_rounding),
    "placement": _on_functions("precision", "Adds the moves between the host and the device", with_moves),
    "slicing": _on_functions("placement", "Computes wide intermediate arrays a slice at a time", with_slicing),
    "emit": Pass("slicing", "Writes the NumPy program", lambda job, module: write_module(module), str.rstrip),
    "fusion": Pass(
        "precision", "Fuses runs of operations into loop nests", lambda job, module: fuse(module), printing.module
    ),
    "host": Pass(
        "fusion", "Writes the Python that calls the loops", lambda job, module: write_fused(module), str.rstrip
    ),
    "c": _rendering("Writes the loops in C", "c"),
    "cuda": _rendering("Writes the loops in CUDA", "cu"),
    "native": Pass(
        "sizes",
        "Writes whole functions in C, for queries and losses that run in one call",
        lambda job, module: write_native(module),
        printing.files,
    ),
    "recurrence": Pass(
        "check",
        "Writes a lattice's recurrence in C and CUDA",
        lambda job, graph: recurrence_sources(graph),
        printing.files,
    ),
}


def front_end(job: Job) -> Recognised:
    """Parse and check the model, and recognise its structure. Raises `ModelError` with the faults of the source."""
    result: Recognised = _run(job, None, _names("parse", "recognise"), VERIFY)
    return result


def program_source(job: Job, model: Recognised) -> str:
    """The module that defines PROGRAM. Raises `PlanError` if a factor is too large to tabulate."""
    return str(_run(job, model, _names("lower", "emit"), VERIFY))


def loss_source(job: Job, model: Recognised, loss: OtherLoss) -> str:
    """A module that defines LOSS, given the program's ENERGY."""
    return str(_run(job, _lowered(job, model, loss), _names("autodiff", "emit"), VERIFY))


def fused_sources(job: Job, model: Recognised, loss: OtherLoss | None, language: str) -> dict[str, str]:
    """By file name, the fused form of the program or of another loss: fused.py, and its loops in "c" or "cu".

    For the language "native", it is native.py and the C of whole functions. For "recurrence" it is each form of a
    lattice's recurrence, and for the name of one of those files just that.
    """
    if language.startswith("recurrence"):
        with refusing_depth(job.source):
            return recurrence_sources(model.graph, None if language == "recurrence" else language)
    if language == "native":
        return dict(_run(job, _lowered(job, model, loss), _names("autodiff", "native"), VERIFY))
    module = _run(job, _lowered(job, model, loss), _names("autodiff", "fusion"), VERIFY)
    with refusing_depth(job.source):
        return {"fused.py": write_fused(module), **write_units(module, language)}


def summaries(job: Job, model: Recognised, loss: OtherLoss | None) -> list[Summary]:
    """What is generated for each function of the program, or of another loss."""
    module = _run(job, _lowered(job, model, loss), _names("autodiff", "precision"), VERIFY)
    with refusing_depth(job.source):
        return summarise(module)


def _lowered(job: Job, model: Recognised, loss: OtherLoss | None) -> Module:
    with refusing_depth(job.source):
        if loss is None:
            module = lower_program(model.graph, model.recognition, job.candidates)
        else:
            module = lower_loss(model.graph, model.recognition, job.candidates, *loss)
    if VERIFY:
        _verify(module, "lower")
    return module


def function_source(name: str, purpose: str, function: ArrayFunction) -> str:
    """A module with one lowered function whose results the data alone decides, so that it has no derivative.

    It is for tools that evaluate parts of a model on data. It has no checks of sizes.
    """
    function = with_slicing(with_moves(with_rounding(function)))
    if VERIFY:
        verify(function)
    return f"{FUNCTION_IMPORTS}\n\n\n{write_function(name, purpose, function)}"


def show(job: Job, name: str) -> str:
    """Run the passes up to the named one, with the verifier, and return its result as text.

    Raises `UsageError`, with a list of the passes, if none has that name.
    """
    if name not in PASSES:
        width = max(map(len, PASSES))
        listing = "".join(f"\n  {known:<{width}}  {PASSES[known].summary}" for known in PASSES)
        raise UsageError(f"unknown pass {name!r}; the passes, in order, are:{listing}")
    result = _run(job, None, _names("parse", name), verifies=True)
    with refusing_depth(job.source):
        return PASSES[name].show(result) or "Nothing in this model becomes a generated loop."


@contextlib.contextmanager
def refusing_depth(source: Source) -> Iterator[None]:
    """Reports a `RecursionError` as a fault of the source."""
    try:
        yield
    except RecursionError:
        raise fault(f"{source.name}: an expression is nested too deeply", None, "use sum( ) for long sums") from None


def _names(first: str, last: str) -> list[str]:
    """The passes that lead from `first` to `last`, both included."""
    return [last] if last == first else [*_names(first, PASSES[last].after or first), last]


def _run(job: Job, result: Any, names: Sequence[str], verifies: bool) -> Any:
    with refusing_depth(job.source):
        for name in names:
            result = PASSES[name].run(job, result)
            if verifies and isinstance(result, Module):
                _verify(result, name)
    return result


def _verify(module: Module, after: str) -> None:
    for function in module.functions:
        try:
            verify(function.body)
        except MalformedIRError as error:
            raise MalformedIRError(f"after the pass '{after}', in '{function.name}': {error}") from None
