"""All that a compiled package needs. Generated code imports these names, and nothing else of ebmdsl."""

from ebmdsl.runtime import layers, limits, ops, pairwise
from ebmdsl.runtime.compiled import CompiledModel, open_package
from ebmdsl.runtime.inference.options import Inference
from ebmdsl.runtime.lattice.records import Lattice, LatticeTable, Machine
from ebmdsl.runtime.program import ClosedForm, Kinks, Loss, Program, Query, Sum, Tables, Templates, Term
from ebmdsl.runtime.schema import Domain, Field, Parameter, Schema

__all__ = [
    "ClosedForm",
    "CompiledModel",
    "Domain",
    "Field",
    "Inference",
    "Kinks",
    "Lattice",
    "LatticeTable",
    "Loss",
    "Machine",
    "Parameter",
    "Program",
    "Query",
    "Schema",
    "Sum",
    "Tables",
    "Templates",
    "Term",
    "layers",
    "limits",
    "open_package",
    "ops",
    "pairwise",
]
