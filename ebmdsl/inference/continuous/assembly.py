"""Which queries on real variables run in one native call, and the settings of kernels/assembly.h.

A *closed form* is an energy that is quadratic in the real variables, or a sum of norms (`cones`).
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.continuous.banded import WIDEST_BAND
from ebmdsl.inference.continuous.choice import closed_form_of
from ebmdsl.inference.continuous.gaussian import largest_error_for_two_steps
from ebmdsl.inference.continuous.kernels import native
from ebmdsl.inference.continuous.norms import log_volume
from ebmdsl.inference.plan import NativeSolver
from ebmdsl.program.native import CFunction, c_form
from ebmdsl.program.options import Inference
from ebmdsl.program.program import ClosedForm, Program, Tables
from ebmdsl.program.schema import Field

_LONGEST_STEP = 1 << 24  # no array of a native call has more entries


def at_labels(program: Program, discrete: NativeSolver | None) -> NativeSolver | None:
    """The solver for a model that has discrete variables too: theirs, with the real ones held at their labels."""
    fields = program.schema.continuous
    if discrete is None or discrete.route or any(field.role == "latent" for field in fields):
        return None

    def takes(batch: Batch) -> bool:
        is_labelled = not any(np.isnan(batch.column(field.name)).any() for field in fields)
        return is_labelled and (discrete.takes is None or discrete.takes(batch))

    return discrete._replace(sets=("truth",), takes=takes)


def native_solver(
    program: Program, options: Inference, dtype: np.dtype[np.floating], sources: Sequence[Tables]
) -> NativeSolver | None:
    """The solver for a model whose variables are all real. With bounds or with no closed form, it gives only the energy
    at the labels, and the evaluations of a search."""
    if len(sources) > 1 or not sources[0].points:
        return None
    fields, form = program.schema.continuous, closed_form_of([(sources[0], 1.0)], options.method)
    if form and not (all(field.is_unbounded for field in fields) and isinstance(c_form(form.tables.stage), CFunction)):
        form = None

    eps = float(np.finfo(dtype).eps)
    settings = native.library().pack(
        native.SETTINGS,
        has_form=bool(form),
        has_gradient=bool(form and form.has_gradient),
        reads_sizes_alone=bool(form and not form.cones and form.inputs == ()),
        widest_band=WIDEST_BAND,
        most_band_entries=int(options.megabytes * 2**20 / 8),
        largest_condition=largest_error_for_two_steps(eps) / eps,
        variables=_variables(fields, form),
    )
    sets = ("all", "truth") if form else ("truth",) * all(field.role == "output" for field in fields)
    header = "inference/continuous/kernels/assembly.h"
    return NativeSolver(header, settings.words, sets, chooses_points=True, form=form.tables if form else None)


def _variables(fields: Sequence[Field], form: ClosedForm | None) -> Array:
    """A `RealVariable` for each field."""
    variables = np.zeros(len(fields), native.REAL_VARIABLE.dtype())
    for row, field in zip(variables, fields, strict=True):
        rest = [extent for extent in field.shape[1:] if isinstance(extent, int)]
        row["is_output"] = field.role == "output"
        row["step"] = max(math.prod(rest), 1) if len(rest) == len(field.shape[1:]) else _LONGEST_STEP
        pairs = zip(form.tables.terms, form.cones, strict=False) if form else ()
        slope, size = next((cone for term, cone in pairs if term.variables[0] == field.name), (0.0, 0))
        row["cone_size"], row["slope"], row["log_volume"] = size, slope, log_volume(size) / size if size else 0
    return variables
