"""Finding the entries of the sparse parameters that a block reads under its labels. Only those are stored.

A *block* is a run of samples, and `point` is the parameters' values. A *table* holds a factor's energies, for each
*instance* of the factor or *shared* by all. *Extra tables* belong to no factor, such as those of a lattice's arcs.
"""

from ebmdsl.backends.precision import FLOAT64
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.sparse import EntryCollector


def collect_sparse_reads(block: Block, point: ParameterValues, collector: EntryCollector) -> None:
    """Adds to `collector` the entries that the energy reads in any configuration that agrees with the labels.

    The program's `sparse_reads` are tables that add up every entry that the energy reads. Their gradient, with the
    weight 1 on each configuration that agrees with the labels, is not 0 at just the entries that are wanted.
    """
    source = block.program.sparse_reads
    assert source is not None
    if point.dtype != block.batch.dtype:
        block, point = block if block.batch.dtype == FLOAT64 else block.in_float64, point.in_float64()
    reads, layout, cotangents = block.pointwise(source, point).at(), block.layout, []
    for instances, table in zip(reads.terms, reads.tables, strict=True):
        if instances.term.shared:
            cotangents.append(block.batch.real(layout.allowed_anywhere(instances, table.values.shape)))
        else:
            cotangents.append(block.batch.real(layout.allowed_by_labels(instances, table.values.shape[1:])))
    for marks, values in zip(block.plan.extra_entries_read(layout, block.cache), reads.extra_tables, strict=True):
        cotangents.append(marks.reshape(values.shape))
    reads.backward(collector, *cotangents)
    block.forget_stage(source.stage)
