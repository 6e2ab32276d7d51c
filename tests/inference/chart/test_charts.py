"""Every query on random charts, against a listing of all their derivations."""

import pytest

from tests.support.random_charts import check_chart


@pytest.mark.parametrize("seed", range(6))
def test_random_charts(seed):
    check_chart(seed, "numpy")
