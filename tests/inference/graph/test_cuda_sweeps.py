"""The sweeping kernels on the GPU, step for step beside the NumPy reference."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl import Inference
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.semiring import random_label, uniform_by_byte
from ebmdsl.inference.graph.cuda import sweep_layout, sweep_stages
from ebmdsl.inference.graph.cuda.sweeper import CudaSweeper
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Structure
from ebmdsl.inference.graph.kernels.reference import ReferenceGraphKernels
from ebmdsl.inference.graph.kernels.reference_moves import _local_energies
from ebmdsl.inference.graph.kernels.reference_sample import Sample
from ebmdsl.inference.stencils import Stencil
from tests.support.random_graphs import model_for, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*is approximate:ebmdsl.EbmWarning", "ignore:.*are approximate")
SEEDS = st.integers(0, 2**32)
REFERENCE = ReferenceGraphKernels()
# Each pair of a type and a row width is a build, so there are few: a thread has 4 or 16 labels, a warp has 64, or
# a block of two warps has 256.
FEW, SOME, MANY, MOST = 4, 16, 40, 150
TYPES = {FEW: np.float64, SOME: np.float32, MANY: np.float64, MOST: np.float64}
DENSE, PARITY, SYMMETRIC, BANDED, LINEAR = range(5)


def starts(lengths):
    return np.cumsum([0, *lengths], dtype=np.int64)


def graphs_of(samples, dtype=np.float64):
    """A sample is its variables' own energies and its factors (scope, table, weight). One table is stored once."""
    rows, factors = ([part for sample in samples for part in sample[n]] for n in range(2))
    firsts = starts(len(own) for own, _ in samples)
    scopes = [first + v for first, (_, own) in zip(firsts, samples, strict=False) for scope, *_ in own for v in scope]
    tables = {id(table): table for _, table, _ in factors}
    places = dict(zip(tables, sum(map(len, rows)) + starts(table.size for table in tables.values()), strict=False))
    structure = Structure(
        firsts,
        np.array(list(map(len, rows)), np.int32),
        starts(map(len, rows)),
        starts(len(own) for _, own in samples),
        starts(len(scope) for scope, *_ in factors),
        np.array(scopes, np.int32),
        np.array([places[id(table)] for _, table, _ in factors], np.int64),
    )
    energies = np.concatenate([[], *rows, *(table.reshape(-1) for table in tables.values())]).astype(dtype)
    weights = np.array([weight for *_, weight in factors], dtype)
    return Graphs(structure, energies, None if (weights == 1).all() else weights)


def random_sample(random, labels, hard, most=7):
    """Factors of two to four variables: dense, symmetric, by distance and parity ones."""
    counts = random.choice([1, 2, 2, labels - 1, labels, labels], random.integers(most + 1)).tolist()

    def energies(*shape):
        return np.where(random.random(shape) < hard, np.inf, random.normal(size=shape))

    factors = []
    for _ in range(random.integers(2 * len(counts)) if len(counts) > 1 else 0):
        scope = random.permutation(len(counts))[: random.choice([2, 2, 2, 3, 4])]
        scope = scope if math.prod(counts[v] for v in scope) < 1000 else scope[:2]
        shape, form = [counts[v] for v in scope], random.integers(3)
        table = energies(*shape)
        if form and len(shape) > 2 and set(shape) == {2}:
            table = energies(2)[np.indices(shape).sum(0) % 2]
        elif form and shape == [shape[0]] * 2:
            table = table + table.T if form == 1 else by_distance(np.sort(table[0]).clip(max=random.normal(1)))
        factors.append((scope, table, random.normal(0.7) if np.isfinite(table).all() else 1))
    return [energies(count) for count in counts], factors


def random_batch(seed, labels, hard):
    """With some variables fixed. The last sample sets the row width."""
    random = np.random.default_rng(seed)
    samples = [random_sample(random, labels, hard) for _ in range(random.integers(1, 4))]
    graphs = graphs_of([*samples, ([np.zeros(labels)], [])], TYPES[labels])
    counts = graphs.structure.counts
    return graphs, np.where(random.random(len(counts)) < 0.15, random.integers(counts), -1).astype(np.int32)


def by_distance(row):
    return row[abs(np.subtract.outer(*[np.arange(len(row))] * 2))]


def grid(rows, columns, table, weights=(1,), seed=0):
    numbers = np.arange(rows * columns).reshape(rows, columns)
    pairs = [pair for line in (*numbers, *numbers.T) for pair in itertools.pairwise(line)]
    own = 2 * np.random.default_rng(seed).normal(size=(rows * columns, len(table)))
    return list(own), list(zip(pairs, itertools.repeat(table), itertools.cycle(weights)))


def placed(cuda, graphs):
    weights = None if graphs.weights is None else cuda.cupy.asarray(graphs.weights)
    return Graphs(graphs.structure, cuda.cupy.asarray(graphs.energies), weights)


def folded_stages(sample):
    """Each variable's stage in the device's sweep of a reference `Sample`."""
    levels, stages, fold = {}, {}, sweep_layout.FOLD
    for v, factors in sample.factors_of.items():
        earlier = [other for factor in factors for other in factor.scope if other in levels]
        levels[v] = max((levels[other] + 1 for other in earlier), default=0)
        lowest = min(levels[v] % (2 * fold), -levels[v] % (2 * fold))
        stages[v] = next(stage for stage in itertools.count(lowest) if stage not in map(stages.get, earlier))
    is_forest = sample.facts[0]
    return levels if is_forest or len(levels) < sweep_layout.FEWEST_FOLDED else stages


def reorder(sample, key):
    """Makes a reference `Sample` sweep in another order."""
    order = sorted(sample.rank, key=key)
    sample.rank = {v: rank for rank, v in enumerate(order)}
    sample.factors_of, sample.unary = ({v: rows[v] for v in order} for rows in (sample.factors_of, sample.unary))


@contextlib.contextmanager
def folding(fold):
    """Folds the levels of small graphs too, and spreads their stages over blocks. With 0, nothing changes."""
    with pytest.MonkeyPatch.context() as patch:
        if fold:
            patch.setattr(sweep_layout, "FOLD", fold)
            patch.setattr(sweep_layout, "FEWEST_FOLDED", 0)
            patch.setattr(sweep_stages, "WIDEST_STAGE", 0)
        yield


class Twins:
    """A CUDA sweeper and a reference one, which must agree on all that they are asked."""

    def __init__(self, cuda, graphs, fixed=None):
        self.graphs, self.placed = graphs, placed(cuda, graphs)
        self.everyone = np.ones(graphs.structure.samples, bool)
        self.fixed = np.full(len(graphs.structure.counts), -1, np.int32) if fixed is None else fixed
        self.ours = CudaSweeper(self.placed, self.fixed, self.everyone, REFERENCE)
        self.theirs = REFERENCE.sweeper(graphs, self.fixed, self.everyone)
        self._ranks = {sample: sample.rank for sample in self.theirs._samples.values()}
        self._stages = {sample: folded_stages(sample) for sample in self._ranks}
        self._follow(self._stages)

    def _follow(self, orders):
        for sample, order in orders.items():
            reorder(sample, order.get)

    def breadth_first(self, method, *arguments):
        """For the steps in which the device keeps the CPU's order."""
        self._follow(self._ranks)
        for sweeper in (self.ours, self.theirs):
            getattr(sweeper, method)(*arguments)
        self._follow(self._stages)

    def agree(self, found, wanted):
        tolerance = 1e-9 if self.graphs.energies.dtype == np.float64 else 3e-4
        assert_allclose(to_host(found), wanted, tolerance, tolerance, equal_nan=False)

    def ask(self, method, active, *arguments):
        found, wanted = (getattr(sweeper, method)(active, *arguments) for sweeper in (self.ours, self.theirs))
        self.agree(found, wanted)
        return wanted

    def change_labels(self, method, active, *arguments):
        found, wanted = np.zeros((2, len(self.fixed)), np.int32)
        getattr(self.ours, method)(active, *arguments, found)
        getattr(self.theirs, method)(active, *arguments, wanted)
        assert_array_equal(found, wanted)

    def decode(self, active):
        """Rounding may break a tie either way, so each label is compared with the best one given those before it."""
        found = np.zeros(len(self.fixed), np.int32)
        self.ours.decode(active, found)
        starts = self.graphs.structure.starts
        assert not found[~np.repeat(active, np.diff(starts))].any()
        for sample in np.flatnonzero(active):
            for v in range(*starts[sample : sample + 2]):
                energies = self.theirs._states[sample].conditional_energies(v, found)
                self.agree(energies[found[v]], energies.min())

    def add(self, method, active, *arguments, has_tables=True):
        found, wanted = (GraphGradient.zeros(graphs, has_tables) for graphs in (self.placed, self.graphs))
        for sweeper, gradient in ((self.ours, found), (self.theirs, wanted)):
            for _ in range(2):
                getattr(sweeper, method)(active, *arguments, np.linspace(-1, 2, len(active)), gradient)
        self.agree(found.energies, wanted.energies)
        if wanted.weights is not None:
            self.agree(found.weights, wanted.weights)

    def propagate(self, beta, damping=0.0, is_parallel=False, active=None):
        units = np.linspace(0.5, 2, len(self.everyone))
        self.ask("propagate", self.everyone if active is None else active, beta, damping, is_parallel, units)

    def compare_answers(self, beta, has_tables=True):
        self.ask("beliefs", self.everyone)
        is_possible = self.ask("bethe", self.everyone, beta) < np.inf
        if beta < math.inf:
            self.add("add_beliefs", is_possible, beta, has_tables=has_tables)
        else:
            self.decode(is_possible)

    def tighten(self, active):
        (bounds, rounding), (wanted, _) = self.ours.tighten(active), self.theirs.tighten(active)
        self.agree(bounds, wanted)
        assert ((rounding >= 0) & (rounding <= 1e4 * np.finfo(self.graphs.energies.dtype).eps)).all()
        self.decode(active & (wanted < np.inf))


def each_width(test):
    @functools.wraps(test)
    def folded(*arguments, seed, **options):
        with folding(seed % 3):
            test(*arguments, seed=seed, **options)

    folded = given(seed=SEEDS, hard=st.sampled_from([0, 0.1]))(folded)
    return pytest.mark.parametrize("labels", [FEW, SOME, MANY])(settings(max_examples=10)(folded))


@pytest.mark.parametrize("beta", [0.8, math.inf])
@each_width
def test_messages_follow_the_reference_under_any_mix_of_schedules(cuda, beta, labels, seed, hard):
    twins, random = Twins(cuda, *random_batch(seed, labels, hard)), np.random.default_rng(seed)
    for step in range(4):
        active = (random.random(len(twins.everyone)) < 0.6) | (step == 1)
        twins.propagate(beta, random.choice([0, 0.4]), random.random() < 0.6, active)
    twins.compare_answers(beta, has_tables=seed % 4 > 0)


@each_width
def test_reweighted_messages_follow_the_reference(cuda, labels, seed, hard):
    twins = Twins(cuda, *random_batch(seed, labels, hard))
    twins.breadth_first("reweight")
    twins.propagate(0.8, 0.3, is_parallel=seed % 2 > 0)
    twins.breadth_first("collect", twins.everyone, 0.8)
    twins.compare_answers(0.8)


@each_width
def test_trws_and_the_facts_follow_the_reference(cuda, labels, seed, hard):
    twins = Twins(cuda, *random_batch(seed, labels, hard))
    twins.agree(dataclasses.astuple(twins.ours.facts), dataclasses.astuple(twins.theirs.facts))
    twins.tighten(twins.everyone)
    twins.tighten(np.arange(len(twins.everyone)) != 1)


@pytest.mark.parametrize("labels", [SOME, MANY, MOST])
@pytest.mark.parametrize(
    ("rise", "form", "band"),
    [
        (lambda d: 2.0 * (d > 0) - 1, BANDED, 1),
        (lambda d: np.minimum(d, 2), BANDED, 2),
        (lambda d: 0.1 * np.minimum(d, 11.5), LINEAR, 12),
        (lambda d: 0.1 * d + 3, LINEAR, None),
        (lambda d: np.where(d < 6, 0.1 * d, 5), BANDED, 6),
        (lambda d: 0.05 * np.minimum(d * d, 80), BANDED, 9),
        (lambda d: 900.0 * np.minimum(d, 3), LINEAR, 3),
        (lambda d: np.where(d > 2, np.inf, np.sqrt(d)), BANDED, 3),
        (lambda d: np.cos(d), SYMMETRIC, 0),
    ],
    ids=["Potts", "short", "truncated", "linear", "cliff", "quadratic", "steep", "hard", "wavy"],
)
def test_structured_tables_give_the_messages_of_dense_ones(cuda, labels, rise, form, band):
    table = by_distance(rise(np.arange(labels)))
    weights = (1, 0.3, -0.5, 0) if np.ptp(table) < 100 else (1,)
    graphs = graphs_of([grid(2, 3 if len(weights) > 1 else 1, table, weights)], TYPES[labels])
    for beta in (0.7, math.inf):
        twins = Twins(cuda, graphs)
        twins.propagate(beta)
        twins.ask("beliefs", twins.everyone)
        twins.ask("bethe", twins.everyone, beta)
    assert twins.ours._swept._tables.get().view(np.int32)[0, 8:10].tolist() == [
        form,
        labels - 1 if band is None else band,
    ]


@pytest.mark.parametrize("odd", [np.inf, 1.5])
def test_parity_gives_the_messages_of_a_dense_table(cuda, odd):
    table = np.where(np.indices([2] * 5).sum(0) % 2, odd, 0.2)
    checks = [((2 * m + np.arange(5)) % 8, table, 1) for m in range(4)]
    graphs = graphs_of([([*np.random.default_rng(0).normal(size=(8, 2)), np.zeros(FEW)], checks)])
    for beta in (1.3, math.inf):
        twins = Twins(cuda, graphs)
        twins.propagate(beta, 0.2)
        twins.propagate(beta, is_parallel=True)
        twins.compare_answers(beta)
    assert twins.ours._swept._tables.get().view(np.int32)[0, 8] == PARITY


@pytest.mark.parametrize("widest_stage", [3, 1000], ids=["spread", "one block"])
def test_graphs_that_outgrow_a_block(cuda, monkeypatch, widest_stage):
    """The bush has a level and a colour of more variables than a block has threads, and many factors on one table."""
    monkeypatch.setattr(sweep_stages, "WIDEST_STAGE", widest_stage)
    random, table = np.random.default_rng(0), np.random.default_rng(1).normal(size=(FEW, FEW))
    pairs = [(0, v) for v in range(1, 20)] + [(random.integers(1, 20), v) for v in range(20, 420)] + [(30, 400)]
    names = np.append(0, 1 + random.permutation(419))
    graphs = graphs_of([(list(random.normal(size=(420, FEW))), [(names[[*pair]], table, 1) for pair in pairs])])
    twins = Twins(cuda, graphs)
    assert twins.ours._swept.layout.by_stage.has_waits == (widest_stage == 3)
    twins.propagate(1.0)
    twins.propagate(1.0, is_parallel=True)
    twins.compare_answers(1.0)
    Twins(cuda, graphs).tighten(twins.everyone)
    assert_draws_by_colour(twins, np.inf)


def follow_every_method(cuda, graphs):
    twins = Twins(cuda, graphs)
    twins.breadth_first("reweight")
    twins.propagate(0.7, 0.2)
    twins.breadth_first("collect", twins.everyone, 0.7)
    twins.compare_answers(0.7)
    twins = Twins(cuda, graphs)
    twins.propagate(math.inf)
    twins.compare_answers(math.inf)
    twins = Twins(cuda, graphs)
    for _ in range(2):
        twins.tighten(twins.everyone)
    assert_draws_by_colour(twins, np.inf)
    return twins.ours._swept.layout


def test_a_block_shares_a_row_of_many_labels(cuda):
    random = np.random.default_rng(0)
    counts, scopes = [MOST, 70, 2, 3], [(0, 1), (2, 0), (1, 2, 3)]
    factors = [(scope, random.normal(size=[counts[v] for v in scope]), 0.9) for scope in scopes]
    assert follow_every_method(cuda, graphs_of([([random.normal(size=n) for n in counts], factors)])).team == 64


def knotted_grid(labels):
    """With factors across many levels, which folding would put in one stage."""
    random = np.random.default_rng(0)
    own, factors = grid(6, 7, by_distance(np.minimum(np.arange(labels), 2)))
    scopes = [(v, v + 8) for v in range(0, 30, 4)] + [(3, 40), (12, 37)] + [(2, 20, 33)] * (labels == FEW)
    return own, factors + [(scope, random.normal(size=[labels] * len(scope)), 1) for scope in scopes]


@pytest.mark.parametrize("labels", [FEW, MANY])
def test_folded_levels_follow_the_reference_in_the_same_order(cuda, labels):
    cuda.processors = 132
    with folding(3):
        layout = follow_every_method(cuda, graphs_of([knotted_grid(labels), grid(2, 5, np.eye(labels))], TYPES[labels]))
    assert len(layout.by_stage.stage_starts) < 14 < len(layout.by_level.stage_starts)
    assert layout.by_stage.has_waits == (labels == MANY)


def test_a_folded_order_keeps_the_bounds_valid(cuda):
    """That of TRW-S also rises, and the tree-reweighted one has the CPU's limit."""
    sample = grid(3, 3, 3 * np.random.default_rng(0).normal(size=(FEW, FEW)))
    graphs, energies, one = graphs_of([sample]), all_energies(sample), np.ones(1, bool)
    with folding(1):
        dual, ours = (Twins(cuda, graphs).ours for _ in range(2))
        bounds = [dual.tighten(one)[0][0] for _ in range(20)]
    assert (np.diff(bounds) > -1e-12).all() and bounds[0] < bounds[-1] <= energies.min() + 1e-12
    limits = []
    for sweeper in (ours, REFERENCE.sweeper(graphs, np.full(9, -1), one)):
        sweeper.reweight()
        for _ in range(30):
            sweeper.propagate(one, 0.3, 0, False, np.ones(1))
            sweeper.collect(one, 0.3)
            bound = sweeper.bethe(one, 0.3)[0]
            assert bound <= -np.log(np.exp(-0.3 * energies).sum()) / 0.3
        limits.append(bound)
    assert limits[0] == pytest.approx(limits[1], abs=1e-4)


@given(depths=st.lists(st.integers(0, 5), min_size=1, max_size=4), seed=SEEDS)
def test_a_task_waits_for_exactly_the_earlier_stages_of_its_sample(cuda, depths, seed):
    """The emulator runs one block at a time, so it would not notice a wait that is too short."""
    cuda.processors = 132
    sizes = [np.random.default_rng(seed).choice([1, 30, 100, 900], depth) for depth in depths]
    stages = np.concatenate([np.repeat(np.arange(len(own)), own) for own in sizes])
    samples = np.repeat(np.arange(len(depths)), [own.sum() for own in sizes])
    schedule = sweep_stages.Stages(len(depths), samples, stages).schedule(team=1)
    tasks, shares = schedule.tasks, np.zeros(sum(depths))
    for number, (sample, first, end, part, parts, before, after) in enumerate(tasks):
        earlier, later, beside = (
            np.flatnonzero((tasks[:, 0] == sample) & compare(tasks[:, 1], first))
            for compare in (np.less, np.greater, np.equal)
        )
        assert (before, after, parts) == (len(earlier), len(later), len(beside)) and beside[part] == number
        assert (earlier < number).all() and (later > number).all() and (parts == 1 or end == first + 1)
        assert (samples[schedule.order[schedule.stage_starts[first] : schedule.stage_starts[end]]] == sample).all()
        assert schedule.has_waits or not before
        shares[first:end] += 1 / parts
    assert_allclose(shares, 1)


def test_a_block_does_wait_for_the_earlier_stages(cuda, emulator):
    with folding(2):
        sweeper = Twins(cuda, graphs_of([grid(3, 3, np.eye(MANY))])).ours
        layout = sweeper._swept.layout
        layout.by_stage = dataclasses.replace(layout.by_stage, tasks=layout.by_stage.tasks[::-1].copy())
    emulator.settings.kernel_seconds = 0.1
    with pytest.raises(emulator.KernelFault, match="deadlock"):
        sweeper.tighten(np.ones(1, bool))


@pytest.mark.parametrize("seed", range(3))
def test_the_order_is_that_of_the_reference(cuda, seed):
    """Each has several pieces, and many variables that two others find in the same step."""
    random, table = np.random.default_rng(seed), np.eye(FEW)
    pairs = [[random.permutation(100)[:2] for _ in range(count)] for count in (60, 150, 300)]
    graphs = graphs_of([([np.zeros(FEW)] * 100, [(pair, table, 1) for pair in own]) for own in pairs])
    layout = sweep_layout.layout_of(graphs.structure, graphs.energies.dtype)
    wanted = [v for n in range(len(pairs)) for v in Sample(graphs, np.full(300, -1), n).rank]
    assert layout.originals[np.argsort(layout.ranks)].tolist() == wanted


def test_one_sweep_is_exact_on_a_forest_and_the_layout_is_kept_while_it_is_needed(cuda):
    random = np.random.default_rng(0)
    scopes = [(3, 1), (1, 0, 4), (5, 2)]
    sample = list(random.normal(size=(7, 3))), [(s, random.normal(size=[3] * len(s)), 1) for s in scopes]
    twins = Twins(cuda, graphs_of([sample]))
    twins.ours.propagate(twins.everyone, 1.0, 0, False, np.ones(1))
    assert twins.ours.facts.is_forest.all()
    assert_allclose(twins.ours.bethe(twins.everyone, 1.0), -np.log(np.exp(-all_energies(sample)).sum()))
    assert Twins(cuda, twins.graphs).ours._swept.layout is twins.ours._swept.layout
    gc.collect()
    kept = len(sweep_layout._layouts)
    del twins
    gc.collect()
    assert len(sweep_layout._layouts) == kept - 1


@pytest.mark.parametrize("labels", [16, 17])
def test_an_iteration_is_a_launch_a_pass_and_one_wait(cuda, emulator, labels):
    cuda.processors, counters, one = 132, emulator.counters, np.ones(1, bool)
    graphs = placed(cuda, graphs_of([grid(6, 7, by_distance(np.minimum(np.arange(labels), 2)))], np.float32))
    steps = [
        (lambda sweeper: sweeper.propagate(one, math.inf, 0, True, np.ones(1)), ["propagate"]),
        (lambda sweeper: sweeper.propagate(one, 1.0, 0, False, np.ones(1)), ["propagate"] * 2),
        (lambda sweeper: sweeper.tighten(one), ["tighten", "tighten", "add_up_samples"]),
    ]
    for step, kernels in steps:
        with folding(2):
            step(sweeper := CudaSweeper(graphs, np.full(42, -1, np.int32), one, REFERENCE))
        counters.reset()
        step(sweeper)
        assert [name for name, _, _ in counters.grids] == kernels
        assert (counters.calls, counters.waits) == (len(kernels) + 1, 1) and counters.bytes_to_host <= 16


@pytest.mark.parametrize(("labels", "least_blocks"), [(16, 100), (17, 800)])
def test_each_stage_of_an_image_is_spread_over_the_device(cuda, labels, least_blocks):
    """A grid of Tsukuba's size, on the 132 multiprocessors of an H100. The first and last stages are half as wide."""
    cuda.processors, numbers = 132, np.arange(288 * 384, dtype=np.int32).reshape(288, 384)
    ends = [(numbers[:, :-1], numbers[:, 1:]), (numbers[:-1], numbers[1:])]
    scopes = np.concatenate([np.stack(pair, -1).reshape(-1) for pair in ends])
    variables, factors = np.full(numbers.size, labels, np.int32), len(scopes) // 2
    slot_starts, table_at = 2 * np.arange(factors + 1), np.full(factors, variables.sum())
    structure = Structure(
        starts([numbers.size]), variables, starts(variables), starts([factors]), slot_starts, scopes, table_at
    )
    schedule = sweep_layout.layout_of(structure, np.dtype(np.float32)).by_stage
    blocks = np.bincount(schedule.tasks[:, 1])
    assert len(blocks) == 33 and blocks[1:-1].min() >= least_blocks and blocks.min() >= least_blocks / 2


@pytest.mark.parametrize("samples", [[([], [])], [([np.ones(FEW)], []), ([], [])]], ids=["no variable", "no factor"])
def test_empty_graphs(cuda, samples):
    twins = Twins(cuda, graphs_of(samples))
    twins.propagate(1.0)
    twins.propagate(1.0, is_parallel=True)
    twins.compare_answers(1.0)
    Twins(cuda, twins.graphs).tighten(twins.everyone)
    assert_draws_by_colour(twins, 1.0)


def all_energies(sample):
    own, factors = sample
    labels = np.indices(list(map(len, own)))
    parts = (weight * table[tuple(labels[v] for v in scope)] for scope, table, weight in factors)
    return sum(parts, sum(row[label] for row, label in zip(own, labels, strict=True)))


def assert_draws_by_colour(twins, penalty):
    """The reference's draws, made one variable at a time in the order of a greedy colouring."""
    count, sweeps = len(twins.everyone), range(2, 5)
    betas, seeds = np.linspace(0.5, 2, count), 2**63 + np.arange(count, dtype=np.uint64)
    found, wanted, active = *np.zeros((2, len(twins.fixed)), np.int32), np.arange(count) != 2
    twins.ours.gibbs(active, betas, np.full(count, penalty), seeds, sweeps, found)
    for n in np.flatnonzero(active):
        sample, colours = Sample(twins.graphs, twins.fixed, n), {}
        for v, factors in sample.factors_of.items():
            taken = {colours.get(other) for factor in factors for other in factor.scope}
            colours[v] = next(colour for colour in itertools.count() if colour not in taken)
        for sweep, v in itertools.product(sweeps, sorted(colours, key=colours.get)):
            if (energies := _local_energies(sample, v, wanted, penalty)).min() < np.inf:
                chance = uniform_by_byte(int(seeds[n]), sweep * len(colours) + sample.rank[v])
                wanted[v] = random_label(energies, betas[n], chance)
    assert_array_equal(found, wanted)


@each_width
def test_gibbs_draws_do_not_depend_on_the_threads(cuda, labels, seed, hard):
    assert_draws_by_colour(Twins(cuda, *random_batch(seed, labels, hard)), 1.5 if seed % 2 else np.inf)


def test_gibbs_finds_the_marginals(cuda):
    random, chains = np.random.default_rng(3), 1500
    scopes = [(0, 1), (1, 2), (2, 0), (1, 2, 3)]
    own, factors = sample = list(random.normal(size=(4, 3))), [(s, random.normal(size=[3] * len(s)), 1) for s in scopes]
    factors[0][1][0, 1] = np.inf
    copies = [(np.add(scope, 4 * n), *rest) for n in range(chains) for scope, *rest in factors]
    graphs = graphs_of([(own * 50, copies[: 50 * len(factors)])] * (chains // 50))
    labels, ones = np.zeros(4 * chains, np.int32), np.ones(chains // 50)
    sweeper = CudaSweeper(placed(cuda, graphs), labels - 1, ones > 0, REFERENCE)
    sweeper.gibbs(ones > 0, 0.6 * ones, np.inf * ones, np.arange(len(ones), dtype=np.uint64), range(12), labels)
    odds = np.exp(-0.6 * all_energies(sample))
    for pair in itertools.combinations(range(4), 2):
        chances = odds.sum(tuple({0, 1, 2, 3} - {*pair})).reshape(-1) / odds.sum()
        seen = np.bincount(labels.reshape(-1, 4)[:, pair] @ [3, 1], minlength=9) / chains
        assert (abs(seen - chances) <= 4 * np.sqrt(chances * (1 - chances) / chains)).all()


def test_a_bipartite_graph_has_two_colours_and_a_clique_one_for_each(cuda):
    random, table = np.random.default_rng(0), np.eye(FEW)
    sides = random.permutation(30).reshape(2, -1)
    bipartite = [pair for pair in itertools.product(*sides) if random.random() < 0.12]
    for count, pairs, colours in ((30, bipartite, 2), (35, itertools.combinations(range(35), 2), 35)):
        graphs = graphs_of([([np.zeros(FEW)] * count, [(pair, table, 1) for pair in pairs])])
        assert len(Twins(cuda, graphs).ours._swept.layout.by_colour.stage_starts) - 1 == colours


def test_sequential_methods_run_on_the_host(cuda):
    twins = Twins(cuda, graphs_of([grid(2, 3, 1 - np.eye(3), (1, 0.5), seed) for seed in range(2)]))
    for sweeper in (twins.ours, twins.theirs):
        sweeper.start_mean_field(twins.everyone, None)
    twins.ask("mean_field", twins.everyone, 0.8, 0.1)
    twins.ask("mean_field_value", twins.everyone, 0.8)
    twins.add("add_mean_field", twins.everyone)
    twins.change_labels("descend", twins.everyone)
    twins.change_labels("satisfy", twins.everyone, 10**6)


@pytest.mark.parametrize(
    "inference",
    [
        Inference("loopy", iterations=4, polish=False),
        Inference("loopy", iterations=4, schedule="parallel", damping=0.4),
        Inference("trws", iterations=3),
        Inference("mean_field", iterations=3),
    ],
    ids=["sequential", "parallel", "trws", "mean_field"],
)
def test_models_get_the_answers_of_the_reference(cuda, inference):
    data = [random_graph(seed, most=7) for seed in (4, 9, 11)]
    ours, theirs = (model_for(name, "float64", inference) for name in ("cuda", "numpy"))
    if inference.method != "mean_field":
        for found, wanted in zip(ours.predict(data), theirs.predict(data), strict=True):
            assert_array_equal(to_host(found["y"]), wanted["y"])
            assert [found.energy, found.bound or 0] == pytest.approx([wanted.energy, wanted.bound or 0])
    if inference.method != "trws":
        (value, gradients), (wanted, expected) = (m.loss_and_grad(data, "softmin(E over all)") for m in (ours, theirs))
        assert value == pytest.approx(wanted)
        for name, gradient in gradients.items():
            assert_allclose(to_host(gradient), expected[name], atol=1e-7)


@pytest.mark.parametrize("method", ["trws", "trw"])
def test_the_host_never_lists_a_grid(cuda, monkeypatch, method):
    """The loops come in two orders, one table is shared and one is not, and a sample lacks some stencils."""
    source = """size H, W
input x[H, W] : real
output y[H, W] : 3
param A[3, 3] = normal(1)
factor own for i in H, j in W: x[i, j] * y[i, j]
factor across for j in W, i in H: A[y[i, j], y[i, j + 1]]
factor down for i in H, j in W: (x[i, j] * y[i, j] - y[i - 1, j]) ** 2
factor corner for i in H, j in W: 0.1 * A[0, 0] * y[i, j] * y[i + 1, j] * y[i, j + 1]
"""
    random, loss = np.random.default_rng(0), "min(E over all)" if method == "trws" else "softmin(E over all)"
    data, results = [{"x": random.normal(size=shape)} for shape in [(3, 4), (1, 5), (4, 2)]], []
    for backend in ("c", "cuda"):
        options = Inference(method, iterations=3, polish=False)
        model = ebmdsl.compile(source=source, backend=backend, dtype="float64", inference=options)
        value, gradients = model.loss_and_grad(data, loss)
        results.append([value, *to_host(gradients["A"]).flat])
        monkeypatch.setattr(Stencil, "listed", None)
    assert_allclose(*results, atol=1e-9)
