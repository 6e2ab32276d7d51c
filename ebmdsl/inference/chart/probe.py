"""Checking a chart's `sets` on a few small samples, since generated code does not check every derivation."""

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
_MOST_TURNS_OF_DATA = 1 << 16  # in the samples that one check lists, which takes some hundredths of a second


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


class SpotCheck:
    """Lists some of the user's own samples, for faults in `sets` that need their inputs or their sizes.

    It checks the first block, and then any with a sample twice as large as those before. So its whole cost is bounded.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._largest = 0.0  # the most turns in a sample that has passed

    def run(self, batch: Batch) -> None:
        """Raises an AssignmentError if a derivation of a chosen sample sets an element twice, or lacks one."""
        lattice = self._program.lattice
        if lattice is None or lattice.chart is None or not lattice.chart.assigned:
            return
        if 2 * self._largest > _MOST_TURNS_OF_DATA:
            return
        with np.errstate(all="ignore"):
            turns = loop_turns(lattice, batch)
            fitting = np.flatnonzero(turns <= _MOST_TURNS_OF_DATA)
            if (largest := turns[fitting].max(initial=0)) <= 2 * self._largest:
                return
            by_size = fitting[np.argsort(-turns[fitting], kind="stable")]
            chosen = batch[np.sort(by_size[np.cumsum(turns[by_size]) <= _MOST_TURNS_OF_DATA])]
            Listing(ChartSpace(lattice, Layout(chosen, self._program.order)))
        self._largest = largest
