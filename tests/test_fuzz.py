"""A short, seeded round of what `make fuzz` does at length, and the inputs on which that has found faults."""

import random

import pytest

from tests.support.fuzz.mutation import mutated
from tests.support.fuzz.targets import TARGETS
from tests.support.paths import TESTS

ROUNDS = 15


@pytest.mark.parametrize("name", TARGETS)
def test_only_our_errors_come_out(name, tmp_path):
    target, chance = TARGETS[name], random.Random(0)
    seeds = target.seeds()
    assert all(target.run(seed, tmp_path) for seed in seeds[:5])
    for _ in range(ROUNDS):
        target.run(mutated(chance.choice(seeds), chance.choice(seeds), chance), tmp_path)
    for path in sorted(TESTS.glob(f"support/fuzz/found/{name}-*")):
        target.run(path.read_bytes(), tmp_path)
