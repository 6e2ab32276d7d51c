"""Checking a chart's `sets` on one small synthetic sample, since generated code does not check every derivation."""

import dataclasses

import numpy as np

from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Origin
from ebmdsl.data.encoding import encode
from ebmdsl.data.packing import Packer
from ebmdsl.errors import EbmError
from ebmdsl.inference.chart.listing import Listing
from ebmdsl.inference.chart.space import AssignmentError, ChartSpace, loop_turns
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.synthetic import synthetic_sample
from ebmdsl.program.program import Program

_SIZE = 6  # of all the model's sizes in the sample
_MOST_TURNS = 1 << 18  # of the rules' loops; a chart with more is not checked


def sets_wrongly(program: Program, like: Batch) -> bool:
    """Whether a derivation of the sample sets an element twice, or lacks one. It has the vocabulary of `like`.

    False if inputs decide the arcs, since synthetic ones need not suit the model.
    """
    lattice, schema = program.lattice, program.schema
    if lattice is None or lattice.chart is None or not lattice.chart.assigned or lattice.sizes is None:
        return False
    try:
        data = Packer(schema, like.dtype, Origin(), {}).pack([synthetic_sample(schema, _SIZE, like.vocabulary)])
        batch = dataclasses.replace(like, data=data, kernels=like.kernels.host, is_fused=False, shared={})
        with np.errstate(all="ignore"):
            if loop_turns(lattice, batch := encode(program, batch))[0] <= _MOST_TURNS:
                Listing(ChartSpace(lattice, Layout(batch, program.order)))
    except EbmError as error:
        return isinstance(error, AssignmentError)
    return False
