"""What the compiler hands to the runtime. Generated code builds these records."""

import importlib
from typing import TYPE_CHECKING

from ebmdsl.program.program import (
    ArrayTerm,
    ArrayTerms,
    ClosedForm,
    Loss,
    Piecewise,
    Program,
    Query,
    Sum,
    Tables,
    Templates,
    Term,
)
from ebmdsl.program.schema import Domain, Field, Parameter, Schema

if TYPE_CHECKING:
    from ebmdsl.program.lattice import Chart, ChartRule, Lattice, LatticeTable, Machine
    from ebmdsl.program.recurrence import Recurrence
else:

    def __getattr__(name: str) -> type:
        """The records of lattices take some milliseconds to define, so they are imported on first use."""
        if name not in __all__:
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return getattr(importlib.import_module(".recurrence" if name == "Recurrence" else ".lattice", __name__), name)


__all__ = [
    "ArrayTerm",
    "ArrayTerms",
    "Chart",
    "ChartRule",
    "ClosedForm",
    "Domain",
    "Field",
    "Lattice",
    "LatticeTable",
    "Loss",
    "Machine",
    "Parameter",
    "Piecewise",
    "Program",
    "Query",
    "Recurrence",
    "Schema",
    "Sum",
    "Tables",
    "Templates",
    "Term",
]
