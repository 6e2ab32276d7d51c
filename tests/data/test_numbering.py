"""The quick ways of numbering keys, cells and features, against the plain ones."""

import dataclasses
import re

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

from ebmdsl.backends import ops
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.interface import EntryProduct
from ebmdsl.data.distinct import numbered
from ebmdsl.data.spans import Spans


@given(st.sampled_from([2, 40, 58, 63]).flatmap(lambda bits: st.lists(st.integers(-(2**bits), 2**bits - 1))))
def test_keys_are_numbered_in_order(keys):
    keys = np.array(keys + keys[::2], np.int64)
    assert_equal(numbered(keys), np.unique(keys, return_inverse=True))


@given(st.lists(st.sampled_from(["a", "b", "aaaaaa", "\0", "\u00e9", "\u00a0", "\udc80", "\f", " ", " ", "\t", "\n"])))
def test_cells_are_those_between_blanks(parts):
    text = "".join(parts + parts)
    rows = [re.findall("[^ \t]+", line) for line in text.split("\n")]
    cells, widths = Spans.between_blanks(text)
    assert widths.tolist() == list(map(len, rows))
    split = re.split("[ \n]", text)  # some are empty
    for own, expected in [(cells, [cell for row in rows for cell in row]), (Spans.of(split), split)]:
        coded = own.coded(strings_for_c=np.inf)
        assert own.strings() == [coded.values[code] for code in coded.codes] == expected
        assert coded.values == list(dict.fromkeys(expected))


@given(seed=st.integers(0, 99), rows=st.sampled_from([0, 1, 300]), is_scaled=st.booleans())
def test_back_ends_split_features_alike(seed, rows, is_scaled):
    random, real = np.random.default_rng(seed), np.dtype("float32")
    starts, firsts = ops.starts(random.integers(6, size=rows)), ops.starts(random.integers(3, size=20))
    whole = EntryProduct(
        starts,
        random.integers(20, size=starts[-1], dtype=np.int32),
        random.random(starts[-1], real) if is_scaled else None,
        firsts,
        random.permutation(firsts[-1]),
        random.integers(5, size=firsts[-1], dtype=np.int32),
        0,
    )
    form_of = np.where(random.random(20) < 0.5, random.integers(4, size=20), ~np.diff(firsts)).astype(np.int32)
    splits = (choose_kernels(name, real).split_product(whole, form_of, 5) for name in ("c", "numpy"))
    assert_equal(*map(dataclasses.asdict, splits))
