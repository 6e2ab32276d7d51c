"""The extremes of tables on the device, beside NumPy's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from ebmdsl.backends.cuda.extremes import extremes_on_device
from ebmdsl.backends.precision import Extremes


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32), count=st.integers(1, 11))
def test_the_extremes_are_those_on_the_host(cuda, seed, count):
    random, arrays = np.random.default_rng(seed), []
    for _ in range(count):
        dtype = random.choice([np.float32, np.float32, np.float64])
        array = random.normal(size=[(), (0, 3), (1,), (5, 7), (3, 2, 1500)][random.integers(5)]).astype(dtype)
        for special in (np.inf, -np.inf, np.nan):
            if array.size and random.random() < 0.3:
                array.flat[random.integers(array.size)] = special
        arrays.append(array)
    views = [lambda a: a, lambda a: a.T, lambda a: a[::2] if a.ndim else a]
    found = extremes_on_device([views[n % 3](cuda.cupy.asarray(array)) for n, array in enumerate(arrays)])
    assert_array_equal(found, [Extremes.of(views[n % 3](array)) for n, array in enumerate(arrays)])
