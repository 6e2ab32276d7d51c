"""`model.params`, as generated code sees it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl

SOURCE = "output y : 2\nparam W[2, 3]\nfactor f: sum(W[y])\nloss nll()\nregularizer sqnorm(W)"


@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")  # from NumPy 2.5 on
def test_an_edit_in_place_changes_the_model_but_a_new_shape_does_not(generated):
    model, samples = ebmdsl.compile(source=SOURCE), [{"y": 0}]
    assert_allclose(model.loss_and_grad(samples)[0], np.log(2), 1e-6)
    weights = model.params["W"]
    weights.shape = (6,)
    weights[0] = 1
    weights.flags.writeable = False
    assert model.params["W"].shape == (2, 3)
    assert_allclose(model.loss_and_grad(samples)[0], np.logaddexp(0, 1) + 1, 1e-6)
