"""What the compiler hands to the runtime. Generated code builds these records."""

from ebmdsl.program.lattice import Chart, ChartRule, Lattice, LatticeTable, Machine
from ebmdsl.program.program import (
    ArrayTerm,
    ArrayTerms,
    ClosedForm,
    Kinks,
    Loss,
    Program,
    Query,
    Sum,
    Tables,
    Templates,
    Term,
)
from ebmdsl.program.recurrence import Recurrence
from ebmdsl.program.schema import Domain, Field, Parameter, Schema

__all__ = [
    "ArrayTerm",
    "ArrayTerms",
    "Chart",
    "ChartRule",
    "ClosedForm",
    "Domain",
    "Field",
    "Kinks",
    "Lattice",
    "LatticeTable",
    "Loss",
    "Machine",
    "Parameter",
    "Program",
    "Query",
    "Recurrence",
    "Schema",
    "Sum",
    "Tables",
    "Templates",
    "Term",
]
