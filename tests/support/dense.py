"""Compiling models that are small enough to enumerate as if they were dense, or as if they were not."""

import contextlib
import math
from unittest import mock

import ebmdsl
from ebmdsl.inference.dense import recognise, wiring


def compile_as(structure, source, **options):
    """The model under the plan "dense" or "graph", whatever its size."""
    with counting_as_dense(structure == "dense"):
        model = ebmdsl.compile(source=source, **options)
    assert model.engine.plan.name == structure
    return model


@contextlib.contextmanager
def counting_as_dense(is_dense=True):
    """While it lasts, any product of two arrays is dense, or none is. A loss that is compiled later keeps to that."""
    fewest = 1 if is_dense else math.inf
    with mock.patch.multiple(recognise, FEWEST_PAIRS=fewest, FEWEST_NEIGHBOURS=fewest):
        yield


def counting_as_large():
    """While it lasts, new models take the approximate methods on matrices, in place of those on listed pairs."""
    return mock.patch.multiple(wiring, _MOST_LISTED=0, _MOST_LISTED_IN_LAYERS=0)
